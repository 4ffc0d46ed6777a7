"""An archive: a directory of pieces, each a compressed stretch of one chain.

A piece is named for its first and last events, and never changes. Two may overlap, so one that a
late or interrupted run has left does no harm. Nor does one with events that a restore has dropped,
since a history is traced back from its end.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from msgpack import packb, unpackb

from leasebook.journal import FORMAT_VERSION, Position, StoreError
from leasebook.journal.base import UNSOUND_ARCHIVE, origin, too_new, unavailable
from leasebook.journal.local import paths
from leasebook.journal.local.disk import Disk, LockTimeout, reporting

from .compression import compressed, decompressed

PIECE_BYTES = 4 << 20  # before compression
_BATCH_RECORDS = 2048
_PATIENCE_SECONDS = 60
_DRAFT = "draft-"
_FOREIGN = "it belongs to another book, or to another history"
_piece_name = re.compile(r"([0-9]{20})-([0-9]{20})\.zst").fullmatch


class Span(NamedTuple):
    first: int
    last: int
    path: str


class Piece(NamedTuple):
    book_id: bytes
    before: Position
    records: list[bytes]
    after: Position | None = None  # once it has been read and checked

    def position(self, seq: int) -> Position:
        if self.after and seq == self.after.seq:
            return self.after
        return self.before.after(self.records[: seq - self.before.seq])

    def batches(self, after: int, until: int) -> Iterator[list[bytes]]:
        records = self.records[after - self.before.seq : until - self.before.seq]
        return (records[at : at + _BATCH_RECORDS] for at in range(0, len(records), _BATCH_RECORDS))


class _Leg(NamedTuple):
    """The share of a history that one piece has: from its start up to a position."""

    span: Span
    book_id: bytes
    end: Position


def unsound(where: str, problem: str) -> StoreError:
    return StoreError("book_damaged", f"{UNSOUND_ARCHIVE}: {where}: {problem}", seq=None)


def _lacking(where: str, seq: int) -> StoreError:
    return unsound(where, f"no piece has event {seq}; if that is in another directory, add that")


class Archive:
    """Its pieces may be spread over several directories. New ones go into the first."""

    def __init__(self, directories: Sequence[str], disk: Disk | None = None) -> None:
        self._directories, self._disk = [*map(paths.native, directories)], disk or Disk()
        self.location = ", ".join(map(paths.shown, directories))
        self._routes: dict[tuple[Position, Position], list[_Leg]] = {}

    def trouble(self, cause: OSError) -> StoreError:
        if type(cause) is LockTimeout:
            message = f"another process is archiving to {self.location}; nothing was changed"
            return StoreError("book_busy", message)
        return unavailable(f"the archive {self.location}", cause)

    @reporting
    def spans(self) -> list[Span]:
        """Of its pieces, in order."""
        return sorted(
            Span(int(found[1]), int(found[2]), os.path.join(directory, found[0]))
            for directory in self._directories
            for found in filter(None, map(_piece_name, self._disk.names(directory)))
        )

    @reporting
    def piece(self, span: Span) -> Piece:
        """Read from the disk, and checked against its name and its own hashes."""
        frame = b"".join(self._disk.read_file(span.path, uncached=True))
        try:
            version, *fields = unpackb(decompressed(frame))
            if version > FORMAT_VERSION:
                raise too_new(span.path, f"format {version}")
            book_id, seq, link, last_link, records = fields
            if (seq + 1, seq + len(records)) != span[:2]:
                raise ValueError(f"it has events {seq + 1} to {seq + len(records)}")
            if (after := (before := Position(seq, link)).after(records)).hash != last_link:
                raise ValueError("its events don't lead to its hash")
        except (ValueError, TypeError) as error:
            raise unsound(span.path, str(error)) from None
        return Piece(book_id, before, records, after)

    def beginning(self) -> Position:
        """Where its chain starts. A fork has its parent's."""
        if not (spans := self.spans()) or spans[0].first != 1:
            raise _lacking(self.location, 1)
        return origin(self.piece(spans[0]).book_id)

    def following(self, at: Position, until: int) -> Iterator[tuple[list[bytes], Position]]:
        """Batches of the records after a position, each with its end, for as long as it has any."""
        for span in self.spans():
            if span.first <= at.seq + 1 <= min(span.last, until):
                if (piece := self.piece(span)).position(at.seq) != at:
                    raise unsound(span.path, _FOREIGN)
                for batch in piece.batches(at.seq, until):
                    yield batch, (at := at.after(batch))

    def positions(self, seq: int) -> set[Position]:
        """Where its pieces say that an event is. After a restore they may differ."""
        spans = (span for span in self.spans() if span.first <= seq <= span.last)
        return {self.piece(span).position(seq) for span in spans}

    def _route(self, start: Position, end: Position) -> list[_Leg]:
        """The pieces that lead from one position to another."""
        if (start, end) in self._routes:
            return self._routes[start, end]
        spans, legs, at, misfit = self.spans(), [], end, None
        for span in reversed(spans):
            if start.seq < at.seq and span.first <= at.seq <= span.last:
                piece = self.piece(span)
                before = piece.position(max(start.seq, span.first - 1))
                if piece.position(at.seq) != at or (start.seq == before.seq and before != start):
                    misfit = span
                    continue
                legs.append(_Leg(span, piece.book_id, at))
                at, misfit = before, None
        if misfit:
            raise unsound(misfit.path, _FOREIGN)
        if at != start:
            reached = max([start.seq, *(span.last for span in spans if span.last < at.seq)])
            raise _lacking(self.location, reached + 1)
        return self._routes.setdefault((start, end), legs[::-1])

    def between(self, start: Position, end: Position) -> Iterator[list[bytes]]:
        """Batches of the records that lead from one position to another, and of no others."""
        after = start.seq
        for span, _, until in self._route(start, end):
            if (piece := self.piece(span)).position(until.seq) != until:
                raise unsound(span.path, "it changed while it was read")
            yield from piece.batches(after, until.seq)
            after = until.seq

    def check(self, start: Position, cut: Position, book_id: bytes) -> None:
        """Its pieces must lead to the cut, and any others be of that book or one that it forked."""
        route = self._route(start, cut)
        ids = {book_id, *(leg.book_id for leg in route)}
        for span in sorted({*self.spans()}.difference(leg.span for leg in route)):
            if self.piece(span).book_id not in ids:
                raise unsound(span.path, "it belongs to another book")

    @contextmanager
    def writing(self, mode: int, create: bool) -> Iterator[None]:
        """The lock only spares two runs the same work, so it need not hold across machines."""
        disk, directory = self._disk, self._directories[0]
        try:
            try:
                if create and disk.exists(parent := os.path.dirname(directory)):
                    disk.make_directory(directory, mode)
                    with suppress(PermissionError):
                        disk.sync_directory(parent)
                disk.lock(disk.open_lock(directory), _PATIENCE_SECONDS)
                for name in disk.names(directory):
                    if name.startswith(_DRAFT):
                        disk.remove(os.path.join(directory, name))
            except OSError as error:
                raise self.trouble(error) from error
            self._mode = mode
            yield
        finally:
            disk.disconnect()

    @reporting
    def add(self, piece: Piece) -> None:
        """While `writing`. It is durable after `sync`."""
        disk, directory, after = self._disk, self._directories[0], piece.before.after(piece.records)
        content = packb([FORMAT_VERSION, piece.book_id, *piece.before, after.hash, piece.records])
        draft = os.path.join(directory, _DRAFT + os.urandom(8).hex())
        name = f"{piece.before.seq + 1:020}-{after.seq:020}.zst"
        try:
            disk.write_file(draft, compressed(content), self._mode)
            disk.rename(draft, os.path.join(directory, name))
        except OSError:
            with suppress(OSError):
                disk.remove(draft)
            raise

    @reporting
    def sync(self) -> None:
        self._disk.sync_directory(self._directories[0])
