"""What must hold between one state and the next, said without the rules that bring it about."""

from leasebook.lifecycle import Event, State, limits
from leasebook.lifecycle.state.handoffs import HANDOFFS, HandoffRow
from leasebook.lifecycle.state.leases import LEASES, LeaseRow

_LONGEST_US = limits.TTL_SECONDS * 1_000_000
_OPEN = {"adopted", "deferred", "declined", "cancelled", "expired"}
_NEXT_STATES = {
    None: {"requested"},
    "requested": _OPEN,
    "deferred": _OPEN,
    "adopted": {"adopted", "reported", "cancelled", "expired", "abandoned"},
    "expired": {"cancelled"},
    "reported": {"consumed"},
}


def broken(state: State, event: Event) -> str | None:
    """The first invariant that `event` breaks, given the state before it."""
    kind = event.intent.kind
    upgrade = kind == "upgrade"
    if event.now_us < state.now_us or event.skew_us < state.skew_us:
        return "book time goes back"
    if state.seq and (event.rules < state.rules or (event.rules > state.rules) != upgrade):
        return "the version of the rules rises with an upgrade, and changes at no other time"
    if upgrade:
        return None if event.skew_us == state.skew_us else "the skew changes in an upgrade"
    if state.seal:
        if kind not in ("seal", "activate"):
            return "it was written to a sealed book"
    elif event.skew_us != state.skew_us and kind != "clock_step":
        return "the skew changes without a clock step"
    if (lease := event.lease) and (problem := _lease(state, event, lease, kind)):
        return problem
    for handoff in event.handoffs:
        if problem := _handoff(state, event, handoff, kind):
            return problem
    return None


def _lease(state: State, event: Event, after: LeaseRow, kind: str) -> str | None:
    before = state[LEASES][after.task]
    if not event.changed:
        return None if after == before else "the lease changes in an event that changes nothing"
    if after.status == "active" and not 0 < after.expires_us - event.now_us <= _LONGEST_US:
        return "the lease's ttl is out of range"
    live = before is not None and before.status == "active" and event.now_us < before.expires_us
    if before and after.generation == before.generation:
        if after.key != before.key or after.owner != before.owner or after.fence != before.fence:
            return "a generation changes hands"
        if after.status == "active" and not live:
            return "a lease that had ended is live again"
        if after.version != before.version + (after.status == "active"):
            return "the version does not follow"
        return None
    if after.fence <= state.fence or after.generation <= state.floor:
        return "the fence or the generation does not rise"
    if before is None:
        return None
    if after.generation < before.generation or after.version <= before.version:
        return "the generation or the version does not rise"
    if before.status == "done":
        return "a finished task is granted again"
    if kind in ("transfer", "adopt"):
        return None if live else "a lease that had ended is passed on"
    if before.status in ("active", "revoked") and event.now_us < before.expires_us:
        return "the task has two holders at once"
    return None


def _handoff(state: State, event: Event, after: HandoffRow, kind: str) -> str | None:
    before = state[HANDOFFS][str(after.seq)]
    was = before.state if before else None
    if kind == "deliver":
        return None if after.state == was else "a delivery changes the handoff's state"
    if after.state not in _NEXT_STATES.get(was, ()):
        return f"a handoff goes from {was} to {after.state}"
    if after.state == "adopted" and was != "adopted":
        moved = event.lease and (event.lease.task, event.lease.owner)
        if moved != (after.task and (after.task, after.receiver)):
            return "the lease does not move with the adoption"
    return None
