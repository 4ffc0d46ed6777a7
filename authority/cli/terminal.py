"""Tables, colour, progress and redrawing, by way of rich, which is imported only when needed."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import zip_longest
from typing import Any, TextIO
lazy from shutil import get_terminal_size

lazy from rich.cells import cell_len, set_cell_size
lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.progress import BarColumn, Progress, TimeRemainingColumn
lazy from rich.text import Text

from leasebook.replay.text import visible

_GAP, _NARROWEST = 2, 6
_PROGRESS_AFTER_SECONDS, _PROGRESS_EVERY_SECONDS = 0.5, 0.1
_COLOURS = {
    **dict.fromkeys(("active", "adopted", "reported", "reachable"), "green"),
    **dict.fromkeys(("revoked", "blocked", "deferred", "declined"), "yellow"),
    **dict.fromkeys(("expired", "abandoned", "failed", "unreachable"), "red"),
}


class Rendered(str):
    """A line in which users' text is escaped already, so that any sequence in it is ours."""


def escaped(line: str) -> str:
    return line if type(line) is Rendered else visible(line)


def is_terminal(stream: TextIO | None) -> bool:
    """Whether it can be drawn on."""
    return bool(stream and stream.isatty()) and os.environ.get("TERM") != "dumb"


def size() -> os.terminal_size:
    """The terminal's, or else 80 by 24. $COLUMNS and $LINES go before both."""
    return get_terminal_size((80, 24))


def _console(stream: TextIO, **options: Any) -> Console:
    console = Console(file=stream, force_terminal=is_terminal(stream), **options)
    # Rich itself keeps bold under NO_COLOR, and an old Windows console takes no sequences.
    if os.environ.get("NO_COLOR") or console.legacy_windows:
        return Console(
            file=stream, force_terminal=is_terminal(stream), color_system=None, **options
        )
    return console


def styled(*parts: str | tuple[str, str]) -> Rendered:
    """One line, of plain texts and of pairs of a text and its style."""
    pairs = [(part, "") if isinstance(part, str) else part for part in parts]
    if not is_terminal(sys.stdout):
        return Rendered("".join(visible(text) for text, _ in pairs))
    line = Text.assemble(*((visible(text), style) for text, style in pairs))
    console = _console(sys.stdout, soft_wrap=True)
    with console.capture() as captured:
        console.print(line, end="")
    return Rendered(captured.get())


def clipped(text: str, cells: int, keep_end: bool = True) -> str:
    """Escaped, and in that many cells. Names tend to differ at their ends, so the middle goes."""
    if cell_len(text := visible(text)) <= cells:
        return text
    end = set_cell_size(text[::-1], cells // 2 * keep_end).rstrip()[::-1]
    return f"{set_cell_size(text, max(cells - 1 - cell_len(end), 0)).rstrip()}…{end}"


def _fitted(widths: list[int], room: int, prose: int | None) -> list[int]:
    """Narrow the prose first, to a few words, and then whichever column is widest."""
    room -= _GAP * (len(widths) - 1)
    if prose is not None:
        widths[prose] = min(widths[prose], max(room - sum(widths) + widths[prose], 2 * _NARROWEST))
    while sum(widths) > room and max(widths) > _NARROWEST:
        widths[widths.index(max(widths))] -= 1
    return widths


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], one_line: bool = False
) -> Iterator[Rendered]:
    """It fits the terminal. Cells are folded, or with `one_line` clipped; a BRIEF always is."""
    cells = [["-" if cell in (None, "") else visible(str(cell)) for cell in row] for row in rows]
    prose = headings.index("BRIEF") if "BRIEF" in headings else None
    natural = [max(map(cell_len, column)) for column in zip(headings, *cells, strict=True)]
    widths = _fitted(natural, size().columns, prose)
    console, coloured = _console(sys.stdout), cache(styled)

    def lines(at: int, cell: str, style: str) -> list[str]:
        """A cell's, each filled up to the next column. Rich's own tables take ten times as long."""
        if cell_len(cell) <= (width := widths[at]):
            parts = [cell]
        elif one_line or at == prose:
            parts = [clipped(cell, width, keep_end=at != prose)]
        else:
            parts = [line.plain for line in Text(cell).wrap(console, width, overflow="fold")]
        return [
            (coloured((part, style)) if style else part) + " " * (width + _GAP - cell_len(part))
            for part in parts
        ]

    def style(at: int, cell: str) -> str:
        return _COLOURS.get(cell, "") if headings[at] in ("STATE", "STATUS") else ""

    for row in (headings, *cells) if cells else ():
        columns = [
            lines(at, cell, "bold" if row is headings else style(at, cell))
            for at, cell in enumerate(row)
        ]
        for parts in zip_longest(*columns):
            filled = (part or " " * (w + _GAP) for part, w in zip(parts, widths, strict=True))
            yield Rendered("".join(filled).rstrip(" "))


@contextmanager
def redrawing() -> Iterator[Callable[[Iterable[str]], None]]:
    """Gives a function that draws escaped lines in place of those that it drew before."""

    def draw(lines: Iterable[str]) -> None:
        live.update(Text.from_ansi("\n".join(lines)), refresh=True)

    with Live(console=_console(sys.stdout), auto_refresh=False, redirect_stdout=False) as live:
        live.console.show_cursor()  # or a kill would leave it hidden
        yield draw


class ProgressBar:
    """On standard error, if that is a terminal, once the work has gone on for a moment."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._due = time.monotonic() + _PROGRESS_AFTER_SECONDS
        self._wanted = is_terminal(sys.stderr)

    def __call__(self, done: int, total: int) -> None:
        if not self._wanted or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _PROGRESS_EVERY_SECONDS
        if not self._bar:
            self._bar = Progress(
                "{task.completed:,} of {task.total:,} events",
                BarColumn(),
                TimeRemainingColumn(),
                console=_console(sys.stderr),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._task = self._bar.add_task("", completed=done, total=total)
            self._bar.start()
            self._bar.console.show_cursor()
        self._bar.update(self._task, completed=done, total=total, refresh=True)

    def clear(self) -> None:
        """Make way for other output. It comes back if the work goes on."""
        if bar := self._bar:
            self._bar = None
            bar.stop()

    def close(self) -> None:
        self._wanted = False
        self.clear()
