"""One handle on a book in PostgreSQL. The time is the server's.

A handle that has had the book to itself decides on what it knows and appends in one round trip,
on condition that the head and the time are still as it thinks. Any other locks the head row first.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from msgpack import packb

from leasebook.journal import base
from leasebook.journal.base import FORMAT_VERSION, Position, Stale, StoreError, damaged, unavailable
from leasebook.journal.sql import PAGE_BYTES, PAGE_ROWS, Row, SqlJournal

from .listener import Listener
from .schema import WRITERS_LOCK, is_current, migrate
from .wire import BEGIN, COMMIT, NO_TABLE, SERIALIZATION, Dropped, Statement, Wire, milliseconds

# Follows the hash in the head row of a book that was replaced. Every release appends only to the
# hash that it knows, so this stops even one that has never heard of it.
REPLACED = b"replaced"

# How far behind the server's clock the time of an event may be.
_LAG_US = 10_000
_ANY_TIME = 0, 2**63 - 1
_QUIET_TURNS = 2
_TURNS_TO_PREPARE = 4  # which a client that makes one call would not gain by
_IDLE_SECONDS = 5.0
_POLL_SECONDS = 0.1
_STANDBY = "this server is a standby, and may lack the latest commits"

_OURS = "book = $1 AND name = $2 AND id = $3"
_TURN = (
    "SELECT * FROM leasebook_turn_v2"
    f"($1, $2, $3, {FORMAT_VERSION}, $4, {PAGE_ROWS}, {PAGE_BYTES}, $5, $6)"
)
_APPEND = f"SELECT leasebook_append_v2($1, $2, $3, $4, $5, $6, {FORMAT_VERSION}, $7, $8, $9)"
_UNCHANGED = "SELECT leasebook_unchanged_v2($1, $2, $3, $4, $5)"
_ROWS = f"SELECT * FROM leasebook_rows($1, $2, $3, {PAGE_BYTES})"
_SPAN = f"SELECT * FROM leasebook_span_v2($1, $2, $3, $4, $5, {PAGE_BYTES})"
_HEAD = f"SELECT seq, hash, leasebook_now(), pg_is_in_recovery() FROM leasebook_books WHERE {_OURS}"
_FIND = (
    "SELECT book, format, id, hash, current_setting('fsync') = 'on', pg_backend_pid(), "
    "to_regproc('leasebook_version') IS NOT NULL FROM leasebook_books WHERE name = $1"
)


class Found(NamedTuple):
    book: int
    format: int
    id: bytes
    hash: bytes
    syncs: bool
    backend_pid: int
    versioned: bool


def find(wire: Wire, name: str) -> Found:
    """What the server has under that name."""
    try:
        rows = wire.run((_FIND, name))
    except StoreError as error:
        if error.facts.get("sqlstate") != NO_TABLE:
            raise
        rows = []
    if not rows:
        raise base.not_found(wire.location, "that database has none of this name")
    return Found(*rows[0])


def check_writable(location: str, found: Found) -> None:
    if not found.syncs:
        raise unavailable(location, "the server runs with fsync off, so nothing is durable")
    if found.hash.endswith(REPLACED):
        raise base.kept_aside(location)


class PostgresJournal(SqlJournal):
    def __init__(self, store: base.Store, wire: Wire, name: str) -> None:
        self.location, self._store, self.wire = store.location, store, wire
        self._name, found = name, find(wire, name)
        self._admit(found)
        self.book, self.book_id = found.book, found.id
        # A number alone may come to mean another book, and a copy has the same id.
        self.identity = found.book, name, found.id
        self.head = base.origin(self.book_id)
        self.blobs = _Blobs(self)
        self._wait_ms = milliseconds(wire.timeout)
        self._quiet = 0  # turns in a row in which nobody else had written
        self._offset_us = 0  # the server's clock is at least this far ahead of the monotonic one
        self._used_at = 0.0
        self._listener = store.track(Listener(wire.another, self.book))

    def _admit(self, found: Found) -> None:
        """Check a new session's server. A reader uses only what every version has."""
        self.check_format(found.format, found.id)
        current = found.versioned and is_current(self.wire)
        if not self.wire.readonly:
            check_writable(self.location, found)
            if not current:
                migrate(self.wire, tables=False)
        self._turns = 0  # under the lock, in this session
        # Listening takes a lock, and behind a pooler would stay on a session that nobody reads.
        self._polls = self.wire.readonly or self.wire.announced_pid != found.backend_pid

    def close(self) -> None:
        self._store.disconnect(self.wire)
        self._store.disconnect(self._listener)

    def query(self, *statements: Statement) -> list[list[Any]]:
        """Statements that commit nothing, on a new session if the old one has gone."""
        in_transaction = self.wire.in_transaction
        try:
            return self.wire.run(*statements)
        except Dropped:
            if in_transaction:
                raise
        try:
            self._reconnect()
        except BaseException:
            self.wire.disconnect()
            raise
        return self.wire.run(*statements)

    def of_ours(self, *statements: Statement) -> list[list[Any]]:
        """A query that finds rows as long as the book is the one that was opened."""
        if not (found := self.query(*statements)):
            raise self.gone()
        return found

    def _reconnect(self) -> None:
        """The address may lead to another server now, which must have all that we have seen."""
        self._quiet = 0
        self.wire.connect()
        found = find(self.wire, self._name)
        if (found.book, found.id) != (self.book, self.book_id):
            raise self.gone()
        self._admit(found)
        seen = max(self.head, self._furthest)
        if seen.seq and self.wire.run(self._commit_at(seen.seq)) != [list(seen)]:
            problem = f"it no longer has event {seen.seq} as it was seen"
            if self.wire.readonly:  # this may be a standby that is only behind
                raise Stale(self.location, problem)
            raise damaged(self.location, problem, seen.seq)

    def gone(self) -> Stale:
        return Stale(self.location, "the book was removed or replaced while it was open")

    def rows(self, after: int, count: int) -> list[Row]:
        # The head row comes last, if the number is still this book's.
        found = self.query((_ROWS, self.book, after, count), (_HEAD, *self.identity))
        if not found or type(found.pop()[-1]) is not bool:
            raise self.gone()
        return [*found]

    def _commit_at(self, seq: int) -> Statement:
        sql = "SELECT seq, hash FROM leasebook_commits WHERE book = $1 AND seq <= $2"
        return f"{sql} ORDER BY seq DESC LIMIT 1", self.book, seq

    def position_at(self, seq: int) -> Position | None:
        found = self.query(self._commit_at(seq))
        return Position(*found[0]) if found else None

    def span(self, after: int, count: int) -> tuple[Position | None, list[Row]]:
        if self.wire.readonly:
            return super().span(after, count)
        (seq, _, link), *rows = self.of_ours((_SPAN, *self.identity, after, count))
        return Position(seq, link) if seq else None, [*rows]

    def stored_head(self) -> Position:
        ((seq, link, self.now_us, standby),) = self.of_ours((_HEAD, *self.identity))
        self.doubt = unavailable(self.location, _STANDBY) if standby else None
        if link.endswith(REPLACED):
            self.doubt = base.kept_aside(self.location)
        return Position(seq, link.removesuffix(REPLACED))

    def seek(self, position: Position) -> bool:
        self._quiet = 0
        return super().seek(position)

    def begin(self) -> tuple[list[bytes], bool]:
        now = time.monotonic()
        # An idle connection with something to read is being closed. Finding that out with a
        # commit would leave its outcome unknown.
        self.tentative = (
            self._quiet >= _QUIET_TURNS
            and now - self._used_at < _IDLE_SECONDS
            and not self.wire.ready(0)
        )
        self._used_at = now
        if self.tentative:
            self.now_us = int(now * 1e6) + self._offset_us
            return [], True
        waits = self._wait_ms, milliseconds(_IDLE_SECONDS)
        turn = _TURN, *self.identity, self.head.seq, *waits
        (seq, _, link), (now_us, _, _), *rows = self.of_ours(BEGIN, turn)
        self._turns += 1
        if self._turns == _TURNS_TO_PREPARE and not self._polls:
            self.wire.prepare(_TURN, _APPEND, _UNCHANGED)
        self.now_us, self._offset_us = now_us, now_us - int(time.monotonic() * 1e6) - 1
        records = self.advance(Position(seq, link), [*rows])
        self._quiet = 0 if records else self._quiet + 1
        if self.head.seq < seq:
            self.wire.run(COMMIT)
        return records, self.head.seq == seq

    def append(self, records: list[bytes]) -> bool:
        if self.tentative:
            if not (appended := self._appended_alone(records)):
                self._quiet = 0
            return appended
        if not records:
            self.wire.run(COMMIT)
        elif not self._appended(records, _ANY_TIME, COMMIT):
            raise damaged(self.location, "its head changed while it was locked")
        return True

    def _appended_alone(self, records: list[bytes]) -> bool:
        at_us = self.now_us or 0
        window_us = at_us, at_us + _LAG_US
        if not records:
            unchanged = _UNCHANGED, self.book, self._name, self.head.hash, *window_us
            return self.query(unchanged) == [[True]]
        try:
            return self._appended(records, window_us)
        except StoreError as error:
            # It waited too long for the row, or the default isolation is stricter than ours.
            if error.facts.get("sqlstate") != SERIALIZATION:
                raise
            return False

    def _appended(self, records: list[bytes], window_us: tuple[int, int], *then: Statement) -> bool:
        head = self.head.after(records)
        conditions = self.book, self._name, self.head.hash, *window_us, self._wait_ms
        append = _APPEND, *conditions, *head, packb(records)
        if self.wire.run(append, *then, commits=True) != [[True]]:
            return False
        self.head, self.format = head, FORMAT_VERSION
        return True

    def abort(self) -> None:
        self.wire.rollback()

    def pause(self, seconds: float) -> None:
        # The shorter sleep gathers the notifications of a busy book.
        time.sleep(_POLL_SECONDS if self._polls else min(seconds, 0.005))
        if not self._polls:
            self._listener.wait()


