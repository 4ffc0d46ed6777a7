"""A journal in one SQLite file, in WAL mode with every commit synced."""

import os
import sqlite3
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import quote

from msgpack import packb

from . import paths
from .base import (
    FORMAT_VERSION,
    Position,
    Salvage,
    Shelf,
    Store,
    StoreError,
    busy,
    damaged,
    not_found,
    origin,
    outcome_unknown,
    unavailable,
)
from .disk import Disk
from .sql import PAGE_BYTES, PAGE_ROWS, Row, SqlJournal, checked_format

_SCHEMA = (
    "CREATE TABLE leasebook_head (format INTEGER, id BLOB, seq INTEGER, hash BLOB)",
    "CREATE TABLE leasebook_commits (seq INTEGER PRIMARY KEY, body BLOB, hash BLOB)",
    "CREATE TABLE leasebook_blobs (name TEXT PRIMARY KEY, content BLOB)",
)


class _Connection:
    def __init__(self, store: "SqliteStore", mode: str) -> None:
        self.location, self._timeout = store.location, store.timeout
        try:
            self.raw = sqlite3.connect(
                f"file:{quote(os.fsencode(store.path), safe='/')}?{mode}",
                uri=True,
                timeout=0,  # its own waiting sleeps for whole milliseconds, and starves some
                isolation_level=None,
                check_same_thread=False,
            )
        except sqlite3.Error as error:
            raise self.translated(error) from error
        try:
            self.run("PRAGMA synchronous = FULL")
            self.run("PRAGMA fullfsync = ON")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.raw.close()

    def translated(self, error: sqlite3.Error) -> StoreError:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith("SQLITE_BUSY"):
            return busy(self.location, self._timeout)
        if name == "SQLITE_NOTADB":
            return not_found(self.location, "that file is not a SQLite database")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_CONSTRAINT")) or name in ("SQLITE_ERROR", ""):
            return damaged(self.location, str(error))
        return unavailable(self.location, error)

    def run(self, sql: str, values: Sequence[Any] = (), most_bytes: int = 0) -> list[Any]:
        started = 0.0
        while True:
            try:
                cursor = self.raw.execute(sql, values)
                if not most_bytes:
                    return cursor.fetchall()
                rows = []
                while most_bytes > 0 and (row := cursor.fetchone()):
                    rows.append(row)
                    most_bytes -= len(row[1]) if type(row[1]) is bytes else 0
                cursor.close()
                return rows
            except sqlite3.Error as error:
                trouble = self.translated(error)
                started = started or time.monotonic()
                waited = time.monotonic() - started
                if trouble.code != "book_busy" or waited > self._timeout:
                    raise trouble from error
                time.sleep(min(waited / 8, 0.001))

    def append(self, head: Position, records: list[bytes]) -> Position:
        head = head.after(records)
        row = (head.seq, packb(records), head.hash)
        self.run("INSERT INTO leasebook_commits VALUES (?, ?, ?)", row)
        self.run("UPDATE leasebook_head SET seq = ?, hash = ?", head)
        return head

    def rollback(self) -> None:
        if self.raw.in_transaction:
            self.run("ROLLBACK")

    def tables(self) -> set[str]:
        return {name for (name,) in self.run("SELECT name FROM sqlite_master WHERE type = 'table'")}


class SqliteStore(Store):
    def __init__(self, path: str, timeout: float, shared: bool) -> None:
        super().__init__()
        # The path follows `sqlite://`, so on Windows a slash stands before its drive.
        path = path[1:] if sys.platform == "win32" and path[2:3] in (":", "\\") else path
        path = paths.shown(path if sys.platform == "win32" else "/" + path.lstrip("/"))
        self.location = "sqlite:///" + path.removeprefix("/")
        self.path, self.timeout, self._mode = (
            paths.native(path),
            timeout,
            0o660 if shared else 0o600,
        )

    def open(self, *, readonly: bool = False) -> "SqliteJournal":
        try:
            os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            raise not_found(self.location, "there is no such file (the path is absolute)") from None
        except OSError as error:
            raise unavailable(self.location, error) from error
        if not os.path.isfile(self.path):
            raise not_found(self.location, "that is not a file")
        mode = "mode=ro" if readonly else "mode=rw"
        # On read-only media SQLite can't make its side files, and needn't: nobody writes.
        frozen = not os.access(os.path.dirname(self.path), os.W_OK)
        if readonly and frozen and not os.path.exists(self.path + "-wal"):
            mode += "&immutable=1"
        connection = _Connection(self, mode)
        try:
            return SqliteJournal(connection, readonly)
        except BaseException:
            connection.close()
            raise

    def salvage(self) -> Salvage:
        try:
            return self.open(readonly=True).salvage()
        except StoreError as error:
            if error.code != "book_damaged":
                raise
            return Salvage(None, 0, iter(()))

    def create(self, book_id: bytes, batches: Iterable[list[bytes]] = ()) -> bool:
        try:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            # Closing any descriptor of a database drops this process's locks on it, so the file
            # is made under another name. SQLite gives its side files the same mode.
            if not os.path.exists(self.path):
                Disk().write_file(draft := f"{self.path}.{os.urandom(8).hex()}", b"", self._mode)
                with suppress(FileExistsError):
                    (os.rename if sys.platform == "win32" else os.link)(draft, self.path)
                with suppress(FileNotFoundError):
                    os.unlink(draft)
            Disk().sync_directory(os.path.dirname(self.path))
        except OSError as error:
            raise unavailable(self.location, error) from error
        with closing(_Connection(self, "mode=rw")) as connection:
            if (tables := connection.tables()) and "leasebook_head" not in tables:
                raise unavailable(self.location, "it is a database of something else")
            connection.run("PRAGMA journal_mode = WAL")
            connection.run("BEGIN IMMEDIATE")
            if connection.tables():
                return False
            for statement in _SCHEMA:
                connection.run(statement)
            head = origin(book_id)
            first_row = (FORMAT_VERSION, book_id, *head)
            connection.run("INSERT INTO leasebook_head VALUES (?, ?, ?, ?)", first_row)
            for records in batches:
                head = connection.append(head, records)
            connection.run("COMMIT")
        return True


