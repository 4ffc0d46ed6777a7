"""Archiving on the simulated machine, with a fault at each of its I/O calls in turn.

A worker has the book open all along, and commits between those calls. After the fault, nothing
acknowledged may be missing from book and archive together, and a second run must finish the job.
Then the parts change: a worker is stopped at each of its calls, for the whole of an archiving.
"""

import errno
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from itertools import count
from unittest.mock import patch

from leasebook import Error, StoreError
from leasebook.journal.files.store import FileStore
from leasebook.recovery import archiving
from leasebook.replay import archives, snapshots

from .checker import check
from .client import Client, send
from .judging import judge
from .machine import Directory, File, Killed, Process, after_crash
from .reader import read_files
from .records import Violation, expect
from .simulation import PATH, open_book

FAULTS = ("power failures", "kills", "errors", "rivals", "overtaken workers")
_INFALLIBLE = ("unlock", "back_off", "give_way", "start_writing", "lock", "share")
_KEPT = 4
_BARE_HEADER_BYTES = 76


def _elsewhere(work):
    """In this thread, the book would take it for a call from a signal handler."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


class Workload:
    """Two clients, their clock, and all that they have been told."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.seen, self.now, self.tick = [], 1.8e9, 0.3
        self.clients = [Client(name, [peer], rng, ttl=20) for name, peer in ("ab", "ba")]

    def clock(self):
        self.now += self.tick
        return self.now

    def work(self, book, intents, clients=None):
        for client in self.rng.choices(clients or self.clients, k=intents):
            try:
                answer = send(book, intent := client.next_intent())
            except StoreError as error:
                raise Violation(f"a worker got {error}") from error
            self.seen.append((intent, answer))
            client.learn(intent, answer)

    def run_archiver(self, store, target):
        return archiving.Archiver(store, target, kept=_KEPT, clock=self.clock).run()

    def judge_finished(self, worker, cut, read):
        """After a run that ended well: few events are left, and nothing old applies again."""
        expect(cut > worker.head - _KEPT - 12, "a second run did not finish:", cut, worker.head)
        head, self.tick = worker.head, 0  # the judge allows for only one change during a read
        for intent, answer in self.seen:
            if answer["outcome"] == "applied" and intent[0] != "submit":
                again = send(worker, intent)
                guarded = intent[0] == "renew" and again["outcome"] == "version_mismatch"
                gone = answer["receipt"][0] <= cut and (guarded or "archived" in again["outcome"])
                same = again.get("receipt") == answer["receipt"] and again["outcome"] != "applied"
                expect(gone or same, "an old duplicate got", again, "for", intent, answer)
        expect(worker.head == head, "an old duplicate was applied")
        judge(worker, read, self.seen)


class _Scene(Workload):
    def __init__(self, seed):
        super().__init__(seed)
        self.root = Directory()
        with open_book(Process(self.root), self.clock, self.rng.randbytes(16)) as book:
            self.work(book, 25)
            if seed % 2:  # so that the run under test starts from a snapshot
                self.archive(Process(self.root))
            self.work(book, 15)

    def archive(self, disk, to="/archive"):
        store = FileStore(PATH, 1e6, disk=disk, segment_bytes=1024)
        return self.run_archiver(store, archives.Archive([to], disk.session()))

    def files(self, *directories):
        found = (self.root.cache[name].cache for name in directories if name in self.root.cache)
        files = {name: f for nodes in found for name, f in nodes.items() if isinstance(f, File)}
        return {name: bytes(file.cache) for name, file in files.items()}

    def read(self):
        pieces = {n: c for n, c in self.files("archive", "other").items() if n.endswith(".zst")}
        return read_files(self.files("book"), pieces)

    def trial(self, fault, at):
        """Returns whether the run had that many calls."""
        if fault == "overtaken workers":
            return self._overtake(at)
        calls, worker = count(1), open_book(Process(self.root), self.clock)
        self.work(worker, 1)

        def at_call(process, call):
            if next(calls) == at:
                self._strike(fault, process, call, worker)
            elif self.rng.random() < 0.004:
                _elsewhere(lambda: self.work(worker, 1))

        try:
            self.archive(Process(self.root, at_call=at_call))
        except StoreError as error:
            excused = fault == "errors" and error.code in ("store_unavailable", "outcome_unknown")
            expect(excused, "archiving failed:", error)
        except Killed:
            pass
        if next(calls) <= at:
            return False
        if fault == "power failures":
            self.root = after_crash(self.root, self.rng)
            worker = open_book(Process(self.root), self.clock)
        self.work(worker, 2)
        check(self.read()[0], self.seen)
        self._finish(worker)
        return True

    def _overtake(self, at):
        calls, other = count(1), open_book(Process(self.root), self.clock)

        def pass_it():
            self.work(other, 12, self.clients[1:])
            self.archive(Process(self.root))

        def at_call(process, call):
            if next(calls) == at:
                _elsewhere(pass_it)

        if self.rng.random() < 0.5:
            self.root.cache["book"].change({"index": None})
        worker = open_book(Process(self.root, at_call=at_call), self.clock)
        self.work(worker, 4, self.clients[:1])
        if reached := next(calls) > at:
            self._finish(worker)
        return reached

    def _strike(self, fault, process, call, worker):
        if fault == "rivals":  # in another directory, or it would only wait its turn
            _elsewhere(lambda: (self.work(worker, 3), self.archive(Process(self.root), "/other")))
        elif fault != "errors":
            process.kill()
        elif call not in _INFALLIBLE:
            raise OSError(self.rng.choice((errno.EIO, errno.ENOSPC)), "injected")

    def _finish(self, worker):
        cut, files = self.archive(Process(self.root)).cut, self.files("book")
        names = [name for name in sorted(files) if len(files[name]) != _BARE_HEADER_BYTES]
        left = [name for name in names if name.endswith(".seg") and int(name[:20]) <= cut + 1]
        snapshots = [name for name in names if "snapshot" in name and name < "snapshot"]
        expect(len(left) == len(snapshots) == 1, "a second run left files behind:", cut, names)
        if self.rng.random() < 0.5:
            self.root.cache["book"].change({"index": None})
            worker = open_book(Process(self.root), self.clock)
        self.judge_finished(worker, cut, self.read)


@contextmanager
def in_small_pieces():
    with (
        patch.object(archives, "PIECE_BYTES", 2000),
        patch.object(snapshots, "_CHUNK_BYTES", 1000),
        patch.object(archiving, "_PRUNING_SECONDS", 0.05),
    ):
        yield


def sweep(seed, step=1, faults=FAULTS):
    counts = Counter()
    with in_small_pieces():
        scene = _Scene(seed)
        for fault in faults:
            for at in count(1 + seed % step, step):
                (copy := deepcopy(scene)).rng.seed(f"{seed} {at}")
                try:
                    if not copy.trial(fault, at):
                        break
                except (Violation, Error) as error:
                    raise Violation(f"seed {seed}, {fault} at call {at}: {error}") from error
                counts[fault] += 1
    return counts
