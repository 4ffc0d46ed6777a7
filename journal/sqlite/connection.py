"""A connection to a SQLite database: statements, their errors, and ending it at any moment."""

import os
import sqlite3
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from leasebook.journal.base import Stale, StoreError, busy, damaged, not_found, unavailable
from leasebook.journal.local import machines
from leasebook.journal.local.disk import REPLACED, Disk, Identity, identity, reporting, trouble
from leasebook.journal.local.permissions import permit

from .descriptors import Descriptors, close_spares
from .side_files import MACHINE, SHM, WAL, seal

_OPEN: set[SqliteConnection] = set()


def connect(path: str, options: str) -> sqlite3.Connection:
    return sqlite3.connect(
        f"file:{quote(os.fsencode(path), safe='/')}?{options}",
        uri=True,
        timeout=0,  # its own waiting sleeps for whole milliseconds, and starves some
        isolation_level=None,
        check_same_thread=False,
    )


def close_databases(path: str, *, only_stale: bool) -> None:
    """Close this process's connections to that file. Their owners get `Stale`.

    They all share one index of the log, so a stale one would pass it on to a new connection.
    """
    database = identity(path) if _OPEN else None
    for other in list(_OPEN):
        # Asked anew for each, because another thread may have just made the files.
        if other.files.get("", ()) == database and (
            not only_stale or (other.files[SHM] and other.moved(SHM, WAL))
        ):
            other.close_database(by_owner=False)