class SqliteJournal(SqlJournal):
    def __init__(self, connection: _Connection, readonly: bool) -> None:
        self._connection, self.location = connection, connection.location
        if not (tables := connection.tables()) & {"leasebook_head", "leasebook_commits"}:
            raise not_found(
                self.location, f"that database {'holds none' if tables else 'is empty'}"
            )
        found = connection.run("SELECT format, id FROM leasebook_head")
        self.book_id = checked_format(self.location, *(found[0] if found else (None, None)))
        self.format, self.head = found[0][0], origin(self.book_id)
        self.shelf = _Shelf(connection)
        if not readonly:
            # Recovery of the log shows a commit whose writer died before its sync. This syncs it.
            connection.run(f"PRAGMA user_version = {FORMAT_VERSION}")

    def close(self) -> None:
        self._connection.close()

    def rows(self, after: int, count: int) -> list[Row]:
        sql = "SELECT seq, body, hash FROM leasebook_commits WHERE seq > ? ORDER BY seq LIMIT ?"
        return self._connection.run(sql, (after, count), PAGE_BYTES)

    def position_at(self, seq: int) -> Position | None:
        sql = "SELECT seq, hash FROM leasebook_commits WHERE seq <= ? ORDER BY seq DESC LIMIT 1"
        found = self._connection.run(sql, (seq,))
        return Position(*found[0]) if found and type(found[0][1]) is bytes else None

    def stored_head(self) -> Position:
        match self._connection.run("SELECT seq, hash FROM leasebook_head"):
            case [(int(seq), bytes(link))]:
                return Position(seq, link)
        raise damaged(self.location, "its head row is unreadable")

    def begin(self) -> tuple[list[bytes], bool]:
        self._connection.run("BEGIN IMMEDIATE")
        if (stored := self.stored_head()) == self.head:
            return [], True
        if stored.seq - self.head.seq > PAGE_ROWS:
            self.abort()
        records = self.advance(stored, self.rows(self.head.seq, PAGE_ROWS))
        if self.head != stored:
            self.abort()
        return records, self.head == stored

    def append(self, records: list[bytes]) -> bool:
        if not records:
            self.abort()
            return True
        head = self._connection.append(self.head, records)
        if self.format < FORMAT_VERSION:
            self._connection.run("UPDATE leasebook_head SET format = ?", (FORMAT_VERSION,))
        try:
            self._connection.run("COMMIT")
        except StoreError as error:
            raise outcome_unknown(self.location, error.__cause__) from error
        self.head, self.format = head, FORMAT_VERSION
        return True

    def abort(self) -> None:
        self._connection.rollback()


class _Shelf(Shelf):
    def __init__(self, connection: _Connection) -> None:
        self._connection = connection

    def names(self) -> list[str]:
        rows = self._connection.run("SELECT name FROM leasebook_blobs")
        return [name for (name,) in rows if type(name) is str]

    def read(self, name: str, offset: int, size: int) -> bytes:
        # substr() would load the whole blob. The open cursor pins the row while it is read.
        raw = self._connection.raw
        try:
            found = "SELECT rowid FROM leasebook_blobs WHERE name = ? UNION ALL SELECT NULL"
            with closing(raw.execute(found, (name,))) as cursor:
                if (rowid := cursor.fetchone()[0]) is None:
                    return b""
                with raw.blobopen("leasebook_blobs", "content", rowid, readonly=True) as blob:
                    blob.seek(min(offset, len(blob)))
                    return blob.read(size)
        except sqlite3.Error:
            return b""

    @contextmanager
    def writing(self) -> Iterator[bool]:
        try:
            self._connection.raw.execute("BEGIN IMMEDIATE")
        except sqlite3.Error:
            yield False
            return
        try:
            yield True
            self._connection.run("COMMIT")
        finally:
            self._connection.rollback()

    def put(self, name: str, content: bytes) -> None:
        self._connection.run("REPLACE INTO leasebook_blobs VALUES (?, ?)", (name, content))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._connection.run("DELETE FROM leasebook_blobs WHERE name = ?", (name,))
