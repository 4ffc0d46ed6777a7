"""Lifts records of format 1 to today's types. Nothing else knows their layout.

Such a record is flat: the header, the handoffs after it, the intent's fields, and then the lease's.
"""

from typing import Any

from leasebook.lifecycle import Event, State
from leasebook.lifecycle.operations import OPERATIONS
from leasebook.lifecycle.operations.agents import OnAgent
from leasebook.lifecycle.operations.custody import OnBook
from leasebook.lifecycle.state.custody import TermsRow
from leasebook.lifecycle.state.handoffs import HANDOFFS, HandoffRow
from leasebook.lifecycle.state.leases import LeaseRow, ScopesRow
from leasebook.lifecycle.state.rows import Row

from .shapes import READERS

_HOLDER = "task owner key expected_version"
LAYOUTS = {
    1: f"{_HOLDER} ttl_us scopes note",
    2: f"{_HOLDER} ttl_us scopes",
    3: f"{_HOLDER} ttl_us new_owner new_key",
    4: f"{_HOLDER} done note",
    **dict.fromkeys((5, 6), "task by key generation reason force"),
    7: "owner key tasks_digest ttl_us note",
    10: "agent",
    **dict.fromkeys((11, 12, 13), "agent key host thread profile"),
    20: "id sender key receiver brief data inputs revision lease deadline_after_us deadline_at_us "
    "parent host thread profile pins sightings",
    21: "id agent key ttl_us accept_changed readiness",
    **dict.fromkeys((22, 23, 25, 26), "id agent key reason"),
    24: "id agent key text data artifacts revision failed final pins",
    27: "id agent key host thread delivery detail",
    30: "",
    31: "cause destination",
    32: "cause floor hold_us",
}


def lifted(header: tuple[Any, ...], rest: tuple[Any, ...], seq: int, before: State | None) -> Event:
    tag, rules, now_us, skew_us, changed = header
    kind, names, (handoffs, *values) = OPERATIONS[tag], LAYOUTS[tag].split(), rest
    stored = dict(zip(names, values[: len(names)], strict=True))
    if "deadline_at_us" in stored:
        after_us = stored["deadline_after_us"]
        stored["deadline_us"] = stored["deadline_at_us"] if after_us is None else ~after_us
    kept = tuple(stored[name] for name in kind.layout if name in stored)
    intent = READERS[kind](kept, rules)
    rows: list[Row] = []
    if stored.get("scopes"):
        rows.append(ScopesRow(seq, intent.scopes))
    if lease := values[len(names) :]:
        shared = values[:3] if kind.names_its_lease else ()
        rows.append(READERS[LeaseRow]((*shared, *lease), rules))
    for row in (READERS[HandoffRow](handoff, rules) for handoff in handoffs or ()):
        was = before[HANDOFFS][str(row.seq)] if before is not None else None
        row.pinned = was.pinned if was else bool(stored.get("inputs"))
        row.failed = stored["failed"] if row.result_seq == seq else bool(was and was.failed)
        rows.append(row)
    if changed and before is not None and isinstance(intent, (OnAgent, OnBook)):
        rows += intent.decide(before, now_us)  # their results were not stored
    elif stored.get("cause") in ("restore", "repair"):
        rows.append(TermsRow(floor=intent.floor))  # enough to count fences by
    event = Event(seq, rules, now_us, skew_us, intent, changed, tuple(rows))
    event.place()
    return event
