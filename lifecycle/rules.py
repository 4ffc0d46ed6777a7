"""`decide` judges a new intent; `evolve` applies a stored result and never judges."""

from collections.abc import Callable
from typing import Any

from attrs import evolve as replaced
from attrs import fields

from . import commands as c
from . import custody, first_rules, globs, handoffs, leases, routes, scopes, sets
from .refusals import Refused
from .state import RULES_VERSION, Decision, Event, HandoffRow, LeaseRow, Now, State

# Consecutive numbers share a bucket of their set, so new members land together.
BUCKET_BITS = 7

_BY_THE_HOLDER = (c.Release, c.Transfer, c.Adopt, c.Report)
_ARGUMENT_OF = {
    "ttl_us": "ttl",
    "tasks_digest": "tasks",
    "deadline_after_us": "deadline",
    "deadline_at_us": "deadline",
}


def _always(state: State, intent: c.Command, now_us: int) -> Decision:
    return True, None, ()


_RULES: dict[type[c.Command], Callable[[State, Any, int], Decision]] = {
    c.Acquire: leases.acquire,
    c.Claim: leases.claim,
    c.Renew: leases.renew,
    c.Transfer: leases.transfer,
    c.Release: leases.release,
    c.Revoke: leases.revoke,
    c.Reopen: leases.reopen,
    c.Request: handoffs.request,
    c.Adopt: handoffs.adopt,
    c.Report: handoffs.report,
    c.Deliver: handoffs.deliver,
    **dict.fromkeys((c.Defer, c.Decline, c.Cancel, c.Consume), handoffs.answer),
    **dict.fromkeys((c.Bind, c.RevokeBinding, c.ArchiveBinding), routes.change_binding),
    **dict.fromkeys((c.Register, c.ClockStep, c.Upgrade), _always),
    c.Seal: custody.seal,
    c.Activate: custody.activate,
}
_BY_VERSION = {1: _RULES | first_rules.RULES, RULES_VERSION: _RULES}


def decide(state: State, intent: c.Command, now: Now, rules: int = RULES_VERSION) -> Event:
    """The event that answers `intent`: a stored one for a duplicate, else the next one.

    Raises `Refused`. Changes nothing.
    """
    now_us, skew_us = now
    if type(intent) is c.Renew and intent.expected_version is None:
        lease = state.lease(intent.task)
        intent = replaced(intent, expected_version=lease.version if lease else 0)
    if not intent.applies_once and (stored := duplicate(state, intent)):
        return stored
    try:
        changed, lease, moved = _BY_VERSION[rules][type(intent)](state, intent, now_us)
    except Refused:
        if intent.applies_once and (stored := duplicate(state, intent)):
            return stored
        raise
    if not changed:
        if intent.applies_once and (stored := duplicate(state, intent)):
            return stored
    elif lease and type(intent) is not c.Renew:
        before = state.lease(lease.task)
        if before and before.handoff_seq and not (moved and moved[0].seq == before.handoff_seq):
            given_up = isinstance(intent, _BY_THE_HOLDER)
            moved = (*moved, handoffs.parted(state, before, now_us, given_up))
    return Event(state.seq + 1, rules, now_us, skew_us, intent, changed, lease, moved)


def duplicate(state: State, intent: c.Command) -> Event | None:
    identity = intent.identity()
    if identity is None or (seq := state.rows[identity]) is None:
        return None
    event = state.event(seq)
    if event.command != intent:
        differing = dict.fromkeys(
            _ARGUMENT_OF.get(field.name, field.name)
            for field in fields(type(intent))  # type: ignore[arg-type]
            if field.eq and _content(field, intent) != _content(field, event.command)
        )
        raise Refused(
            "intent_mismatch",
            f"this key was already used for this {intent.kind} (event {seq}) with a different "
            f"{', '.join(differing)}; send the original values again, or use a new key",
            fields=list(differing),
            seq=seq,
            **({"task": event.lease.task} if event.lease else {}),
        )
    return event


def _content(field: Any, intent: c.Command) -> object:
    value = getattr(intent, field.name)
    return field.eq_key(value) if field.eq_key else value


def evolve(state: State, event: Event) -> None:
    intent, lease = event.command, event.lease
    state.seq, state.now_us, state.skew_us = event.seq, event.now_us, event.skew_us
    state.rules = event.rules
    if (state.remembers or type(intent) is c.Request) and (identity := intent.identity()):
        state.rows[identity] = event.seq
    if type(intent) is c.Renew and intent.scopes is None and lease:
        state.rows["L" + lease.task] = lease  # the commonest event touches nothing else
        return
    if not event.changed:
        return
    if lease:
        if isinstance(intent, (c.Acquire, c.Renew)) and intent.scopes:
            state.rows[f"C{event.seq}"] = globs.split(intent.scopes)
        _store_lease(state, lease, isinstance(intent, _BY_THE_HOLDER))
    for handoff in event.handoffs:
        _store_handoff(state, handoff, new=handoff.seq == event.seq)
    if lease or event.handoffs:
        return
    if isinstance(intent, c.Register):
        state.rows["A" + intent.agent] = ()
    elif isinstance(intent, c.BindingChange):
        routes.store_binding(state, intent)
    elif isinstance(intent, c.Seal):
        state.seal, state.moved_to = intent.cause, intent.destination
    elif isinstance(intent, c.Activate):
        _activate(state, intent)


def _store_lease(state: State, lease: LeaseRow, by_holder: bool) -> None:
    rows, task = state.rows, lease.task
    before = state.lease(task)
    rows["L" + task] = lease
    granted = lease.fence > state.fence
    if granted:
        state.fence = lease.fence
    if state.remembers:
        if granted:
            rows[f"K{task}\0{lease.key}"] = False
        if by_holder and before and before.live(state.now_us):
            rows[f"K{task}\0{before.key}"] = True
    if before and before.status in ("active", "revoked"):
        sets.remove(rows, "O", before.fence >> BUCKET_BITS, task)
    if lease.status in ("active", "revoked"):
        sets.add(rows, "O", lease.fence >> BUCKET_BITS, task)
    if lease.scopes_seq != (before.scopes_seq if before else 0):
        if before:
            scopes.file(state, before, sets.remove)
        scopes.file(state, lease, sets.add)


def _store_handoff(state: State, handoff: HandoffRow, new: bool) -> None:
    before = None if new else state.handoff(handoff.seq)
    state.rows[f"H{handoff.seq}"] = handoff
    if before and before.state == handoff.state:
        return
    bucket = handoff.seq >> BUCKET_BITS
    for side, agent in (("i", handoff.receiver), ("o", handoff.sender)):
        if before:
            sets.remove(state.rows, f"B{side}{before.state}\0{agent}", bucket, handoff.seq)
        sets.add(state.rows, f"B{side}{handoff.state}\0{agent}", bucket, handoff.seq)


def _activate(state: State, intent: c.Activate) -> None:
    state.seal = state.moved_to = None
    if intent.cause == "move":
        return
    state.grants_from_us = state.now_us + intent.hold_us
    if intent.cause == "workers_stopped":
        return
    state.floor = state.fence = max(state.floor, state.fence, intent.floor)
    # Lost history may have ended any of these leases, so none of them can be trusted.
    for task in list(sets.walk(state.rows, "O")):
        if (lease := state.lease(task)) and lease.taken(state.now_us):
            if lease.handoff_seq:
                _store_handoff(state, handoffs.parted(state, lease, state.now_us, False), False)
            _store_lease(state, leases.revoked(state, lease, state.now_us, force=True), False)
