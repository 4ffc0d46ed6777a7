"""Reads a command line against a table of commands, and says how to mend one that is wrong."""

from collections.abc import Container, Iterable, Iterator
from importlib import import_module
from itertools import pairwise
lazy from difflib import get_close_matches
lazy from importlib.metadata import version

from leasebook.journal import redacted
from leasebook.lifecycle import Refused

from . import help_pages
from .invocation import Invocation
from .options import FORMAT, FORMATS, RUNNERS, Command, Option

# Modules, with their headings in the help. They are imported in turn until the command is found,
# so the commonest and lightest come first.
_SUBJECTS = {
    "leases": "Leases",
    "handoffs": "Handoffs",
    "agents": "Agents",
    "serving": "Agents",
    "overview": "At a glance",
    "run": "Running programs",
    "work": "Running programs",
    "audit": "History",
    "recovery": "Backup and repair",
    "shells": "Shells",
}
# What other programs call them.
_SYNONYMS = {
    **dict.fromkeys(("ps", "top", "info"), "status"),
    **dict.fromkeys(("show", "get", "describe"), "inspect"),
    "ls": "list",
    "lock": "acquire",
    "unlock": "release",
    "kill": "revoke",
    "history": "log",
    "backup": "copy",
}


class Help(Exception):
    pass


def _commands(modules: Iterable[str] = _SUBJECTS) -> Iterator[Command]:
    for module in modules:
        yield from import_module(f".commands.{module}", __package__).COMMANDS.values()


def _by_subject(names: Container[str]) -> dict[str, list[Command]]:
    found: dict[str, list[Command]] = {"At a glance": []}
    for module, subject in _SUBJECTS.items():
        found.setdefault(subject, []).extend(c for c in _commands([module]) if c.name in names)
    return found


def every_command() -> dict[str, Command]:
    return {command.name: command for command in _commands()}


def _bad(problem: str, args: list[str], missing: list[str], unsupported: list[str]) -> Refused:
    args, unsupported = list(map(redacted, args)), list(map(redacted, unsupported))
    return Refused("invalid_argument", problem, missing=missing, unsupported=unsupported, args=args)


def _nearest(word: str, known: list[str], likeness: float = 0.8) -> str | None:
    starting = [candidate for candidate in known if candidate.startswith(word)]
    found = starting if len(starting) == 1 else get_close_matches(word, known, 1, likeness)
    return found[0] if found else None


def _meant(word: str, names: list[str]) -> str | None:
    """The command whose last word this most likely is."""
    by_word = {name.split()[-1]: name for name in sorted(names, key=len, reverse=True)}
    word = word.lower()
    if word not in by_word and _SYNONYMS.get(word) in by_word:
        word = _SYNONYMS[word]
    return by_word.get(word) or by_word.get(_nearest(word, list(by_word), 0.7) or "")


def _format_asked(words: list[str]) -> str:
    """Known before anything else, so that even an error comes in the form that was asked for."""
    ours = words[: words.index("--")] if "--" in words else words
    pairs = [f"{word}={following}" for word, following in pairwise(ours)]
    return next((form for form in FORMATS if f"--format={form}" in ours + pairs), "text")


def _command_first(words: list[str]) -> tuple[list[str], list[str]]:
    """The words without any options that stand before the command, and those options."""
    if words and words[0].startswith("-"):
        first_words = {name.split()[0] for name in every_command()}
        for at, word in enumerate(words):
            if word in first_words and words[at - 1 : at] != ["--book"]:
                return words[at:], words[:at]
    return words, []


def _find(words: list[str]) -> Command:
    for command in _commands():
        if command.name.split() in (words[:1], words[:2]):
            return command
    table = every_command()
    if not words:
        raise Help(help_pages.introduction(table))
    members = {name: found for name, found in table.items() if name.split()[:-1] == words[:1]}
    group = words[0] if members else None
    table, named = (members, words[:2]) if group else (table, words[:1])
    name = " ".join(named)
    if named and named[-1] in ("--help", "-h", "help"):
        raise Help(help_pages.overview(_by_subject(table)))
    if name == "--version":
        raise Help(f"leasebook {version('leasebook')}")
    see = f"see `leasebook {group + ' ' if group else ''}--help`"
    if len(named) == bool(group) or named[-1].startswith("-"):
        args = [*named[: bool(group)], "<COMMAND>", *words[bool(group) :]]
        raise _bad(f"a command is missing; {see}", args, ["COMMAND"], [])
    groups = [] if group else [known.split()[0] for known in table if " " in known]
    meant = (_meant(named[-1], [*table, *groups]) or "<COMMAND>").split()
    problem = f"there is no command {redacted(name)!r}; {see}"
    raise _bad(problem, meant + words[len(named) :], [], [name])


