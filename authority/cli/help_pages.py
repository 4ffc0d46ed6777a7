"""The text of `--help`."""

import re
from textwrap import fill

from .options import RUNNERS, Command, Option

_WIDTH = 88

_EXIT = (
    "Exit status: 0 done; 1 refused; 2 bad arguments; 3 replayed, but the lease is no longer held; "
    "4 trouble with the store."
)


def _row(left: str, right: str, column: int) -> str:
    lead = f"  {left}".ljust(column)
    if len(left) > column - 4:
        return f"  {left}\n" + _row("", right, column)
    return fill(
        right, _WIDTH, initial_indent=lead, subsequent_indent=" " * column, break_on_hyphens=False
    )


def _paragraphs(command: Command) -> list[str]:
    """The summary, then the notes. An operation's `arguments` are spelled as options."""
    flags = {option.name: option.flag for option in command.options}
    text = re.sub(r"`(\w+)`", lambda quoted: flags.get(quoted[1], quoted[0]), command.help)
    summary, *notes = re.split(r"\.\s", text, maxsplit=1)
    parts = [summary, *re.split(r"\n\s*\n", "".join(notes))]
    return [" ".join(part.split()) for part in parts if part.strip()]


def overview(table: dict[str, Command]) -> str:
    rows = (_row(name, _paragraphs(command)[0], 20) for name, command in table.items())
    return "\n".join(
        ["usage: leasebook COMMAND [OPTIONS]", "", *rows, "", "Each command has its own --help."]
    )


def _spelled(option: Option, alias: bool = False) -> str:
    flags = f"{option.flag}, {option.alias}" if alias and option.alias else option.flag
    return f"{flags} {option.value or ''}".strip() + "…" * (option.repeats and option.is_operand)


def page(command: Command) -> str:
    name, (summary, *notes) = command.name, _paragraphs(command)
    usage = [
        ("-- " * (option.flag == "COMMAND") + _spelled(option))
        if option.required
        else f"[{_spelled(option)}]"
        for option in command.options
        if option.required or option.is_operand
    ]
    usage.insert(len(usage) - (name in RUNNERS), "[OPTIONS]")
    rows = (
        _row(_spelled(o, True), o.help + " (repeatable)" * (o.repeats and not o.is_operand), 28)
        for o in command.options
    )
    filled = (
        fill(note, _WIDTH, break_on_hyphens=False)
        for note in notes + [_EXIT] * (name not in RUNNERS)
    )
    head = f"usage: leasebook {name} {' '.join(usage)}"
    return "\n\n".join([head, summary + ".", "\n".join(rows), *filled])
