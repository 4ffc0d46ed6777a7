"""Real processes on a real store, stopped and killed at random."""

import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import leasebook
from leasebook import replay

from ..servers import Missing, Postgres, Proxy, process_state, until
from .judging import judge
from .reader import read
from .records import Violation
from .worker import read_diary, work

_NAMES = [f"agent-{number}" for number in range(4)]
# Workers are forked from a process that has done the imports, or those would take most of the time.
_PROCESSES = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
_IMPORTS = [
    "leasebook.book",
    "bench.crash.worker",
    "cattrs",
    "leasebook.journal.files.store",
    "leasebook.workspace.pins",
]
_CHECKOUT = Path(__file__).parents[2]


class Crew:
    def __init__(self, location, seed, clock_spread=0):
        self.location, self.rng, self._spread = location, random.Random(seed), clock_spread
        self.counts, self.longest_delay_ms = Counter(), 0
        self._home = tempfile.TemporaryDirectory(prefix="leasebook-diaries-")
        self._diaries = {name: Path(self._home.name, name) for name in _NAMES}
        self._workers = {}

    def __enter__(self):
        if os.name == "posix":
            _PROCESSES.set_forkserver_preload(_IMPORTS)
        for name, diary in self._diaries.items():
            diary.touch()
            self._start(name)
        return self

    def __exit__(self, *error):
        self._end_all()
        self._home.cleanup()

    def _end_all(self):
        for worker in self._workers.values():
            worker.kill()
            worker.join()

    def _start(self, name):
        peers = ",".join(peer for peer in _NAMES if peer != name)
        offset = self._spread * (_NAMES.index(name) % 3 - 1)
        given = (self.location, name, peers, self._diaries[name], self.rng.getrandbits(48), offset)
        self._workers[name] = _PROCESSES.Process(target=work, args=given)
        self._workers[name].start()

    def await_work(self, name):
        """Wait until a worker is getting answers, so that a kill does not just hit its start-up."""
        size = self._diaries[name].stat().st_size

        def working():
            if self._workers[name].exitcode is not None:
                raise Violation(f"{name} failed; its error is above")
            return self._diaries[name].stat().st_size > size + 1000

        until(working, f"{name} to get answers", 60, pause=0.002)

    def stop_one(self, until_passed=False):
        """Stop a worker for a moment, or until another has had answers without it."""
        name, other = self.rng.sample(_NAMES, 2)
        self.await_work(name)
        os.kill(pid := self._workers[name].pid, signal.SIGSTOP)
        started, mark = time.monotonic(), Path(self.location, "mark")
        if until_passed:
            inode = mark.stat().st_ino
            until(lambda: process_state(pid) == "T", "the stop", pause=0.001)
            self.await_work(other)
            self.counts["passed"] += mark.stat().st_ino != inode
            delay_ms = round((time.monotonic() - started) * 1000)
            self.longest_delay_ms = max(self.longest_delay_ms, delay_ms)
        else:
            time.sleep(self.rng.choice((0.002, 0.002, 0.02)))
        self.counts["stops"] += 1
        if self.rng.random() < 0.1:
            self._kill(name)
        else:
            os.kill(pid, signal.SIGCONT)

    def burst(self):
        """One large commit, which leaves every worker far behind."""
        holder = {"owner": "burst", "key": f"key-{self.counts['bursts']}"}
        for name in _NAMES:
            self.await_work(name)
        with leasebook.open(self.location) as book:
            steps = [leasebook.Renew("burst", **holder)] * self.rng.randrange(500, 1500)
            first, last = leasebook.Acquire("burst", **holder), leasebook.Release("burst", **holder)
            book.submit([first, *steps, last])
        self.counts["bursts"] += 1

    def kill_one(self):
        self.await_work(name := self.rng.choice(_NAMES))
        time.sleep(self.rng.uniform(0, 0.002))
        self._kill(name)

    def _kill(self, name):
        self._workers[name].kill()
        self._workers[name].join()
        self.counts["kills"] += 1
        self._start(name)

    def judged(self, location=None):
        for name in _NAMES:
            self.await_work(name)
        self._end_all()
        location = location or self.location
        seen = [pair for diary in self._diaries.values() for pair in read_diary(diary)[0]]
        acknowledged = [pair for pair in seen if "receipt" in pair[1]]
        with leasebook.open(location) as book:
            resend = self.rng.sample(acknowledged, min(len(acknowledged), 200))
            self.counts["events"] = judge(book, lambda: read(location), seen, resend)
        if problem := replay.verify(location).problem:
            raise Violation(problem)
        self.counts["receipts"] = len(acknowledged)
        return self.counts