class SqliteConnection:
    """A `Connection`. It takes nothing until `open`, so that its store can track it first."""

    _raw: sqlite3.Connection
    # The only one, because a cursor that a traceback keeps alive would put off the close.
    _cursor: sqlite3.Cursor

    def __init__(self, name: str, location: str, timeout: float) -> None:
        self.name, self.location, self.timeout = name, location, timeout
        self.path = os.path.realpath(name)  # SQLite keeps its side files beside a link's target
        self.files: dict[str, Identity | None] = {}  # those that SQLite has open, by suffix
        self._descriptors, self._disk = Descriptors(), Disk()
        self._logging = False  # whether it is in WAL mode
        self.locked = False  # whether it has the writers' lock
        self._ended = ""  # why it can't be used any more
        self._mutex = threading.RLock()  # against `close_database` from another thread

    @reporting
    def open(self, options: str) -> set[str]:
        """Connect, and return the names of the tables."""
        close_databases(self.path, only_stale=True)
        _OPEN.add(self)
        database = identity(self.path)
        if "immutable" not in options:
            self._descriptors.hold(self.path, "", self.timeout)  # so the log stays as it opens
        try:
            self._raw = connect(self.path, options)
            self._cursor = self._raw.cursor()
        except sqlite3.Error as error:
            raise self.trouble(error) from error
        for setting in ("synchronous = FULL", "fullfsync = ON", "temp_store = MEMORY"):
            self.run(f"PRAGMA {setting}")
        tables = self.tables()
        self._note_files(database)
        return tables

    def _note_files(self, database: Identity | None) -> None:
        self.files = {"": database} | {s: identity(self.path + s) for s in (WAL, SHM)}
        self._logging = self.run("PRAGMA journal_mode") == [("wal",)]
        if not (self._logging and self.files[SHM]):
            self._descriptors.unlock()  # or nobody could switch it to WAL mode
            return
        for suffix in (SHM, WAL):
            self._descriptors.hold(self.path, suffix, self.timeout)
            with suppress(OSError):  # SQLite gives them the database's mode, but not its group
                if os.stat(self.path + suffix).st_gid != os.stat(self.path).st_gid:
                    permit(self.path + suffix, self.path)

    def use_log(self) -> None:
        """Switch to WAL mode, which a new database, or one made by `VACUUM INTO`, is not in."""
        if self._logging:
            return
        if self.run("PRAGMA journal_mode = WAL") != [("wal",)]:
            raise unavailable(self.location, "SQLite can't use WAL mode on its file system")
        self._descriptors.hold(self.path, "", self.timeout)
        self.tables()
        self._note_files(self.files[""])

    def trouble(self, error: Exception) -> StoreError:
        name = getattr(error, "sqlite_errorname", "")
        if self._ended:
            return Stale(self.location, self._ended)
        if isinstance(error, OSError):
            return trouble(self.location, self.timeout, error)
        if name.startswith("SQLITE_BUSY"):
            return busy(self.location, self.timeout)
        if name == "SQLITE_NOTADB":
            return not_found(self.location, "that file is not a SQLite database")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_CONSTRAINT")) or name in ("SQLITE_ERROR", ""):
            return damaged(self.location, str(error))
        return unavailable(self.location, error)

    def run(self, sql: str, values: Sequence[Any] = (), most_bytes: int = 0) -> list[Any]:
        """The rows of a statement; only the first, once their second columns have `most_bytes`."""
        started = 0.0
        while not self._ended:
            try:
                with self._mutex:
                    cursor = self._cursor.execute(sql, values)
                    if not most_bytes:
                        return cursor.fetchall()
                    rows = []
                    while most_bytes > 0 and (row := cursor.fetchone()):
                        rows.append(row)
                        most_bytes -= len(row[1]) if type(row[1]) is bytes else 0
                    cursor.execute("")  # ends the read
                    return rows
            except sqlite3.Error as error:
                failure = self.trouble(error)
                started = started or time.monotonic()
                waited = time.monotonic() - started
                if failure.code != "book_busy" or waited > self.timeout:
                    raise failure from error
                time.sleep(min(waited / 8, 0.001))
        raise Stale(self.location, self._ended)

    def moved(self, *suffixes: str) -> bool:
        """Whether any of these files is no longer the one that it opened."""
        return any(identity(self.path + suffix) != self.files[suffix] for suffix in suffixes)

    def _names_in_place(self) -> bool:
        return not self.moved("", WAL, SHM) and identity(self.name) == self.files[""]

    @reporting
    def expect_in_place(self) -> None:
        """Raise `Stale` if the files have left their names. It needs no lock."""
        if self._ended or not self._names_in_place():
            raise Stale(self.location, self._ended or REPLACED)

    @reporting
    def doubt(self) -> StoreError | None:
        """See `Journal.doubt`."""
        record = self.path + MACHINE
        return seal(self.path, self.location) or machines.doubt(record, self.path, self.location)

    @reporting
    def sync_log(self) -> None:
        """Recovery of the log shows a commit whose writer died before its sync."""
        with suppress(FileNotFoundError):  # a checkpoint has synced it
            self._disk.sync_path(self.path + WAL)

    def tables(self) -> set[str]:
        return {name for (name,) in self.run("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def read_blob(self, name: str, offset: int, size: int) -> bytes:
        # substr() would load the whole blob. The open cursor pins the row while it is read.
        found = "SELECT rowid FROM leasebook_blobs WHERE name = ? UNION ALL SELECT NULL"
        with self._mutex, suppress(sqlite3.Error):
            try:
                if (rowid := self._cursor.execute(found, (name,)).fetchone()[0]) is not None:
                    table = "leasebook_blobs"
                    with self._raw.blobopen(table, "content", rowid, readonly=True) as blob:
                        blob.seek(min(offset, len(blob)))
                        return blob.read(size)
            finally:
                self._cursor.execute("")
        if self._ended:
            raise Stale(self.location, self._ended)
        return b""

    def sever(self) -> None:
        # Not closed, because a finaliser can call this from inside the sqlite3 module.
        self._ended = "a signal handler took this handle's turn"
        with suppress(sqlite3.Error, AttributeError):
            self._raw.rollback()
            self._raw.execute("PRAGMA query_only = ON")
        self._disk.sever()

    def close_database(self, *, by_owner: bool) -> None:
        """Close SQLite's connection. Any thread may, at any time, and more than once."""
        if self not in _OPEN:
            return
        try:
            # An exception at the wrong instruction can leave it taken, and the owner goes on.
            if not self._mutex.acquire(timeout=self.timeout + 1) and not by_owner:
                raise busy(self.location, self.timeout)
            with suppress(sqlite3.Error, AttributeError):
                self._cursor.execute("")
                self._raw.rollback()
            if hasattr(self, "_raw") and self in _OPEN:
                self._close()
            else:
                self._descriptors.unlock()
            _OPEN.discard(self)
        finally:
            try:  # noqa: SIM105 - a signal could land in `suppress`, before the release
                self._mutex.release()
            except RuntimeError:
                pass

    def _close(self) -> None:
        self._descriptors.unlock()
        self._close_raw()

    def _close_raw(self) -> None:
        self._ended = self._ended or REPLACED
        with suppress(sqlite3.Error, AttributeError):
            self._cursor.close()
        self._raw.close()

    def disconnect(self) -> None:
        self.close_database(by_owner=True)
        self.locked = False
        self._disk.disconnect()
        self._descriptors.give_up()
        if not any(other.files.get("") == self.files.get("") for other in list(_OPEN)):
            close_spares()
