"""Archiving a real SQLite or PostgreSQL book, with a fault at each of its I/O calls in turn.

Those are its statements, its round trips and its calls on files. The process is killed before one,
or the call fails, or it takes effect and then fails. The verdict is that of `archiving.py`.
"""

import errno
import os
import signal
import sqlite3
import sys
import tempfile
from collections import Counter
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from unittest.mock import patch

import leasebook
from leasebook.journal import locate, sql
from leasebook.replay.archives import Archive

from . import reader
from .archiving import Workload, in_small_pieces
from .checker import check
from .records import Violation, expect

FAULTS = ("kills", "errors", "lost answers")
_STATEMENT = "execute"
_BUILT_IN = {_STATEMENT, "pread", "pwrite", "fsync", "replace", "unlink", "mkdir", "listdir"}
# These reach the system in ways that a profiler doesn't see.
_WRAPPERS = {"Disk._open", "Wire._exchange"}
_JOURNAL = os.path.dirname(leasebook.journal.__file__)


def _failure(call):
    if call != _STATEMENT:
        return OSError(errno.EIO, "injected")
    error = sqlite3.OperationalError("injected")
    error.sqlite_errorname = "SQLITE_IOERR"
    return error


@contextmanager
def _striking(fault, at):
    """Yields a list, which gains the call once that is reached."""
    events = ("return", "c_return") if fault == "lost answers" else ("call", "c_call")
    calls, struck = count(1), []

    def on_event(frame, event, function):
        if event in events and frame.f_code.co_filename.startswith(_JOURNAL):
            built_in = event.startswith("c_")
            call = function.__name__ if built_in else frame.f_code.co_qualname
            if call in (_BUILT_IN if built_in else _WRAPPERS) and next(calls) == at:
                if fault == "kills":
                    os.kill(os.getpid(), signal.SIGKILL)
                struck.append(call)
                raise _failure(call)

    sys.setprofile(on_event)
    try:
        yield struck
    finally:
        sys.setprofile(None)


class _Scene(Workload):
    def __init__(self, seed, location, directory):
        super().__init__(seed)
        self.location, self.to = location, os.path.join(directory, "archive")
        self.read = partial(reader.read, location, self.to)
        self.worker = leasebook.open(location, create=True, clock=self.clock)
        self.work(self.worker, 25)
        if seed % 2:  # so that the run under test starts from a snapshot
            self.archive()
        self.work(self.worker, 15)

    def archive(self):
        return self.run_archiver(locate(self.location), Archive([self.to]))

    def _killed(self, at):
        if not (child := os.fork()):
            try:
                with _striking("kills", at):
                    self.archive()
            finally:
                os._exit(sys.exception() is not None)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        expect(status in (0, -signal.SIGKILL), "archiving failed")
        return status != 0

    def _failed(self, fault, at):
        with _striking(fault, at) as struck:
            try:
                self.archive()
            except leasebook.StoreError as error:
                excused = struck and error.code in ("store_unavailable", "outcome_unknown")
                expect(excused, "archiving failed:", error)
        return bool(struck)

    def trial(self, fault, at):
        """Returns whether the run had that many calls."""
        if not (self._killed(at) if fault == "kills" else self._failed(fault, at)):
            return False
        self.work(self.worker, 2)
        check(self.read()[0], self.seen)
        cut = self.archive().cut
        with closing(locate(self.location).open()) as journal:
            left = journal.first_between(-cut, cut)
            expect(not left, "a second run left rows behind:", cut, left)
            if at % 2:
                self.worker.close()
                with journal.blobs.writing():
                    journal.blobs.remove(journal.blobs.names())
                self.worker = leasebook.open(self.location, clock=self.clock)
        self.worker.inspect("any")  # so that it knows the head
        self.judge_finished(self.worker, cut, self.read)
        return True


def _trial(server, seed, fault, at):
    with tempfile.TemporaryDirectory() as directory:
        name = os.path.basename(directory)
        location = f"{server}?book={name}" if server else f"sqlite://{directory}/book"
        scene = _Scene(seed, location, directory)
        try:
            return scene.trial(fault, at)
        except (Violation, leasebook.Error) as error:
            raise Violation(f"seed {seed}, {fault} at call {at}: {error}") from error
        finally:
            scene.worker.close()


def sweep(server, seed, step=1, faults=FAULTS):
    """On the PostgreSQL server at that URL, or with None on SQLite."""
    counts = Counter()
    with (
        in_small_pieces(),
        patch.object(sql, "_EVENTS_A_DELETION", 16),
        patch.object(sql, "_PAGES_A_COMMIT", 1),
    ):
        for fault in faults:
            while _trial(server, seed, fault, 1 + seed % step + counts[fault] * step):
                counts[fault] += 1
    return counts
