"""From what people type, or keep in files, to values."""

import json
import re
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from leasebook.lifecycle import limits
from leasebook.lifecycle.refusals import invalid

Converter = Callable[[str, str], Any]
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_AMOUNT = rf"({_NUMBER}) ?(ms|s|m|h|d)"
_AMOUNTS = rf"(?:{_AMOUNT}\s*)+"
_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_TIMELIKE = r"(?i)[0-9][-/:]|\b(ago|in|now|yesterday|today|tomorrow)\b"


def number(field: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text.strip()):
        raise invalid(field, f"must be a whole number that is not negative, not {text!r}")
    return int(text)


def integer(field: str, text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,19}", text.strip()):
        raise invalid(field, f"must be a whole number, not {text!r}")
    return int(text)


def duration(field: str, text: str) -> float:
    if re.fullmatch(_NUMBER, text.strip()):
        return float(text)
    if not re.fullmatch(_AMOUNTS, text.strip()):
        raise invalid(field, f"must be a duration such as 90, 90s, 10m or 1h30m, not {text!r}")
    return sum(float(count) * _UNITS[unit] for count, unit in re.findall(_AMOUNT, text))


def _spelled_moment(field: str, text: str) -> datetime:
    """It has no zone if it is a local time."""
    now = datetime.fromtimestamp(time.time(), UTC)
    if text == "now":
        return now
    if found := re.fullmatch(rf"in ({_AMOUNTS})", text):
        return now + timedelta(seconds=duration(field, found[1]))
    if found := re.fullmatch(rf"({_AMOUNTS})(?:ago)?", text):
        return now - timedelta(seconds=duration(field, found[1]))
    found = re.fullmatch(r"(yesterday|today|tomorrow)? ?([0-9]{1,2}:.+)?", text)
    if found and text:
        day = now.astimezone().date() + timedelta(_DAYS[found[1] or "today"])
        hours, _, rest = (found[2] or "0:00").partition(":")
        text = f"{day} {hours:0>2}:{rest}"
    # Python takes any character between date and time, and so would read a zone as a time.
    if not re.fullmatch(r"[0-9]{4}-?[0-9w]{2,3}-?[0-9]{1,2}([t ].+)?", text):
        raise ValueError
    return datetime.fromisoformat(text.upper())


def moment(field: str, text: str) -> datetime:
    try:
        found = _spelled_moment(field, " ".join(text.lower().split()))
        first, second = (found.replace(fold=fold).astimezone() for fold in (0, 1))
    except ValueError, OverflowError, OSError:
        examples = "'10m ago', 14:30, '2030-01-31 09:00' or 2030-01-31T09:00Z"
        raise invalid(field, f"must be a time such as {examples}, not {text!r}") from None
    if first == second:
        return found if found.tzinfo else first
    if first.replace(tzinfo=None) != found:
        raise invalid(field, f"{text!r} is no time here: the clocks go forward over it")
    either = f"{first.isoformat()} or {second.isoformat()}"
    raise invalid(field, f"{text!r} comes twice here, as the clocks go back; write {either}")


def or_moment(convert: Converter) -> Converter:
    """The converter that also takes a time."""
    return lambda field, text: (moment if re.search(_TIMELIKE, text) else convert)(field, text)


def prose(field: str, text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).rstrip()


def _file(field: str, path: str, most_chars: int) -> str:
    shown = "standard input" if path == "-" else repr(path)
    try:
        source = sys.stdin.fileno() if path == "-" else path
        with open(source, encoding="utf-8-sig", closefd=path != "-") as file:
            text = file.read(most_chars + 1)
    except UnicodeDecodeError:
        raise invalid(field, f"from {shown} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise invalid(field, f"can't be read from {shown}: {error.strerror}") from None
    if len(text) > most_chars:
        raise invalid(field, f"from {shown} is larger than {most_chars >> 20} MiB")
    if "\0" in text:
        raise invalid(field, f"from {shown} holds NUL bytes; save it as UTF-8 text")
    return text


def prose_file(field: str, path: str) -> str:
    return prose(field, _file(field, path, limits.TEXT_BYTES + 2))


def names_file(field: str, path: str) -> list[str]:
    return [name for line in _file(field, path, 64 << 20).split("\n") if (name := line.strip())]


def data(field: str, text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for label, value in pairs:
            if label in found:
                raise invalid(field, f"has the key {label!r} twice in one object")
            found[label] = value
        return found

    try:
        return json.loads(text.removeprefix("\ufeff"), object_pairs_hook=unique)
    except RecursionError:
        raise invalid(field, f"is nested deeper than {limits.DATA_DEPTH} levels") from None
    except ValueError as error:
        raise invalid(field, f"is not JSON: {error}") from None


def data_file(field: str, path: str) -> Any:
    return data(field, _file(field, path, 8 * limits.TEXT_BYTES))  # room for indentation
