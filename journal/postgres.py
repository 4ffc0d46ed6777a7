"""A journal in PostgreSQL, for workers on many machines. The time is the server's.

A handle that has had the book to itself decides on what it knows and appends in one round trip,
on condition that the head and the time are still as it thinks. Any other locks the head row first.
"""

import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from typing import Any
from urllib.parse import unquote

from msgpack import packb

from .base import (
    FORMAT_VERSION,
    Position,
    Salvage,
    Shelf,
    Store,
    StoreError,
    damaged,
    not_found,
    origin,
    unavailable,
)
from .locations import redacted
from .sql import PAGE_BYTES, PAGE_ROWS, Row, SqlJournal, checked_format

try:
    from .postgres_wire import Dropped, Wire, blob, parameters
except ImportError as missing:
    raise unavailable("PostgreSQL", "install leasebook with its `postgres` extra") from missing

# How far behind the server's clock the time of an event may be.
_LAG_US = 10_000
_QUIET_TURNS = 2
_IDLE_SECONDS = 5.0
_UNHEARD_SECONDS = 0.25  # a pooler drops notifications, so a waiter also asks this often
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_ADVISORY_CLASS, _LISTENERS_CLASS = 27746, 27747  # of advisory locks; postgres.sql has the second
_NO_TABLE, _SERIALIZATION = "42P01", "40001"


class PostgresStore(Store):
    def __init__(self, url: str, timeout: float) -> None:
        super().__init__()
        self.location, self.timeout = redacted(url), timeout
        address, _, query = url.partition("?")
        options = [option for option in query.split("&") if option]
        names = [unquote(option[5:]) for option in options if option.startswith("book=")]
        if len(names) != 1 or not names[0].isprintable() or not 0 < len(names[0]) <= 200:
            raise not_found(self.location, "the URL must name one book, as in ?book=NAME")
        if address.count("@") > 1 or re.search("://.*/.*@", address) or "?" in query:
            # libpq would take part of the password for the host, and name it in its errors.
            raise unavailable(self.location, "write @, / and ? in a password as %40, %2F and %3F")
        self.name = names[0]
        rest = "&".join(option for option in options if not option.startswith("book="))
        self._settings = parameters(f"{address}?{rest}" if rest else address, self.location)

    def connect(self) -> Wire:
        return Wire(self._settings, self.location, self.timeout)

    def open(self, *, readonly: bool = False) -> "PostgresJournal":
        wire = self.connect()
        try:
            return PostgresJournal(self, wire, readonly)
        except BaseException:
            wire.close()
            raise

    def salvage(self) -> Salvage:
        return self.open(readonly=True).salvage()

    def create(self, book_id: bytes, batches: Iterable[list[bytes]] = ()) -> bool:
        with closing(self.connect()) as wire:
            wire.run(f"{_BEGIN}; SELECT pg_advisory_xact_lock({_ADVISORY_CLASS}, 0)")
            if not wire.run(
                "SELECT 1 FROM pg_tables WHERE tablename = 'leasebook_books' "
                "AND schemaname = ANY (current_schemas(false))"
            ):
                wire.run(files("leasebook.journal").joinpath("postgres.sql").read_text("utf-8"))
            wire.run(f"COMMIT; {_BEGIN}; SELECT leasebook_durable()")
            head = origin(book_id)
            made = wire.run(
                "INSERT INTO leasebook_books (name, format, id, seq, hash) VALUES "
                f"({wire.text(self.name)}, {FORMAT_VERSION}, {blob(book_id)}, 0, "
                f"{blob(head.hash)}) ON CONFLICT DO NOTHING RETURNING book"
            )
            if not made:
                return False
            for records in batches:
                before, head = head, head.after(records)
                wire.run(_append(made[0][0], before, head, self.timeout, None), packb(records))
            wire.run("COMMIT", commits=True)
        return True


def _milliseconds(seconds: float) -> str:
    return f"'{max(round(seconds * 1000), 1)}'"  # 0 would mean for ever


def _append(book: int, before: Position, after: Position, timeout: float, at_us: int | None) -> str:
    """The call that appends a commit, whose body is its one parameter."""
    window = f"0,{2**63 - 1}" if at_us is None else f"{at_us},{at_us + _LAG_US}"
    return (
        f"SELECT leasebook_append({book},{blob(before.hash)},{window},{_milliseconds(timeout)},"
        f"{after.seq},{blob(after.hash)},$1)"
    )


