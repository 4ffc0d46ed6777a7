"""Events as stored bytes. docs/format.md describes them for other readers.

A record is one msgpack array:

    tag, rules version, book time, skew, changed, [the intent's fields], [a row's tag and fields]…
"""

from collections.abc import Callable
from typing import Any

from attrs import astuple
from msgpack import Packer, unpackb

from leasebook.journal.base import damaged, too_new
from leasebook.lifecycle import RULES_VERSION, Event, Refused, State
from leasebook.lifecycle.operations import OPERATIONS
from leasebook.lifecycle.state.rows import ROWS

from . import format1
from .shapes import shape, structured

_HEADER = (int, int, int, int, bool)

# For plain values, cattrs' verdict depends only on their types, so it is kept: the types of a sound
# intent or row lead straight to what makes it.
_SOUND: dict[tuple[Any, ...], Callable[..., Any]] = {}


def encoder() -> Callable[[Event], bytes]:
    """A function that encodes an event which is not yet placed. It is for one thread at a time."""
    pack = Packer(default=astuple).pack

    def encode(event: Event) -> bytes:
        intent = event.intent
        parts = [intent.tag, event.rules, event.now_us, event.skew_us, event.changed]
        parts.append(type(intent).stored(intent))
        for row in event.rows:
            parts.append(type(row).stored(row))
        return pack(parts)

    return encode


def _checked(kind: Any, values: tuple[Any, ...], rules: int, types: tuple[Any, ...]) -> Any:
    made = shape(kind).checked(values, older=rules < RULES_VERSION)
    if rules == RULES_VERSION and tuple not in map(type, values):
        _SOUND[types] = shape(kind).make
    return made


def _first_sight(parts: Any, seq: int, types: tuple[Any, ...]) -> Any:
    tag, rules, *_ = structured(parts[:5], _HEADER)
    if rules > RULES_VERSION:
        raise too_new(f"event {seq}", f"version {rules} of the rules")
    if tag not in OPERATIONS:
        raise too_new(f"event {seq}", f"the unknown tag {tag}")
    if rules < 1:
        raise ValueError("it names no version of the rules")
    return _checked(OPERATIONS[tag], parts[5], rules, types)


def decode(record: bytes, seq: int, before: State | None = None) -> Event:
    """The event, placed, except that a new grant has no fence yet.

    A record of format 1 lacks some results, which need the state `before` it.
    """
    try:
        parts = unpackb(record, use_list=False)
        if parts[1] == 1 and parts[0] in format1.LAYOUTS:
            return format1.lifted(structured(parts[:5], _HEADER), parts[5:], seq, before)
        tag, rules, now_us, skew_us, changed, values, *stored = parts
        types = (tag, rules, type(now_us), type(skew_us), type(changed), *map(type, values or ()))
        make = _SOUND.get(types)
        intent = make(*values) if make else _first_sight(parts, seq, types)
        rows = []
        for values in stored:
            make = _SOUND.get(types := (values[0], *map(type, values)))
            row = make(*values[1:]) if make else _checked(ROWS[values[0]], values[1:], rules, types)
            row.place(seq, now_us, skew_us)
            rows.append(row)
    except (ValueError, TypeError, LookupError, Refused) as error:
        raise damaged(f"event {seq}", f"it is not a record ({error})", seq) from None
    return Event(seq, rules, now_us, skew_us, intent, changed, tuple(rows))
