"""One turn at the store: catch up, decide some jobs, append, and answer once that is durable."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from leasebook.journal import FORMAT_VERSION, StoreError
from leasebook.lifecycle import RULES_VERSION, Refused, State, decide, limits, views
from leasebook.lifecycle.commands import Acquire, Claim, ClockStep, Command, Upgrade
from leasebook.lifecycle.refusals import Unobserved, invalid
from leasebook.lifecycle.state import Event, Now
from leasebook.replay.fold import Fold

Question = Callable[[State, Now], Any]
Commands = Sequence[Command] | Callable[[State], Sequence[Command]]

# A backup may be looked at, but grants nothing. A book that has moved would only mislead.
BACKUP = ("backup",)
ANY_SEAL = ("backup", "moving", "moved")

_GROUP_BYTES = 8 << 20


class Job:
    """Intents to commit together, and a question to answer from the durable state after them.

    `commands` may be a function, which makes them from the state under the turn.
    """

    __slots__ = (
        *("commands", "question", "despite"),
        *("decided", "sent"),
        *("done", "error", "replies", "answer", "seq", "now"),
    )

    def __init__(
        self,
        commands: Commands = (),
        question: Question | None = None,
        despite: tuple[str, ...] = (),
    ) -> None:
        self.commands = commands
        self.question = question
        self.despite = despite  # the seals that don't stop it
        # Its last event and record, from before they are appended. A turn that was cut short
        # leaves them here, and the next one looks for them in the book.
        self.sent: tuple[int, bytes] | None = None
        self.error: Exception | None = None
        self.done = False

    decided: list[Any]  # for each command, a refusal, or an event and whether it is replayed
    # Once it is done without an error:
    replies: list[Any]  # for each command, a reply or an exception
    answer: Any
    seq: int  # the head and the time that those are true of
    now: Now

    def again(self) -> "Job":
        self.done, self.error = False, None
        return self


class Oversized(Exception):
    """A job was refused after some of it had been folded, so the fold is of no more use."""


def _sealed(location: str, state: State) -> StoreError:
    cause = {
        "backup": "is a backup, and grants nothing until `leasebook restore` activates it",
        "moving": f"is being moved to {state.moved_to}; if that stopped, run the move again",
    }.get(state.seal or "", f"has moved to {state.moved_to}; open it there")
    moved_to = None if state.seal == "backup" else state.moved_to
    return StoreError("book_sealed", f"{location} {cause}", moved_to=moved_to)


class Turn:
    """Made once the fold has the journal's turn. Its phases are the methods, in order."""

    __slots__ = ("_encode", "_fold", "_jobs", "_now", "_records", "_size")

    def __init__(self, fold: Fold, now: Now, encode: Callable[[Event], bytes]) -> None:
        self._fold, self._now, self._encode = fold, now, encode
        self._jobs: list[Job] = []
        self._records: list[bytes] = []
        self._size = 0

    def decide(self, jobs: list[Job]) -> None:
        """Decide as many of `jobs` as one commit should hold."""
        fold, state = self._fold, self._fold.state
        for job in jobs:  # first, because deciding adds events that are not in the book yet
            if (sent := job.sent) and (sent[0] > state.seq or fold.record(sent[0]) != sent[1]):
                job.sent = None
        if fold.journal.tentative:
            fold.stage()
        for job in jobs:
            self._jobs.append(job)
            job.error = None
            if job.sent:
                job.decided = list(map(self._found_again, job.decided))
            elif state.seal and state.seal not in job.despite:
                job.decided, job.error = [], _sealed(fold.journal.location, state)
            else:
                self._decide(job)
                if self._size > _GROUP_BYTES:
                    break

    def _found_again(self, outcome: Any) -> Any:
        """Success of an acquire means "it is yours", so one that has ended since is a duplicate."""
        if type(outcome) is tuple and isinstance((event := outcome[0]).command, (Acquire, Claim)):
            lease = self._fold.state.lease(event.lease.task)
            if not (lease and lease.key == event.lease.key and lease.live(self._now.book_us)):
                return event, True
        return outcome

    def _decide(self, job: Job) -> None:
        state, now, records = self._fold.state, self._now, self._records
        commands = job.commands(state) if callable(job.commands) else job.commands
        if now.skew_us != state.skew_us and not state.seal and commands:
            self._event(ClockStep())
        decided: list[Any] = []
        count, limit = len(records), self._size + limits.BATCH_BYTES
        for command in commands:
            try:
                decided.append(self._event(command))
            except (Refused, Unobserved) as refusal:
                decided.append(refusal.with_traceback(None))
            if self._size > limit:
                job.error, job.done = invalid("intents", "take more than 64 MiB"), True
                self._forget_sent()
                raise Oversized
        job.decided = decided
        if len(records) > count:
            job.sent = state.seq, records[-1]

    def _event(self, command: Command) -> tuple[Event, bool]:
        fold, state = self._fold, self._fold.state
        event = decide(state, command, self._now)
        if event.seq <= state.seq:
            return event, True
        if state.rules < RULES_VERSION or not (state.seq or fold.journal.format == FORMAT_VERSION):
            upgrade = Upgrade(bytes(fold.journal.padding()))
            self._add(decide(state, upgrade, Now(self._now.book_us, state.skew_us)))
            event = decide(state, command, self._now)
        self._add(event)
        return event, False

    def _add(self, event: Event) -> None:
        self._records.append(record := self._encode(event))
        self._size += len(record)
        self._fold.apply(event, record)

    def _forget_sent(self) -> None:
        """Nothing of this turn is in the book."""
        last_stored = self._fold.state.seq - len(self._records)
        for job in self._jobs:
            if job.sent and job.sent[0] > last_stored:
                job.sent = None

    def append(self, severed: Callable[[], bool]) -> bool:
        """Write and unlock. False if another writer came first, and all must be decided again."""
        journal = self._fold.journal
        tentative = journal.tentative
        try:
            appended = journal.append(self._records)
        except StoreError as error:
            if error.code != "outcome_unknown" and not severed():
                self._forget_sent()
            raise
        if not appended:
            self._forget_sent()
        if tentative:
            self._fold.settle(appended)
        return appended

    def confirm(self, counts: Counter[str]) -> None:
        """Make the replies while the disk works, and wait until it has finished."""
        if self._records:
            counts["commits"] += 1
            counts["events"] += len(self._records)
        try:
            for job in self._jobs:
                job.replies = [self._reply(outcome, counts) for outcome in job.decided]
        finally:
            self._fold.journal.confirm()

    def _reply(self, outcome: Any, counts: Counter[str]) -> Any:
        if type(outcome) is tuple:
            event, replayed = outcome
            if replayed:
                counts["replays"] += 1
            try:
                return views.reply(self._fold.state, event, replayed, self._now)
            except Refused as refusal:
                outcome = refusal
        if isinstance(outcome, Refused):
            counts[f"refused.{outcome.code}"] += 1
        return outcome

    def answer(self) -> None:
        state, now = self._fold.state, self._now
        for job in self._jobs:
            job.seq, job.now, job.answer = state.seq, now, None
            if job.question and not job.error:
                try:
                    job.answer = job.question(state, now)
                except Refused as refusal:
                    job.error = refusal
            job.done = True
