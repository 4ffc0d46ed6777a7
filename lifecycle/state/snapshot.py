"""What stays of a state when its events are archived, as plain entries, and the way back.

Entries are rows as events store them, and no index, so a snapshot outlives the index's layout.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from attrs import astuple
from msgpack import unpackb

from .agents import AGENTS, AgentRow, BindingRow
from .custody import archived
from .events import RECEIPTS, Event
from .handoffs import HANDOFFS, OUTSTANDING, HandoffRow, at
from .leases import EXECUTIONS, LEASES, PATHS, LeaseRow, ScopesRow, renewal
from .places import PLACES
from .rows import Row
from .tables import State

TOTALS = ("rules", "now_us", "skew_us", "fence", "seal", "moved_to", "floor", "grants_from_us")
EXECUTION, IDENTITY = 101, 102  # the tags of entries that are no rows

Entry = tuple[Any, ...]


def totals(state: State) -> tuple[Any, ...]:
    return tuple(getattr(state, name) for name in TOTALS)


def _entry(row: Row, *more: Any) -> Entry:
    tag, *values = type(row).stored(row)
    return tag, tuple(values), *more


def _scopes(state: State, seq: int) -> Entry:
    return _entry(ScopesRow(seq, *map("\n".join, state[PATHS][str(seq)] or ((), ()))))


def entries(state: State, more_scopes: Iterable[int] = ()) -> Iterator[Entry]:
    """In an order in which they can be restored. `more_scopes` are those of events that stay."""
    for seq in sorted(more_scopes):
        yield _scopes(state, seq)
    for task, lease in state[LEASES].scan():
        if lease.scopes_seq:
            yield _scopes(state, lease.scopes_seq)
        live = lease.live(state.now_us)
        renewed = live and renewal(state, task, lease.owner, lease.key, lease.version - 1)
        yield _entry(lease, lease.granted_us, renewed or 0)
    for _, handoff in state[HANDOFFS].scan():
        yield _entry(handoff, tuple(seq for seq in handoff.after if not at(state, seq).succeeded))
    for agent, bindings in state[AGENTS].scan():
        yield _entry(AgentRow(agent))
        yield from (_entry(BindingRow(agent, *astuple(binding))) for binding in bindings)
    yield from (_entry(place) for _, place in state[PLACES].scan())
    yield _entry(archived(state))
    yield from ((EXECUTION, key, *found) for key, found in state[EXECUTIONS].scan())
    yield from ((IDENTITY, *found) for found in state[RECEIPTS].scan())


def restore(state: State, entry: Entry, read: Callable[[int, Any], Row]) -> None:
    """Put an entry into a state that has its totals. `read` makes a row of a tag and values."""
    tag, values, *more = entry
    if tag == IDENTITY:
        if state.indexed:
            (state[RECEIPTS][values],) = more
    elif tag == EXECUTION:
        state[EXECUTIONS][values] = more[0], more[1]
    elif type(row := read(tag, values)) is HandoffRow:
        after, row.after = row.after, more[0]  # it is filed behind only those that are unmet
        row.store(state)
        row.after = after
        if row.in_step and row.retries:  # as by the adoption that followed its request
            row.store(state)
    else:
        row.store(state)
        if type(row) is LeaseRow:
            row.granted_us, row.renewals = more[0], (more[1],) if more[1] else ()


def _handoffs(state: State, event: Event) -> list[HandoffRow]:
    """As they are now, those that it changed."""
    return [at(state, row.seq) for row in event.rows if type(row) is HandoffRow]


def stays(state: State, event: Event) -> bool:
    """Whether an event is of an outstanding handoff, or is a live lease's grant or latest.

    A registration stays too, since workers repeat that whenever they start.
    """
    if event.intent.kind == "register":
        return True
    if any(row.state in OUTSTANDING for row in _handoffs(state, event)):
        return True
    if not ((then := event.lease) and (lease := state[LEASES][then.task])):
        return False
    if then.generation != lease.generation or not lease.taken(state.now_us):
        return False
    return then.version == lease.version or event.intent.kind not in ("renew", "extend")


def is_dated(state: State, event: Event) -> bool:
    """Whether the outcome of a handoff has the time of this event."""
    return any(event.seq in (row.seq, row.result_seq) for row in _handoffs(state, event))


def is_needless(state: State, cut: int, key: str, value: Any) -> bool:
    """Whether a row of `RENEWALS` points only to events that have gone."""
    version, seqs = value
    lease = state[LEASES][key.partition("\0")[0]]
    return bool(unpackb(seqs)[-1] <= cut and not (lease and lease.version == version))
