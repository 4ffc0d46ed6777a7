"""From what a user typed to a store."""

import os
import re

from .base import LOCK_TIMEOUT_SECONDS, Store, not_found

Location = str | os.PathLike[str]
MEMORY = ":memory:"


def redacted(text: str) -> str:
    """`text` without the password of any connection string in it."""
    if "://" not in text and "password" not in text:
        return text
    text = re.sub(r"(?i)(?<=[?&])(ssl)?password=[^&]*&?", "", text)
    text = re.sub(r"(?i)\b(ssl)?password\s*=\s*('[^']*'|\S*)", "", text)
    # Up to the last @ before the options, because people leave @, / and ? in passwords unescaped.
    address = re.split(r"\?(?=\w+=)", text)[0]
    if "@" not in address and not re.search(r"://[^:/]*(:[0-9]+)?(/|$)", address):
        address = text
    return (re.sub(r"(?s)(://[^:/@]*):.*@", r"\1@", address) + text[len(address) :]).rstrip("?&")


def locate(
    location: Location, *, timeout: float = LOCK_TIMEOUT_SECONDS, shared: bool = False
) -> Store:
    text = os.fspath(location)
    if not text or "\0" in text:
        raise not_found(repr(redacted(text)), "that is not a path")
    if text == MEMORY:
        private = "a book in memory can be reached only through the handle that opened it"
        raise not_found(MEMORY, f"{private}; write ./{MEMORY} for a directory of that name")
    if text.startswith(("postgresql://", "postgres://")):
        from .postgres import PostgresStore

        return PostgresStore(text, timeout)
    if text.startswith("sqlite:///"):
        from .sqlite import SqliteStore

        return SqliteStore(text.removeprefix("sqlite://"), timeout, shared)
    if re.match(r"[A-Za-z][\w+.-]+:/|sqlite:", text) or redacted(text) != text:
        kinds = "use a directory, sqlite:///absolute/path or postgresql://…?book=NAME"
        raise not_found(redacted(text), kinds)
    from .files import FileStore

    return FileStore(text, timeout, shared)
