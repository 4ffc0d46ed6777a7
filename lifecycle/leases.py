"""The lease rules. Each function is one row of the table of checks, in the same order."""

from collections.abc import Callable

from . import lease_refusals as no
from . import scopes
from .commands import Acquire, Claim, Release, Renew, Reopen, Revoke, Transfer
from .state import Decision, LeaseRow, State, made

Conflict = Callable[[State, str, str, int], tuple[str, LeaseRow, str, str] | None]


def acquire(
    state: State, intent: Acquire, now_us: int, conflict: Conflict = scopes.conflict
) -> Decision:
    lease = state.lease(intent.task)
    _expect_version(intent, lease)
    if lease and lease.status == "done":
        raise no.task_done(lease)
    if lease and lease.taken(now_us):
        raise no.lease_held(state, lease, intent.owner)
    if lease:
        _expect_unused(state, intent.task, intent.key)
    scopes_seq = _free_scopes(state, intent.task, intent.scopes, now_us, conflict)
    return True, _grant(state, intent.task, lease, intent, now_us, scopes_seq), ()


def claim(state: State, intent: Claim, now_us: int) -> Decision:
    taken = []
    for task in intent.tasks:
        lease = state.lease(task)
        if lease and lease.taken(now_us):
            taken.append(lease)
        elif not lease or lease.status != "done":
            if lease:
                _expect_unused(state, task, intent.key)
            return True, _grant(state, task, lease, intent, now_us, 0), ()
    raise no.none_free(state, taken) if taken else no.all_done(len(intent.tasks))


def renew(
    state: State, intent: Renew, now_us: int, conflict: Conflict = scopes.conflict
) -> Decision:
    lease = state.rows["L" + intent.task]
    _expect_version(intent, lease)
    task, owner, key, generation, fence, version, _, _, _, ttl_us, scopes_seq, handoff_seq = held(
        lease, intent.task, intent.owner, intent.key, now_us
    )
    if intent.scopes is not None:
        scopes_seq = _free_scopes(state, task, intent.scopes, now_us, conflict)
    ttl_us = intent.ttl_us or ttl_us
    renewed = (
        task, owner, key, generation, fence, version + 1, "active",
        now_us + ttl_us, state.skew_us, ttl_us, scopes_seq, handoff_seq,
    )  # fmt: skip
    return True, made(LeaseRow, renewed), ()


def transfer(state: State, intent: Transfer, now_us: int) -> Decision:
    lease = state.lease(intent.task)
    _expect_version(intent, lease)
    lease = held(lease, intent.task, intent.owner, intent.key, now_us)
    ttl_us = intent.ttl_us or lease.ttl_us
    return True, passed_on(state, lease, intent.new_owner, intent.new_key, ttl_us, now_us), ()


def release(state: State, intent: Release, now_us: int) -> Decision:
    lease = state.lease(intent.task)
    _expect_version(intent, lease)
    if lease is None:
        if intent.expected_version == 0:
            return False, None, ()
        raise no.lease_not_active(intent.task, None, now_us)
    _expect_holder(lease, intent.owner, intent.key)
    if lease.status in ("released", "done"):
        return False, lease, ()
    if intent.done and lease.status == "revoked":
        raise no.lease_not_active(intent.task, lease, now_us)
    return True, ended(lease, "done" if intent.done else "released"), ()


def revoke(state: State, intent: Revoke, now_us: int) -> Decision:
    lease = _expect_generation(state, intent, now_us)
    if not (lease.taken(now_us) if intent.force else lease.live(now_us)):
        return False, lease, ()
    return True, revoked(state, lease, now_us, intent.force), ()


def reopen(state: State, intent: Reopen, now_us: int) -> Decision:
    lease = _expect_generation(state, intent, now_us)
    if lease.status != "done":
        return False, lease, ()
    return True, ended(lease, "released"), ()


def held(lease: LeaseRow | None, task: str, owner: str, key: str, now_us: int) -> LeaseRow:
    """The lease, if it is live and this execution holds it."""
    if lease is None or not lease.live(now_us):
        raise no.lease_not_active(task, lease, now_us)
    _expect_holder(lease, owner, key)
    return lease


def passed_on(
    state: State, lease: LeaseRow, owner: str, key: str, ttl_us: int, now_us: int
) -> LeaseRow:
    _expect_unused(state, lease.task, key)
    return _next(state, lease.task, lease, owner, key, ttl_us, now_us, lease.scopes_seq)


def ended(lease: LeaseRow, status: str) -> LeaseRow:
    """With its scopes and its handoff gone."""
    return made(LeaseRow, (*lease[:6], status, *lease[7:10], 0, 0))


def revoked(state: State, lease: LeaseRow, now_us: int, force: bool = False) -> LeaseRow:
    if force:
        lease = lease._replace(expires_us=now_us, skew_us=state.skew_us, scopes_seq=0)
    return lease._replace(status="revoked", handoff_seq=0)


def _grant(
    state: State,
    task: str,
    last: LeaseRow | None,
    intent: Acquire | Claim,
    now_us: int,
    scopes_seq: int,
) -> LeaseRow:
    if now_us < state.grants_from_us:
        raise no.grants_held(state, task)
    return _next(state, task, last, intent.owner, intent.key, intent.ttl_us, now_us, scopes_seq)


def _next(
    state: State,
    task: str,
    last: LeaseRow | None,
    owner: str,
    key: str,
    ttl_us: int,
    now_us: int,
    scopes_seq: int,
) -> LeaseRow:
    generation = max(last.generation if last else 0, state.floor) + 1
    version = max(last.version if last else 0, state.floor) + 1
    granted = (
        task, owner, key, generation, state.fence + 1, version, "active",
        now_us + ttl_us, state.skew_us, ttl_us, scopes_seq, 0,
    )  # fmt: skip
    return made(LeaseRow, granted)


def _expect_version(intent: Acquire | Renew | Transfer | Release, lease: LeaseRow | None) -> None:
    expected = intent.expected_version
    if expected is not None and expected != (lease.version if lease else 0):
        raise no.version_mismatch(intent, lease)


def _expect_holder(lease: LeaseRow, owner: str, key: str) -> None:
    if lease.key != key or lease.owner != owner:
        raise no.lease_cas_mismatch(lease, owner, key)


def _expect_unused(state: State, task: str, key: str) -> None:
    if state.key_used(task, key):
        raise no.key_reuse(task)


def _expect_generation(state: State, intent: Revoke | Reopen, now_us: int) -> LeaseRow:
    lease = state.lease(intent.task)
    if lease is None or lease.generation != intent.generation:
        raise no.stale_generation(intent.task, intent.generation, lease, now_us)
    return lease


def _free_scopes(state: State, task: str, wanted: str, now_us: int, conflict: Conflict) -> int:
    """The seq by which the lease will know its scopes: that of the event being decided."""
    if not wanted:
        return 0
    if found := conflict(state, task, wanted, now_us):
        raise no.write_scope_conflict(state, task, *found)
    return state.seq + 1