class _Reading:
    def __init__(self, command: Command) -> None:
        self.name, self.options = command.name, command.options
        self.flags = {f: o for o in self.options for f in (o.flag, o.alias) if f and f[0] == "-"}
        self.given: dict[Option, list[str]] = {}
        self.operands: list[str] = []
        self.problems: list[str] = []
        self.unsupported: list[str] = []

    def read(self, words: list[str]) -> bool:
        """False if help was asked for."""
        left, before_dashes = words[::-1], 0
        while left:
            word = left.pop()
            if word in ("--help", "-h"):
                return False
            if word == "--":
                before_dashes = len(self.operands)
                self.operands += left[::-1]
                break
            if word.startswith("-") and word != "-":
                self._flag(word, left)
            else:
                self.operands.append(word)
        for option in self.options:
            if option.is_operand and self.operands:
                count = len(self.operands) if option.repeats else 1
                if option.repeats and self.name in RUNNERS and option.flag != "COMMAND":
                    count = before_dashes or 1
                self.given[option], self.operands = self.operands[:count], self.operands[count:]
        for extra in self.operands:
            self._reject(extra, f"{redacted(extra)!r} is one argument too many")
        return True

    def _reject(self, word: str, problem: str) -> None:
        self.unsupported.append(word)
        self.problems.append(problem)

    def _flag(self, word: str, left: list[str]) -> None:
        flag, equals, value = word.partition("=")
        if word[:2] in self.flags and word[2:].isdigit():  # as in -j4
            flag, equals, value = word[:2], "=", word[2:]
        if (option := self.flags.get(flag)) is None:
            self._reject(flag, f"{self.name} has no option {flag}")
            operands = {
                f"--{o.name}{end}": o for o in self.options if o.is_operand for end in ("", "-id")
            }
            option = operands.get(flag) or self.flags.get(_nearest(flag, list(self.flags)) or "")
            if option is None:
                if not equals and self._value_follows(left):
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

    def _value_follows(self, left: list[str]) -> bool:
        """Whether the next word can be an unknown flag's value, and is not the only operand."""
        if not left or left[-1].startswith("-"):
            return False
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
        if self.name in RUNNERS:
            own = len(given.get(self.options[0], ()))
            return [self.name, *operands[:own], *flags, "--", *operands[own:]]
        if any(operand.startswith("-") for operand in operands):
            return [*self.name.split(), *flags, "--", *operands]
        return [*self.name.split(), *operands, *flags]


def parse(words: list[str], call: Invocation) -> Command:
    """Find the command, and fill `call` with the values of its options."""
    call.format = _format_asked(words)
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    words, early = _command_first(words)
    command = _find(words)
    name = call.name = command.name
    reading = _Reading(command)
    if early:
        reading.problems.append("options come after the command")
    if not reading.read(early + words[len(name.split()) :]):
        raise Help(help_pages.page(command))
    if reading.given.get(FORMAT, ["text"])[0] not in FORMATS:
        reading.problems.append(f"--format must be one of {', '.join(FORMATS)}")
        reading.given[FORMAT] = ["<FORMAT>"]
    missing = [o for o in reading.options if o.required and o not in reading.given]
    if missing:
        reading.problems.append(f"{name} needs {', '.join(option.flag for option in missing)}")
    if reading.problems:
        flags = [option.flag for option in missing]
        raise _bad("; ".join(reading.problems), reading.mended(missing), flags, reading.unsupported)
    call.mended = reading.mended_at
    for option, texts in reading.given.items():
        found = [option.convert(option.name, text) if option.convert else text for text in texts]
        switch = option.value is None and not option.is_operand
        call.values[option.name] = True if switch else found if option.repeats else found[0]
    call.named_book = call.values.pop("book", None)
    call.named_format = call.values.pop("format", None)
    return command
