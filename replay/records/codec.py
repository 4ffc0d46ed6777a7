"""Events as stored bytes. docs/format.md describes them for other readers.

A record is one flat msgpack array:

    tag, rules version, book time, skew, changed, handoffs | fields of the intent | of the lease

Tags and field order are the format. They are spelled out here so that no rename can change them.
"""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from attrs import fields_dict
from msgpack import Packer, unpackb

from leasebook.journal.base import damaged, too_new
from leasebook.lifecycle import commands as c
from leasebook.lifecycle.state import RULES_VERSION, Event, HandoffRow, LeaseRow, made

if TYPE_CHECKING:
    from cattrs import BaseConverter

_HOLDER = "task owner key expected_version"
_OVERRIDE = "task by key generation reason force"
_BINDING = "agent key host thread profile"
_ANSWER = "id agent key reason"

LAYOUTS: dict[int, tuple[type[c.Command], str]] = {
    1: (c.Acquire, f"{_HOLDER} ttl_us scopes note"),
    2: (c.Renew, f"{_HOLDER} ttl_us scopes"),
    3: (c.Transfer, f"{_HOLDER} ttl_us new_owner new_key"),
    4: (c.Release, f"{_HOLDER} done note"),
    5: (c.Revoke, _OVERRIDE),
    6: (c.Reopen, _OVERRIDE),
    7: (c.Claim, "owner key tasks_digest ttl_us note"),
    10: (c.Register, "agent"),
    11: (c.Bind, _BINDING),
    12: (c.RevokeBinding, _BINDING),
    13: (c.ArchiveBinding, _BINDING),
    20: (
        c.Request,
        "id sender key receiver brief data inputs revision lease deadline_after_us "
        "deadline_at_us parent host thread profile pins sightings",
    ),
    21: (c.Adopt, "id agent key ttl_us accept_changed readiness"),
    22: (c.Defer, _ANSWER),
    23: (c.Decline, _ANSWER),
    24: (c.Report, "id agent key text data artifacts revision failed final pins"),
    25: (c.Consume, _ANSWER),
    26: (c.Cancel, _ANSWER),
    27: (c.Deliver, "id agent key host thread delivery detail"),
    30: (c.ClockStep, ""),
    31: (c.Seal, "cause destination"),
    32: (c.Activate, "cause floor hold_us"),
    33: (c.Upgrade, "padding"),
}
# These begin with the lease's task, owner and key, so their records don't repeat the three.
_NAME_THEIR_LEASE = (c.Acquire, c.Renew, c.Release)
_HEADER = (int, int, int, int, bool, tuple[HandoffRow, ...] | None)
_START = len(_HEADER)


class _Layout(NamedTuple):
    tag: int
    kind: Any
    names: list[str]
    values: Callable[[c.Command], tuple[Any, ...]]
    shared: int  # how many of the lease's fields are the intent's


def _layout(tag: int, kind: type[c.Command], spelled: str) -> _Layout:
    names = spelled.split()

    def few(command: c.Command) -> tuple[Any, ...]:
        return tuple(getattr(command, name) for name in names)

    values = attrgetter(*names) if len(names) > 1 else few
    return _Layout(tag, kind, names, values, 3 if kind in _NAME_THEIR_LEASE else 0)


_BY_TAG = {tag: _layout(tag, *layout) for tag, layout in LAYOUTS.items()}
_BY_KIND = {layout.kind: layout for layout in _BY_TAG.values()}


def encoder() -> Callable[[Event], bytes]:
    """An encoding function for one thread at a time."""
    pack = Packer().pack

    def encode(event: Event) -> bytes:
        command, lease = event.command, event.lease
        tag, _, _, values, shared = _BY_KIND[type(command)]
        header = (
            tag,
            event.rules,
            event.now_us,
            event.skew_us,
            event.changed,
            event.handoffs or None,
        )
        return pack(header + values(command) + (lease[shared:] if lease else ()))

    return encode


@cache
def _converter() -> "BaseConverter":
    from cattrs import Converter

    converter = Converter(detailed_validation=False)

    def exactly(kind: Any) -> Callable[[Any, Any], Any]:
        allowed = get_args(kind) or (kind,)

        def structure(value: Any, _: Any) -> Any:
            if type(value) not in allowed:
                raise TypeError(f"{type(value).__name__} where {kind} belongs")
            return value

        return structure

    def scalar(kind: Any) -> bool:
        members = get_args(kind) if type(kind) is type(int | None) else (kind,)
        return all(member in (int, str, bool, type(None)) for member in members)

    # cattrs would coerce, and make "None" of a missing name.
    for kind in (int, str, bool, bytes):
        converter.register_structure_hook(kind, exactly(kind))
    converter.register_structure_hook_factory(scalar, exactly)
    return converter


@cache
def _structure(tag: int, with_lease: bool) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    layout = _BY_TAG[tag]
    kinds: list[Any] = [*_HEADER, *(fields_dict(layout.kind)[name].type for name in layout.names)]
    if with_lease:
        kinds += list(LeaseRow.__annotations__.values())[layout.shared :]
    whole = tuple[*kinds]  # type: ignore[valid-type]
    hook = _converter().get_structure_hook(whole)
    return lambda row: hook(row, whole)


# For a record of plain values, cattrs' verdict depends only on their types, so it is kept: the
# types of a sound record lead to its class, where its intent ends and where its lease starts.
_SOUND: dict[tuple[Any, ...], tuple[Any, int, int]] = {}


def _checked(row: tuple[Any, ...], seq: int) -> tuple[tuple[Any, ...], tuple[Any, int, int]]:
    tag = row[0]
    if type(row) is not tuple or type(tag) is not int:
        raise TypeError("it has no tag")
    if tag not in _BY_TAG:
        raise too_new(f"event {seq}", f"the unknown tag {tag}")
    if row[1] > RULES_VERSION:
        raise too_new(f"event {seq}", f"version {row[1]} of the rules")
    if row[1] < 1:
        raise ValueError("it names no version of the rules")
    if row[1] == 1 and row[5]:  # a handoff had no key
        row = (*row[:5], tuple((*handoff, None) for handoff in row[5]), *row[6:])
    _, kind, names, _, shared = _BY_TAG[tag]
    end = _START + len(names)
    with_lease = len(row) > end
    structured = _structure(tag, with_lease)(row)
    if issubclass(kind, (c.Request, c.Move)):
        complete = bool(row[5])
    else:
        complete = with_lease or not (kind is c.Claim or "task" in names) or not row[4]
    if not complete:
        raise ValueError("it has no result")
    plan = kind, end, _START + shared
    if with_lease and tuple not in map(type, row):
        _SOUND[tag, row[1], *map(type, row)] = plan
    return structured, plan


def decode(record: bytes, seq: int) -> Event:
    try:
        row = unpackb(record, use_list=False)
        if (plan := _SOUND.get((row[0], row[1], *map(type, row)))) is None:
            row, plan = _checked(row, seq)
    except (ValueError, TypeError, LookupError) as error:
        raise damaged(f"event {seq}", f"it is not a record ({error})", seq) from None
    kind, end, shared_end = plan
    lease = made(LeaseRow, row[_START:shared_end] + row[end:]) if len(row) > end else None
    return Event(seq, row[1], row[2], row[3], kind(*row[_START:end]), row[4], lease, row[5] or ())
