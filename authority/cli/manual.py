"""The text of `--help`."""

from textwrap import fill

from .grammar import Command, Option, options_of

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


def overview(table: dict[str, Command]) -> str:
    rows = (_row(name, command.summary, 20) for name, command in table.items())
    return "\n".join(
        ["usage: leasebook COMMAND [OPTIONS]", "", *rows, "", "Each command has its own --help."]
    )


def _spelled(option: Option, alias: bool = False) -> str:
    flags = f"{option.flag}, {option.alias}" if alias and option.alias else option.flag
    return f"{flags} {option.value or ''}".strip() + "…" * (option.repeats and option.is_operand)


def page(name: str, command: Command) -> str:
    usage = [
        ("-- " * (option.flag == "COMMAND") + _spelled(option))
        if option.required
        else f"[{_spelled(option)}]"
        for option in command.options
        if option.required or option.is_operand
    ]
    usage.insert(len(usage) - (name == "run"), "[OPTIONS]")
    rows = [
        _row(
            _spelled(option, True),
            option.help + " (repeatable)" * (option.repeats and not option.is_operand),
            28,
        )
        for option in options_of(command)
    ]
    notes = [fill(paragraph, _WIDTH) for paragraph in command.notes.split("\n") if paragraph]
    head = f"usage: leasebook {name} {' '.join(usage)}"
    status = [] if name == "run" else [fill(_EXIT, _WIDTH)]
    return "\n\n".join([head, command.summary + ".", "\n".join(rows), *notes, *status])
