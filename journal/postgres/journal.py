"""One handle on a book in PostgreSQL. The time is the server's.

A handle decides on what it knows and appends in one round trip, on condition that nothing which
matters has changed: the head, if it has had the book to itself, or else its task. Any other turn,
and one whose condition has failed, takes the lock first.

Under contention a commit frees the lock before it is durable, and its writer then waits for the
disk. So others can see it early, and each of them waits likewise before it answers.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple
from zlib import crc32

from msgpack import packb, unpackb

from leasebook.journal import base
from leasebook.journal.base import (
    FORMAT_VERSION,
    Passing,
    Position,
    Stale,
    StoreError,
    damaged,
    unavailable,
)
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

_OURS = "book = $1 AND name = $2 AND substr(id, 1, 16) = $3"
_TURN = (
    "SELECT * FROM leasebook_turn_v2"
    f"($1, $2, $3, $4, {FORMAT_VERSION}, $5, {PAGE_ROWS}, {PAGE_BYTES}, $6, $7)"
)
_APPEND = (
    f"SELECT leasebook_append_v2($1, $2, $3, $4, $5, $6, $7, {FORMAT_VERSION}, $8, $9, $10, $11)"
)
_PASS = (
    "CALL leasebook_pass_v2"
    f"($1, $2, $3, {FORMAT_VERSION}, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, NULL)"
)
_UNCHANGED = "SELECT leasebook_unchanged_v2($1, $2, $3, $4, $5, $6)"
_EARLY_COMMIT = ("SET LOCAL synchronous_commit = off",), COMMIT, ("SELECT leasebook_flush_v2()",)
# A reader's way to wait for the disk. It adds nothing to the server's log unless some is unflushed.
_FLUSH = """
    SELECT CASE WHEN pg_is_in_recovery() THEN NULL
        WHEN pg_current_wal_flush_lsn() < pg_current_wal_insert_lsn()
            OR current_setting('synchronous_standby_names') <> ''
        THEN set_config('synchronous_commit', 'on', true)
            || pg_logical_emit_message(true, 'leasebook', ''::text) END
