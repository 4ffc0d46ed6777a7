"""The story of one task or handoff, in plain lines. Users' text is always quoted and escaped."""

import re
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import count

from leasebook.journal.addresses import Location
from leasebook.lifecycle import Event, Now, Refused, State, queries, values
from leasebook.lifecycle.state.handoffs import HANDOFF_SEQS
from leasebook.lifecycle.state.leases import LEASES
from leasebook.lifecycle.state.places import PlaceRow
from leasebook.lifecycle.state.queues import OWN_TASK
from leasebook.lifecycle.values import moment
from leasebook.lifecycle.views import Attempt
from leasebook.replay.records.codec import decode

from . import entries
from .offline import Directories, Progress, beginning, folding, reading
from .restarting import resuming
from .tenures import KEEPING, Tenure, ends_every_lease, span

When = Callable[[datetime], str]

_QUOTED_CHARS = 200
_ENDINGS: dict[str | None, str] = {
    "aborted": "ended without a report",
    "returned": "was given back, which does not count,",
    "lapsed": "lost its lease",
    "revoked": "was revoked",
    "cancelled": "was cancelled",
    "expired": "ran past the deadline",
}
_UNSERVED = {
    "served": "it got another task of its list",
    "left": "it gave up",
    "skipped": "it fell silent, and was skipped",
}


def _in_utc(at: datetime) -> str:
    return at.isoformat(timespec="seconds").replace("+00:00", "Z")


def _tenure_line(when: When, tenure: Tenure, now_us: int) -> str:
    tenure.lapse(now_us)
    renewed = {0: "", 1: ", renewed once"}.get(
        tenure.renewals, f", renewed {tenure.renewals} times"
    )
    waited = "" if tenure.waited_us is None else f" after {span(tenure.waited_us)} in line"
    length = span(min(tenure.end_us, now_us) - tenure.start_us)
    return (
        f"{when(moment(tenure.start_us - tenure.skew_us))}  generation {tenure.generation}: "
        f"{tenure.began} by {tenure.owner!r}{waited}, held for {length}{renewed}; "
        f"{tenure.outcome()}"
    )


def _event_line(when: When, event: Event) -> str:
    entry = entries.entry(event)
    words = [f"{when(moment(event.now_us - event.skew_us))}  {entry.kind} by {entry.actor!r}"]
    if entry.kind == "request":
        words.append(f"to {entry.receiver!r}")
    if entry.detail:
        words.append(f"({entry.detail})")
    if entry.text:
        words.append(
            f"saying {entry.text[:_QUOTED_CHARS]!r}{'…' * (len(entry.text) > _QUOTED_CHARS)}"
        )
    if entry.revision:
        words.append(f"at revision {entry.revision!r}")
    if event.lease and entry.handoff and not event.lease.task.startswith(OWN_TASK):
        words.append(f"- generation {entry.generation} of {entry.task!r} is {entry.status}")
    return " ".join(words)


def _place_line(when: When, place: PlaceRow, end_us: int, skew_us: int, ending: str) -> str:
    length = span(end_us - place.since_us)
    return (
        f"{when(moment(place.since_us - skew_us))}  {place.owner!r} waited for {length}; {ending}"
    )


