"""A connection that only reads a SQLite book."""

from collections.abc import Sequence
from typing import Any

from leasebook.journal.base import Stale, StoreError
from leasebook.journal.local.disk import reporting, status

from .connection import SqliteConnection
from .side_files import WAL, read_marks


class SqliteReader(SqliteConnection):
    """Without a log, the database can be read as `immutable`, which makes and locks no file.

    SQLite then notices no writer, so each statement is followed by a look for one.
    """

    _unwritten: object = None

    def _stamp(self) -> object:
        """Changes with each commit. None while there is a log."""
        if not (found := status(self.path)) or status(self.path + WAL):
            return None
        return found.st_ino, found.st_size, found.st_mtime_ns, read_marks(self.path)

    @reporting
    def start(self, immutable: bool) -> set[str]:
        self._unwritten = stamp = self._stamp() if immutable else None
        try:
            return self.open("mode=ro&immutable=1" if stamp else "mode=ro")
        except StoreError as error:
            if immutable and error.code == "store_unavailable" and error.__cause__:
                # A writer may be making or removing the side files.
                raise Stale(self.location, str(error.__cause__)) from error.__cause__
            raise

    @reporting
    def run(self, sql: str, values: Sequence[Any] = (), most_bytes: int = 0) -> list[Any]:
        try:
            return super().run(sql, values, most_bytes)
        finally:
            if self._unwritten and self._unwritten != self._stamp():
                raise Stale(self.location, "it was written while it was being read")
