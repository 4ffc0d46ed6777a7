"""The one commit path: callers queue jobs, and whichever thread gets the mutex serves them all.

    validate | lock, catch up, read the clock, decide, append | unlock, durable | reply

A signal handler can run between any two instructions of that. If it raises, all that was in memory
is dropped, and the next turn finds out from the store what became of the jobs. If it calls the
book, the store's connections are severed, a standby engine serves it, and the turn starts again.
"""

import threading
import time
from _thread import start_new_thread
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count, filterfalse, repeat, starmap
from operator import attrgetter
from typing import Any

from leasebook.journal import Journal, Position, Store, StoreError
from leasebook.journal.base import (
    Beats,
    Closed,
    Stale,
    busy,
    damaged,
    outcome_unknown,
    raise_if_interrupt,
    unavailable,
)
from leasebook.lifecycle import Event, Refused, limits
from leasebook.lifecycle.refusals import invalid
from leasebook.lifecycle.state.events import numbered
from leasebook.replay.fold import FLUSH_EVENTS, Fold, Seed
from leasebook.replay.index.parts import IndexDamaged
from leasebook.replay.records.codec import decode, encoder

from . import forking
from .jobs import Job
from .turns import Oversized, Turn

Clock = Callable[[], float]

_RESTARTS = 20  # of one turn, for a damaged index or replaced files
_STANDBYS = 3  # handlers that interrupt handlers
_FAR_EVENTS = 20_000  # a catch-up that is too long for an urgent job
_URGENT_LOOK_SECONDS = 0.02
_DONE = attrgetter("done")

# Those whose mutex is taken, or whose last turn was cut short.
_IN_TURN: set[Engine] = set()


class Behind(StoreError):
    """The answer to an urgent job while the index is being rebuilt."""


def _is_far_behind(fold: Fold) -> bool:
    return bool(fold.state.unloaded) or fold.journal.latest() - fold.state.seq > _FAR_EVENTS


