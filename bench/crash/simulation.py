"""Several processes share a book on a simulated machine, which is crashed at each of their calls.

The run itself goes on: each crash is tried on a copy of the disk, which is recovered and judged.
A process may also be stopped at any call, until the others have done some work without it.
Processes are threads that take turns in an order drawn from the seed, so a seed repeats exactly.
Every third seed starts from a book of format 1, which its first write upgrades. A crash is in the
upgrade's commit from that write until it is acknowledged.
"""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from leasebook import Book, StoreError, handoff_id
from leasebook.calls.session import Session
from leasebook.commit.engine import Engine
from leasebook.journal.files.store import FileStore

from .client import Client, send
from .judging import judge
from .machine import Directory, File, Killed, Process, after_crash
from .reader import read_files
from .records import Violation, expect

PATH = "/book"
_NEVER = 1e6
_MOST_CALLS = 50_000
_LONGEST_DELAY = 2.0
# Written by the release of format 1, with small segments. It has two live leases whose scopes
# overlap only by today's rules, and an open adoption. Their holders go on with them.
_FORMAT_1 = Path(__file__).with_name("format-1")
_OLD_FILES = {path.name: path.read_bytes() for path in sorted(_FORMAT_1.iterdir())}
_OLD_COMMITS, _ = read_files(_OLD_FILES)
_OLD_HEAD = sum(map(len, _OLD_COMMITS))
_OLD_TAIL = max(name for name in _OLD_FILES if name.endswith(".seg"))
_OLD_ADOPTION = {"id": handoff_id("agent-0", "old"), "agent": "agent-2"}
_OLD_WORK = {
    "agent-0": (
        "renew",
        {"task": "task-0", "owner": "agent-0", "key": "old", "expected_version": 1},
    ),
    "agent-1": (
        "renew",
        {"task": "task-1", "owner": "agent-1", "key": "old", "expected_version": 1},
    ),
    "agent-2": ("report", _OLD_ADOPTION | {"key": "any", "text": "done"}),
}


def open_book(disk, clock, book_id=None, segment_bytes=1024, flush_events=6):
    """Segments and flushes are tiny, so that a short run has many rolls and merges."""
    store = FileStore(PATH, _NEVER, disk=disk, segment_bytes=segment_bytes)
    if book_id:
        store.create(book_id)
    return Book(Session(Engine(store, clock, _NEVER, flush_events), hosts={}))


def _read(root, earlier):
    """The journal as it is once the page cache has dropped what a failed sync left there."""
    files = {name: f for name, f in root.cache["book"].cache.items() if isinstance(f, File)}
    for file in files.values():
        file.evict()
    commits, link = read_files({name: bytes(file.cache) for name, file in files.items()})
    expect(commits[: len(earlier)] == earlier, "the upgrade lost events of format 1")
    return commits, link


