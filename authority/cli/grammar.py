"""Reads a command line against a table of commands, and says how to mend one that is wrong."""

from collections.abc import Callable
from importlib import import_module
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from leasebook.journal import redacted
from leasebook.lifecycle import Refused

if TYPE_CHECKING:
    from .invocation import Invocation

# Only the module of the command in hand is imported.
_MODULES = {
    "leases": "init acquire renew transfer release revoke reopen inspect check list claim",
    "run": "run",
    "serving": "watch mcp",
    "agents": "agent",
    "handoffs": "handoff",
    "audit": "log state explain verify report",
    "recovery": "copy move restore repair",
}
_MODULE_OF = {word: module for module, words in _MODULES.items() for word in words.split()}
_GROUPS = ("agent", "handoff")
FORMATS = ("text", "json", "markdown")


class Option(NamedTuple):
    """A flag, or an operand if `flag` is in capitals. It is a switch if it has no `value`."""

    flag: str
    value: str | None
    help: str
    required: bool = False
    convert: Callable[[str, str], Any] | None = None
    repeats: bool = False
    alias: str | None = None
    parameter: str | None = None

    @property
    def name(self) -> str:
        return self.parameter or self.flag.lstrip("-").lower().replace("-", "_")

    @property
    def is_operand(self) -> bool:
        return not self.flag.startswith("-")


class Command(NamedTuple):
    summary: str
    run: "Callable[[Invocation], int | None]"
    options: tuple[Option, ...] = ()
    notes: str = ""
    without: tuple[Option, ...] = ()  # of the options that every other command has


class Help(Exception):
    pass


BOOK = Option(
    "--book",
    "LOCATION",
    "a directory, sqlite:///path or postgresql://…?book=NAME "
    "(default: $LEASEBOOK, else the book that init made)",
)
FORMAT = Option("--format", "FORMAT", "text, json or markdown (default: text; for watch, json)")


def commands(word: str) -> dict[str, Command]:
    table: dict[str, Command] = import_module(f".commands.{_MODULE_OF[word]}", __package__).COMMANDS
    return table


def every_command() -> dict[str, Command]:
    return {k: v for words in _MODULES.values() for k, v in commands(words.split()[0]).items()}


def options_of(command: Command) -> tuple[Option, ...]:
    return (*command.options, *(o for o in (BOOK, FORMAT) if o not in command.without))


def _bad(
    problems: list[str], args: list[str], missing: list[str], unsupported: list[str]
) -> Refused:
    return Refused(
        "invalid_argument",
        "; ".join(problems),
        missing=missing,
        unsupported=list(map(redacted, unsupported)),
        args=list(map(redacted, args)),
    )


def _nearest(word: str, known: list[str]) -> str | None:
    from difflib import get_close_matches

    starting = [candidate for candidate in known if candidate.startswith(word)]
    found = starting if len(starting) == 1 else get_close_matches(word, known, 1, 0.8)
    return found[0] if found else None


def _format_asked(words: list[str]) -> str:
    """Known before anything else, so that even an error comes in the form that was asked for."""
    ours = words[: words.index("--")] if "--" in words else words
    pairs = [f"{word}={following}" for word, following in pairwise(ours)]
    return next((form for form in FORMATS if f"--format={form}" in ours + pairs), "text")


def _command_first(words: list[str]) -> tuple[list[str], list[str]]:
    """The words without any options that stand before the command, and those options."""
    for at, word in enumerate(words):
        if word in _MODULE_OF and words[at - 1 : at] != ["--book"]:
            return (words[at:], words[:at]) if words[0].startswith("-") else (words, [])
    return words, []


def _find(words: list[str]) -> tuple[str, Command]:
    group = words[0] if words and words[0] in _GROUPS else None
    named = words[: 2 if group else 1]
    name = " ".join(named)
    if words and words[0] in _MODULE_OF and name in (table := commands(words[0])):
        return name, table[name]
    from . import manual

    table = commands(group) if group else every_command()
    if named and named[-1] in ("--help", "-h", "help"):
        raise Help(manual.overview(table))
    if name == "--version":
        from importlib.metadata import version

        raise Help(f"leasebook {version('leasebook')}")
    see = f"see `leasebook {group + ' ' if group else ''}--help`"
    if len(named) == bool(group) or named[-1].startswith("-"):
        args = [*named[: bool(group)], "<COMMAND>", *words[bool(group) :]]
        raise _bad([f"a command is missing; {see}"], args, ["COMMAND"], [])
    meant = (_nearest(name, list(table)) or "<COMMAND>").split()
    problem = f"there is no command {redacted(name)!r}; {see}"
    raise _bad([problem], meant + words[len(named) :], [], [name])


