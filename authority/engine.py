"""The one commit path.

    validate | lock, catch up, read the clock, decide, append | unlock, durable | reply

Callers queue jobs, and whichever thread gets the mutex commits all that are waiting.
"""

import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

from .journal import Journal, Position, Store, StoreError
from .journal.base import busy, damaged, outcome_unknown, unavailable
from .lifecycle import RULES_VERSION, Refused, State, decide, limits, views
from .lifecycle.commands import ClockStep, Command, Upgrade
from .lifecycle.refusals import Unobserved, invalid
from .lifecycle.state import Event, Now
from .replay.codec import decode, encoder
from .replay.fold import FLUSH_EVENTS, Fold
from .replay.parts import IndexDamaged

Clock = Callable[[], float]
Question = Callable[[State, Now], Any]

# A backup may be looked at, but grants nothing. A book that has moved would only mislead.
BACKUP = ("backup",)
ANY_SEAL = ("backup", "moving", "moved")

_GROUP_BYTES = 8 << 20


class Job:
    """Intents to commit together, and a question to answer from the durable state after them."""

    __slots__ = (
        "answer",
        "commands",
        "decided",
        "despite",
        "done",
        "error",
        "now",
        "question",
        "replies",
        "seq",
    )

    def __init__(
        self,
        commands: Sequence[Command] = (),
        question: Question | None = None,
        despite: tuple[str, ...] = (),
    ) -> None:
        self.commands = commands
        self.question = question
        self.despite = despite  # the seals that don't stop it
        # Kept once it is appended, so that trouble with the index can't get it decided twice.
        self.decided: list[Any] | None = None
        self.replies: list[Any] = []  # for each command, a reply or an exception
        self.answer: Any = None
        self.error: Exception | None = None
        self.done = False

    # Once it is done without an error: the head and the time that its answers are true of.
    seq: int
    now: Now

    def again(self) -> "Job":
        self.done, self.error, self.decided = False, None, None
        return self


class _Oversized(Exception):
    pass


