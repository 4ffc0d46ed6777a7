"""What the sections share: fresh books, a witness, other threads, and the verdicts."""

import faulthandler
import gc
import os
import random
import shutil
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import leasebook

from ...servers import until
from ..client import send
from ..judging import judge
from ..reader import read
from ..records import Violation, expect
from .witness import TIMEOUT

LONG_TTL = 600  # no such lease lapses during a run, so only a release can end it
SHORT_TTL = 0.3  # such a lease is being renewed
_STUCK_SECONDS = 45
_THREADS = 4


class Stage:
    def __init__(self, directory, store, server, seed, witness):
        self.directory, self._store, self.server = directory, store, server
        self.rng, self.counts, self.witness = random.Random(seed), Counter(), witness
        self._numbers = count()
        self.pool = ThreadPoolExecutor(_THREADS)
        all_started = threading.Barrier(_THREADS)
        list(self.pool.map(lambda _: all_started.wait(), range(_THREADS)))
        self.begin("starting")
        threading.Thread(target=self._end_if_stuck, daemon=True).start()

    def begin(self, doing):
        """Any failure from here on is reported with `doing`."""
        self.doing, self._since = doing, time.monotonic()

    def _end_if_stuck(self):
        while time.monotonic() - self._since < _STUCK_SECONDS:
            time.sleep(1)
        faulthandler.dump_traceback()
        print(f"a handle is wedged: a call never ended\nin: {self.doing}", file=sys.stderr)
        if self.server:
            self.server.__exit__()
        os._exit(1)

    def name(self, kind):
        return f"{kind}-{next(self._numbers)}"

    def new_book(self):
        """On disk, it has the directory `home` to itself."""
        name = self.name("book")
        self.home, self.seen = Path(self.directory, name), []
        if self._store == "postgres":
            self.location = f"{self.server.url}?book={name}"
        else:
            self.home.mkdir()
            self.location = (
                f"sqlite://{self.home}/db" if self._store == "sqlite" else str(self.home)
            )
        leasebook.open(self.location, create=True).close()

    def open(self):
        return leasebook.open(self.location, timeout=TIMEOUT)

    def grant(self, owner, task=None):
        """An intent to acquire; unless it is given a task, one that nothing can refuse."""
        wish = {"task": task or self.name(owner), "ttl": LONG_TTL}
        return "acquire", wish | {"owner": owner, "key": self.name("key")}

    def send(self, book, intent, problem):
        try:
            answer = send(book, intent)
        except Exception as error:
            raise Violation(f"{problem}: {error!r}") from error
        self.seen.append((intent, answer))
        return answer

    def expect_unlocked(self):
        """Another process can write while this one does nothing."""
        answer = self.witness.send(self.location, intent := self.grant("witness"), stay=True)
        expect(answer["outcome"] == "applied", "another process is locked out:", answer)
        self.seen.append((intent, answer))

    def statuses(self):
        answer = self.witness.send(self.location, ("leases", {}), stay=True)
        expect("error" not in answer, "another process is locked out:", answer)
        return answer["statuses"]

    def bystanders(self, book):
        """Half of the time, starts calls in two other threads. Returns their futures.

        Not always, because their calls could free a lock that would otherwise stay taken.
        """

        def work(intents):
            for intent in intents:
                self.send(book, intent, "another thread's call failed")

        threads = self.rng.choice((0, 2))
        self.counts["calls by other threads"] += 2 * threads
        return [self.pool.submit(work, [self.grant("a"), self.grant("b")]) for _ in range(threads)]

    def expect_no_more_than(self, before):
        """`before` is from `resources`."""
        self.begin("counting descriptors and threads, with every book closed")
        settled = soon(lambda: resources() <= before)
        expect(settled, "resources grew:", dict(resources() - before), open_files())

    def judge(self):
        """Compare all that was seen with the journal, and let the witness leave the book."""
        self.begin(f"judging {self.location}")
        self.witness.send(self.location, ("inspect", {"task": "any"}))
        with self.open() as book:
            self.counts["events"] += judge(book, lambda: read(self.location), self.seen)
        shutil.rmtree(self.home, ignore_errors=True)


def resources():
    gc.collect()
    return Counter(descriptors=len(os.listdir("/dev/fd")), threads=len(sys._current_frames()))


def open_files():
    return sorted(str(path.resolve()) for path in Path("/dev/fd").iterdir())


def soon(truth):
    """Whether it comes true within a limit that is generous even on a busy machine."""
    with suppress(TimeoutError):
        return until(truth, "", TIMEOUT)
    return False
