"""Checks that turn what a caller passed into a value that is safe to store."""

import os
import re
import unicodedata
from binascii import b2a_base64
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from hashlib import sha256
from itertools import islice
from typing import Any
lazy import json

from . import limits
from .refusals import invalid

Duration = float | timedelta
Path = str | os.PathLike[str]

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
_NOT_IN_A_LINE = "[\x00-\x1f\x7f-\x9f\u2028\u2029\ufeff\ud800-\udfff]"


def _string(field: str, value: object) -> str:
    if type(value) is str:
        return value
    if not isinstance(value, str):
        raise invalid(field, f"must be a string, not {type(value).__name__}")
    return str.__str__(value)  # a subclass, such as an enum, counts as its text


def line(field: str, value: object, most: int) -> str:
    """One line of visible text, exactly as it was spelled."""
    text = _string(field, value)
    if not 0 < len(text) <= most:
        raise invalid(field, f"must have 1 to {most:,} characters, not {len(text):,}")
    if not text.isprintable() and (found := re.search(_NOT_IN_A_LINE, text)):
        raise invalid(
            field,
            f"holds U+{ord(found[0]):04X} at position {found.start() + 1}; control characters, "
            "line breaks, byte-order marks and lone surrogates are not allowed",
        )
    return text


def _name(field: str, value: object) -> str:
    text = _string(field, value)
    if len(text) <= 4 * limits.NAME_CHARS:  # composing shortens a text at most this much
        text = unicodedata.normalize("NFC", text)
    if line(field, text, limits.NAME_CHARS) != text.strip():
        raise invalid(field, "must not begin or end with a space")
    return text


# A worker sends the same few names and keys again and again.
_REMEMBERED = 4096
_NAMES: dict[str, str] = {}
_KEYS: dict[str, str] = {}


def _remember(memo: dict[str, str], value: object, checked: str) -> str:
    if len(memo) >= _REMEMBERED:
        memo.clear()
    if type(value) is str:
        memo[value] = checked
    return checked


def name(field: str, value: object) -> str:
    if type(value) is str and (known := _NAMES.get(value)):
        return known
    return _remember(_NAMES, value, _name(field, value))


def optional_name(field: str, value: object) -> str | None:
    return None if value is None else name(field, value)


def digest(text: str) -> str:
    return b2a_base64(sha256(text.encode()).digest()[:15], newline=False).decode()


def list_digest(names: Iterable[str]) -> str:
    return digest("".join([f"{len(name)}:{name}" for name in names]))


def key(field: str, value: object) -> str:
    """The digest that stands for a key everywhere past this point."""
    if type(value) is str and (known := _KEYS.get(value)):
        return known
    return _remember(_KEYS, value, digest(_name(field, value)))


def handoff_id(sender: str, key: str) -> str:
    """The id of the handoff that `sender` requests with `key`."""
    who, what = name("sender", sender).encode(), name("key", key).encode()
    return sha256(len(who).to_bytes(4) + who + len(what).to_bytes(4) + what).hexdigest()


def handoff(field: str, value: object) -> str:
    text = _string(field, value)
    if len(text) != 64 or text.strip("0123456789abcdef"):
        raise invalid(field, "must be a handoff id: 64 lower-case hexadecimal digits")
    return text


def handoffs(field: str, value: object, most: int = limits.DEPENDENCIES) -> tuple[str, ...]:
    if type(value) is tuple and not value:
        return ()
    return tuple(sorted({handoff(field, id) for id in several(field, value, most)}))


def counter(field: str, value: object, most: int = limits.COUNTER, least: int = 0) -> int:
    if type(value) is not int:
        raise invalid(field, f"must be a whole number, not {type(value).__name__}")
    if not least <= value <= most:
        raise invalid(field, f"must be from {least:,} to {most:,}")
    return value


def attempts(field: str, value: object) -> int:
    return counter(field, value, limits.ATTEMPTS, 1)


def priority(field: str, value: object) -> int:
    return counter(field, value, limits.PRIORITY, -limits.PRIORITY)


def flag(field: str, value: object) -> bool:
    if type(value) is not bool:
        raise invalid(field, f"must be True or False, not {type(value).__name__}")
    return value


def seconds(field: str, value: object) -> float:
    """A length of time from zero to `math.inf`."""
    if type(value) is int and not value:
        return 0
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise invalid(field, f"must be seconds or a timedelta, not {type(value).__name__}")
    if not value >= 0:
        raise invalid(field, "must be a number of seconds that is not negative")
    return min(value, 1e12)


def duration_us(field: str, value: object, most: int = limits.TTL_SECONDS) -> int:
    length = value if type(value) is int else seconds(field, value)
    if not 0 < length <= most:
        raise invalid(field, f"must be above 0 and at most {most:,} seconds")
    return round(length * 1_000_000) or 1


def _wait_us(field: str, value: object, most: int) -> int:
    if (length := seconds(field, value)) > most:
        raise invalid(field, f"must be at most {most:,} seconds")
    return round(length * 1_000_000)


def backoff_us(field: str, value: object) -> int:
    return _wait_us(field, value, limits.BACKOFF_SECONDS)


def delay_us(field: str, value: object) -> int:
    return _wait_us(field, value, limits.DEADLINE_SECONDS)


