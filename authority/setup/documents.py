"""Changes a JSON or TOML file of settings, and keeps all else that is in it."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager, suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from .edits import Edits, is_tracked, unusable

Table = MutableMapping[str, Any]

_STRING_OR_COMMENT = r'"(?:\\.|[^"\\])*"|(//|/\*)'


def _text(edits: Edits, path: Path) -> str:
    return edits.read(path).decode("utf-8-sig").replace("\r\n", "\n")


def _store(edits: Edits, path: Path, text: str) -> None:
    text = text.replace("\n", "\r\n") if b"\r\n" in edits.read(path) else text
    is_empty = text.strip() in ("", "{}") and not (path.is_symlink() or is_tracked(path))
    edits.write(path, None if is_empty else text.encode(errors="backslashreplace"))


@contextmanager
def _editing(
    edits: Edits, path: Path, parse: Callable[[str], Table], dump: Callable[[Any, str], str]
) -> Iterator[Table]:
    try:
        document = parse(text := _text(edits, path))
        before = dump(document, text)
    except ValueError as error:
        raise unusable(path, f"can't be read: {error}") from None
    try:
        yield document
        after = dump(document, text)
    except AttributeError, TypeError:
        raise unusable(path, "has a setting of the wrong type where ours must go") from None
    except ValueError as error:
        raise unusable(path, f"can't be changed safely: {error}") from None
    if after != before:
        _store(edits, path, after)


def editing_json(edits: Edits, path: Path) -> AbstractContextManager[Table]:
    return _editing(edits, path, _parse_json, _dump_json)


def editing_toml(edits: Edits, path: Path) -> AbstractContextManager[Table]:
    import tomlkit

    def dump(document: Any, was: str) -> str:
        text = _with_comments(tomlkit.dumps(document), was).rstrip("\n") + "\n"
        if tomlkit.parse(text).unwrap() != document.unwrap():
            raise ValueError("its dotted keys would change their meaning; write them as tables")
        return text

    return _editing(edits, path, tomlkit.parse, dump)


def add_to_toml(edits: Edits, path: Path, tables: Table) -> None:
    """At the end of the file, unless an inline table or array has to take them."""
    import tomlkit

    with suppress(ValueError):
        parts = filter(None, (_text(edits, path).rstrip("\n"), tomlkit.dumps(tables)))
        tomllib.loads(longer := "\n\n".join(parts))
        return _store(edits, path, longer)
    with editing_toml(edits, path) as settings:
        merge(settings, tables)


def take_from_toml(edits: Edits, path: Path, tables: Table) -> None:
    """Undoes `add_to_toml`. tomlkit can't delete from an array whose tables stand apart."""
    import tomlkit

    added = re.escape(tomlkit.dumps(tables))
    if (shorter := re.sub(rf"(?m)^\n?{added}", "", text := _text(edits, path))) != text:
        _store(edits, path, shorter)


def merge(table: Table, more: Table) -> None:
    for name, value in more.items():
        if name not in table:
            table[name] = value
        elif isinstance(value, list):
            table[name].extend(value)
        else:
            merge(table[name], value)


def _with_comments(text: str, was: str) -> str:
    """A comment above the user's next table counts as part of ours, and would go with it."""
    old, new, lines = was.splitlines(True), text.splitlines(True), []
    for _, start, end, new_start, new_end in SequenceMatcher(None, old, new, False).get_opcodes():
        gone = (line for line in old[start:end] if line.lstrip()[:1] == "#" and line not in new)
        lines += [*(line.rstrip("\n") + "\n" for line in gone), *new[new_start:new_end]]
    return "".join(lines)


def _without_repeats(pairs: list[tuple[str, Any]]) -> Table:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"it has {repeated[0]!r} twice, and one of them would be lost")
    return dict(pairs)


def _parse_json(text: str) -> Table:
    if comment := next((m for m in re.finditer(_STRING_OR_COMMENT, text) if m[1]), None):
        line = text.count("\n", 0, comment.start()) + 1
        raise ValueError(f"line {line} has a comment, for which Claude Code ignores the whole file")
    found = json.loads(text, object_pairs_hook=_without_repeats) if text.strip() else {}
    if not isinstance(found, dict):
        raise ValueError("it is not a JSON object")
    return found


def _dump_json(document: Table, was: str) -> str:
    indent = found[1] if (found := re.search(r'\n([ \t]+)"', was)) else "  "
    return json.dumps(document, indent=indent, ensure_ascii=False) + "\n"


def prune(table: Table, *names: str) -> None:
    """Delete the entry at the end of these names if it is empty, and so on upward."""
    if names[0] in table:
        if names[1:]:
            prune(table[names[0]], *names[1:])
        if not table[names[0]]:
            del table[names[0]]