"""
_ROWS = f"SELECT * FROM leasebook_rows($1, $2, $3, {PAGE_BYTES})"
_SPAN = f"SELECT * FROM leasebook_span_v2($1, $2, $3, $4, $5, {PAGE_BYTES})"
_HEAD = f"SELECT seq, hash, leasebook_now(), pg_is_in_recovery() FROM leasebook_books WHERE {_OURS}"
_BETWEEN = "FROM leasebook_commits WHERE book = $1 AND seq > $2 AND seq < $3"
INSERT = "INSERT INTO leasebook_commits (book, seq, body, hash) VALUES ($1, $2, $3, $4)"
DURABLE = ("SELECT leasebook_durable()",)
_PUT = (
    "INSERT INTO leasebook_blobs VALUES ($1, $2, $3) "
    "ON CONFLICT (book, name) DO UPDATE SET content = excluded.content"
)
_FIND = (
    "SELECT book, format, substr(id, 1, 16), hash, "
    "current_setting('fsync') = 'on', pg_backend_pid(), "
    "to_regproc('leasebook_version') IS NOT NULL, (SELECT bool_and(has_function_privilege("
    "oid, 'execute')) FROM pg_proc WHERE proname = 'pg_logical_emit_message') "
    "FROM leasebook_books WHERE name = $1"
)


class Found(NamedTuple):
    book: int
    format: int
    id: bytes
    hash: bytes
    syncs: bool
    backend_pid: int
    versioned: bool
    can_flush: bool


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
        self._turn = self.book, name, crc32(found.id + name.encode()) >> 1  # ends with its lock
        self.head = base.origin(self.book_id)
        self.blobs, self.beats = _Blobs(self), _Beats(self)
        self._wait_ms = milliseconds(wire.timeout)
        self._quiet = 0  # turns in a row in which nobody else had written
        self._may_pass = False  # not after a conflict, until it has had the lock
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
        self._turns = 0  # in this session
        self._can_flush = found.can_flush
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
        self._quiet, self._may_pass = 0, False
        self.wire.connect()
        found = find(self.wire, self._name)
        if (found.book, found.id) != (self.book, self.book_id):
            raise self.gone()
        self._admit(found)
        seen = max(self.head, self._furthest)
        if seen.seq and self.wire.run(self._commit_at(seen.seq)) != [list(seen)]:
            # That may be a commit that was seen early, or this a standby that is only behind.
            raise Stale(self.location, f"it no longer has event {seen.seq} as it was seen")

    def gone(self) -> Stale:
        return Stale(self.location, "the book was removed or replaced while it was open")

    def rows(self, after: int, count: int) -> list[Row]:
        # The head row comes last, if the number is still this book's.
        found = self.query((_ROWS, self.book, after, count), (_HEAD, *self.identity))
        if not found or type(found.pop()[-1]) is not bool:
            raise self.gone()
        return [*found]

    def _commit_at(self, seq: int) -> Statement:
        sql = "SELECT seq, hash FROM leasebook_commits WHERE book = $1 AND seq BETWEEN 1 AND $2"
        return f"{sql} ORDER BY seq DESC LIMIT 1", self.book, seq

    def position_at(self, seq: int) -> Position | None:
        found = self.query(self._commit_at(seq))
        return Position(*found[0]) if found else None

    def span(self, after: int, count: int) -> tuple[Position | None, list[Row]]:
        if self.wire.readonly:
            return super().span(after, count)
        (seq, _, link), *rows = self.of_ours((_SPAN, *self.identity, after, count))
        return Position(seq, link) if seq and seq > 0 else None, [*rows]

    def first_between(self, after: int, before: int) -> Row | None:
        sql = f"SELECT seq, body, hash {_BETWEEN} ORDER BY seq LIMIT 1"
        return next(iter(self.query((sql, self.book, after, before))), None)

    def insert(self, rows: list[Row]) -> None:
        sql = f"{INSERT} ON CONFLICT DO NOTHING"
        self._commit(*((sql, self.book, seq, body, link) for seq, body, link in rows))

    def delete(self, after: int, before: int) -> None:
        self._commit((f"DELETE {_BETWEEN}", self.book, after, before))

    def _commit(self, *statements: Statement) -> None:
        try:
            self.of_ours(BEGIN, (_HEAD, *self.identity))
            self.wire.run(DURABLE, *statements, COMMIT, commits=True)
        finally:
            self.wire.rollback()

    def stored_head(self) -> Position:
        ((seq, link, self.now_us, standby),) = self.of_ours((_HEAD, *self.identity))
        self.doubt = unavailable(self.location, _STANDBY) if standby else None
        if link.endswith(REPLACED):
            self.doubt = base.kept_aside(self.location)
        if seq > self.head.seq:
            self.wire.run((_FLUSH,))  # on the same session, or the head may be another server's
        return Position(seq, link.removesuffix(REPLACED))

    def latest(self) -> int:
        """It may be a commit that is about to be durable."""
        seq: int = self.of_ours((_HEAD, *self.identity))[0][0]
        return seq

    def seek(self, position: Position) -> bool:
        self._quiet, self._may_pass = 0, False
        return super().seek(position)

    def begin(self, passing: bool = False) -> tuple[list[bytes], bool]:
        now = time.monotonic()
        # An idle connection with something to read is being closed. Finding that out with a
        # commit would leave its outcome unknown.
        self.tentative = (
            (self._quiet >= _QUIET_TURNS or (passing and self._may_pass))
            and now - self._used_at < _IDLE_SECONDS
            and not self.wire.ready(0)
        )
        self._used_at, self._turns = now, self._turns + 1
        preparing = self._turns == _TURNS_TO_PREPARE and not self._polls
        self.tentative &= not preparing
        if self.tentative:
            self.now_us = int(now * 1e6) + self._offset_us
            return [], True
        waits = self._wait_ms, milliseconds(_IDLE_SECONDS)
        turn = _TURN, *self.identity, self._turn[-1], self.head.seq, *waits
        (seq, _, link), (now_us, _, _), *rows = self.of_ours(BEGIN, turn)
        self.now_us, self._offset_us = now_us, now_us - int(time.monotonic() * 1e6) - 1
        if preparing:
            self.wire.prepare(_TURN, _APPEND, _PASS, _UNCHANGED, _EARLY_COMMIT[-1][0])
        records = self.advance(Position(seq, link), [*rows])
        self._quiet = 0 if records else self._quiet + 1
        self._may_pass = self._can_flush and self.head.seq == seq
        if self.head.seq < seq:
            self.wire.run(COMMIT)
        return records, self.head.seq == seq

    def keep_turn(self) -> None:
        if not self.tentative and (now := time.monotonic()) > self._used_at + _IDLE_SECONDS / 5:
            self._used_at = now
            self.wire.run(("SELECT",))

    def append(self, records: list[bytes], passable: bool = False) -> bool:
        decided_us = (self.now_us or 0) if passable else -1
        if self.tentative:
            if not (appended := self._appended_alone(records, decided_us)):
                self._quiet, self._may_pass = 0, False
            return appended
        end = _EARLY_COMMIT if self._can_flush and not self._quiet else (COMMIT,)
        if not records:
            self.wire.run(COMMIT)
        elif not self._appended(records, _ANY_TIME, decided_us, *end):
            raise damaged(self.location, "its head changed while it was locked")
        return True

    def append_passing(self, record: bytes, terms: Passing) -> list[bytes] | None:
        if self._quiet >= _QUIET_TURNS:  # one transaction is cheaper than two
            return super().append_passing(record, terms)
        times, at = (self.now_us or 0, terms.until_us, self._wait_ms), terms.time_bytes
        pieces = packb([record])[: -len(record)], record[: at.start], record[at.stop :]
        call = _PASS, *self._turn, *self.head, *times, terms.unless, terms.skew_us, *pieces
        try:
            ((answer,),) = self.wire.run(call, commits=True)
        except StoreError as error:
            if (state := error.facts.get("sqlstate")) != SERIALIZATION:
                if state and not isinstance(error, Stale):  # it may have come after the COMMIT
                    raise base.outcome_unknown(self.location, f"SQL state {state}") from error
                raise
            answer = None
        if not answer:
            self._may_pass = False
            return None
        link, bodies = answer[: len(self.head.hash)], unpackb(answer[len(self.head.hash) :])
        records: list[bytes] = [*chain.from_iterable(bodies)]
        if (head := self.head.after(records)).hash != link:
            raise base.outcome_unknown(self.location, "the commits before it break the chain")
        self.head, self._quiet = head, 0 if bodies[1:] else self._quiet + 1
        return records

    def _appended_alone(self, records: list[bytes], decided_us: int) -> bool:
        at_us = self.now_us or 0
        window_us = at_us, at_us + _LAG_US
        if not records:
            return self.query((_UNCHANGED, *self._turn, self.head.hash, *window_us)) == [[True]]
        try:
            return self._appended(records, window_us, decided_us)
        except StoreError as error:
            # It waited too long for the row, or the default isolation is stricter than ours.
            if error.facts.get("sqlstate") != SERIALIZATION:
                raise
            return False

    def _appended(
        self, records: list[bytes], window_us: tuple[int, int], decided_us: int, *then: Statement
    ) -> bool:
        head = self.head.after(records)
        conditions = *self._turn, self.head.hash, *window_us, self._wait_ms
        append = _APPEND, *conditions, decided_us, *head, packb(records)
        if self.wire.run(append, *then, commits=True)[0] != [True]:
            return False
        self.head, self.format = head, FORMAT_VERSION
        return True

    def abort(self) -> None:
        self.wire.rollback()

    def pause(self, seconds: float) -> None:
        if self._polls:
            time.sleep(_POLL_SECONDS)
        else:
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
        self._wire.run((_PUT, self._book, name, content))

    def remove(self, names: Iterable[str]) -> None:
        sql = "DELETE FROM leasebook_blobs WHERE book = $1 AND name = $2"
        if deletions := [(sql, self._book, name) for name in names]:
            self._wire.run(*deletions)


class _Beats(base.Beats):
    """Blobs under the negative of the book's number, which need no table or grant of their own."""

    def __init__(self, journal: PostgresJournal) -> None:
        super().__init__()
        self._journal, self._book = journal, -journal.book

    def _write(self, entries: dict[int, bytes]) -> None:
        puts = [(_PUT, self._book, str(slot), entries[slot]) for slot in sorted(entries)]
        self._journal.query(BEGIN, *puts, *_EARLY_COMMIT[:2])

    def _read(self, slots: set[int]) -> list[bytes]:
        sql = (
            "SELECT content FROM leasebook_blobs "
            "WHERE book = $1 AND name = ANY (string_to_array($2, ' '))"
        )
        found = self._journal.query((sql, self._book, " ".join(map(str, slots))))
        return [content for (content,) in found]
