"""Commands that show how things stand."""

import sys
import time
from collections.abc import Iterable, Iterator

from attrs import evolve

from leasebook import BookStatus
from leasebook.cli import formatting, terminal
from leasebook.cli.invocation import Invocation, user_name
from leasebook.cli.options import Commands, Option, duration
from leasebook.cli.retrying import Patience
from leasebook.cli.text import leases
from leasebook.cli.text.status import Screen
from leasebook.json_output import plain
from leasebook.lifecycle import limits
from leasebook.lifecycle.refusals import invalid
from leasebook.workspace.scope_paths import paths_from_root

_SHORTEST_SECONDS = 0.1

COMMANDS = Commands()


def _statuses(call: Invocation, seconds: float) -> Iterator[BookStatus]:
    call.patience = Patience(None)
    book = call.reader
    while True:
        status = Patience(None).retry(book.status)
        call.progress.close()
        yield status
        time.sleep(seconds)


@COMMANDS.add(
    "status",
    Option("--watch", None, "keep it up to date, until Ctrl-C", alias="-w"),
    duration("--interval", "how often --watch looks (default: 1s)"),
    Option("--all", None, "every holder and queue, and the ten newest of each trouble"),
)
def _status(call: Invocation) -> None:
    """Show who holds what, who waits, and what is stuck.

    Each thing that is stuck comes with a command that deals with it. Where the output is not a
    terminal, --watch prints the status again whenever it changes.
    """

    def lines(status: BookStatus) -> Iterable[str]:
        screen = Screen(status, call.reader.location, call.suggest, user_name() or "NAME")
        if call.format == "markdown":
            return screen.markdown()
        return call.lines(status, lambda _: screen.lines("all" in call.values))

    seconds = call.values.get("interval", 1)
    if not _SHORTEST_SECONDS <= seconds <= limits.TTL_SECONDS:
        raise invalid("interval", "must be from 100ms to 1d")
    if "watch" not in call.values:
        if "interval" in call.values:
            raise invalid("interval", "goes with --watch")
        call.write(*lines(call.reader.status()))
    elif call.format == "text" and terminal.is_terminal(sys.stdout):
        statuses = _statuses(call, seconds)
        status = next(statuses)  # first, so that an error or a progress bar has the terminal
        with terminal.redrawing() as draw:
            while True:
                draw(lines(status))
                status = next(statuses)
    else:
        last = None
        for status in _statuses(call, seconds):
            if last is None or evolve(last, at=status.at) != status:
                call.stream([*[""] * bool(last and call.format != "json"), *lines(status)])
            last = status


@COMMANDS.add("who", Option("PATH", None, "a file or a directory, from here", True, repeats=True))
def _who(call: Invocation) -> None:
    """Show whose scopes or reads cover each path.

    A path is taken literally, and is shown as scopes are stored: from the root.
    """
    book = call.reader
    found = book.who(paths_from_root(call.values["path"], book.location))
    if call.format != "markdown":
        call.answer({"paths": found}, lambda _: leases.covering(found))
        return
    rows = [{"path": path} | lease for path in found for lease in plain(found[path]) or [{}]]
    call.write(*formatting.markdown_rows("path owner task expires_at scopes reads", rows))