def period_us(field: str, value: object) -> int:
    return duration_us(field, value, limits.DEADLINE_SECONDS)


def time_limit(value: object) -> float:
    """In seconds, of which None has no end."""
    return float("inf") if value is None else period_us("time_limit", value) / 1e6


def instant_us(field: str, value: object) -> int:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise invalid(field, "must be a date and time with a time zone")
    return min(max((value - EPOCH) // MICROSECOND, 0), limits.CLOCK_US)


@lru_cache(maxsize=64)
def moment(at_us: int) -> datetime:
    if not 0 <= at_us <= limits.CLOCK_US:
        at_us = min(max(at_us, 0), limits.CLOCK_US)
    return EPOCH + MICROSECOND * at_us


def text(field: str, value: object) -> str:
    """Free text, such as a brief."""
    content = _string(field, value)
    try:
        if len(content) > limits.TEXT_BYTES or len(content.encode()) > limits.TEXT_BYTES:
            raise invalid(field, "is larger than 1 MiB; pin a file instead")
    except UnicodeEncodeError as error:
        raise invalid(field, f"holds a lone surrogate at position {error.start + 1}") from None
    return content


def prose(field: str, value: object) -> str:
    """Free text that says something."""
    if not (content := text(field, value)).strip():
        raise invalid(field, "must not be empty")
    return content


def note(field: str, value: object) -> str:
    if len(_string(field, value)) > limits.NOTE_CHARS:
        raise invalid(field, f"must have at most {limits.NOTE_CHARS:,} characters")
    return text(field, value)


def reason(field: str, value: object) -> str:
    return prose(field, note(field, value))


def several(field: str, value: object, most: int) -> list[Any]:
    if isinstance(value, (str, bytes, Mapping)) or not isinstance(value, Iterable):
        raise invalid(field, f"must be a list, not {type(value).__name__}")
    items = list(islice(value, most + 1))
    if len(items) > most:
        raise invalid(field, f"must have at most {most:,} entries")
    return items


def task_list(field: str, value: object, most: int) -> tuple[str, ...]:
    names = [name(field, task) for task in several(field, value, most)]
    # A set has another order in each process, and a retry must have the same content.
    return tuple(sorted(names) if isinstance(value, (set, frozenset)) else dict.fromkeys(names))


def claimed(field: str, value: object) -> tuple[str, ...]:
    if not (names := task_list(field, value, limits.CLAIM_TASKS)):
        raise invalid(field, "must name at least one task")
    return names


def spelling(value: object) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def paths(field: str, value: object) -> tuple[str, ...]:
    listed = several(field, value, limits.FILES) if value != () else ()
    return tuple(line(field, spelling(path), limits.PATH_CHARS) for path in listed)


def directory(field: str, value: object) -> str:
    if not isinstance(path := spelling(value), str) or "\0" in path:
        raise invalid(field, "must be the path of a directory")
    return path


def offer(field: str, value: object) -> tuple[str, str]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise invalid(field, "must be a pair: the task, and the key that holds it")
    return name(field, value[0]), key(field, value[1])


def deadline_us(field: str, value: object) -> int:
    """A time on the wall clock, or below zero, the complement of a duration."""
    if isinstance(value, datetime):
        return instant_us(field, value)
    return ~period_us(field, value)


def data(field: str, value: object) -> str:
    """Any JSON value, as JSON text: in that form nothing in it can upset the record around it."""
    # Measured before it is written out, so that a cycle or a shared subtree is refused quickly.
    level, size = [value], 0
    for depth in range(limits.DATA_DEPTH + 1):
        below: list[object] = []
        for item in level:
            size += len(item) if isinstance(item, (str, dict, list, tuple)) else 0
            if size > limits.TEXT_BYTES:
                raise invalid(field, "is larger than 1 MiB; pin a file instead")
            if isinstance(item, (dict, list, tuple)) and depth == limits.DATA_DEPTH:
                raise invalid(field, f"is nested deeper than {limits.DATA_DEPTH} levels")
            if isinstance(item, dict):
                if not all(isinstance(label, str) for label in item):
                    raise invalid(field, "has an object key that is not a string")
                below += item
                below += item.values()
            elif isinstance(item, (list, tuple)):
                below += item
        if not (level := below):
            break
    try:
        written = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise invalid(field, f"is not a JSON value: {error}") from None
    return text(field, written)


def loaded(written: str | None) -> Any:
    if written is None:
        return None
    return json.loads(written)


def same_data(written: str | None) -> str:
    """A form in which the order of object keys makes no difference."""
    return json.dumps(loaded(written), sort_keys=True)


def choices(field: str, value: object, allowed: tuple[str, ...]) -> tuple[str, ...]:
    """One of `allowed`, several, or none."""
    if value is None:
        return ()
    chosen = (value,) if isinstance(value, str) else tuple(several(field, value, 100))
    if not chosen or not all(choice in allowed for choice in chosen):
        raise invalid(field, f"must be one or more of {', '.join(allowed)}")
    return chosen


def name_prefix(field: str, value: object) -> str:
    if value is None or value == "":
        return ""
    return unicodedata.normalize("NFC", line(field, value, limits.NAME_CHARS))