class _Reading:
    def __init__(self, name: str, command: Command) -> None:
        self.name, self.options = name, options_of(command)
        self.flags = {f: o for o in self.options for f in (o.flag, o.alias) if f and f[0] == "-"}
        self.given: dict[Option, list[str]] = {}
        self.operands: list[str] = []
        self.problems: list[str] = []
        self.unsupported: list[str] = []

    def read(self, words: list[str]) -> bool:
        """False if help was asked for."""
        left = words[::-1]
        while left:
            word = left.pop()
            if word in ("--help", "-h"):
                return False
            if word == "--":
                self.operands += left[::-1]
                break
            if word.startswith("-") and word != "-":
                self._flag(word, left)
            else:
                self.operands.append(word)
        for option in self.options:
            if option.is_operand and self.operands:
                count = len(self.operands) if option.repeats else 1
                self.given[option], self.operands = self.operands[:count], self.operands[count:]
        for extra in self.operands:
            self._reject(extra, f"{redacted(extra)!r} is one argument too many")
        return True

    def _reject(self, word: str, problem: str) -> None:
        self.unsupported.append(word)
        self.problems.append(problem)

    def _flag(self, word: str, left: list[str]) -> None:
        flag, equals, value = word.partition("=")
        if (option := self.flags.get(flag)) is None:
            self._reject(flag, f"{self.name} has no option {flag}")
            operands = {
                f"--{o.name}{end}": o for o in self.options if o.is_operand for end in ("", "-id")
            }
            option = operands.get(flag) or self.flags.get(_nearest(flag, list(self.flags)) or "")
            if option is None:
                if (
                    not equals
                    and left
                    and not left[-1].startswith("-")
                    and self._operand_to_spare(left)
                ):
                    left.pop()
                return
        if option.value is None and not option.is_operand:
            if equals:
                self._reject(word, f"{flag} takes no value")
        elif not equals:
            if not left or left[-1] == "--" or left[-1].partition("=")[0] in self.flags:
                self.problems.append(f"{flag} needs a value")
                value = f"<{option.value}>"
            else:
                value = left.pop()
        if option.is_operand:
            self.operands.append(value)
        elif option in self.given and not option.repeats and self.given[option] != [value]:
            self._reject(flag, f"{option.flag} is given twice, with different values")
        else:
            self.given[option] = [*self.given.get(option, []), value] if option.repeats else [value]

    def _operand_to_spare(self, left: list[str]) -> bool:
        """Whether the next word can be an unknown flag's value, and is not the only operand."""
        needed = any(option.is_operand and option.required for option in self.options)
        return not needed or bool(self.operands) or (len(left) > 1 and left[-2][:1] != "-")

    def mended_at(self, field: str) -> list[str]:
        """The arguments, with a placeholder for a value that turned out to be bad or missing."""
        named = [o for o in self.options if field in (o.name, o.name.removesuffix("_file"))]
        wrong = [option for option in named if option in self.given] or named[:1]
        return list(map(redacted, self.mended(wrong[:1])))

    def mended(self, missing: list[Option]) -> list[str]:
        given = self.given | {option: [f"<{option.value or option.flag}>"] for option in missing}
        flags: list[str] = []
        operands: list[str] = []
        for option in self.options:
            for value in given.get(option, ()):
                if option.is_operand:
                    operands.append(value)
                else:
                    flags += [option.flag] if option.value is None else [option.flag, value]
        if self.name == "run":
            return ["run", *operands[:1], *flags, "--", *operands[1:]]
        if any(operand.startswith("-") for operand in operands):
            return [*self.name.split(), *flags, "--", *operands]
        return [*self.name.split(), *operands, *flags]


def parse(words: list[str], call: "Invocation") -> Command:
    """Find the command, and fill `call` with the values of its options."""
    call.format = _format_asked(words)
    words, early = _command_first(words)
    name, command = _find(words)
    reading = _Reading(name, command)
    if early:
        reading.problems.append("options come after the command")
    if not reading.read(early + words[len(name.split()) :]):
        from . import manual

        raise Help(manual.page(name, command))
    if reading.given.get(FORMAT, ["text"])[0] not in FORMATS:
        reading.problems.append(f"--format must be one of {', '.join(FORMATS)}")
        reading.given[FORMAT] = ["<FORMAT>"]
    missing = [o for o in reading.options if o.required and o not in reading.given]
    if missing:
        reading.problems.append(f"{name} needs {', '.join(option.flag for option in missing)}")
    if reading.problems:
        flags = [option.flag for option in missing]
        raise _bad(reading.problems, reading.mended(missing), flags, reading.unsupported)
    call.mended = reading.mended_at
    for option, texts in reading.given.items():
        found = [option.convert(option.name, text) if option.convert else text for text in texts]
        switch = option.value is None and not option.is_operand
        call.values[option.name] = True if switch else found if option.repeats else found[0]
    call.named_book = call.values.pop("book", None)
    call.named_format = call.values.pop("format", None)
    return command
