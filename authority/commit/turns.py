"""One turn at the store: decide some jobs, append, and answer once that is durable."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from leasebook.journal import FORMAT_VERSION, StoreError
from leasebook.journal.base import Passing
from leasebook.lifecycle import RULES_VERSION, Event, Now, Refused, State, decide, limits, replies
from leasebook.lifecycle.operations.custody import ClockStep, Upgrade
from leasebook.lifecycle.operations.intents import Intent, Unobserved
from leasebook.lifecycle.operations.leases import Acquire, Claim
from leasebook.lifecycle.operations.line import Skip
from leasebook.lifecycle.refusals import invalid
from leasebook.lifecycle.rules import first_sent
from leasebook.lifecycle.state.events import numbered
from leasebook.lifecycle.state.handoffs import Blocked
from leasebook.lifecycle.state.indexes import FOREVER
from leasebook.lifecycle.state.leases import LEASES
from leasebook.replay.fold import Fold, Savepoint, Seed
from leasebook.replay.records.codec import TIME_BYTES, is_ordinary, spelling

from . import presence
from .jobs import Job

_GROUP_BYTES = 8 << 20


class Oversized(Exception):
    """A job was refused after some of it had been folded, so the fold is of no more use."""


def _sealed(location: str, found: State) -> StoreError:
    cause = {
        "backup": "is a backup, and grants nothing until `leasebook restore` activates it",
        "moving": f"is being moved to {found.moved_to}; if that stopped, run the move again",
    }.get(found.seal or "", f"has moved to {found.moved_to}; open it there")
    moved_to = None if found.seal == "backup" else found.moved_to
    return StoreError("book_sealed", f"{location} {cause}", moved_to=moved_to)


def _is_confined(event: Event | None) -> bool:
    return bool(event and event.changed and event.intent.is_confined(event.rows))


class Turn:
    """Made once the fold has caught up. Its phases are the public methods, in order."""

    _size = 0
    _tentative: Savepoint | None = None
    # A lone intent's. It is folded while the disk works, and after any commits that it passes.
    _unfolded: Event | None = None
    _present: tuple[int, ...] = ()  # the last events of the waiters that have tried

    def __init__(self, fold: Fold, now: Now, encode: Callable[[Event], bytes]) -> None:
        self._fold, self._now, self._encode = fold, now, encode
        self._jobs: list[Job] = []
        self._records: list[bytes] = []
        self._last_stored = fold.state.seq

    def decide(self, jobs: list[Job]) -> None:
        """Decide as many of `jobs` as one commit should hold."""
        fold = self._fold
        for job in jobs:  # first, because deciding adds events that are not in the book yet
            if job.sent and not self._is_stored(job, *job.sent):
                job.sent = None
        for job in jobs:
            self._jobs.append(job)
            job.error, state = None, fold.state
            if job.sent:
                job.decided = list(map(self._found_again, job.decided))
            elif state.seal and state.seal not in job.despite:
                job.decided, job.error = (), _sealed(fold.journal.location, state)
            elif not (intents := job.intents(state) if callable(job.intents) else job.intents):
                job.decided = ()
            elif len(intents) == len(jobs) == 1 and self._is_routine(state, intents[0]):
                self._decide_alone(job, intents[0])
            else:
                self._decide(job, intents)
                if self._size > _GROUP_BYTES:
                    break

    def _is_stored(self, job: Job, seq: int, record: bytes) -> bool:
        fold, passing, job.passing = self._fold, job.passing, False
        if not passing:
            with suppress(Refused):  # it has been archived since, and is found as a duplicate
                return seq <= fold.state.seq and fold.record(seq) == record
            return False
        event = first_sent(fold.state, intent := job.decided[0][0].intent)
        if not (event and event.seq >= seq and event.intent == intent):
            return False
        job.decided, job.sent = [(event, False)], (event.seq, fold.record(event.seq))
        return True

    def _is_routine(self, state: State, intent: Intent[Any]) -> bool:
        """Whether it makes one event: no clock step or upgrade before that, and nothing after."""
        current = self._now.skew_us == state.skew_us and state.rules == RULES_VERSION
        return current and state.seq > 0 and not intent.then

    def _found_again(self, outcome: Any) -> Any:
        """Success of an acquire means "it is yours", so one that has ended since is a duplicate."""
        state = self._fold.state
        if type(outcome) is not tuple:
            return outcome
        (event := outcome[0]).place()
        if numbered(state, event).lease and isinstance(event.intent, (Acquire, Claim)):
            lease = state[LEASES][event.lease.task]
            if not (lease and lease.held_by(event.lease.owner, event.lease.key, self._now.book_us)):
                return event, True
        return outcome

    def _decide_alone(self, job: Job, intent: Intent[Any]) -> None:
        fold = self._fold
        try:
            event = decide(fold.state, intent, self._now)
        except (Refused, Unobserved) as refusal:
            job.decided, event = [refusal.with_traceback(None)], None
        if fold.partial and not _is_confined(event):
            fold.complete()
            self._decide_alone(job, intent)
        elif not event and self._to_skip(job.decided[0]):
            self._decide(job, [intent])
        elif event and event.seq <= self._last_stored:
            job.decided = [(event, True)]
        elif event:
            self._records.append(record := self._encode(event))
            self._unfolded, job.decided, job.sent = event, [(event, False)], (event.seq, record)

    def _decide(self, job: Job, intents: Sequence[Intent[Any]]) -> None:
        fold, records = self._fold, self._records
        if fold.partial:
            fold.complete()
        if fold.journal.tentative and not self._tentative:
            self._tentative = fold.savepoint()
        if self._now.skew_us != fold.state.skew_us and not fold.state.seal:
            self._outcome(ClockStep())
        count, size, saved = len(records), self._size, job.whole and fold.savepoint()
        decided: list[Any] = []
        for intent in intents:
            try:
                decided.append(self._together(intent) if intent.then else self._outcome(intent))
            except (Refused, Unobserved) as refusal:
                decided.append(refusal.with_traceback(None))
            if self._size - size > limits.BATCH_BYTES and intent.public:
                job.error, job.done = invalid("intents", "take more than 64 MiB"), True
                self._forget_sent()
                raise Oversized
        if saved:
            fold.settle(saved, ready := Unobserved not in map(type, decided))
            if not ready:
                decided = [found if type(found) is Unobserved else None for found in decided]
                self._take_back(count, size)
        job.decided = decided
        if len(records) > count:
            job.sent = self._last_stored + len(records), records[-1]

    def _together(self, intent: Intent[Any]) -> tuple[Event, bool]:
        """Decide an intent and those that follow from it: all of them, or none."""
        count, size, saved = len(self._records), self._size, self._fold.savepoint()
        failures: dict[int, Refused | Unobserved] = {}
        for at, one in enumerate((intent, *intent.then)):
            try:
                found = self._outcome(one)
            except (Refused, Unobserved) as failure:
                # A follow-up that was sent before is no failure, wherever its receipt is now.
                if not (at and isinstance(failure, Refused) and failure.code == "receipt_archived"):
                    failures[at] = failure
            if not at and (failures or (outcome := found)[1]):
                break
            if self._size - size > limits.BATCH_BYTES:
                failures = {0: invalid("then", "takes more than 64 MiB")}
                break
        self._fold.settle(saved, not failures)
        if not failures:
            return outcome
        self._take_back(count, size)
        looks = {at - 1: one.look for at, one in failures.items() if at and type(one) is Unobserved}
        if not looks:
            raise failures[min(failures)]
        raise Unobserved(
            lambda observer: intent.but(
                then=tuple(
                    looks[n](observer) if n in looks else one for n, one in enumerate(intent.then)
                )
            )
        )

    def _take_back(self, count: int, size: int) -> None:
        del self._records[count:]
        self._size = size

    def _to_skip(self, refusal: Exception) -> list[Skip]:
        fold = self._fold
        found = presence.to_skip(fold.journal.beats, fold.state, refusal, self._now.book_us)
        return [Skip(owner=place.owner, place=place.name) for place in found]

    def _outcome(self, intent: Intent[Any]) -> tuple[Event, bool]:
        fold, state = self._fold, self._fold.state
        fold.journal.keep_turn()
        try:
            event = decide(state, intent, self._now)
        except Refused as refusal:
            if not (skips := self._to_skip(refusal)):
                raise
            for skip in skips:
                self._outcome(skip)
            return self._outcome(intent)
        if event.seq <= state.seq:
            return event, True
        if state.rules < RULES_VERSION or not (state.seq or fold.journal.format == FORMAT_VERSION):
            upgrade = Upgrade(fold.journal.padding())
            self._add(decide(state, upgrade, Now(self._now.book_us, state.skew_us)))
            event.seq += 1  # a decision doesn't depend on its place
        self._add(event)
        return event, False

    def _add(self, event: Event) -> None:
        self._records.append(record := self._encode(event))
        self._size += len(record)
        self._fold.apply(event, record)

    def _forget_sent(self) -> None:
        """Nothing of this turn is in the book."""
        for job in self._jobs:
            if job.sent and job.sent[0] > self._last_stored:
                job.sent, job.passing = None, False

    def append(self, severed: Callable[[], bool]) -> bool:
        """Write and unlock. False if another writer came first, and all must be decided again."""
        journal = self._fold.journal
        try:
            if journal.now_us is None:
                appended = journal.append(self._records)
            else:
                appended = self._append_in_the_stores_time(journal.now_us)
        except StoreError as error:
            if error.code != "outcome_unknown" and not severed():
                self._forget_sent()
            raise
        if not appended:
            self._forget_sent()
        if self._tentative:
            self._fold.settle(self._tentative, appended)
        return appended

    def _append_in_the_stores_time(self, wall_us: int) -> bool:
        """A store that keeps the time can put a confined event after commits not yet seen."""
        fold, event, records = self._fold, self._unfolded, self._records
        job, (now_us, skew_us) = self._jobs[0], self._now
        passable = now_us == wall_us + skew_us and all(map(is_ordinary, records))
        if not (passable and fold.journal.tentative and job.subject and _is_confined(event)):
            return fold.journal.append(records, passable)
        assert event and event.lease
        was = fold.state[LEASES][event.lease.task]
        until_us = was.expires_us if was and was.taken(now_us) else FOREVER
        terms = Passing(spelling(job.subject), until_us - skew_us, TIME_BYTES, skew_us)
        job.passing = True
        if not (found := fold.journal.append_passing(records[0], terms)):
            return False
        *passed, records[0] = found
        fold.take(passed, job.subject)
        event.seq, event.now_us = fold.state.seq + 1, int.from_bytes(records[0][TIME_BYTES])
        self._now = Now(event.now_us, skew_us)
        job.sent, job.passing = (event.seq, records[0]), False
        return True

    def confirm(self, counts: Counter[str]) -> None:
        """Fold and make the replies while the disk works, and wait until it has finished."""
        if self._records:
            counts["commits"] += 1
            counts["events"] += len(self._records)
        try:
            if self._unfolded:
                self._fold.apply(self._unfolded, self._records[-1])
            for job in self._jobs:
                job.replies = self._replies(job.decided, counts) if job.decided else []
        finally:
            self._fold.journal.confirm()

    def _replies(self, decided: Sequence[Any], counts: Counter[str]) -> list[Any]:
        state, now, made = self._fold.state, self._now, []
        blocked: Blocked = {}
        for outcome in decided:
            if type(outcome) is tuple:
                event, replayed = outcome
                if replayed:
                    counts["replays"] += 1
                try:
                    made.append(replies.reply(state, event, replayed, now, blocked))
                    continue
                except Refused as refusal:
                    outcome = refusal
            if isinstance(outcome, Refused):
                counts[f"refused.{outcome.code}"] += 1
                if outcome.standing and outcome.standing.own:
                    self._present += (outcome.standing.own.heard_seq,)
            made.append(outcome)
        return made

    def answer(self) -> None:
        """Answer the questions, and give each job back to its caller."""
        state, now = self._fold.state, self._now
        for job in self._jobs:
            job.seq, job.now = state.seq, now
            if job.seeding:
                tasks = (found[0].lease.task for found in job.decided if type(found) is tuple)
                leases = {task: state[LEASES][task] for task in tasks}
                job.seed = Seed(self._fold.journal.head, state.totals, leases)
            if job.question and not job.error:
                try:
                    job.answer = job.question(state, now)
                except Refused as refusal:
                    job.error = refusal
            job.done = True
        if self._present:
            self._fold.journal.beats.give(self._present, now.book_us)
