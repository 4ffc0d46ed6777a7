"""Commands that copy, move and mend a book."""

import os
from typing import Any

from leasebook.cli.grammar import BOOK, Command, Option
from leasebook.cli.invocation import STORE_TROUBLE, Invocation
from leasebook.cli.options import SHARED, operand
from leasebook.journal import locate, redacted
from leasebook.json_output import plain
from leasebook.recovery import copies

_DESTINATION = operand("DESTINATION", "a new directory, sqlite:///path or postgresql://…?book=NAME")
_STOPPED = Option("--workers-stopped", None, "every worker is stopped, so grant leases at once")
_WAYS_ON = (
    Option("--replace", "LOCATION", "put the result in place of that book, which is kept aside"),
    Option("--fork", None, "with --to: give the result an id of its own, for a drill"),
    Option("--source-gone", None, "the book that this replaces can never be used again"),
)
_LIFTED = (
    "Two books must never grant the same tasks, so give --replace, --fork or --source-gone. "
    "History may be missing, so all leases end, generations jump above any that was granted, and "
    "no lease is granted for 24 hours unless you give --workers-stopped. To end that wait later, "
    "run `leasebook restore BOOK --workers-stopped`."
)


def _copy(call: Invocation) -> None:
    verdict = copies.copy(call.location(), **call.values, progress=call.progress)
    call.show({"backup": locate(call.values["destination"]).location, "head": verdict.head})


def _with_password(call: Invocation) -> dict[str, Any]:
    """A refusal names the book to replace without its password, and the variable may have that."""
    usual = os.environ.get("LEASEBOOK")
    named = usual and call.values.get("replace") == redacted(usual)
    return call.values | {"replace": usual} if named else call.values


def _restore(call: Invocation) -> None:
    call.show(copies.restore(**_with_password(call), progress=call.progress))


def _repair(call: Invocation) -> int:
    found = copies.repair(call.location(), **_with_password(call), progress=call.progress)
    if found.problem is None or found.written:
        call.show(found if found.written else {"verdict": "sound", "kept": found.kept})
        return 0
    tasks = ", ".join(map(repr, found.lost_tasks))
    message = (
        f"{found.problem.partition('. Nothing was changed')[0]}. {found.kept:,} events are sound; "
        f"at least {found.lost:,} would be lost{tasks and ', some about '}{tasks}. "
        f"Add --replace {locate(call.location()).location} to keep the sound ones"
    )
    return call.fail(STORE_TROUBLE, "book_damaged", message, plain(found))


COMMANDS = {
    "copy": Command(
        "Take a verified, sealed backup of a live book",
        _copy,
        (_DESTINATION, SHARED),
        "The backup can be read and audited, and grants nothing until it is restored.",
    ),
    "move": Command(
        "Move a book to another place or store",
        lambda call: call.show(copies.move(call.location(), **call.values, progress=call.progress)),
        (_DESTINATION, SHARED),
        "Leases and receipts carry over, and the source answers book_sealed. If the move is "
        "interrupted, run it again.",
    ),
    "restore": Command(
        "Make a backup the authority",
        _restore,
        (
            operand("BACKUP", "the copy to activate"),
            Option("--to", "LOCATION", "activate a new book there, and keep the backup sealed"),
            *_WAYS_ON,
            _STOPPED,
            SHARED,
        ),
        _LIFTED,
        without=(BOOK,),
    ),
    "repair": Command(
        "Say what is damaged, and on request save the rest",
        _repair,
        (
            Option("--to", "LOCATION", "write a new book there from what is sound"),
            *_WAYS_ON,
            _STOPPED,
            SHARED,
        ),
        f"The damaged book is kept. {_LIFTED}",
    ),
}
