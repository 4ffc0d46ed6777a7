"""Commands for the user to paste. Each word stays one word, whatever is in it."""

import re
import sys
from collections.abc import Iterable
lazy import shlex

from leasebook.journal import redacted
from leasebook.replay.text import visible


def quoted(word: str) -> str:
    if sys.platform == "win32":  # for PowerShell, which takes curly quotes as straight ones
        doubled = re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word)
        return word if re.fullmatch(r"[\w.:/\\=-]+", word) else f"'{doubled}'"
    if visible(word) == word:
        return re.sub("^=", r"\\=", shlex.quote(word))  # zsh would expand that
    # What can't be shown is spelled so that the shell makes the same bytes of it.
    spelled = (
        chr(byte) if byte < 128 and chr(byte).isalnum() else f"\\x{byte:02x}"
        for byte in word.encode(errors="surrogateescape")
    )
    return f"$'{''.join(spelled)}'"


def command_line(words: Iterable[str]) -> str:
    return " ".join(["leasebook", *map(quoted, words)])


class Suggest:
    """Makes commands on the book that this one named, if it named any."""

    def __init__(self, book: str | None) -> None:
        self._book = book and redacted(book)

    def __call__(self, name: str, *operands: str, **options: object) -> str:
        flags: list[str] = []
        for option, value in (options | {"book": self._book}).items():
            if value is True:
                flags.append(f"--{option}")
            elif value and str(value).startswith("-"):
                flags.append(f"--{option}={value}")
            elif value:
                flags += [f"--{option}", str(value)]
        if any(operand.startswith("-") for operand in operands):
            return command_line([*name.split(), *flags, "--", *operands])
        own = 1 if name in ("run", "work") else len(operands)  # the rest is another's command
        rest = ["--", *operands[own:]] if operands[own:] else []
        return command_line([*name.split(), *operands[:own], *flags, *rest])
