"""An event as people and their tools read it: flat, with the same columns every time."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from attrs import frozen

from leasebook.lifecycle import Event, globs, values
from leasebook.lifecycle.making import maker
from leasebook.lifecycle.operations import OPERATIONS, Intent
from leasebook.lifecycle.operations.custody import ClockStep
from leasebook.lifecycle.operations.handoffs import Adopt, Report, Request
from leasebook.lifecycle.operations.leases import Revoke
from leasebook.lifecycle.views import HandoffState, Outcome, Status, View

KINDS = tuple(OPERATIONS[tag].kind for tag in sorted(OPERATIONS))


@frozen
class Entry(View):
    """One event of the log."""

    seq: int
    at: datetime
    kind: str
    outcome: Outcome
    actor: str | None
    # The lease after the event.
    task: str | None
    owner: str | None
    generation: int | None
    fence: int | None
    version: int | None
    status: Status | None
    expires_at: datetime | None
    scopes: tuple[str, ...] | None  # where the event sets them
    # The handoff after the event.
    handoff: str | None
    state: HandoffState | None
    sender: str | None
    receiver: str | None
    text: str | None  # the note, reason, brief or report
    data: str | None  # JSON text
    files: tuple[str, ...] | None  # as sha256sum prints them
    revision: str | None
    host: str | None
    thread: str | None
    detail: str | None
    confirmed: bool  # False if it is not known to have reached the disk


_Entry = maker(Entry)


def _first(intent: Intent[Any], *names: str) -> str | None:
    for name in names:
        if (value := getattr(intent, name, None)) is not None:
            return str(value)
    return None


def actor(event: Event) -> str | None:
    return _first(event.intent, "owner", "by", "agent", "sender")


def task_of(event: Event) -> str | None:
    if event.lease:
        return event.lease.task
    return event.handoffs[0].task if event.handoffs else _first(event.intent, "task")


def text(event: Event) -> str | None:
    return _first(event.intent, "note", "reason", "brief", "text", "detail", "destination")


def _detail(event: Event) -> str | None:
    match event.intent:
        case Report(final=final, failed=failed):
            return "progress" if not final else "failed" if failed else "succeeded"
        case Adopt(readiness=found) if found and set(found) != {"available"}:
            return "accepted changed inputs"
        case Revoke(force=True):
            return "forced"
        case ClockStep():
            return f"the clock has gone back {event.skew_us / 1e6:.3f} s in all"
    return _first(event.intent, "delivery", "cause")


def entry(event: Event, confirmed: bool = True) -> Entry:
    intent, lease = event.intent, event.lease
    scopes, pins = getattr(intent, "scopes", None), getattr(intent, "pins", None)
    handoff = next(iter(event.handoffs), None)
    return _Entry(
        event.seq,
        values.moment(event.now_us - event.skew_us),
        intent.kind,
        "applied" if event.changed else "no_change",
        actor(event),
        lease.task if lease else task_of(event),
        lease.owner if lease else None,
        lease.generation if lease else None,
        lease.fence if lease else None,
        lease.version if lease else None,
        lease.status_at(event.now_us) if lease else None,
        values.moment(lease.expires_us - lease.skew_us) if lease else None,
        None if scopes is None else globs.split(scopes),
        handoff.id if handoff else None,
        handoff.state if handoff else None,
        handoff.sender if handoff else None,
        handoff.receiver if handoff else None,
        text(event),
        getattr(intent, "data", None),
        tuple(f"{pin.sha256}  {pin.path}" for pin in pins) if pins else None,
        getattr(intent, "revision", None),
        getattr(intent, "host", None),
        getattr(intent, "thread", None),
        _detail(event),
        confirmed,
    )


def _parties(event: Event) -> set[str | None]:
    parties = {actor(event), event.lease.owner if event.lease else None}
    return parties.union(*((handoff.sender, handoff.receiver) for handoff in event.handoffs))


def _keys(intent: Intent[Any]) -> list[object]:
    offered = intent.lease[1:] if isinstance(intent, Request) and intent.lease else ()
    return [getattr(intent, "key", None), getattr(intent, "new_key", None), *offered]


def selector(
    *,
    task: str | None = None,
    owner: str | None = None,
    handoff: str | None = None,
    key: str | None = None,
    kind: str | Iterable[str] | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> Callable[[Event], bool]:
    """A test that an event passes if it meets every filter given."""
    tests: list[Callable[[Event], bool]] = []
    if kinds := values.choices("kind", kind, KINDS):
        tests.append(lambda event: event.intent.kind in kinds)
    if task is not None:
        name = values.name("task", task)
        tests.append(lambda event: task_of(event) == name)
    if owner is not None:
        party = values.name("owner", owner)
        tests.append(lambda event: party in _parties(event))
    if handoff is not None:
        prefix = values.name("handoff", handoff).lower()
        tests.append(lambda event: any(row.id.startswith(prefix) for row in event.handoffs))
    if key is not None:
        digest = values.key("key", key)
        tests.append(lambda event: digest in _keys(event.intent))
    if since is not None:
        since_us = values.instant_us("since", since)
        tests.append(lambda event: event.now_us - event.skew_us >= since_us)
    if until is not None:
        until_us = values.instant_us("until", until)
        tests.append(lambda event: event.now_us - event.skew_us <= until_us)
    return tests[0] if len(tests) == 1 else lambda event: all(test(event) for test in tests)
