"""Commands that copy, move, mend and archive a book."""

import leasebook
from leasebook.cli.converters import moment
from leasebook.cli.invocation import STORE_TROUBLE, Invocation, with_password
from leasebook.cli.options import ARCHIVE, BOOK, SHARED, Commands, Option, operand
from leasebook.cli.text import books
from leasebook.journal import locate
from leasebook.json_output import plain

_DESTINATION = operand("DESTINATION", "a new directory, sqlite:///path or postgresql://…?book=NAME")
_BACKUP = operand("BACKUP", "the copy to activate")
_REPLACE = Option("--replace", "LOCATION", "put the result in place of that book, kept aside")
_ACTIVATING = (
    Option("--to", "LOCATION", "write the result there, as a new book"),
    _REPLACE._replace(convert=lambda _, location: with_password(location)),
    Option("--fork", None, "with --to: give the result an id of its own, for a drill"),
    Option("--source-gone", None, "the book that this replaces can never be used again"),
    Option("--workers-stopped", None, "every worker is stopped, so grant leases at once"),
    SHARED,
)
_LIFTED = (
    "Two books must never grant the same tasks, so give --replace, --fork or --source-gone. "
    "History may be missing, so all leases end, generations jump above any that was granted, and "
    "no lease is granted for 24 hours unless you give --workers-stopped. To end that wait later, "
    "run `leasebook restore BOOK --workers-stopped`."
)

COMMANDS = Commands()


@COMMANDS.add("copy", _DESTINATION, SHARED)
def _copy(call: Invocation) -> None:
    """Take a verified, sealed backup of a live book.

    The backup can be read and audited, and grants nothing until it is restored.
    """
    verdict = call.offline(leasebook.copy)
    backup = locate(call.values["destination"]).location
    call.answer({"backup": backup, "head": verdict.head}, lambda _: books.backup(backup, verdict))


@COMMANDS.add("move", _DESTINATION, SHARED)
def _move(call: Invocation) -> None:
    """Move a book to another place or store.

    Leases and receipts carry over, and the source answers book_sealed. If the move is
    interrupted, run it again.
    """
    call.answer(call.offline(leasebook.move), books.activation)


@COMMANDS.add("restore", _BACKUP, *_ACTIVATING, notes=_LIFTED, without=BOOK)
def _restore(call: Invocation) -> None:
    """Make a backup the authority. With --to or --replace, the backup itself stays sealed."""
    call.answer(leasebook.restore(**call.values, progress=call.progress), books.activation)


@COMMANDS.add("repair", *_ACTIVATING, ARCHIVE, notes=_LIFTED)
def _repair(call: Invocation) -> int:
    """Say what is damaged, and on request save the rest. The damaged book is kept."""
    found = call.offline(leasebook.repair)
    if found.problem is None or found.written:
        fields = found if found.written else {"verdict": "sound", "kept": found.kept}
        call.answer(fields, lambda _: books.diagnosis(found))
        return 0
    tasks = ", ".join(map(repr, found.lost_tasks))
    advice = (
        f"{found.kept:,} events are sound; "
        f"at least {found.lost:,} would be lost{tasks and ', some about '}{tasks}. "
        f"Add --replace {locate(call.location()).location} to keep the sound ones"
    )
    if found.needs_archive:
        advice = "Its first events were archived: add --archive for each directory that has some"
    message = f"{found.problem.partition('. Nothing was changed')[0]}. {advice}"
    return call.fail(STORE_TROUBLE, "book_damaged", message, plain(found))


@COMMANDS.add(
    "archive",
    Option("--to", "DIRECTORY", "this book's archive; it is made if its parent exists", True),
    Option("--before", "TIME", "only events before then, such as '30d ago'", convert=moment),
    SHARED._replace(help="open the archive to its group, not just to you"),
)
def _archive(call: Invocation) -> None:
    """Move old events, compressed, out of a book that is in use.

    Leases, open handoffs and the last 1,000 events stay, and no old intent can apply again. Nothing
    is removed until the archive has been read back. If it is interrupted, run it again.
    """
    call.answer(call.offline(leasebook.archive), books.archival)