class _Blobs(base.Blobs):
    """Only a writer checks whose the number is: what is read is bound to the chain by checksums."""

    def __init__(self, journal: PostgresJournal) -> None:
        self._journal, self._wire, self._book = journal, journal.wire, journal.book

    def names(self) -> list[str]:
        sql = "SELECT name FROM leasebook_blobs WHERE book = $1"
        return [name for (name,) in self._journal.query((sql, self._book))]

    def read(self, name: str, offset: int, size: int) -> bytes:
        sql = "SELECT substr(content, $3, $4) FROM leasebook_blobs WHERE book = $1 AND name = $2"
        found = self._journal.query((sql, self._book, name, offset + 1, size))
        return found[0][0] if found else b""

    @contextmanager
    def writing(self) -> Iterator[bool]:
        journal = self._journal
        lock = f"SELECT pg_try_advisory_xact_lock($4, $1) FROM leasebook_books WHERE {_OURS}"
        try:
            yield journal.of_ours(BEGIN, (lock, *journal.identity, WRITERS_LOCK))[0][0]
            self._wire.run(COMMIT)
        finally:
            self._wire.rollback()

    def put(self, name: str, content: bytes) -> None:
        sql = (
            "INSERT INTO leasebook_blobs VALUES ($1, $2, $3) "
            "ON CONFLICT (book, name) DO UPDATE SET content = excluded.content"
        )
        self._wire.run((sql, self._book, name, content))

    def remove(self, names: Iterable[str]) -> None:
        sql = "DELETE FROM leasebook_blobs WHERE book = $1 AND name = $2"
        if deletions := [(sql, self._book, name) for name in names]:
            self._wire.run(*deletions)