def run(location, blows, seed):
    """Kills and stops by turns. On files, one stop in ten lasts until the others have gone on."""
    leasebook.open(location, create=True).close()
    with Crew(location, seed) as crew:
        for number in range(blows):
            if number % 50 == 0:
                crew.burst()
            if number % 2:
                crew.stop_one(until_passed=number % 20 == 1 and os.path.isdir(location))
            else:
                crew.kill_one()
        counts = crew.judged()
    return counts + Counter({"ms that a stop delayed others at most": crew.longest_delay_ms})


def failover(rounds, seed):
    """Clocks an hour apart, connections cut, the server killed, and its standby promoted."""
    with ExitStack() as stack:
        primary = stack.enter_context(Postgres("synchronous_commit=off"))
        standby = stack.enter_context(primary.synchronous_standby())
        proxy = stack.enter_context(Proxy(primary.port, cut_chance=0.004, seed=seed))
        leasebook.open(f"{primary.url}?book=b", create=True).close()
        crew = stack.enter_context(Crew(f"{proxy.url}?book=b", seed, clock_spread=3600))
        for round in range(rounds, 0, -1):
            crew.kill_one()
            crew.await_work(crew.rng.choice(_NAMES))
            if round == 1:
                # The last commits are then on the primary alone, and must go unacknowledged.
                standby.kill()
                time.sleep(0.2)
            primary.kill()
            crew.counts["server kills"] += 1
            (primary if round > 1 else standby).start()
        standby.sql("SELECT pg_promote()")
        proxy.target = standby.port
        crew.kill_one()
        counts = crew.judged(f"{standby.url}?book=b")
        return counts + Counter({"connections cut": proxy.cuts, "promotions": 1})


def full_disk(seed):
    """Runs `_fill` on a small file system that only it can see."""
    if not shutil.which("unshare"):
        raise Missing("a private mount needs Linux and unshare")
    with tempfile.TemporaryDirectory() as mount:
        private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
        mounted = 'mount -t tmpfs -o size=6m tmpfs "$0" && exec "$@"'
        if subprocess.run([*private, mounted, mount, "true"], capture_output=True).returncode:
            raise Missing("this user can't mount a private file system")
        inside = [sys.executable, "-m", "bench.crash.kills", mount, str(seed)]
        done = subprocess.run(
            [*private, mounted, mount, *inside], cwd=_CHECKOUT, stdout=subprocess.PIPE
        )
    if done.returncode:
        raise Violation("the run on a full disk failed; its error is above")
    return Counter(dict(zip(("times full", "events"), map(int, done.stdout.split()), strict=True)))


def _fill(mount, seed, times=2):
    location, filler = os.path.join(mount, "book"), Path(mount, "filler")
    leasebook.open(location, create=True).close()
    with Crew(location, seed) as crew, leasebook.open(location) as book:
        for time_full in range(times):
            with open(filler, "wb", buffering=0) as file:
                try:
                    while True:
                        file.write(bytes(4096))
                except OSError:
                    pass
            try:
                for number in range(10_000):  # uses up the segment's preallocated space
                    book.acquire(f"{time_full}.{number}", owner="o", key="k", note="n" * 4000)
                raise Violation("the disk never filled")
            except leasebook.StoreError as error:
                if error.code not in ("store_unavailable", "outcome_unknown"):
                    raise
            time.sleep(0.2)
            filler.unlink()
            book.acquire(f"{time_full}.{number}", owner="o", key="k")
            crew.kill_one()
        print(times, crew.judged()["events"])


if __name__ == "__main__":
    _fill(sys.argv[1], int(sys.argv[2]))
