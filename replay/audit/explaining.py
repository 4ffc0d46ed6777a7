"""The story of one task or handoff, in plain lines. Users' text is always quoted and escaped."""

import re
from collections.abc import Iterator
from itertools import count

from leasebook.journal.addresses import Location
from leasebook.lifecycle import Event, Now, Refused, State, queries, values
from leasebook.lifecycle.state.queues import OWN_TASK
from leasebook.lifecycle.views import Attempt
from leasebook.replay.records.codec import decode

from . import entries
from .offline import Progress, batches, folding, reading
from .tenures import Tenure, ends_every_lease, span

_QUOTED_CHARS = 200
_ENDINGS: dict[str | None, str] = {
    "aborted": "ended without a report",
    "returned": "was given back, which does not count,",
    "lapsed": "lost its lease",
    "revoked": "was revoked",
    "cancelled": "was cancelled",
    "expired": "ran past the deadline",
}


def _time(wall_us: int) -> str:
    return values.moment(wall_us).isoformat(timespec="seconds").replace("+00:00", "Z")


def _tenure_line(tenure: Tenure, now_us: int) -> str:
    tenure.lapse(now_us)
    renewed = {0: "", 1: ", renewed once"}.get(
        tenure.renewals, f", renewed {tenure.renewals} times"
    )
    length = span(min(tenure.end_us, now_us) - tenure.start_us)
    return (
        f"{_time(tenure.start_us - tenure.skew_us)}  generation {tenure.generation}: "
        f"{tenure.began} by {tenure.owner!r}, held for {length}{renewed}; {tenure.outcome()}"
    )


def _event_line(event: Event) -> str:
    entry = entries.entry(event)
    words = [f"{_time(event.now_us - event.skew_us)}  {entry.kind} by {entry.actor!r}"]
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


class _TaskStory:
    def __init__(self) -> None:
        self.tenure: Tenure | None = None
        self.known = False

    def close(self, now_us: int) -> Iterator[str]:
        if self.tenure:
            yield _tenure_line(self.tenure, now_us)
        self.tenure = None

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
            yield _event_line(event)
        elif lease.status == "active" and event.intent.kind != "renew":
            yield from self.close(event.now_us)
            self.tenure, self.known = Tenure.of(event, lease), True


def _attempt_line(attempt: Attempt) -> str:
    began = f"attempt {attempt.number} began at {_time(values.instant_us('', attempt.started_at))}"
    if attempt.ended_at is None:
        return f"{began}, and is running"
    length = span((attempt.ended_at - attempt.started_at) // values.MICROSECOND)
    return f"{began}, and {_ENDINGS.get(attempt.ending, attempt.ending)} after {length}"


def _handoff_story(state: State, prefix: str, events: list[Event]) -> Iterator[str]:
    found = {row.id for event in events for row in event.handoffs if row.id.startswith(prefix)}
    if len(found) > 1:
        message = f"several ids begin with {prefix!r}; give more digits"
        raise Refused("ambiguous", message, candidates=sorted(found)[:5])
    handoff = queries.handoff(state, Now(state.now_us, state.skew_us), found.pop())
    yield from map(_event_line, events)
    yield from (f"it follows handoff {id}" for id in handoff.after)
    yield from map(_attempt_line, handoff.attempts)
    yield f"handoff {handoff.id} is {handoff.state} at the last event"


def explain(location: Location, subject: str, *, progress: Progress | None = None) -> Iterator[str]:
    """The story of a task, or failing that of the handoff whose id begins with `subject`."""
    subject = values.name("subject", subject)
    prefix = subject.lower() if re.fullmatch("[0-9a-fA-F]{4,64}", subject) else None
    story = _TaskStory()
    steps: list[Event] = []
    with reading(location) as journal, folding() as fold:
        now_us = 0
        for first, records in batches(journal, progress):
            for event in fold.follow(records) if prefix else map(decode, records, count(first)):
                now_us, lease = event.now_us, event.lease
                if event.changed and (lease is None or lease.task == subject):
                    yield from story.tell(event)
                if prefix and any(row.id.startswith(prefix) for row in event.handoffs):
                    steps.append(event)
        if story.known:
            yield from story.close(now_us)
        elif prefix and steps:
            yield from _handoff_story(fold.state, prefix, steps)
        else:
            raise Refused("unknown_subject", f"this book has no task or handoff {subject!r}")
