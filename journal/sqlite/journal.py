"""The tables of a SQLite book, and the handles that read them and append to them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgpack import Packer, packb

from leasebook.journal import base
from leasebook.journal.base import (
    FORMAT_VERSION,
    Base,
    Batches,
    Position,
    Salvage,
    Store,
    damaged,
    origin,
)
from leasebook.journal.local.beats import FileBeats
from leasebook.journal.sql import PAGE_BYTES, PAGE_ROWS, Row, SqlJournal, first_rows

from .connection import SqliteConnection
from .side_files import BEATS, COMMITTED, LOCK, marked, read_marks
from .writer import SqliteWriter

BOOK_TABLES = {"leasebook_head", "leasebook_commits"}
_SCHEMA = (
    "CREATE TABLE leasebook_head (format INTEGER, id BLOB, seq INTEGER, hash BLOB)",
    "CREATE TABLE leasebook_commits (seq INTEGER PRIMARY KEY, body BLOB, hash BLOB)",
    "CREATE TABLE leasebook_blobs (name TEXT PRIMARY KEY, content BLOB)",
)
_INSERT = "INSERT INTO leasebook_commits VALUES (?, ?, ?)"


def _keep_the_head_row(connection: SqliteConnection) -> None:
    """So that a commit can be one statement. The trigger is this connection's alone.

    Format 1's release refuses the book once the head row's format has risen.
    """
    connection.run(
        "CREATE TEMP TRIGGER head AFTER INSERT ON leasebook_commits WHEN NEW.seq > 0 BEGIN "
        f"UPDATE leasebook_head SET format = {FORMAT_VERSION}, seq = NEW.seq, hash = NEW.hash; END"
    )


def fill(
    connection: SqliteConnection, book_id: bytes, batches: Batches, start: Base | None
) -> bool:
    """Make an empty database a book, in one transaction. False if it is not empty."""
    connection.use_log()
    connection.run("BEGIN IMMEDIATE")
    if connection.tables():
        return False
    for statement in _SCHEMA:
        connection.run(statement)
    head, rows = first_rows(book_id, start)
    first_row = (FORMAT_VERSION, book_id, *head)
    connection.run("INSERT INTO leasebook_head VALUES (?, ?, ?, ?)", first_row)
    _keep_the_head_row(connection)
    for row in rows:
        connection.run(_INSERT, row)
    for records in batches:
        head = head.after(records)
        connection.run(_INSERT, (head.seq, packb(records), head.hash))
    connection.run("COMMIT")
    return True


class SqliteJournal(SqlJournal):
    _writer: SqliteWriter  # a handle that was opened for reading takes no turns

    def __init__(self, store: Store, connection: SqliteConnection, tables: set[str]) -> None:
        self._store, self._connection, self.location = store, connection, connection.location
        if not tables & BOOK_TABLES:
            why = f"that database {'holds none' if tables else 'is empty'}"
            raise base.not_found(self.location, why)
        found = connection.run("SELECT format, id FROM leasebook_head")
        self.book_id = self.check_format(*(found[0] if found else ()))
        self.head, self.blobs = origin(self.book_id), _Blobs(connection)
        self.beats = FileBeats(connection._disk, connection.path + BEATS, connection.path)
        self._pack = Packer().pack
        self._alone = False  # nobody else has committed, so this turn needs no transaction
        if isinstance(connection, SqliteWriter):
            self._writer = connection
            committed = connection.attach(self.book_id)
            self._expect_events(committed, last := self.stored_head().seq)
            if last > committed:
                connection.sync_log()
            connection.attached()
            _keep_the_head_row(connection)

    def _committed(self) -> int:
        return marked(read_marks(self._connection.path)[COMMITTED:], self.book_id)

    def _expect_events(self, committed: int, last: int) -> None:
        """The head row is lost with the log, so the mark has to tell of such a loss."""
        if last < committed:
            problem = (
                f"it ends at event {last}, but {committed} were committed: its -wal file was lost, "
                "or an older copy was put in its place (to go on from such a copy, delete "
                f"{self._connection.path}{LOCK} and run `leasebook restore`)"
            )
            raise damaged(self.location, problem, last + 1)

    def close(self) -> None:
        self._store.disconnect(self._connection)

    def rows(self, after: int, count: int) -> list[Row]:
        sql = "SELECT seq, body, hash FROM leasebook_commits WHERE seq > ? ORDER BY seq LIMIT ?"
        return self._connection.run(sql, (after, count), PAGE_BYTES)

    def position_at(self, seq: int) -> Position | None:
        sql = "SELECT seq, hash FROM leasebook_commits WHERE seq BETWEEN 1 AND ?"
        found = self._connection.run(f"{sql} ORDER BY seq DESC LIMIT 1", (seq,))
        return Position(*found[0]) if found and type(found[0][1]) is bytes else None

    def first_between(self, after: int, before: int) -> Row | None:
        sql = "SELECT * FROM leasebook_commits WHERE seq > ? AND seq < ? ORDER BY seq LIMIT 1"
        return next(iter(self._connection.run(sql, (after, before))), None)

    def insert(self, rows: list[Row]) -> None:
        self._commit_each(f"{_INSERT} ON CONFLICT DO NOTHING", rows)

    def delete(self, after: int, before: int) -> None:
        sql = "DELETE FROM leasebook_commits WHERE seq > ? AND seq < ?"
        self._commit_each(sql, [(after, before)])

    def _commit_each(self, sql: str, rows: list[Row]) -> None:
        writer = self._writer
        writer.lock()
        try:
            writer.begin()
            for row in rows:
                writer.run(sql, row)
            writer.commit()
        finally:
            writer.end()

    def stored_head(self) -> Position:
        match self._connection.run("SELECT seq, hash FROM leasebook_head"):
            case [(int(seq), bytes(link))]:
                return Position(seq, link)
        raise damaged(self.location, "its head row is unreadable")

    def scan(self) -> Iterator[list[bytes]]:
        committed = self._committed()
        yield from super().scan()
        self._expect_events(committed, self.head.seq)

    def salvage(self) -> Salvage:
        found = super().salvage()
        return found._replace(durable=max(found.durable, self._committed()))

    def latest(self) -> int:
        self._connection.expect_in_place()  # or a waiter would watch the old files for ever
        return super().latest()

    def follow(self) -> tuple[list[bytes], bool]:
        connection, committed = self._connection, self._committed()
        connection.expect_in_place()
        records, last = super().follow()
        if last:
            self._expect_events(committed, self.head.seq)
        if records and self.head.seq > committed:
            connection.sync_log()
        self.doubt = connection.doubt()
        return records, last

    def begin(self, passing: bool = False) -> tuple[list[bytes], bool]:
        writer = self._writer
        writer.lock()
        self._alone = writer.last_seq == self.head.seq
        if self._alone:
            return [], True
        writer.begin()
        if (stored := self.stored_head()) == self.head:
            return [], True
        if stored.seq - self.head.seq > PAGE_ROWS:  # so many are read without the lock
            self.abort()
        records = self.advance(stored, self.rows(self.head.seq, PAGE_ROWS))
        if self.head != stored:
            self.abort()
        return records, writer.locked

    def append(self, records: list[bytes], passable: bool = False) -> bool:
        writer = self._writer
        if not writer.locked:  # a write could then fork the chain
            raise base.Stale(self.location, "it lost the lock in mid-turn")
        if not records:
            writer.end()
            return True
        head = self.head.after(records)
        row = (head.seq, self._pack(records), head.hash)
        if self._alone:
            writer.commit(_INSERT, row, head.seq)
        else:
            writer.run(_INSERT, row)
            writer.commit(seq=head.seq)
        self.head, self.format = head, FORMAT_VERSION
        return True

    def abort(self) -> None:
        self._writer.end()


class _Blobs(base.Blobs):
    def __init__(self, connection: SqliteConnection) -> None:
        self._connection = connection

    def names(self) -> list[str]:
        rows = self._connection.run("SELECT name FROM leasebook_blobs")
        return [name for (name,) in rows if type(name) is str]

    def read(self, name: str, offset: int, size: int) -> bytes:
        return self._connection.read_blob(name, offset, size)

    @contextmanager
    def writing(self) -> Iterator[bool]:
        writer = self._connection
        if not (isinstance(writer, SqliteWriter) and writer.lock(wait=False)):
            yield False
            return
        try:
            writer.begin()
            yield True
            writer.commit()
        finally:
            writer.end()

    def put(self, name: str, content: bytes) -> None:
        self._connection.run("REPLACE INTO leasebook_blobs VALUES (?, ?)", (name, content))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._connection.run("DELETE FROM leasebook_blobs WHERE name = ?", (name,))
