"""Questions about a state. The live book and the offline audit both ask them here."""

from collections.abc import Collection, Iterable, Iterator
from heapq import merge
from itertools import islice

from . import handoffs, lease_refusals, routes, sets, views
from .refusals import Refused
from .rules import BUCKET_BITS
from .state import LeaseRow, Now, State

STATUSES = ("active", "expired", "revoked", "released", "done")

# With more unreleased leases than this, one pass over the table beats a look-up for each.
_FEW_LEASES = 2000


def inspect(state: State, now: Now, task: str) -> views.Lease | None:
    row = state.lease(task)
    return row and views.lease(state, row, now)


def check(state: State, now: Now, task: str, generation: int) -> views.Lease:
    row = state.lease(task)
    if row is None or row.generation != generation or not row.live(now.book_us):
        raise lease_refusals.stale_generation(task, generation, row, now.book_us)
    return views.lease(state, row, now)


def _lease_rows(
    state: State, statuses: Collection[str], prefix: str, after: str
) -> Iterable[LeaseRow]:
    if "released" not in statuses and "done" not in statuses:
        tasks = list(islice(sets.walk(state.rows, "O"), _FEW_LEASES + 1))
        if len(tasks) <= _FEW_LEASES:
            wanted = sorted(task for task in tasks if task.startswith(prefix) and task > after)
            return (state.rows["L" + task] for task in wanted)
    return (row for _, row in state.rows.scan("L" + prefix, "L" + after))


def leases(
    state: State,
    now: Now,
    statuses: Collection[str] = STATUSES,
    owner: str | None = None,
    prefix: str = "",
    after: str = "",
) -> Iterator[views.Lease]:
    for row in _lease_rows(state, statuses, prefix, after):
        if owner in (None, row.owner) and row.status_at(now.book_us) in statuses:
            yield views.lease(state, row, now)


def handoff(state: State, now: Now, id: str) -> views.Handoff:
    return views.handoff(state, handoffs.find(state, id), now)


def all_handoffs(state: State, now: Now) -> Iterator[views.Handoff]:
    for seq in sorted(seq for _, seq in state.rows.scan("I")):
        yield views.handoff(state, state.handoff(seq), now)


def full_id(state: State, now: Now, prefix: str) -> str:
    found = [key[1:] for key, _ in islice(state.rows.scan("I" + prefix), 5)]
    if not found:
        raise Refused("unknown_handoff", f"no handoff's id begins with {prefix!r}", id=prefix)
    if len(found) > 1:
        raise Refused(
            "ambiguous", f"several ids begin with {prefix!r}; give more digits", candidates=found
        )
    return found[0]


def box(
    state: State, now: Now, side: str, agent: str, states: Collection[str], after: int
) -> Iterator[views.Handoff]:
    """An agent's inbox (side "i") or outbox ("o"), in arrival order."""
    routes.known(state, agent)
    # Time moves a handoff without an event, so it may still be filed under an open state.
    filed = {*states, *(handoffs.OPEN if {"expired", "abandoned"} & {*states} else ())}
    shelves = (sets.walk(state.rows, f"B{side}{s}\0{agent}", after >> BUCKET_BITS) for s in filed)
    for seq in merge(*shelves):
        if seq > after and handoffs.state_at(state, row := state.handoff(seq), now[0]) in states:
            yield views.handoff(state, row, now)


def agents(state: State, now: Now) -> list[views.Agent]:
    return [views.Agent(key[1:], bindings) for key, bindings in state.rows.scan("A")]


def progress(state: State, now: Now, id: str, pending: Collection[str]) -> views.Handoff | str:
    """The handoff once it has left the `pending` states or never can; until then just its state."""
    row = handoffs.find(state, id)
    found = handoffs.state_at(state, row, now.book_us)
    if found in pending and not handoffs.offer_ended(state, row, now.book_us):
        return found
    return views.handoff(state, row, now)
