"""What each lease refusal says: its cause, and the way out."""

from datetime import datetime
from typing import Any

from leasebook.lifecycle.refusals import Refused
from leasebook.lifecycle.state.leases import LeaseRow
from leasebook.lifecycle.state.tables import State
from leasebook.lifecycle.values import moment


def _until(state: State, book_us: int) -> tuple[datetime, str]:
    at = moment(book_us - state.skew_us)
    return at, at.isoformat(timespec="seconds")


def _facts(task: str, lease: LeaseRow | None) -> dict[str, Any]:
    if lease is None:
        return {"task": task, "owner": None, "generation": 0, "version": 0}
    return {
        "task": task,
        "owner": lease.owner,
        "generation": lease.generation,
        "version": lease.version,
    }


def version_mismatch(
    task: str, expected: int, lease: LeaseRow | None, holder: tuple[str, str] | None
) -> Refused:
    """`holder` is the owner and key of a caller who thinks that it holds the lease."""
    facts = _facts(task, lease)
    if lease is None:
        cause = "it has never been leased"
    elif holder is None:
        cause = f"it was last granted to {lease.owner!r}"
    elif lease.owner != holder[0]:
        cause = f"the lease has gone to {lease.owner!r}, so stop working on it"
    elif lease.key != holder[1]:
        cause = f"the lease has gone to another execution of {lease.owner!r}, or the key is wrong"
    else:
        cause = "send the version from your last reply"
    message = f"{task!r} is at version {facts['version']}, not {expected}: {cause}"
    return Refused("version_mismatch", message, expected_version=expected, **facts)


def task_done(lease: LeaseRow) -> Refused:
    return Refused(
        "task_done",
        f"{lease.task!r} was finished by {lease.owner!r}; reopen generation {lease.generation} "
        "to have it done again",
        **_facts(lease.task, lease),
    )


def lease_held(state: State, lease: LeaseRow, asker: str) -> Refused:
    expires_at, until = _until(state, lease.expires_us)
    holder = f"{'another execution of ' * (lease.owner == asker)}{lease.owner!r}"
    revoked = " (revoked, but it may still be working)" * (lease.status == "revoked")
    return Refused(
        "lease_held",
        f"{lease.task!r} is held by {holder}{revoked} until {until}; wait, or take another task",
        expires_at=expires_at,
        **_facts(lease.task, lease),
    )


def none_free(state: State, taken: list[LeaseRow]) -> Refused:
    expires_at, until = _until(state, min(lease.expires_us for lease in taken))
    return Refused(
        "none_free",
        f"every unfinished task is held ({len(taken)}); the first lease runs until {until}",
        unfinished=len(taken),
        expires_at=expires_at,
    )


def all_done(count: int) -> Refused:
    return Refused("all_done", f"every task given is finished ({count})")


def grants_held(state: State, task: str, until_us: int) -> Refused:
    expires_at, until = _until(state, until_us)
    return Refused(
        "grants_held",
        f"this book was restored, and leases that it has lost may be live until {until}; wait, or "
        "stop every worker and run `leasebook restore BOOK --workers-stopped`",
        task=task,
        expires_at=expires_at,
    )


def lease_not_active(task: str, lease: LeaseRow | None, now_us: int) -> Refused:
    status = lease.status_at(now_us) if lease else None
    why = {
        None: "has never been leased; acquire it first",
        "active": "has gone on to a later generation",
        "expired": "has expired; acquire it again with a new key",
        "released": "was released; acquire it again with a new key",
        "revoked": "was revoked; stop working on it and release it",
        "done": "is finished",
    }[status]
    return Refused("lease_not_active", f"{task!r} {why}", status=status, **_facts(task, lease))


def lease_cas_mismatch(lease: LeaseRow, owner: str, key: str) -> Refused:
    mismatch = ["owner"] * (lease.owner != owner) + ["key"] * (lease.key != key)
    causes = {
        "owner": f"its owner is {lease.owner!r}, not {owner!r}",
        "key": "the idempotency key is not the one it was acquired with",
    }
    return Refused(
        "lease_cas_mismatch",
        f"generation {lease.generation} of {lease.task!r} is not yours: "
        f"{', and '.join(causes[part] for part in mismatch)}. A key names one execution, not one "
        "call: renew, transfer and release need the owner and key that this generation was "
        "acquired (or received) with",
        mismatch=mismatch,
        **_facts(lease.task, lease),
    )


def key_reuse(task: str, receipt: object = None) -> Refused:
    return Refused(
        "idempotency_key_reuse",
        f"that key has already served a generation of {task!r}; each new execution needs a new key",
        task=task,
        receipt=receipt,
    )


def write_scope_conflict(
    state: State, task: str, scope: str, other: LeaseRow, other_scope: str, path: str
) -> Refused:
    expires_at, until = _until(state, other.expires_us)
    return Refused(
        "write_scope_conflict",
        f"scope {scope!r} overlaps {other_scope!r} at {path!r}, which {other.owner!r} holds for "
        f"{other.task!r} until {until}; wait, or narrow the scope",
        task=task,
        scope=scope,
        path=path,
        owner=other.owner,
        held_task=other.task,
        held_scope=other_scope,
        expires_at=expires_at,
    )


def stale_generation(task: str, asked: int, lease: LeaseRow | None, now_us: int) -> Refused:
    status = lease.status_at(now_us) if lease else None
    found = f"generation {lease.generation} is {status}" if lease else "it has never been leased"
    return Refused(
        "stale_generation",
        f"generation {asked} of {task!r} is not live: {found}",
        expected_generation=asked,
        status=status,
        **_facts(task, lease),
    )
