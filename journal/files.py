"""The file store: the order of writes and syncs that makes a commit durable.

    lock, catch up, write | unlock | sync, raise the mark | answer

Syncing after the unlock lets processes share syncs. In exchange, a frame beyond the mark proves
nothing: its writer may have died before its sync, or the sync may have failed and left the pages
looking clean. So whoever reads such a frame writes it again and syncs before answering from it.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress

from msgpack import Packer

from . import frames, paths
from .base import (
    LOCK_TIMEOUT_SECONDS,
    Journal,
    Position,
    Salvage,
    Store,
    StoreError,
    damaged,
    not_found,
    origin,
    outcome_unknown,
    unavailable,
)
from .disk import Disk
from .frames import MARK_BYTES, MARK_OFFSET, SLOT_BYTES, SegmentHeader
from .salvage import salvage
from .segments import MARK, Reader, read_mark, segment_firsts, segment_name
from .shelves import FileShelf

SEGMENT_BYTES = 1 << 20
# A book that is being made has this name for its mark, and takes the real one last.
_UNFINISHED = "mark.new"
_NEXT_SEGMENT = "segment.new"
# Further behind than this, a handle catches up without the lock.
_NEAR_EVENTS = 512


class FileStore(Store):
    def __init__(
        self,
        path: str,
        timeout: float = LOCK_TIMEOUT_SECONDS,
        shared: bool = False,
        disk: Disk | None = None,
        segment_bytes: int = SEGMENT_BYTES,
    ) -> None:
        self.location, self.directory = paths.shown(path), paths.native(path)
        self.timeout, self.segment_bytes = timeout, segment_bytes
        self.disk = disk or Disk()
        self._mode = 0o660 if shared else 0o600

    def path(self, name: str) -> str:
        return os.path.join(self.directory, name)

    def open(self, *, readonly: bool = False) -> Journal:
        try:
            names = self.disk.names(self.directory)
            if MARK not in names:
                names = self.disk.names(self.directory)  # a listing can miss a name being renamed
            if MARK not in names:
                raise self._no_mark(names)
            return FileJournal(self, readonly)
        except FileNotFoundError:
            raise not_found(self.location) from None
        except NotADirectoryError:
            raise not_found(self.location, "that is a file; is it sqlite:///…?") from None
        except OSError as error:
            raise unavailable(self.location, error) from error

    def _no_mark(self, names: list[str]) -> StoreError:
        if _UNFINISHED in names:
            return not_found(self.location, "making it was not finished")
        if segment_firsts(names):
            return damaged(self.path(MARK), "it is missing, so lost events would go unnoticed")
        return not_found(self.location, "that directory holds none")

    def salvage(self) -> Salvage:
        return salvage(self.disk, self.directory)

    def create(self, book_id: bytes, batches: Iterable[list[bytes]] = ()) -> bool:
        disk = self.disk
        try:
            disk.make_directory(self.directory, self._mode)
            if MARK in disk.names(self.directory):
                return False
            lock = disk.open_lock(self.directory)
            try:
                disk.lock(lock, self.timeout, self.location)
                try:
                    return self._create(book_id, batches)
                finally:
                    disk.unlock(lock)
            finally:
                disk.close(lock)
        except OSError as error:
            raise unavailable(self.location, error) from error

    def _create(self, book_id: bytes, batches: Iterable[list[bytes]]) -> bool:
        disk = self.disk
        names = disk.names(self.directory)
        if MARK in names:
            return False
        if _UNFINISHED in names:
            for first in segment_firsts(names):
                disk.remove(self.path(segment_name(first)))
        elif segment_firsts(names):
            raise self._no_mark(names)
        elif others := sorted(set(names) - {"lock", "lost+found", ".DS_Store"}):
            raise unavailable(self.location, f"it is not a book, and holds {others[0]!r}")
        disk.write_file(self.path(_UNFINISHED), b"", self._mode)
        disk.sync_directory(self.directory)
        head = self._write_segments(book_id, batches)
        mark = bytes(MARK_OFFSET) + 2 * frames.mark_slot(book_id, head)
        disk.write_file(self.path(_UNFINISHED), mark, self._mode)
        disk.sync_directory(self.directory)
        below = self.directory
        while below != (above := os.path.dirname(below)):
            # Any of them may be new. One that can't be opened for a sync is not ours.
            with suppress(PermissionError):
                disk.sync_directory(above)
            below = above
        disk.rename(self.path(_UNFINISHED), self.path(MARK))
        disk.sync_directory(self.directory)
        return True

    def _write_segments(self, book_id: bytes, batches: Iterable[list[bytes]]) -> Position:
        head, pack, remaining = origin(book_id), Packer().pack, iter(batches)
        while True:
            path = self.path(segment_name(head.seq + 1))
            content = bytearray(self.segment_header(book_id, head))
            while len(content) < self.segment_bytes and (batch := next(remaining, None)):
                before, head = head, head.after(batch)
                content += frames.frame(
                    pack(batch), before[0] + 1, before[0], head[1], len(content)
                )
            self.disk.write_file(path, bytes(content), self._mode, self.segment_bytes)
            if len(content) < self.segment_bytes:
                return head

    def segment_header(self, book_id: bytes, before: Position) -> bytes:
        return frames.segment_header(SegmentHeader(book_id, before, self.segment_bytes))


class FileJournal(Journal):
    shelf: FileShelf

    def __init__(self, store: FileStore, readonly: bool) -> None:
        self.location, self._store, self._disk = store.location, store, store.disk
        disk, directory = store.disk, store.directory
        with ExitStack() as opened:
            self._mark_fd = disk.open(store.path(MARK), not readonly)
            opened.callback(disk.close, self._mark_fd)
            self._mark, self.book_id, self._slot = read_mark(disk, self._mark_fd, directory)
            self._reader = Reader(disk, directory, self.book_id, not readonly)
            opened.callback(self._reader.close)
            if not readonly:
                self._lock_fd = disk.open_lock(directory)
                opened.callback(disk.close, self._lock_fd)
                self._inode = disk.inode(directory)
            self.shelf = FileShelf(disk, store.path("index"), store.path(MARK))
            opened.callback(self.shelf.close)
            self._opened = opened.pop_all()
        self.head = self._reader.head
        self._mark_bytes = b""
        self._pack = Packer().pack
        self._locked = self._raised = self._names_synced = self._tail_checked = False
        self._far = True

    def close(self) -> None:
        with suppress(OSError), self._opened:
            self.abort()
            if self._raised:
                self._disk.sync(self._mark_fd)

    def seek(self, position: Position) -> bool:
        try:
            found = self._reader.seek(position)
        except OSError as error:
            raise unavailable(self.location, error) from error
        self.head, self._far = self._reader.head, True
        return found

    def _read_mark(self) -> Position:
        content = self._disk.read(self._mark_fd, MARK_BYTES, MARK_OFFSET)
        if content != self._mark_bytes:
            found = frames.parse_mark(content)
            self._mark_bytes = content if found else b""
            found = found or read_mark(self._disk, self._mark_fd, self._store.directory)
            self._mark, _, self._slot = found
        return self._mark

    def latest(self) -> int:
        try:
            return self._read_mark().seq
        except OSError as error:
            raise unavailable(self.location, error) from error

    def begin(self) -> tuple[list[bytes], bool]:
        disk, reader = self._disk, self._reader
        try:
            if self._far and (records := self._durable_records()):
                return records, False
            disk.lock(self._lock_fd, self._store.timeout, self.location)
            self._locked = True
            if disk.inode(self._store.directory) != self._inode:
                raise unavailable(self.location, "the directory was replaced while it was open")
            mark = self._read_mark()
            if mark == self.head and self._tail_checked and not reader.full and reader.at_blank():
                return [], True
            if mark.seq - self.head.seq > _NEAR_EVENTS and not self._far:
                self._far = True
                self.abort()
                return [], False
            self._far = False
            return self._catch_up(mark), True
        except OSError as error:
            raise unavailable(self.location, error) from error

    def _durable_records(self) -> list[bytes]:
        reader, mark = self._reader, self._read_mark()
        if mark.seq - self.head.seq <= _NEAR_EVENTS or (reader.full and not reader.enter_next()):
            return []
        records, _ = reader.advance(mark)
        self.head = reader.head
        return records

    def _catch_up(self, mark: Position) -> list[bytes]:
        disk, reader = self._disk, self._reader
        if mark.seq == self.head.seq and mark != self.head:
            raise damaged(self._store.path(MARK), "it names another history", mark.seq)
        found: list[bytes] = []
        while True:
            if reader.full:
                self.head = reader.head
                if mark.seq < self.head.seq:
                    self._confirm()
                if not reader.enter_next():
                    break
                self._names_synced = False
            offset, unconfirmed = reader.offset, mark.seq <= reader.head.seq
            records, content = reader.advance(mark, 8192)
            if unconfirmed and content:
                disk.write_all(reader.segment.fd, content, offset)
            found += records
            if not reader.full and (not records or reader.at_blank()):
                break
        self.head = reader.head
        if not (self._tail_checked and mark.seq <= self.head.seq and reader.at_blank()):
            self._check_tail(mark)
        if not self._names_synced:
            disk.sync_directory(self._store.directory)  # its maker may have died before doing so
            self._names_synced = True
        return found

    def _check_tail(self, mark: Position) -> None:
        reader = self._reader
        verdict, vouched, debris = reader.tail(mark)
        if verdict == "damaged":
            raise reader.damage(vouched)
        if verdict == "torn":
            name = f"torn-after-{self.head.seq}-{self.head.after([debris]).hash[:4].hex()}"
            self._disk.write_file(self._store.path(name), debris, self._store.path(MARK))
            self._disk.sync_directory(self._store.directory)
            self._disk.write_all(reader.segment.fd, bytes(len(debris)), reader.offset)
            self._disk.sync(reader.segment.fd)
        self._tail_checked = True

    def _roll(self) -> None:
        """Start the next segment. Catching up has made the full one durable."""
        store, disk = self._store, self._disk
        header = store.segment_header(self.book_id, self.head)
        disk.write_file(store.path(_NEXT_SEGMENT), header, store.path(MARK), store.segment_bytes)
        disk.rename(store.path(_NEXT_SEGMENT), store.path(segment_name(self.head.seq + 1)))
        disk.sync_directory(store.directory)
        disk.sync(self._mark_fd)
        self._reader.enter_next()

    def commit(self, records: list[bytes]) -> bool:
        reader, before = self._reader, self.head
        written = False
        try:
            if records:
                if reader.full:
                    self._roll()
                head, durable = before.after(records), min(self._mark.seq, before.seq)
                frame = frames.frame(
                    self._pack(records), before.seq + 1, durable, head.hash, reader.offset
                )
                written = True
                self._disk.write_all(reader.segment.fd, frame, reader.offset)
                reader.offset += len(frame)
                self.head = reader.head = head
            self.abort()
            if self._mark.seq < self.head.seq:
                self._confirm()
        except (OSError, StoreError) as error:
            if written:
                raise outcome_unknown(self.location, error) from error
            if isinstance(error, StoreError):
                raise
            raise unavailable(self.location, error) from error
        return True

    def _confirm(self) -> None:
        disk, fd = self._disk, self._mark_fd
        disk.sync(self._reader.segment.fd)
        # Under a lock of its own, or a slow process could lower the mark after a quick one.
        disk.lock(fd, self._store.timeout, self.location)
        try:
            if self._read_mark().seq < self.head.seq:
                slot, new, old = (
                    1 - self._slot,
                    frames.mark_slot(self.book_id, self.head),
                    self._mark_bytes,
                )
                disk.write_all(fd, new, MARK_OFFSET + slot * SLOT_BYTES)
                self._mark_bytes = old[:SLOT_BYTES] + new if slot else new + old[SLOT_BYTES:]
                self._mark, self._slot, self._raised = self.head, slot, True
        finally:
            disk.unlock(fd)

    def abort(self) -> None:
        if self._locked:
            self._locked = False
            self._disk.unlock(self._lock_fd)

    def read(self, first: int, count: int) -> list[bytes]:
        try:
            return self._reader.read(first, count)
        except OSError as error:
            raise unavailable(self.location, error) from error

    def scan(self) -> Iterator[list[bytes]]:
        reader, suspected_at = self._reader, None
        try:
            while True:
                mark = self._read_mark()
                self.confirmed = mark.seq
                if mark.seq == self.head.seq and mark != self.head:
                    raise damaged(self._store.path(MARK), "it names another history", mark.seq)
                if reader.full:
                    reader.enter_next()
                if records := reader.advance(mark)[0]:
                    self.head = reader.head
                    yield records
                    continue
                verdict, vouched, debris = reader.tail(mark)
                if verdict != "damaged":
                    self.torn_bytes = len(debris)
                    return
                # A live writer may have got ahead between the two looks, so look once more.
                if suspected_at == self.head:
                    raise reader.damage(vouched)
                suspected_at = self.head
        except OSError as error:
            raise unavailable(self.location, error) from error