class Engine:
    _fold: Fold | None = None
    _seed: Seed | None = None
    _overtaken = False  # by an archiving, since `_seen`
    progress: Callable[[int, int], object] | None = None  # of a long catch-up: events, of how many

    def __init__(
        self, store: Store, clock: Clock, timeout: float, flush_events: int = FLUSH_EVENTS
    ) -> None:
        self.store, self.clock, self.timeout = store, clock, timeout
        self.counts: Counter[str] = Counter()
        self.closed = False
        self.restores = 0  # how often the history that this handle knew was replaced
        self._flush_events = flush_events
        self._encode = encoder()
        self._mutex: Any = threading.RLock()  # never taken twice, but it knows its owner
        self._waiting: deque[Job] = deque()
        self._taken: list[Job] = []
        self._severed = False
        self._standby: Engine | None = None
        self._depth = 0
        self._seen: Position | None = None
        self._book_id, self._floor = b"", 0  # as of `_seen`
        forking.track(self)

    def close(self) -> None:
        self.closed = True
        if self._standby:
            self._standby.close()
        if not self._interrupts_a_turn():
            self._exclusively(self._close, -1)

    def _close(self, _: None) -> None:
        with suppress(StoreError):  # only a checkpoint is lost
            if self._fold and self._fold.journal.head == self._seen and not self._severed:
                self._maintain(closing=True)
        self._drop()

    def __del__(self) -> None:
        if self._fold:
            self._drop()

    def run(self, jobs: Sequence[Job]) -> None:
        """Give each job its answer or its error."""
        if (_IN_TURN or self._mutex._is_owned()) and self._interrupts_a_turn():
            self._run_on_standby(jobs)
            return
        try:
            self._waiting.extend(jobs)
            for job in jobs:
                while not job.done:
                    if not (
                        self._serve_urgent(job)
                        if job.urgent
                        else self._exclusively(self._serve, self.timeout, job)
                    ):
                        self._withdraw(jobs)
        except BaseException:
            for job in jobs:
                job.done = True  # so that no later turn takes it up
            raise

    def _serve_urgent(self, job: Job) -> bool:
        """Whoever has the mutex may give the job its `Behind` long before letting go of that."""
        deadline = time.monotonic() + self.timeout
        while not (job.done or self._exclusively(self._serve, _URGENT_LOOK_SECONDS, job)):
            if time.monotonic() > deadline:
                return False
        return True

    def call(self, job: Job) -> None:
        self.run((job,))
        if job.error:
            raise job.error

    @property
    def head(self) -> int:
        """The last durable event that this handle has seen."""
        return self._seen.seq if self._seen else 0

    def latest(self) -> tuple[int, Journal]:
        """The durable head without a transaction, and the handle on which to wait for more."""
        found = []

        def look(_: None) -> None:
            journal = self._current().journal
            found.append((journal.latest(), journal))

        self._exclusively(look, -1)
        return found[0]

    @property
    def _asking(self) -> Fold:
        """The fold whose state a question is being asked of."""
        if self._standby and self._standby._mutex._is_owned():
            return self._standby._asking
        assert self._fold
        return self._fold

    @property
    def beats(self) -> Beats:
        """For use in a question."""
        return self._asking.journal.beats

    def events(self, after: int, until: int) -> list[Event]:
        """For use in a question: the next stored events."""
        if after >= until:
            return []
        records = self._asking.records(after + 1, min(until - after, limits.PAGE))
        events = map(decode, records, count(after + 1))
        return [numbered(self._asking.state, event) for event in events]

    def _exclusively(
        self, action: Callable[[Any], None], timeout: float, needed_by: Job | None = None
    ) -> bool:
        """Run `action` under the mutex. No exception, at any instruction, leaves a lock taken."""
        try:
            return self._locked(action, timeout, needed_by)
        except BaseException:
            try:
                self._recover()
            except BaseException:  # another signal; they reach no thread but the main one
                start_new_thread(self._recover, ())
                raise
            raise

    def _locked(self, action: Callable[[Any], None], timeout: float, needed_by: Job | None) -> bool:
        mutex = self._mutex
        try:
            if not (mutex.acquire(False) or mutex.acquire(True, timeout)):
                return False
            if self in _IN_TURN:
                self._abort()
            if not (needed_by and needed_by.done):
                _IN_TURN.add(self)
                action(needed_by)
                _IN_TURN.discard(self)
            return True
        except BaseException:
            if mutex._is_owned() and self in _IN_TURN:
                self._abort()  # by this thread, which may have left a store's own mutex taken
            raise
        finally:
            try:  # noqa: SIM105 - a signal could land in `suppress`, before the release
                mutex.release()
            except RuntimeError:
                pass

    def _recover(self) -> None:
        """Free the store's locks, unless another thread has the mutex and does so."""
        mutex = self._mutex
        try:
            if (mutex._is_owned() or mutex.acquire(False)) and self in _IN_TURN:
                self._abort()
        finally:
            try:  # noqa: SIM105
                mutex.release()
            except RuntimeError:
                pass

    def _abort(self) -> None:
        """After a turn that was cut short, when neither fold nor journal can be trusted."""
        self._fold, self._severed = None, False
        self.store.disconnect_all()
        _IN_TURN.discard(self)

    def _drop(self) -> None:
        """Forget all that is in memory. The next call starts again from the store."""
        fold, self._fold = self._fold, None
        severed, self._severed = self._severed, False
        if fold and not severed:
            fold.journal.close()
        self.store.disconnect_all()

    def _interrupts_a_turn(self) -> bool:
        """Whether this thread is in a turn of this engine. Frees the locks of any that it is in.

        Another engine may have the same book open, and this one would wait for it for ever.
        """
        for engine in {self, *_IN_TURN}:
            if engine._mutex._is_owned():
                engine._severed = True
                engine.store.sever()
        return bool(self._mutex._is_owned())

    def before_fork(self, locked: list[Any]) -> None:
        """Finish any commit, and close the store. The mutex stays taken, and is put in `locked`."""
        if not self._interrupts_a_turn():
            locked.append(self._mutex)
            self._mutex.acquire()
            (self._abort if self in _IN_TURN else self._drop)()

    def in_child(self) -> None:
        self._mutex, self._severed = threading.RLock(), True
        self._waiting.clear()
        self._taken.clear()
        self.store.sever()  # it was made, or a signal came, while the others were being closed

    def _run_on_standby(self, jobs: Sequence[Job]) -> None:
        if self.closed or self._depth >= _STANDBYS:
            nested = StoreError("book_busy", "too many signal handlers are calling it at once")
            self._fail(jobs, Closed(self.store.location) if self.closed else nested)
            return
        self._standby = self._standby or self.twin()
        self._standby.run(jobs)

    def twin(self, seed: Seed | None = None) -> Engine:
        """Another engine on this book, which knows what this one has seen, or else just `seed`."""
        twin = type(self)(self.store.twin(), self.clock, self.timeout, self._flush_events)
        twin.counts, twin._depth, twin._seed = self.counts, self._depth + 1, seed
        twin._seen, twin._book_id, twin._floor = self._seen, self._book_id, self._floor
        return twin

    def _withdraw(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            with suppress(ValueError):  # another thread is committing it
                self._waiting.remove(job)
                self._fail([job], busy(self.store.location, self.timeout))

    def _fail(self, jobs: Sequence[Job], error: StoreError | Refused) -> None:
        self.counts[f"error.{error.code}"] += 1
        for job in jobs:
            if not job.done:
                job.error = error
                if job.sent and error.code in ("store_unavailable", "book_busy"):
                    job.error = outcome_unknown(self.store.location, error.__cause__ or error.code)
                job.done = True

    def _serve(self, needed_by: Job) -> None:
        """Take turns until that job is done. Any others that are left have callers of their own."""
        waiting = self._waiting
        restarts, severed_at = 0, None
        while not needed_by.done:
            alone = len(waiting) == 1 and waiting[0] is needed_by and not self._taken
            jobs = [needed_by] if alone else self._take_all()
            try:
                if not self._transact(jobs) and (restarts := restarts + 1) > _RESTARTS:
                    raise unavailable(self.store.location, "its index keeps failing")
            except Oversized:
                self._drop()
            except (StoreError, Refused) as error:
                raise_if_interrupt(error.__cause__)
                if self._severed:
                    severed_at = severed_at or time.monotonic()
                    if time.monotonic() - severed_at > self.timeout:
                        self._fail(jobs, busy(self.store.location, self.timeout))
                elif not self._is_stale(error) or (restarts := restarts + 1) > _RESTARTS:
                    self._fail(jobs, error)
                self._drop()
        if self._taken:
            self._taken[:] = filterfalse(_DONE, self._taken)
        elif waiting and waiting[0] is needed_by:
            waiting.popleft()
        try:
            self._maintain()
        except StoreError:
            self._drop()  # these jobs are done; the next will meet the trouble if it lasts

    def _is_stale(self, error: StoreError | Refused) -> bool:
        if self._fold and isinstance(error, StoreError):
            with suppress(StoreError):
                error = self._fold.explained(error)
        return isinstance(error, Stale)

    def prune(self, cut: int, clean: set[str]) -> bool:
        """As `Fold.prune`, straight after a turn."""
        done: list[bool] = []
        self._exclusively(lambda _: done.append(self._current().prune(cut, clean)), -1)
        return done[0]

    def _take_all(self) -> list[Job]:
        waiting, taken = self._waiting, self._taken
        try:  # noqa: SIM105 - moved in one step, so that no exception can lose another's job
            taken.extend(starmap(waiting.popleft, repeat((), len(waiting))))
        except IndexError:
            pass  # its caller withdrew it just now
        taken[:] = jobs = [*filterfalse(_DONE, taken)]
        return jobs

    def _maintain(self, closing: bool = False) -> None:
        if self._fold and not self._severed:
            self._fold.maintain(closing)

    def _step_taken(self, fold: Fold) -> None:
        """Of a long catch-up."""
        if not self._severed:
            fold.maintain()
        if self.progress:
            self.progress(fold.state.seq, fold.journal.latest())

    def _transact(self, jobs: list[Job]) -> bool:
        """Take one turn, or one step of a long catch-up. False if the index let it down."""
        fold = self._current()
        journal = fold.journal
        try:
            if not fold.begin(jobs[0].subject if len(jobs) == 1 else None):
                urgent = [job for job in jobs if job.urgent]
                if urgent and not self._seed and _is_far_behind(fold):
                    for job in urgent:
                        job.error, job.done = Behind("book_busy", "it is catching up"), True
                self._step_taken(fold)
                return True
            turn = Turn(fold, fold.state.now(journal.now_us or self._wall_us()), self._encode)
            turn.decide(jobs)
            if turn.append(self._is_severed):
                turn.confirm(self.counts)
                if self._severed:  # what it read may have been changed since, without its lock
                    raise Stale(self.store.location, "a signal handler took its turn")
                self._note_seen(fold)
                turn.answer()
        except IndexDamaged:
            journal.abort()
            fold.recover()
            self.counts["index_reloads"] += 1
            return False
        return True

    def _note_seen(self, fold: Fold) -> None:
        if self._overtaken:
            restored = fold.state.floor != self._floor
            # One statement, so that an interrupt can't have a restore counted twice.
            self.restores, self._overtaken = self.restores + restored, False
        self._book_id, self._floor = fold.journal.book_id, fold.state.floor
        self._seen = fold.journal.head

    def _is_severed(self) -> bool:
        return self._severed

    def _current(self) -> Fold:
        if self._severed or self.closed:
            self._drop()
            if self.closed:
                raise Closed(self.store.location)
        if self._fold is None:
            journal = self._open()
            seen, same = self._seen, self._book_id == journal.book_id
            continued = seen is None or (same and journal.seek(seen))
            fold = Fold(journal, self._flush_events, self._seed)
            if not continued:
                self._expect_restored(fold)
            self._fold = fold
        return self._fold

    def _open(self) -> Journal:
        return self.store.open()

    def _catch_up(self, fold: Fold) -> None:
        while not fold.begin():
            fold.maintain()
        fold.journal.abort()

    def _expect_restored(self, fold: Fold) -> None:
        """A book may lack what this handle saw durable only if a restore has accounted for that."""
        location = self.store.location
        if fold.journal.book_id != self._book_id:
            raise damaged(location, "it is another book than this handle opened", self.head)
        if self.head < fold.journal.cut():  # it can't be looked for, so the floor has to tell
            self._overtaken = True
            return
        for _ in range(_RESTARTS):
            try:
                self._catch_up(fold)
                break
            except IndexDamaged:
                fold.journal.abort()
                fold.recover()
        if fold.state.seal:
            raise unavailable(location, "a backup has been put in its place, and is not active yet")
        if fold.state.floor <= self._floor:
            problem = f"it no longer has event {self.head}, which this handle saw durable"
            raise damaged(location, problem, self.head)
        self.restores += 1

    def _wall_us(self) -> int:
        seconds = self.clock()
        if not 0 <= seconds * 1e6 < limits.CLOCK_US:
            raise invalid("clock", f"returned {seconds!r}, which is not epoch seconds")
        return round(seconds * 1e6)