class _TaskStory:
    def __init__(self, task: str, when: When) -> None:
        self.tenure: Tenure | None = None
        self.known = False
        self._task, self._when = task, when
        self._waiting: dict[int, PlaceRow] = {}
        self._asides: list[str] = []  # told after the tenure that they fall in

    def begin(self, state: State) -> None:
        """Take up the lease that a snapshot has."""
        if lease := state[LEASES][self._task]:
            self.known, self.tenure = True, Tenure.as_found(lease, state.now_us)
            if not self.tenure:
                was = f"generation {lease.generation} of {lease.owner!r}"
                self._asides.append(f"by then {was} was {lease.status_at(state.now_us)}")

    def queue(self, event: Event) -> None:
        """Take in an event that may concern the task's line."""
        if not (event.changed and (place := event.waiter) and self._task in place.tasks):
            return
        self.known, self._waiting[place.seq] = True, place
        if place.status != "waiting":
            del self._waiting[place.seq]
            if not (event.lease and event.lease.task == self._task):
                ending = _UNSERVED[place.status]
                self._asides.append(
                    _place_line(self._when, place, event.now_us, event.skew_us, ending)
                )

    def still_waiting(self, now_us: int, skew_us: int) -> Iterator[str]:
        for place in self._waiting.values():
            ending = "still waiting at the last event" if place.stands(now_us) else "it lapsed"
            yield _place_line(self._when, place, min(now_us, place.until_us), skew_us, ending)

    def close(self, now_us: int) -> Iterator[str]:
        if self.tenure:
            yield _tenure_line(self._when, self.tenure, now_us)
        yield from self._asides
        self.tenure, self._asides = None, []

    def tell(self, event: Event) -> Iterator[str]:
        lease = event.lease
        if lease is None:
            if self.tenure and ends_every_lease(event):
                self.tenure.restored(event)
            return
        if self.tenure:
            self.tenure.follow(event, lease)
        if event.intent.kind == "reopen":
            yield from self.close(event.now_us)
            yield _event_line(self._when, event)
        elif lease.status == "active" and event.intent.kind not in KEEPING:
            yield from self.close(event.now_us)
            self.tenure, self.known = Tenure.of(event, lease), True


def _attempt_line(when: When, attempt: Attempt) -> str:
    began = f"attempt {attempt.number} began at {when(attempt.started_at)}"
    if attempt.ended_at is None:
        return f"{began}, and is running"
    length = span((attempt.ended_at - attempt.started_at) // values.MICROSECOND)
    return f"{began}, and {_ENDINGS.get(attempt.ending, attempt.ending)} after {length}"


def _handoff_story(when: When, state: State, prefix: str, events: list[Event]) -> Iterator[str]:
    now = Now(state.now_us, state.skew_us)
    handoff = queries.handoff(state, now, queries.full_id(state, now, prefix))
    yield from (_event_line(when, event) for event in events)
    yield from (f"it follows handoff {id}" for id in handoff.after)
    yield from (_attempt_line(when, attempt) for attempt in handoff.attempts)
    yield f"handoff {handoff.id} is {handoff.state} at the last event"


@resuming
def explain(
    location: Location,
    subject: str,
    *,
    archive: Directories = None,
    progress: Progress | None = None,
    when: When = _in_utc,
) -> Iterator[str]:
    """The story of a task, or failing that of the handoff whose id begins with `subject`.

    `when` spells its times.
    """
    subject = values.name("subject", subject)
    prefix = subject.lower() if re.fullmatch("[0-9a-fA-F]{4,64}", subject) else None
    story = _TaskStory(subject, when)
    steps: list[Event] = []
    with reading(location, archive) as history, folding() as fold:
        now_us = skew_us = 0
        if base := history.base:
            fold.start_from(base)
            yield beginning(base.position.seq, base.manifest.destination)
            story.begin(fold.state)
        for first, records in history.batches(progress):
            for event in fold.follow(records) if prefix else map(decode, records, count(first)):
                now_us, skew_us, lease = event.now_us, event.skew_us, event.lease
                story.queue(event)
                if event.changed and (lease is None or lease.task == subject):
                    yield from story.tell(event)
                if prefix and any(row.id.startswith(prefix) for row in event.handoffs):
                    steps.append(event)
        if story.known:
            yield from story.close(now_us)
            yield from story.still_waiting(now_us, skew_us)
        elif prefix and (steps or (base and any(fold.state[HANDOFF_SEQS].scan(prefix)))):
            yield from _handoff_story(when, fold.state, prefix, steps)
        else:
            raise Refused("unknown_subject", f"this book has no task or handoff {subject!r}")
