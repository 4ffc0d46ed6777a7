"""One run of a command: its values, its book and its output."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple
lazy from getpass import getuser

import leasebook
from leasebook.commit.threads import log
from leasebook.journal import StoreError, locate, redacted
from leasebook.journal.addresses import MEMORY
from leasebook.json_output import json_line, plain
from leasebook.lifecycle.refusals import invalid
from leasebook.replay.text import visible
lazy from leasebook.workspace.finding import default_book
lazy from leasebook.workspace.scope_paths import from_root

from . import formatting, terminal
from .retrying import Patience
lazy from .text import refusals, suggestions
lazy from .text.suggestions import Suggest, quoted

REFUSED, BAD_ARGUMENTS, NOT_HELD, STORE_TROUBLE = 1, 2, 3, 4

type Text[T] = Callable[[T], Iterable[str]]


class Listing[T](NamedTuple):
    """How a list is shown: its name in JSON, its columns in Markdown, and its text."""

    name: str
    columns: str
    table: Text[Sequence[T]]
    empty: str


def user_name() -> str | None:
    with suppress(OSError, KeyError, ImportError):  # as in a container whose uid has no name
        return getuser()
    return None


def with_password(location: str) -> str:
    """Suggested commands name a book without its password, and $LEASEBOOK may have that."""
    usual = os.environ.get("LEASEBOOK")
    return usual if usual and redacted(usual) == location else location


def _open_to_read(location: str, **options: Any) -> leasebook.Book:
    """As a writer if that can be done, because a writer's word on what has lapsed is final."""
    try:
        return leasebook.open(location, **options)
    except StoreError as error:
        if error.code != "store_unavailable":
            raise
        return leasebook.open(location, readonly=True, **options)


