"""Events as stored bytes. docs/format.md describes them for other readers.

A record is one msgpack array:

    tag, rules version, book time, skew, changed, [the intent's fields], [a row's tag and fields]…
"""

from collections.abc import Callable

from attrs import astuple
from msgpack import Packer, unpackb

from leasebook.journal.base import damaged, too_new
from leasebook.lifecycle import RULES_VERSION, Event, Refused, State
from leasebook.lifecycle.operations import OPERATIONS
from leasebook.lifecycle.state.rows import ROWS

from . import format1
from .shapes import reader, structured

_HEADER = (int, int, int, int, bool)


def encoder() -> Callable[[Event], bytes]:
    """A function that encodes an event which is not yet placed. It is for one thread at a time."""
    pack = Packer(default=astuple).pack

    def encode(event: Event) -> bytes:
        intent = event.intent
        given = type(intent).stored(intent)
        parts = [intent.tag, event.rules, event.now_us, event.skew_us, event.changed, given]
        for row in event.rows:
            parts.append(type(row).stored(row))
        return pack(parts)

    return encode


def _expect_known(tag: int, rules: int, seq: int) -> None:
    if rules > RULES_VERSION:
        raise too_new(f"event {seq}", f"version {rules} of the rules")
    if tag not in OPERATIONS:
        raise too_new(f"event {seq}", f"the unknown tag {tag}")
    if rules < 1:
        raise ValueError("it names no version of the rules")


def decode(record: bytes, seq: int, before: State | None = None) -> Event:
    """The event, placed, except that a new grant has no fence yet.

    A record of format 1 lacks some results, which need the state `before` it.
    """
    try:
        parts = unpackb(record, use_list=False)
        tag, rules, now_us, skew_us, changed, given = parts[:6]
        whole = type(tag) is type(rules) is type(now_us) is type(skew_us) is int
        if not (whole and type(changed) is bool):
            structured(parts[:5], _HEADER)
        if rules != RULES_VERSION or tag not in OPERATIONS:
            if rules == 1 and tag in format1.LAYOUTS:
                return format1.lifted(parts[:5], parts[5:], seq, before)
            _expect_known(tag, rules, seq)
        intent, rows = reader(OPERATIONS[tag])(given, rules), []
        for values in parts[6:]:
            row = reader(ROWS[values[0]])(values[1:], rules)
            row.place(seq, now_us, skew_us)
            rows.append(row)
    except (ValueError, TypeError, LookupError, Refused) as error:
        raise damaged(f"event {seq}", f"it is not a record ({error})", seq) from None
    return Event(seq, rules, now_us, skew_us, intent, changed, tuple(rows))
