"""A connection that writes a SQLite book, and only into the files that a new process would open.

    lock, check the files, BEGIN, write, COMMIT, raise the mark, check the files, unlock

The lock is a file of our own, because SQLite's locks are easily lost, and let a checkpoint run
beside a write, which before SQLite 3.51.3 can lose commits. Checkpoints happen inside COMMIT and
the last close, so this lock covers them too.
"""

import os
import sqlite3
import sys
from collections.abc import Sequence
from contextlib import closing, suppress

from leasebook.journal.base import Stale, StoreError, damaged, outcome_unknown, unavailable
from leasebook.journal.local.disk import REPLACED, Disk, reporting, status

from . import side_files
from .connection import SqliteConnection, close_databases, connect
from .descriptors import LogEnd
from .side_files import CHECKPOINTED, COMMITTED, LOCK, MACHINE, SHM, WAL, marked, seal

_OVERWRITTEN = "its database file was overwritten, and no longer fits its log"
_LOG_LOST = "its -wal or -shm file was deleted or overwritten; close every handle that had it open"
_CLOSING_SECONDS = 0.05
_CHECKPOINT_FRAMES = 1000


def lock_book(disk: Disk, path: str, like: str | int, location: str, timeout: float) -> int:
    """Take the writers' lock, if it is one that excludes. Raises `OSError` too."""
    disk.ensure(path + LOCK, like)
    disk.admit(path + MACHINE, path + LOCK, location)
    disk.lock(fd := disk.open(path + LOCK, writable=True), timeout)
    second = disk.open(path + LOCK, writable=True)
    if not disk.is_at(fd, path + LOCK):
        raise Stale(location, REPLACED)
    disk.expect_exclusion(second, location)
    return fd