class Invocation:
    def __init__(self) -> None:
        self.name = ""  # of the command, once that is found
        self.values: dict[str, Any] = {}
        self.format = "text"
        self.named_book: str | None = None
        self.named_format: str | None = None
        self.made_key: dict[str, str] = {}
        self.failure_status: int | None = None
        self.mended: Callable[[str], list[str]] = lambda field: []
        self.opened = ExitStack()
        self.progress = terminal.ProgressBar()
        self.opened.callback(self.progress.close)

    def location(self, for_init: bool = False) -> str:
        named, usual = self.named_book, os.environ.get("LEASEBOOK")
        if (usual if named is None else named) == MEMORY:
            raise invalid(
                "book",
                f"can't be {MEMORY}, which would vanish with this command and exclude nobody; "
                f"write ./{MEMORY} for a directory of that name",
            )
        if named is not None:
            return with_password(named)
        if usual:
            return usual
        return default_book(for_init)

    @cached_property
    def patience(self) -> Patience:
        """How long an outage is waited out before the book is open. Set it before `book`."""
        return Patience(self.values.get("wait", 0))

    @cached_property
    def book(self) -> leasebook.Book:
        return self._opened_by(leasebook.open)

    @cached_property
    def reader(self) -> leasebook.Book:
        """The book, for a command that works even where it can't be written."""
        return self._opened_by(_open_to_read)

    def offline[T](self, function: Callable[..., T]) -> T:
        """Call a function that opens the book for itself, and may take long."""
        return function(self.location(), **self.values, progress=self.progress)

    def _opened_by(self, opener: Callable[..., leasebook.Book]) -> leasebook.Book:
        locate(location := self.location())  # a malformed address won't get better
        attempt = partial(opener, location, clock=time.time, progress=self.progress)
        book = self.opened.enter_context(self.patience.retry(attempt))
        self.progress.clear()
        if "wait" in self.values:
            self.values["wait"] = self.patience.left()
        return book

    def root_scopes(self) -> None:
        """Replace the scopes that were typed with those to store."""
        if not (typed := self.values.keys() & {"scopes", "reads"}):
            return
        try:
            location = locate(self.location()).location
        except StoreError:
            return  # the command meets the same error, and has its own exit status for it
        for name in typed:
            self.values[name] = from_root(self.values[name], ".", location)

    def show_warnings(self) -> None:
        """Print the library's warnings on standard error, until the book is closed."""
        handler = logging.Handler(logging.WARNING)
        handler.emit = self._warn  # type: ignore[method-assign]
        log.addHandler(handler)
        self.opened.callback(log.removeHandler, handler)

    def _warn(self, record: logging.LogRecord) -> None:
        with suppress(OSError, RuntimeError):  # a closed stream must not stop a lease's renewal
            self.progress.clear()
            if sys.stderr:
                sys.stderr.write(f"leasebook: warning: {visible(record.getMessage())}\n")

    def inspect_arguments(self, task: str | None) -> list[str]:
        options = ["--book", locate(self.location()).location, "--format", self.format]
        if task is None:
            return ["list", *options]
        return ["inspect", *options, "--", task] if task[0] == "-" else ["inspect", task, *options]

    @cached_property
    def suggest(self) -> Suggest:
        return Suggest(self.named_book)

    def stream(self, lines: Iterable[str], flush: bool = False) -> None:
        if not sys.stdout:  # the caller has closed it
            return
        for line in lines:
            self.progress.clear()
            sys.stdout.write(line + "\n")
            if flush:
                sys.stdout.flush()
        sys.stdout.flush()

    def write(self, *lines: str) -> None:
        self._print(lines)

    def _print(self, lines: Iterable[str]) -> None:
        with suppress(BrokenPipeError):  # the exit status still tells what happened
            self.stream(lines)

    def lines[T](self, value: T, text: Text[T] | None, **more: Any) -> Iterable[str]:
        """`value` and `more` in the format that was asked for. As text, `text` tells of them."""
        if text and self.format == "text":
            return map(terminal.escaped, text(value))
        fields = plain(value) | plain(more)
        if self.format == "json":
            return [json_line({"ok": True} | fields)]
        if fields.get("lapsed") is False:
            del fields["lapsed"]
        if receipt := fields.pop("receipt", None):
            fields["receipt"] = f"event {receipt['seq']} at {receipt['at']}"
        return formatting.record(self.format, fields)

    def answer[T](self, value: T, text: Text[T] | None, **more: Any) -> None:
        self._print(self.lines(value, text, **more))

    def show(self, value: Any, **more: Any) -> None:
        """As `answer`, for a value whose fields speak for themselves."""
        self.answer(value, None, **more)

    def table[T](self, listing: Listing[T], items: Sequence[T], **more: Any) -> None:
        if self.format == "markdown":
            self._print(formatting.markdown_rows(listing.columns, items))
        else:
            lines = listing.table(items) if items and self.format == "text" else [listing.empty]
            self.answer({listing.name: items}, lambda _: lines, **more)

    def page[T](self, listing: Listing[T], items: Sequence[T], by: str, limit: int = 0) -> None:
        """A list that, if it is full, says how to go on after its last item."""
        full = items and len(items) == self.values.get("limit", limit)
        self.table(listing, items, next=(after := getattr(items[-1], by) if full else None))
        if after and self.format != "json":
            self.write("", f"There may be more; add --after {visible(quoted(str(after)))}")

    def fail(self, status: int, code: str, message: str, facts: dict[str, Any]) -> int:
        self.progress.clear()
        fields = {"code": code, "message": message} | plain(facts)
        if self.format == "json":
            self.write(json_line({"ok": False} | fields))
            return status
        if self.format == "markdown":
            for label in fields.keys() & {"inspect", "args"}:
                fields[label] = suggestions.command_line(fields[label])
            self.write(*formatting.record("markdown", fields))
        else:
            lines = refusals.lines(self.name, code, message, facts, self.suggest)
            print(*map(visible, lines), sep="\n", file=sys.stderr)
        return status
