"""What must hold between one state and the next, said without the rules that bring it about."""

from leasebook.lifecycle import Event, State, limits
from leasebook.lifecycle.state.handoffs import HANDOFFS, HandoffRow, at
from leasebook.lifecycle.state.leases import LEASES, LeaseRow

_LONGEST_US = limits.TTL_SECONDS * 1_000_000
_WAITING = {"adopted", "deferred", "declined", "cancelled", "expired"}
_NEXT_STATES = {
    None: {"requested"},
    "requested": _WAITING,
    "deferred": _WAITING,
    # Its lease may have lapsed since, which leaves it waiting or abandoned.
    "adopted": {"requested", "reported", "abandoned", *_WAITING},
    "expired": {"cancelled"},
    "declined": {"cancelled"},
    "abandoned": {"cancelled", "requested"},
    "reported": {"consumed", "requested"},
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
        if kind not in ("seal", "activate", "archive"):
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
        if after.version != before.version + (after.status == "active" and kind != "extend"):
            return "the version does not follow"
        return None
    if after.fence <= state.fence or after.generation <= state.floor:
        return "the fence or the generation does not rise"
    if before is None:
        return None
    if after.generation < before.generation or after.version <= before.version:
        return "the generation or the version does not rise"
    if before.status == "done" and not 0 < before.again_us <= event.now_us:
        return "a finished task is granted again"
    if kind == "transfer" or (kind in ("adopt", "receive") and not event.handoffs[0].own_lease):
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
    if (
        before
        and before.succeeded
        and not (after.succeeded and after.result_seq == before.result_seq)
    ):
        return "a result that was accepted is replaced"
    if before and kind != "retry" and after.retries > before.retries:
        return "a handoff gains attempts"
    if before and kind in ("adopt", "receive") and after is event.handoffs[0]:
        return _adoption(state, event, before, after)
    return None


def _adoption(state: State, event: Event, before: HandoffRow, after: HandoffRow) -> str | None:
    task = after.task or (after.own_task if event.rules > 1 else None)
    if (event.lease and (event.lease.task, event.lease.owner)) != (task and (task, after.receiver)):
        return "the lease does not move with the adoption"
    if event.now_us < before.ready_us or not all(at(state, seq).succeeded for seq in before.after):
        return "a request is adopted before it is ready"
    if before.state == "adopted" and after.retries >= before.retries:
        return "a request is adopted more often than it allows"
    return None