class Engine:
    def __init__(
        self, store: Store, clock: Clock, timeout: float, flush_events: int = FLUSH_EVENTS
    ) -> None:
        self.store, self.clock, self.timeout = store, clock, timeout
        self.counts: Counter[str] = Counter()
        self.closed = False
        self._flush_events = flush_events
        self._encode = encoder()
        self._mutex = threading.Lock()
        self._waiting: deque[Job] = deque()
        self._fold: Fold | None = None
        self._seen: Position | None = None
        with _FORKING:
            _ENGINES.add(self)

    def close(self) -> None:
        with self._mutex:
            self.closed = True
            try:
                if self._fold and self._fold.journal.head == self._seen:
                    self._fold.maintain(closing=True)
            except StoreError:
                pass  # only a checkpoint is lost
            finally:
                self._drop()

    def __del__(self) -> None:
        self._drop()

    def run(self, jobs: Sequence[Job]) -> None:
        """Give each job its answer or its error."""
        self._waiting.extend(jobs)
        try:
            for job in jobs:
                while not job.done:
                    if self._mutex.acquire(False) or self._mutex.acquire(timeout=self.timeout):
                        try:
                            if not job.done:
                                self._serve()
                        finally:
                            self._mutex.release()
                    else:
                        self._withdraw(jobs, busy(self.store.location, self.timeout))
        except BaseException:
            self._withdraw(jobs, unavailable(self.store.location, "the call was interrupted"))
            raise

    def call(self, job: Job) -> None:
        self.run((job,))
        if job.error:
            raise job.error

    @property
    def head(self) -> int:
        """The last durable event that this handle has seen."""
        return self._seen.seq if self._seen else 0

    def _withdraw(self, jobs: Sequence[Job], error: StoreError) -> None:
        for job in jobs:
            try:
                self._waiting.remove(job)
            except ValueError:
                continue  # another thread is committing it
            job.error, job.done = error, True

    def latest(self) -> tuple[int, Journal]:
        """The durable head without a transaction, and the handle on which to wait for more."""
        with self._mutex:
            try:
                journal = (self._fold or self._open()).journal
                return journal.latest(), journal
            except StoreError:
                self._drop()
                raise

    def events(self, after: int, until: int) -> list[Event]:
        """For use in a question: the next stored events."""
        if after >= until or self._fold is None:
            return []
        records = self._fold.journal.read(after + 1, min(until - after, limits.PAGE))
        return [decode(record, seq) for seq, record in enumerate(records, after + 1)]

    def _open(self) -> Fold:
        if self.closed:
            raise unavailable(self.store.location, "this Book was closed")
        journal = self.store.open()
        try:
            if self._seen and not journal.seek(self._seen):
                problem = f"it no longer has event {self._seen.seq}, which this handle saw durable"
                raise damaged(self.store.location, problem, self._seen.seq)
            self._fold = Fold(journal, self._flush_events)
        except BaseException:
            journal.close()
            raise
        return self._fold

    def _drop(self) -> None:
        """Forget all that is in memory. The next call starts again from the store."""
        fold, self._fold = self._fold, None
        if fold:
            fold.journal.close()
        self.store.disconnect_all()

    def _serve(self) -> None:
        jobs: list[Job] = []
        try:
            try:
                while self._waiting:
                    jobs.append(self._waiting.popleft())
            except IndexError:
                pass  # its caller withdrew it just now
            self._commit(jobs)
        except BaseException as error:
            self._drop()
            shared = error
            if not isinstance(shared, (StoreError, Refused)):
                shared = outcome_unknown(self.store.location, repr(error))
            self.counts[f"error.{shared.code}"] += 1
            for job in jobs:
                if not job.done:
                    job.error, job.done = shared, True
                    if job.decided and shared.code in ("store_unavailable", "book_busy"):
                        job.error = outcome_unknown(
                            self.store.location, shared.__cause__ or shared.code
                        )
            if shared is not error:
                raise

    def _commit(self, jobs: list[Job]) -> None:
        repairs = 0
        while jobs:
            fold = self._fold or self._open()
            try:
                self._transact(fold, jobs)
            except _Oversized:
                self._drop()
            except IndexDamaged as error:
                fold.journal.abort()
                fold.recover()
                self.counts["index_reloads"] += 1
                if (repairs := repairs + 1) > 20:
                    raise unavailable(self.store.location, "its index keeps failing") from error
            if len(jobs) == 1 and jobs[0].done:
                break
            jobs = [job for job in jobs if not job.done]
        try:
            if self._fold:
                self._fold.maintain()
        except StoreError:
            self._drop()  # these jobs are done; the next will meet the trouble if it lasts

    def _transact(self, fold: Fold, jobs: list[Job]) -> None:
        fold.begin()
        journal, state = fold.journal, fold.state
        now = state.now(journal.now_us or self._wall_us())
        if tentative := journal.tentative:
            fold.stage()
        records: list[bytes] = []
        taken: list[tuple[Job, list[Any]]] = []
        size = 0
        for job in jobs:
            decided: list[Any] = []
            taken.append((job, decided))
            job.error = None
            if job.decided is None:
                if state.seal and state.seal not in job.despite:
                    job.error = self._sealed(state)
                elif (size := size + self._decide(fold, job, now, records, decided)) > _GROUP_BYTES:
                    break
        appended = journal.append(records)
        if tentative:
            fold.settle(appended)
        if appended:
            self._answer(fold, taken, now, len(records))

    def _decide(
        self, fold: Fold, job: Job, now: Now, records: list[bytes], decided: list[Any]
    ) -> int:
        """Add the job's new records and an outcome for each command. Returns their bytes."""
        state, commands, size = fold.state, job.commands, 0
        if stepped := now.skew_us != state.skew_us and not state.seal and bool(commands):
            commands = [ClockStep(), *commands]
        for command in commands:
            try:
                event = decide(state, command, now)
                older = state.rules < RULES_VERSION or (not state.seq and fold.journal.format < 2)
                if older and event.seq > state.seq:
                    padding = bytes(fold.journal.padding())
                    first = decide(state, Upgrade(padding), Now(now.book_us, state.skew_us))
                    records.append(self._encode(first))
                    fold.apply(first, records[-1])
                    event = decide(state, command, now)
            except (Refused, Unobserved) as refusal:
                decided.append(refusal.with_traceback(None))
                continue
            if not (replayed := event.seq <= state.seq):
                record = self._encode(event)
                records.append(record)
                fold.apply(event, record)
                if (size := size + len(record)) > limits.BATCH_BYTES:
                    job.error, job.done = invalid("intents", "take more than 64 MiB"), True
                    raise _Oversized
            decided.append((event, replayed))
        if stepped:
            del decided[0]
        return size

    def _answer(
        self, fold: Fold, taken: list[tuple[Job, list[Any]]], now: Now, written: int
    ) -> None:
        """Runs after the unlock. Replies are made while the disk works, and given out after."""
        journal, state = fold.journal, fold.state
        if written:
            self.counts["commits"] += 1
            self.counts["events"] += written
        for job, decided in taken:
            job.seq, job.now = state.seq, now
            if job.decided is None and not job.error:
                job.decided = decided
        try:
            for job, _ in taken:
                job.replies = [self._reply(state, found, now) for found in job.decided or ()]
        finally:
            journal.confirm()
            self._seen = journal.head
        for job, _ in taken:
            if job.question and not job.error:
                try:
                    job.answer = job.question(state, now)
                except Refused as refusal:
                    job.error = refusal
            job.done = True

    def _reply(self, state: State, outcome: Any, now: Now) -> Any:
        if type(outcome) is tuple:
            event, replayed = outcome
            if replayed:
                self.counts["replays"] += 1
            try:
                return views.reply(state, event, replayed, now)
            except Refused as refusal:
                outcome = refusal
        if isinstance(outcome, Refused):
            self.counts[f"refused.{outcome.code}"] += 1
        return outcome

    def _wall_us(self) -> int:
        seconds = self.clock()
        if not 0 <= seconds * 1e6 < limits.CLOCK_US:
            raise invalid("clock", f"returned {seconds!r}, which is not epoch seconds")
        return round(seconds * 1e6)

    def _sealed(self, state: State) -> StoreError:
        cause = {
            "backup": "is a backup, and grants nothing until `leasebook restore` activates it",
            "moving": f"is being moved to {state.moved_to}; if that stopped, run the move again",
        }.get(state.seal or "", f"has moved to {state.moved_to}; open it there")
        location = self.store.location
        return StoreError("book_sealed", f"{location} {cause}", moved_to=state.moved_to)


# A child must inherit no open store: a copied descriptor keeps its parent's lock alive after the
# parent dies, and a copied database connection corrupts the session. So every engine finishes
# its commit and closes before a fork, and both sides open again when they next need to.
_ENGINES: "weakref.WeakSet[Engine]" = weakref.WeakSet()
_FORKING = threading.Lock()
_PARKED: list[Engine] = []


def _before_fork() -> None:
    _FORKING.acquire()
    for engine in list(_ENGINES):
        engine._mutex.acquire()
        _PARKED.append(engine)
        engine._drop()


def _after_fork(in_child: bool) -> None:
    while _PARKED:
        engine = _PARKED.pop()
        if in_child:
            engine._waiting.clear()
            engine._mutex = threading.Lock()
        else:
            engine._mutex.release()
    _FORKING.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(False),
        after_in_child=lambda: _after_fork(True),
    )