class SqliteWriter(SqliteConnection):
    _book_id = b""
    _lock_fd = -1
    _sound = False  # whether the log was found to belong to the database
    # Of the directory and the database file, when they were last found in order.
    _directory_stamp: object = None
    _database_stamp: object = None
    _end: LogEnd | None = None  # of the log, after this connection's last append
    last_seq: int | None = None  # after `lock`: that append's last event, if none has followed

    @reporting
    def open(self, options: str = "mode=rw") -> set[str]:
        """With the lock, if there is a lock file. None is made beside what may not be a book."""
        self._directory = os.path.dirname(self.path)
        close_databases(self.path, only_stale=True)  # first, since they may need the lock
        if os.path.exists(self.path + LOCK):
            self._take_first_lock()
            # Left to SQLite, they would for a moment be closed to the rest of the group.
            if sys.platform != "win32" and os.stat(self.path).st_mode & 0o060:
                for suffix in (WAL, SHM):
                    self._disk.ensure(self.path + suffix, self.path)
        return super().open(options)

    def _take_first_lock(self) -> None:
        if not self.locked:
            self._lock_fd = lock_book(self._disk, self.path, self.path, self.location, self.timeout)
            self.locked = True

    @reporting
    def attach(self, book_id: bytes) -> int:
        """Get ready to write, now that the database is known to be a book. Returns its mark."""
        self._take_first_lock()
        with self._mutex:
            if sealed := seal(self.path, self.location):
                raise sealed
            self.use_log()
            if not self.files[SHM]:
                raise unavailable(self.location, _LOG_LOST)
            self.expect_in_place()
            self._book_id = book_id
            self.run(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_FRAMES}")
            self.begin()
            if not self._database_fits():
                raise damaged(self.location, _OVERWRITTEN)
            return self._marked(COMMITTED)

    def attached(self) -> None:
        """End the transaction that `attach` began, once the caller has found nothing missing."""
        self._sound = True
        self.end()

    def _marked(self, offset: int) -> int:
        return marked(self._disk.read(self._lock_fd, 64, offset), self._book_id)

    def _names_in_place(self) -> bool:
        """Asking about the log itself would slow its next sync, so the directory is asked first."""
        if (stamp := self._disk.stamp(self._directory, known := self._directory_stamp)) is known:
            return True
        if (
            self.moved("", WAL, SHM)
            or not self._disk.is_at(self._lock_fd, self.path + LOCK)
            or seal(self.path, self.location)
        ):
            return False
        if not sys.is_finalizing():  # by then the built-in `open` is gone
            self._disk.admit(self.path + MACHINE, self.path + LOCK, self.location)
        self._directory_stamp = stamp
        return True

    def _database_fits(self) -> bool:
        """Whether the database file has changed only by checkpoints, which never take it back."""
        if not (found := status(self.name)):
            return False
        if (stamp := (found.st_ino, found.st_size, found.st_mtime_ns)) == self._database_stamp:
            return True
        if (found.st_dev, found.st_ino) != self.files[""]:
            return False
        seq = self._checkpointed()
        if seq < (known := self._marked(CHECKPOINTED)):
            return False
        if seq > known:
            self._disk.write(self._lock_fd, side_files.mark(self._book_id, seq), CHECKPOINTED)
        self._database_stamp = stamp
        return True

    def _checkpointed(self) -> int:
        """The last event in the database file without its log; -1 if it is not this book's."""
        try:
            with closing(connect(self.path, "mode=ro&immutable=1")) as alone:
                # After a partial checkpoint the file is shorter than its header says.
                alone.execute("PRAGMA writable_schema = ON")
                if not alone.execute("SELECT 1 FROM sqlite_master").fetchall():
                    return 0
                found = alone.execute("SELECT id, seq FROM leasebook_head").fetchall()
        except sqlite3.Error as error:
            if (trouble := self.trouble(error)).code not in ("book_damaged", "book_not_found"):
                raise trouble from error
            # The first checkpoint may have been cut short.
            return -1 if self._marked(CHECKPOINTED) else 0
        match found:
            case [(self._book_id, int(seq))]:
                return seq
        return -1

    @reporting
    def lock(self, wait: bool = True) -> bool:
        """Take the lock, and check the files. False if that would mean waiting."""
        if self._ended:
            raise Stale(self.location, self._ended)
        if wait:
            self._disk.lock_keenly(self._lock_fd, self.timeout)
        elif self.locked or not self._disk.try_lock(self._lock_fd):
            return False
        with self._mutex:
            self.locked = True
            if self._ended or not (self._names_in_place() and self._database_fits()):
                raise Stale(self.location, self._ended or REPLACED)
            end = self._descriptors.log_end()
            unchanged = end and end == self._end and self._descriptors.log_reaches(end)
            self.last_seq = self.last_seq if unchanged else None
            return True

    @reporting
    def begin(self) -> None:
        """With the lock: start a transaction, which keeps out programs that don't know the lock."""
        self.run("BEGIN IMMEDIATE")
        if not self._descriptors.log_reaches(self._descriptors.log_end()):
            raise Stale(self.location, _LOG_LOST)

    def commit(self, sql: str = "COMMIT", values: Sequence[object] = (), seq: int = 0) -> None:
        """Run a statement that commits, and free the lock. `seq` is the last event that it adds."""
        try:
            with self._mutex:
                self.run(sql, values)
                end = self._descriptors.log_end()
                if seq:
                    self._disk.write(self._lock_fd, side_files.mark(self._book_id, seq), COMMITTED)
                    self._end, self.last_seq = end, seq
                checkpointed = end is None or end[1] >= _CHECKPOINT_FRAMES
                if not self._names_in_place() or (checkpointed and not self._database_fits()):
                    raise OSError(REPLACED)
                self.locked = False
                self._disk.unlock(self._lock_fd)
        except (StoreError, OSError) as error:
            if isinstance(error, StoreError) and error.code in ("book_busy", "book_damaged"):
                raise
            cause = error.__cause__ or self._ended or error
            raise outcome_unknown(self.location, cause) from error

    def end(self) -> None:
        """Roll back any transaction, and free the lock."""
        try:
            with self._mutex:
                if self.locked:
                    if not self._ended:
                        self._raw.rollback()
                    self.locked = False
                    self._disk.unlock(self._lock_fd)
        except (sqlite3.Error, OSError) as error:
            raise self.trouble(error) from error

    def _close(self) -> None:
        """The last connection to close copies its log into the database, and deletes it by name.

        That is allowed only under the lock, and while the files are this connection's.
        """
        tidy = not self._book_id and not os.path.exists(self.path + LOCK)  # it may be no book
        if self._sound and not self._ended:
            with suppress(StoreError, OSError, sqlite3.Error):
                deleted = self.moved(WAL)
                patience = self.timeout if deleted else _CLOSING_SECONDS
                self.locked = self._disk.lock(self._lock_fd, patience)
                if self._database_fits():
                    if deleted:
                        self._save_deleted_log()
                    tidy = self._names_in_place() and self._log_is_whole()
        if not tidy and self._descriptors.locked:
            self._close_raw()
        elif not tidy:
            self._close_beside_a_reader()
        super()._close()
        with suppress(StoreError):
            self.end()

    def _log_is_whole(self) -> bool:
        self._cursor.execute("BEGIN IMMEDIATE")
        try:
            return self._descriptors.log_reaches(self._descriptors.log_end())
        finally:
            self._raw.rollback()

    def _save_deleted_log(self) -> None:
        """Move commits that only this connection can still read into the database file.

        While the mark is ahead of that file, nobody who lacks the log can have written to it.
        """
        committed = self._marked(COMMITTED)
        if (
            self._disk.is_at(self._lock_fd, self.path + LOCK)
            and not seal(self.path, self.location)
            and self._checkpointed() < committed
            and self._log_is_whole()
            and self.run("SELECT seq >= ? FROM leasebook_head", (committed,)) == [(1,)]
        ):
            self.run("PRAGMA wal_checkpoint(TRUNCATE)")

    def _close_beside_a_reader(self) -> None:
        """So this one is not the last, and the last has no right to write."""
        with suppress(sqlite3.Error), closing(connect(self.path, "mode=ro")) as reader:
            reader.execute("PRAGMA schema_version").fetchall()
            self._close_raw()
