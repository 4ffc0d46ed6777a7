"""Handoffs and agents, in words and tables."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from leasebook.cli.terminal import table
from leasebook.json_output import json_line
from leasebook.lifecycle.views import (
    Agent,
    AgentReply,
    Attempt,
    Candidate,
    Handoff,
    HandoffReply,
    Pin,
    Readiness,
)

from .leases import UNAPPLIED
from .phrases import ID_DIGITS, counted, fields, local, relative, seconds_to, span, when

_BRIEF_CHARS = 400  # more than any table has room for
_DONE = {
    "request": "Sent",
    "adopt": "Adopted",
    "receive": "Adopted",
    "defer": "Deferred",
    "decline": "Declined",
    "report": "Reported",
    "abort": "Aborted",
    "retry": "Retried",
    "consume": "Consumed",
    "cancel": "Cancelled",
    "deliver": "Delivered",
    "register": "Registered",
    "bind": "Bound",
    "revoke_binding": "Revoked",
    "archive_binding": "Archived",
}
_STATES = {
    "requested": "waits to be adopted",
    "adopted": "is being worked on",
    "reported": "has a result",
    "blocked": "is blocked: one that it follows failed",
    "expired": "has passed its deadline",
}


def short(handoff: Handoff) -> str:
    return handoff.id[:ID_DIGITS]


def _named(handoff: Handoff) -> str:
    return f"{short(handoff)} from {handoff.sender!r} to {handoff.receiver!r}"


def _has_failed(handoff: Handoff) -> bool:
    return handoff.state == "reported" and bool(handoff.result and handoff.result.failed)


def standing(handoff: Handoff) -> str:
    state = _STATES.get(handoff.state, f"was {handoff.state}")
    if _has_failed(handoff):
        state = "has failed"
    elif handoff.state == "requested" and handoff.ready_at and seconds_to(handoff.ready_at) > 0:
        state = f"is ready {relative(handoff.ready_at)}"
    return f"Handoff {_named(handoff)} {state}."


def _files(label: str, pins: Sequence[Pin], found: dict[str, str]) -> tuple[str, str]:
    noted = (pin.path + (f" ({found[pin.path]})" if pin.path in found else "") for pin in pins)
    return label, "\n".join(noted)


def _data(data: object) -> tuple[str, str]:
    return "Data", "" if data is None else json_line(data)


def _report(handoff: Handoff, found: dict[str, str]) -> list[tuple[str, object]]:
    """Its result, or else its latest progress."""
    if handoff.archived:
        failed = "a failure; " * bool(handoff.result and handoff.result.failed)
        return [("Archived", f"{failed}`log --archive DIR` has its texts")]
    if not (report := handoff.result or handoff.progress):
        return []
    return [
        ("Result" if handoff.result else "Progress", report.text.rstrip("\n") or "(no text)"),
        _data(report.data),
        _files("Artifacts", report.artifacts, found),
        ("Revision", report.revision),
    ]


def _work(handoff: Handoff, found: dict[str, str]) -> list[tuple[str, object]]:
    return [
        ("Brief", handoff.brief),
        _data(handoff.data),
        _files("Inputs", handoff.inputs, found),
        ("Revision", handoff.revision),
    ]


def _attempt(attempt: Attempt) -> tuple[str, str]:
    label = f"Attempt {attempt.number}"
    if attempt.ended_at is None:
        return label, f"running for {span(-seconds_to(attempt.started_at))}"
    took = span(seconds_to(attempt.ended_at, attempt.started_at))
    detail = f": {attempt.detail}" if attempt.detail else ""
    return label, f"{attempt.ending} {relative(attempt.ended_at)}, after {took}{detail}"


def outcome(handoff: Handoff) -> Iterator[str]:
    yield standing(handoff)
    yield from fields([("Reason", handoff.reason), *_report(handoff, {})])


def details(handoff: Handoff, readiness: Readiness) -> Iterator[str]:
    offer = handoff.task and f"{handoff.task}{' (its lease has ended)' * handoff.offer_ended}"
    yield standing(handoff)
    yield from fields(
        [
            ("Id", handoff.id),
            ("Requested", when(handoff.requested_at)),
            ("Deadline", handoff.deadline and when(handoff.deadline)),
            ("Priority", handoff.priority),
            ("Task", offer),
            ("Parent", handoff.parent and handoff.parent[:ID_DIGITS]),
            ("After", ", ".join(id[:ID_DIGITS] for id in handoff.after)),
            ("Thread", handoff.thread),
            ("Delivery", handoff.delivery != "not_attempted" and handoff.delivery),
            *_work(handoff, dict(readiness.inputs)),
            *map(_attempt, handoff.attempts),
            ("Left", handoff.attempts_left and counted(handoff.attempts_left, "attempt")),
            ("Reason", handoff.reason),
            *_report(handoff, dict(readiness.artifacts)),
        ]
    )


def reply(kind: str, reply: HandoffReply, key: str | None) -> Iterator[str]:
    """`key` is one that was made for the caller."""
    handoff, lease = reply.handoff, reply.lease
    lead = UNAPPLIED.get(reply.outcome) or _DONE[kind]
    if lead.lower() == handoff.state:
        yield f"{lead} handoff {_named(handoff)}."
    else:
        yield f"{lead}. {standing(handoff)}"
    if kind == "consume":
        yield from fields(_report(handoff, {}))
    elif kind in ("adopt", "receive") and lease and reply.held:
        left, until = span(seconds_to(lease.expires_at)), local(lease.expires_at)
        yield f"Report within {left}, by {until}, or renew its lease."
        yield from fields([("Lease", lease.task), ("Key", key), *_work(handoff, {})])
    elif kind in ("adopt", "receive") and lease:
        yield "Its lease is no longer held, so don't work on it."


def listing(handoffs: Sequence[Handoff], now: datetime | None = None) -> Iterator[str]:
    rows = (
        (
            short(handoff),
            "failed" if _has_failed(handoff) else handoff.state,
            handoff.sender,
            handoff.receiver,
            span(-seconds_to(handoff.requested_at, now)),
            " ".join(handoff.brief[:_BRIEF_CHARS].split()),
        )
        for handoff in handoffs
    )
    return table(("ID", "STATE", "FROM", "TO", "AGE", "BRIEF"), rows)


def agent_reply(kind: str, reply: AgentReply) -> Iterator[str]:
    agent = reply.agent
    active = [f"{b.thread!r} on {b.host!r}" for b in agent.bindings if b.status == "active"]
    reached = f"is reached at {', '.join(active)}" if active else "is reached by its inbox"
    yield f"{UNAPPLIED.get(reply.outcome) or _DONE[kind]}. Agent {agent.name!r} {reached}."


def agents(found: Sequence[Agent]) -> Iterator[str]:
    rows: list[tuple[object, ...]] = []
    for agent in found:
        bound = [(agent.name, b.host, b.thread, b.profile, b.status) for b in agent.bindings]
        rows += bound or [(agent.name, None, None, None, None)]
    return table(("AGENT", "HOST", "THREAD", "PROFILE", "STATUS"), rows)


def thread(candidate: Candidate) -> str:
    seen = candidate.reachability.replace("_", " ")
    return f"thread {candidate.thread!r} on {candidate.host!r} ({seen})"
