"""JSON values as text or Markdown. Users' text is escaped for whichever it is."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from unicodedata import combining, east_asian_width

from leasebook.json_output import json_line
from leasebook.replay.text import visible

_CELL_CHARS = 60


def markdown(text: str) -> str:
    # Colons, dots and at signs only where they would start a link.
    return re.sub(r"[\\`*_\[\]<>|~&#$!@]|:(?=//)|(?<=www)\.", r"\\\g<0>", visible(text))


def cell(value: Any) -> str:
    if value is None or value == []:
        return "-"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return value if isinstance(value, str) else json_line(value)


def shortened(text: str | None) -> str | None:
    return text and (text if len(text) <= _CELL_CHARS else text[: _CELL_CHARS - 1] + "…")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if combining(c) else 1 + (east_asian_width(c) in "WF") for c in text)


def markdown_table(headings: Sequence[str], rows: Iterable[Iterable[Any]]) -> Iterator[str]:
    yield f"| {' | '.join(map(markdown, headings))} |"
    yield "|---" * len(headings) + "|"
    for row in rows:
        yield f"| {' | '.join(markdown(cell(value)) for value in row)} |"


def table(form: str, columns: Sequence[str], items: Sequence[dict[str, Any]]) -> Iterator[str]:
    rows = [[item.get(column) for column in columns] for item in items]
    if form == "markdown":
        yield from markdown_table(columns, rows)
        return
    cells = [list(columns), *([visible(cell(value)) for value in row] for row in rows)]
    widths = [min(max(map(_width, column)), _CELL_CHARS) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (text + " " * (w - _width(text)) for text, w in zip(row, widths, strict=True))
        yield "  ".join(padded).rstrip()


def _flattened(fields: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for label, value in fields.items():
        if value is None or value in ([], {}):
            continue
        if label == "data" or not isinstance(value, (dict, list)):
            yield path + label, value
        elif isinstance(value, dict):
            yield from _flattened(value, f"{path}{label}.")
        elif isinstance(value[0], dict):
            yield from ((path + label, "  ".join(map(cell, item.values()))) for item in value)
        else:
            yield path + label, value


def record(form: str, fields: dict[str, Any]) -> Iterator[str]:
    if form == "markdown":
        yield from markdown_table(("field", "value"), _flattened(fields))
        return
    for label, value in _flattened(fields):
        # The bar keeps a line of someone's text from passing for a field.
        first, *more = cell(value).split("\n")
        yield f"{visible(label)}: {visible(first)}"
        yield from (f"  | {visible(line)}" for line in more)