class Simulation:
    def __init__(self, seed, intents=14, crash_chance=1.0, stop_at=None):
        self.rng = rng = random.Random(seed)
        self.counts = Counter()
        self._intents, self._crash_chance = intents, crash_chance
        self._root, self._book_id = Directory(), rng.randbytes(16)
        self._fault_chance, self._kill_chance = rng.choice((0, 0.01, 0.04)), rng.choice((0, 0.004))
        self._now = 1.8e9
        self._seen = []
        self._made = self._upgrades = seed % 3 == 0
        if self._upgrades:
            files = {name: File(content) for name, content in _OLD_FILES.items()}
            self._root = Directory({"book": Directory(files)})
            self.counts["upgrades"] = 1
        self._other_index = None
        self._turns = {f"agent-{number}": threading.Semaphore(0) for number in range(3)}
        self._names = list(self._turns)
        self._failure = None
        self._stop_chance = rng.choice((0, 0.003, 0.01)) if stop_at is None else 0
        self._stop_at = stop_at  # the number of a call
        self._stopped = {}  # name: how many answers there must be before it goes on
        self._delays = {}  # name: how long its intent has waited since the last stop or fault

    def run(self):
        threads = [threading.Thread(target=self._live, args=[name]) for name in self._names]
        for thread in threads:
            thread.start()
        self._turns[self._names[0]].release()
        for thread in threads:
            thread.join()
        if self._failure:
            raise self._failure
        self._crash(self._root, during_recovery=False)
        return self.counts

    def _clock(self):
        self._now += self.rng.choice((0.001, 0.001, 0.3, 1)) - 50 * (self.rng.random() < 0.01)
        return self._now

    def _live(self, name):
        self._turns[name].acquire()
        try:
            self._work(name)
        except BaseException as error:
            self._failure = self._failure or error
        del self._turns[name]
        if self._turns:
            self._turns[self._next_to_run()].release()

    def _next_to_run(self):
        for name, answers in list(self._stopped.items()):
            if (
                len(self._seen) >= answers
                or self._failure
                or len(self._stopped) == len(self._turns)
            ):
                del self._stopped[name]
        return self.rng.choice([name for name in self._turns if name not in self._stopped])

    def _may_stop(self, process):
        """Nobody is passed who has the directory's lock, or in a book of format 1."""
        if not (book := self._root.cache.get("book")) or (book.holder or [0])[0] is process:
            return False
        segments = (name for name in book.cache if name.endswith(".seg"))
        return not self._upgrades or max(segments) > _OLD_TAIL

    def _note_delay(self, process):
        if self._stopped:
            self._delays[process.name] = self._delays.get(process.name, 0) + process.last_pause
            expect(self._delays[process.name] < _LONGEST_DELAY, "a stopped process holds others up")

    def _work(self, name):
        rng = self.rng
        client = Client(name, [peer for peer in self._names if peer != name], rng, ttl=6)
        if self._upgrades:
            client.follow_ups.append(_OLD_WORK[name])
        book = None
        for _ in range(self._intents):
            intent, answer = client.next_intent(), None
            while answer is None and not self._failure:
                try:
                    if book is None:
                        disk = Process(self._root, rng, self._fault_chance, self._at_call)
                        disk.name = name
                        book = open_book(disk, self._clock, self._book_id)
                    answer = send(book, intent)
                    self._made = True
                    self._delays.pop(name, None)
                    self._seen.append((intent, answer))
                    client.learn(intent, answer)
                    if rng.random() < 0.1:
                        closing, book = book, None
                        closing.close()
                except Killed:
                    book = None
                    self._delays.clear()
                except StoreError as error:
                    if error.code not in ("store_unavailable", "outcome_unknown"):
                        raise Violation(f"a running process got {error}") from error
                    self.counts["store errors"] += 1
                    self._delays.clear()
        with suppress(Killed):
            if book:
                book.close()

    def _at_call(self, process, call):
        rng = self.rng
        self.counts["calls"] += 1
        self.counts["fences"] += call == "share"
        if self._failure or rng.random() < self._kill_chance:
            self.counts["kills"] += 1
            process.kill()
        try:
            if self.counts["calls"] > _MOST_CALLS:
                raise Violation("the processes make no progress")
            if call == "back_off":
                self._note_delay(process)
            elif rng.random() < self._crash_chance:
                self._crash(self._root, during_recovery=False)
        except Exception as error:
            self._failure = error
            process.kill()
        # Renames are rare, and a late one could do the most harm.
        chance = self._stop_chance * (40 if call == "rename" else 1)
        stops = self.counts["calls"] == self._stop_at or rng.random() < chance
        if stops := stops and self._may_stop(process):
            self._stopped[process.name] = len(self._seen) + rng.choice((1, 2, 6))
            self.counts["stops"] += 1
            self._delays.clear()
        if stops or call in ("back_off", "give_way") or rng.random() < 0.15:
            self._turns[self._next_to_run()].release()
            self._turns[process.name].acquire()

    def _crash(self, root, during_recovery):
        # In this thread, the book would take the recovery for a call from a signal handler.
        with ThreadPoolExecutor(1) as machine:
            machine.submit(self._recover, root, during_recovery).result()

    def _count_in_upgrade(self, book):
        if book.cache[_OLD_TAIL].cache == _OLD_FILES[_OLD_TAIL]:
            return
        answers = (one for _, answer in self._seen for one in answer.get("replies", [answer]))
        if not any(answer.get("receipt", [0])[0] > _OLD_HEAD for answer in answers):
            self.counts["crashes in an upgrade's commit"] += 1
        elif not any(name.endswith(".seg") and name > _OLD_TAIL for name in book.disk):
            self.counts["crashes between that and format 2's first segment"] += 1

    def _recover(self, root, during_recovery):
        rng = self.rng
        self.counts["crashes"] += 1
        self.counts["crashes in recovery"] += during_recovery
        if self._upgrades and not during_recovery:
            self._count_in_upgrade(root.cache["book"])
        root = after_crash(root, rng)
        if self._other_index and "book" in root.cache and rng.random() < 0.1:
            # An index that a different continuation of this history left behind.
            index = after_crash(self._other_index, rng)
            if "mark" in root.cache["book"].cache:
                root.cache["book"].change({"index": index})

        def crash_again(process, call):
            changes = call in ("write", "sync", "sync_directory", "rename", "create", "remove")
            if recovering and changes and not during_recovery and rng.random() < 0.05:
                self._crash(root, during_recovery=True)

        disk = Process(root, rng, 0.1 * (rng.random() < 0.1), crash_again)
        recovering, book = True, None
        while recovering:
            try:
                if book is None:
                    book = open_book(disk, lambda: self._now, not self._made and self._book_id)
                recovering = book.head < 0
            except StoreError as error:
                if error.code != "store_unavailable" or not disk.fault_chance:
                    raise Violation(f"the book does not open after a crash: {error}") from error
                disk.fault_chance /= 2
        disk.fault_chance = 0
        acknowledged = [pair for pair in self._seen if "receipt" in pair[1]]
        earlier, resend = _OLD_COMMITS * self._upgrades, acknowledged[-1:] + acknowledged[3:4]
        try:
            with book:
                judge(book, lambda: _read(root, earlier), self._seen, resend)
        except StoreError as error:
            raise Violation(f"the book does not work after a crash: {error}") from error
        self._other_index = root.cache["book"].cache.get("index") or self._other_index