class PostgresJournal(SqlJournal):
    def __init__(self, store: PostgresStore, wire: Wire, readonly: bool) -> None:
        self.location, self._store, self.wire = store.location, store, wire
        try:
            found = wire.run(
                "SELECT book, format, id, current_setting('fsync') FROM leasebook_books "
                f"WHERE name = {wire.text(store.name)}"
            )
        except StoreError as error:
            if error.facts.get("sqlstate") != _NO_TABLE:
                raise
            found = []
        if not found:
            raise not_found(self.location, "that database has none of this name")
        self.book, version, book_id, fsync = found[0]
        if fsync != "on" and not readonly:
            raise unavailable(
                self.location, "the server runs with fsync off, so nothing is durable"
            )
        self.book_id = checked_format(self.location, version, book_id)
        self.format, self.head = version, origin(self.book_id)
        self.shelf = _Shelf(self)
        self._quiet = 0  # turns in a row in which nobody else had written
        self._offset_us = 0  # the server's clock is at least this far ahead of the monotonic one
        self._used_at = 0.0
        self._listener: Wire | None = None
        self._listening = threading.Lock()
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self.wire.close()
        self._stop_listening()

    def query(self, sql: str) -> list[list[Any]]:
        """A statement that commits nothing, on a new connection if the old one has gone."""
        in_transaction = self.wire.in_transaction
        try:
            return self.wire.run(sql)
        except Dropped:
            if in_transaction:
                raise
        self.wire.close()
        self.wire, self._quiet = self._store.connect(), 0
        return self.wire.run(sql)

    def rows(self, after: int, count: int) -> list[Row]:
        return [
            *self.query(f"SELECT * FROM leasebook_rows({self.book},{after},{count},{PAGE_BYTES})")
        ]

    def position_at(self, seq: int) -> Position | None:
        found = self.query(
            f"SELECT seq, hash FROM leasebook_commits WHERE book = {self.book} AND seq <= {seq} "
            "ORDER BY seq DESC LIMIT 1"
        )
        return Position(*found[0]) if found else None

    def stored_head(self) -> Position:
        if not (
            found := self.query(f"SELECT seq, hash FROM leasebook_books WHERE book = {self.book}")
        ):
            raise self._gone()
        return Position(*found[0])

    def _gone(self) -> StoreError:
        return damaged(self.location, "the server no longer has this book")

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
        wait, patience = _milliseconds(self._store.timeout), _milliseconds(_IDLE_SECONDS)
        found = self.query(
            f"{_BEGIN}; SELECT * FROM leasebook_turn({self.book},{self.head.seq},{PAGE_ROWS},"
            f"{PAGE_BYTES},{wait},{patience})"
        )
        if not found:
            raise self._gone()
        (seq, _, link), (now_us, _, _), *rows = found
        self.now_us, self._offset_us = now_us, now_us - int(time.monotonic() * 1e6) - 1
        records = self.advance(Position(seq, link), [*rows])
        self._quiet = 0 if records else self._quiet + 1
        if self.head.seq < seq:
            self.wire.run("COMMIT")
        return records, self.head.seq == seq

    def append(self, records: list[bytes]) -> bool:
        if not self.tentative:
            sql, head = "", self.head.after(records)
            if records:  # spelled out, because a parameter would cost the COMMIT a round trip
                sql = _append(self.book, self.head, head, self._store.timeout, None)
                sql = sql.replace("$1", blob(packb(records)))
            if self.wire.run(f"{sql}; COMMIT", commits=bool(records)) == [["f"]]:
                raise damaged(self.location, "its head changed while it was locked")
            self.head = head
            return True
        if self._appended_alone(records):
            return True
        self._quiet = 0
        return False

    def _appended_alone(self, records: list[bytes]) -> bool:
        at_us = self.now_us or 0
        if not records:
            return self.query(
                f"SELECT leasebook_now() - {at_us} BETWEEN 0 AND {_LAG_US} FROM leasebook_books "
                f"WHERE book = {self.book} AND hash = {blob(self.head.hash)}"
            ) == [["t"]]
        head = self.head.after(records)
        sql = _append(self.book, self.head, head, self._store.timeout, at_us)
        try:
            if self.wire.run(sql, packb(records), commits=True) != [["t"]]:
                return False
        except StoreError as error:
            if error.facts.get("sqlstate") != _SERIALIZATION:  # a stricter default isolation
                raise
            return False
        self.head = head
        return True

    def abort(self) -> None:
        self.wire.rollback()

    def pause(self, seconds: float) -> None:
        time.sleep(min(seconds, 0.005))  # gathers the notifications of a busy book
        with self._listening:
            try:
                if self._listener:
                    self._listener.await_notice(_UNHEARD_SECONDS)
                elif not self._closed:  # returns at once: a commit may have come before the LISTEN
                    self._listener = self._store.connect()
                    self._listener.run(
                        f"LISTEN leasebook_{self.book}; "
                        f"SELECT pg_advisory_lock_shared({_LISTENERS_CLASS}, {self.book})"
                    )
            except StoreError:
                self._drop_listener()
                time.sleep(_UNHEARD_SECONDS)
        if self._closed:
            self._stop_listening()

    def _drop_listener(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.close()

    def _stop_listening(self) -> None:
        if self._listening.acquire(False):  # otherwise `pause` has it, and does this when it ends
            self._drop_listener()
            self._listening.release()


class _Shelf(Shelf):
    def __init__(self, journal: PostgresJournal) -> None:
        self._journal = journal
        self._ours = f"FROM leasebook_blobs WHERE book = {journal.book}"

    def names(self) -> list[str]:
        return [name for (name,) in self._journal.query(f"SELECT name {self._ours}")]

    def read(self, name: str, offset: int, size: int) -> bytes:
        named = self._journal.wire.text(name)
        sql = f"SELECT substr(content, {offset + 1}, {size}) {self._ours} AND name = {named}"
        found = self._journal.query(sql)
        return found[0][0] if found else b""

    @contextmanager
    def writing(self) -> Iterator[bool]:
        journal = self._journal
        lock = f"{_BEGIN}; SELECT pg_try_advisory_xact_lock({_ADVISORY_CLASS}, {journal.book})"
        try:
            yield journal.query(lock) == [["t"]]
            journal.wire.run("COMMIT")
        finally:
            journal.wire.rollback()

    def put(self, name: str, content: bytes) -> None:
        journal = self._journal
        journal.wire.run(
            f"INSERT INTO leasebook_blobs VALUES ({journal.book}, {journal.wire.text(name)}, "
            "$1) ON CONFLICT (book, name) DO UPDATE SET content = excluded.content",
            content,
        )

    def remove(self, names: Iterable[str]) -> None:
        wire = self._journal.wire
        if listed := ",".join(map(wire.text, names)):
            wire.run(f"DELETE {self._ours} AND name IN ({listed})")
