"""From what people type, or keep in files, to values."""

import json
import re
import sys
from collections.abc import Callable
from datetime import datetime
from typing import Any

from leasebook.lifecycle import limits
from leasebook.lifecycle.refusals import invalid

Converter = Callable[[str, str], Any]
_UNITS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def number(field: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text.strip()):
        raise invalid(field, f"must be a whole number that is not negative, not {text!r}")
    return int(text)


def integer(field: str, text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,19}", text.strip()):
        raise invalid(field, f"must be a whole number, not {text!r}")
    return int(text)


def duration(field: str, text: str) -> float:
    found = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+) ?(ms|s|m|h|d|)", text.strip())
    if not found:
        raise invalid(field, f"must be a duration such as 90, 90s, 10m or 2h, not {text!r}")
    return float(found[1]) * _UNITS[found[2]]


def moment(field: str, text: str) -> datetime:
    try:
        found = datetime.fromisoformat(text.strip())
    except ValueError:
        raise invalid(field, f"must be a time such as 2030-01-31T09:00Z, not {text!r}") from None
    if found.tzinfo is None:
        raise invalid(field, f"{text!r} has no time zone; write it as 2030-01-31T09:00Z or +01:00")
    return found


def or_moment(convert: Converter) -> Converter:
    """The converter that also takes a time, which begins with its year."""
    return lambda field, text: (moment if re.match(r"\s*[0-9]+[-/]", text) else convert)(
        field, text
    )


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
