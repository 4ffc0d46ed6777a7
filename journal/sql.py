"""What the SQL stores share: a head row, one row for each event, and blobs for derived data.

The head row is the second evidence: events that are missing before it were acknowledged.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any

from .base import (
    FORMAT_VERSION,
    Journal,
    Piece,
    Position,
    Salvage,
    StoreError,
    damaged,
    origin,
    too_new,
)

Row = Sequence[Any]  # seq, record, chain hash
PAGE_ROWS = 512
PAGE_BYTES = 4 << 20


def rows_for(head: Position, records: Iterable[bytes]) -> list[tuple[int, bytes, bytes]]:
    link, rows = head.hash, []
    for seq, record in enumerate(records, head.seq + 1):
        link = sha256(link + record).digest()
        rows.append((seq, record, link))
    return rows


def followed(location: str, head: Position, rows: Iterable[Row]) -> tuple[list[bytes], Position]:
    """The records of rows that continue the chain, and the head after them.

    It stops before a bad row, and raises only if that is the first.
    """
    (seq, link), records = head, []
    for row_seq, record, row_link in rows:
        if row_seq != seq + 1 or type(record) is not bytes:
            break
        if sha256(link + record).digest() != row_link:
            break
        seq, link = row_seq, row_link
        records.append(record)
    if not records:
        raise damaged(location, f"event {seq + 1} is missing or breaks the chain", seq + 1)
    return records, Position(seq, link)


def checked_format(location: str, version: object, book_id: object) -> bytes:
    if type(version) is not int or version < 1 or type(book_id) is not bytes:
        raise damaged(location, "its head row is unreadable")
    if version > FORMAT_VERSION:
        raise too_new(location, f"format {version}")
    return book_id


class SqlJournal(Journal):
    _furthest = Position(0, b"")  # the head before it was last moved back

    @abstractmethod
    def rows(self, after: int, count: int) -> list[Row]:
        """Up to `count` rows, fewer if they are large."""

    @abstractmethod
    def stored_head(self) -> Position: ...

    def latest(self) -> int:
        return self.stored_head().seq

    def seek(self, position: Position) -> bool:
        rows = self.rows(position.seq - 1, 1) if position.seq else []
        found = Position(rows[0][0], rows[0][2]) if rows else origin(self.book_id)
        if found == position:
            self._furthest, self.head = max(self._furthest, self.head), position
        return found == position

    def advance(self, stored: Position, rows: list[Row]) -> list[bytes]:
        """Follow `rows` towards the stored head, which must lie on this handle's history."""
        records: list[bytes] = []
        if stored.seq > self.head.seq:
            ahead = rows[: stored.seq - self.head.seq]
            records, self.head = followed(self.location, self.head, ahead)
        for seq, link in (self.head, self._furthest):
            there = [row[2] for row in (*rows, (stored.seq, None, stored.hash)) if row[0] == seq]
            if seq > stored.seq or (seq and any(found != link for found in there)):
                problem = f"it no longer has event {seq} as this handle saw it"
                raise damaged(self.location, problem, seq)
        return records

    def read(self, first: int, count: int) -> list[bytes]:
        if first == 1:
            return followed(self.location, origin(self.book_id), self.rows(0, count))[0]
        rows = self.rows(first - 2, count + 1)
        if len(rows) == 1:
            rows += self.rows(first - 1, count)
        before = Position(first - 1, rows[0][2] if rows and type(rows[0][2]) is bytes else b"")
        return followed(self.location, before, rows[1:])[0]

    def scan(self) -> Iterator[list[bytes]]:
        stored = self.stored_head()
        self.confirmed = stored.seq
        while records := self.advance(stored, self.rows(self.head.seq, PAGE_ROWS)):
            yield records
        if self.rows(self.head.seq, 1) and self.stored_head() == stored:
            raise damaged(self.location, "it has events beyond its head row", self.head.seq + 1)

    def salvage(self) -> Salvage:
        """Closes the handle once the pieces have been read."""

        def pieces() -> Iterator[Piece]:
            after = 0
            try:
                while rows := self.rows(after, PAGE_ROWS):
                    after = rows[-1][0]
                    for seq, record, link in rows:
                        if type(record) is bytes and type(link) is bytes and link:
                            yield Piece(seq, [record], link)
            except StoreError as error:
                if error.code != "book_damaged":
                    raise
            finally:
                self.close()

        return Salvage(self.book_id, self.stored_head().seq, pieces())
