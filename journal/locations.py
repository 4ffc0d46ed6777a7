"""From what a user typed to a store."""

import os
import re

from .addresses import MEMORY, Location, redacted
from .base import LOCK_TIMEOUT_SECONDS, Store, not_found
lazy from .files.store import FileStore
lazy from .sqlite.store import SqliteStore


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
        from .postgres.store import PostgresStore

        return PostgresStore(text, timeout)
    if text.startswith("sqlite:///"):
        return SqliteStore(text.removeprefix("sqlite://"), timeout, shared)
    if re.match(r"[A-Za-z][\w+.-]+:/|sqlite:", text) or redacted(text) != text:
        kinds = "use a directory, sqlite:///absolute/path or postgresql://…?book=NAME"
        raise not_found(redacted(text), kinds)
    return FileStore(text, timeout, shared)
