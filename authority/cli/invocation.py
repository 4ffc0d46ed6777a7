"""One run of a command: its values, its book and its output."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import leasebook
from leasebook.core import new_key
from leasebook.journal import locate, redacted
from leasebook.plain import plain, to_json
from leasebook.replay.text import visible

from . import finding, layout

REFUSED, BAD_ARGUMENTS, NOT_HELD, STORE_TROUBLE = 1, 2, 3, 4
_PROGRESS_AFTER_SECONDS = 1.0


class Invocation:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.format = "text"
        self.named_book: str | None = None
        self.made_key: dict[str, str] = {}
        self.failure_status: int | None = None
        self.mended: Callable[[str], list[str]] = lambda field: []
        self.opened = ExitStack()
        self._showing_progress = False

    def location(self, for_init: bool = False) -> str:
        named, usual = self.named_book, os.environ.get("LEASEBOOK")
        if named is None:
            return usual or finding.default_book(for_init)
        # Suggested commands name a book without its password, and the variable may have that.
        return usual if usual and redacted(usual) == named else named

    @cached_property
    def book(self) -> leasebook.Book:
        return self.opened.enter_context(leasebook.open(self.location()))

    def ensure_key(self) -> None:
        if "key" not in self.values:
            self.made_key = {"key": new_key()}
            self.values |= self.made_key

    def inspect_arguments(self, task: str | None) -> list[str]:
        options = ["--book", locate(self.location()).location, "--format", self.format]
        if task is None:
            return ["list", *options]
        return ["inspect", *options, "--", task] if task[0] == "-" else ["inspect", task, *options]

    @cached_property
    def progress(self) -> Callable[[int, int], None] | None:
        if not sys.stderr.isatty():
            return None
        due = time.monotonic() + _PROGRESS_AFTER_SECONDS
        self.opened.callback(self._clear_progress)

        def show(done: int, total: int) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due, self._showing_progress = time.monotonic() + 0.2, True
                print(f"\r{done:,} of {total:,} events", end="", file=sys.stderr, flush=True)

        return show

    def _clear_progress(self) -> None:
        if self._showing_progress:
            self._showing_progress = False
            print("\r" + " " * 50, end="\r", file=sys.stderr, flush=True)

    def stream(self, lines: Iterable[str], flush: bool = False) -> None:
        for line in lines:
            self._clear_progress()
            sys.stdout.write(line + "\n")
            if flush:
                sys.stdout.flush()
        sys.stdout.flush()

    def write(self, *lines: str) -> None:
        with suppress(BrokenPipeError):  # the exit status still tells what happened
            self.stream(lines)

    def show(self, value: Any, **more: Any) -> None:
        fields = plain(value) | plain(more)
        if self.format == "json":
            self.write(to_json({"ok": True} | fields))
            return
        if receipt := fields.pop("receipt", None):
            fields["receipt"] = f"event {receipt['seq']} at {receipt['at']}"
        self.write(*layout.record(self.format, fields))

    def table(self, name: str, columns: str, items: Sequence[Any], **more: Any) -> None:
        if self.format == "json":
            self.show({name: items}, **more)
            return
        self.write(*self.rows(columns, items))
        if more.get("next"):
            self.write("", f"There may be more; add --after {visible(str(more['next']))}")

    def rows(self, columns: str, items: Sequence[Any]) -> Iterable[str]:
        rows = [plain(item) for item in items]
        for row in rows:
            if "brief" in row:
                row["id"], row["brief"] = row["id"][:12], layout.shortened(row["brief"])
        return layout.table(self.format, columns.split(), rows)

    def fail(self, status: int, code: str, message: str, facts: dict[str, Any]) -> int:
        fields = {"code": code, "message": message} | plain(facts)
        if self.format == "json":
            self.write(to_json({"ok": False} | fields))
            return status
        import shlex

        for label in ("inspect", "args"):
            if label in fields:
                fields[label] = shlex.join(["leasebook", *fields[label]])
        if self.format == "markdown":
            self.write(*layout.record("markdown", fields))
            return status
        mended = fields.get("args") if "field" not in fields else None
        hints = {label: fields.get(label) for label in ("key", "candidates", "inspect")}
        lines = layout.record("text", hints | {"try": mended})
        print(f"leasebook: {code}: {visible(message)}", *lines, sep="\n", file=sys.stderr)
        return status
