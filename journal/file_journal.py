"""The file store: the order of writes and syncs that makes a commit durable.

    lock, catch up, write, unlock | sync, raise the mark | answer

Syncing after the unlock lets processes share syncs. In exchange, a frame beyond the mark proves
nothing: its writer may have died before its sync, or the sync may have failed and left the pages
looking clean. A failure is reported to the descriptors that were open at the time, so a handle that
opens a segment writes such frames again, and one that hears of a failure is closed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from msgpack import Packer

from . import frames
from .base import (
    Journal,
    Position,
    StoreError,
    damaged,
    outcome_unknown,
    unavailable,
)
from .mark import MarkFile
from .segments import MARK, Reader, segment_name
from .shelves import FileShelf

if TYPE_CHECKING:
    from .files import FileStore

_NEXT_SEGMENT = "segment.new"
# Further behind than this, a handle catches up without the lock.
_NEAR_EVENTS, _NEAR_BYTES = 512, 4 << 20


class FileJournal(Journal):
    shelf: FileShelf

    def __init__(self, store: "FileStore", readonly: bool) -> None:
        self.location, self._store, self._disk = store.location, store, store.disk
        disk, directory = store.disk, store.directory
        with ExitStack() as opened:
            self._mark = MarkFile(disk, store.path(MARK), not readonly, store.timeout)
            opened.callback(self._mark.close)
            self.book_id = self._mark.book_id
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
        self._pack = Packer().pack
        self._locked = self._written = self._previewed = self._tail_checked = False
        self._alone = False  # nobody else wrote between this handle's last two turns
        self._far = True

    def close(self) -> None:
        with suppress(OSError), self._opened:
            self.abort()

    def seek(self, position: Position) -> bool:
        try:
            found = self._reader.seek(position)
        except OSError as error:
            raise self._trouble(error) from error
        self.head, self._far = self._reader.head, True
        return found

    def latest(self) -> int:
        try:
            return self._mark.read().seq
        except OSError as error:
            raise self._trouble(error) from error

    def preview(self) -> list[bytes]:
        if self._alone or self._far or not self._reader.segment.taken_over:
            return []
        try:
            records, _ = self._reader.advance(self._mark.position, 8192)
        except OSError as error:
            raise self._trouble(error) from error
        self.head, self._previewed = self._reader.head, bool(records)
        return records

    def begin(self) -> tuple[list[bytes], bool]:
        disk, reader = self._disk, self._reader
        try:
            if self._far and (records := self._durable_records()):
                return records, False
            disk.lock(self._lock_fd, self._store.timeout)
            self._locked = True
            mark = self._mark.read()
            previewed, self._previewed = self._previewed, False
            if previewed and not reader.still_there():
                raise unavailable(self.location, "a sync failed")
            self._alone = False
            if (
                self._tail_checked
                and (mark == self.head or (previewed and mark < self.head))
                and reader.at_end()
            ):
                self._alone = not previewed
                return [], True
            if mark.seq - self.head.seq > _NEAR_EVENTS and not self._far:
                self._far = True
                self.abort()
                return [], False
            self._far = False
            return self._catch_up(mark), self._locked
        except OSError as error:
            raise self._trouble(error) from error

    def _durable_records(self) -> list[bytes]:
        reader, mark = self._reader, self._mark.read()
        if mark.seq - self.head.seq <= _NEAR_EVENTS or (reader.full and not reader.enter_next()):
            return []
        records, _ = reader.advance(mark)
        self.head = reader.head
        return records

    def _catch_up(self, mark: Position) -> list[bytes]:
        """Read to the end, or give up the lock part-way if the durable records are large."""
        disk, reader = self._disk, self._reader
        if mark.seq == self.head.seq and mark != self.head:
            raise damaged(self._store.path(MARK), "it names another history", mark.seq)
        found: list[bytes] = []
        size = 0
        while True:
            if reader.full:
                self.head = reader.head
                if mark.seq < self.head.seq:
                    self._make_durable()
                if not reader.enter_next():
                    break
            offset, unconfirmed = reader.offset, mark.seq <= reader.head.seq
            records, content = reader.advance(mark, 8192)
            if unconfirmed and content and not reader.segment.taken_over:
                disk.write_all(reader.segment.fd, content, offset)
            found += records
            if (size := size + len(content)) > _NEAR_BYTES and reader.head.seq < mark.seq:
                self.head = reader.head
                self.abort()
                return found
            if not reader.full and (not records or reader.at_blank()):
                break
        self.head = reader.head
        if not (self._tail_checked and mark.seq <= self.head.seq and reader.at_blank()):
            self._check_tail(mark)
        if not reader.segment.taken_over:
            disk.sync_directory(self._store.directory)  # its maker may have died before doing so
            reader.segment.taken_over = True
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
        self._mark.sync()
        self._reader.enter_next()

    def append(self, records: list[bytes]) -> bool:
        disk, reader, before = self._disk, self._reader, self.head
        try:
            if records:
                if reader.offset >= reader.segment.capacity:
                    self._roll()
                head, offset = before.after(records), reader.offset
                durable = min(self._mark.position.seq, before.seq)
                frame = frames.frame(
                    self._pack(records), before.seq + 1, durable, head.hash, offset
                )
                self._written = True
                disk.write_all(reader.segment.fd, frame, offset)
                if self._alone:
                    disk.start_writing(reader.segment.fd, offset)
                reader.passed(frame, head)
                self.head = head
            self.abort()
        except OSError as error:
            raise self._trouble(error) from error
        return True

    def _trouble(self, cause: object) -> StoreError:
        return (
            outcome_unknown(self.location, cause) if self._written else self._store.trouble(cause)
        )

    def confirm(self) -> None:
        try:
            if self._disk.inode(self._store.directory) != self._inode:
                raise self._trouble("the directory was replaced while it was open")
            if self._mark.position.seq < self.head.seq:
                self._make_durable()
        except OSError as error:
            raise self._trouble(error) from error
        self._written = False

    def _make_durable(self) -> None:
        disk, reader, mark = self._disk, self._reader, self._mark
        if not mark.take_turn(self.head.seq):
            # A failed sync may have cost these bytes, and others then written different ones.
            if not reader.still_there():
                raise self._trouble("a sync failed")
            return
        try:
            # Frames that others have written meanwhile get their sync for nothing.
            raised = mark.slot_for(self.head if self._alone else reader.furthest())
            disk.sync(reader.segment.fd)
            mark.write(raised)
        finally:
            mark.end_turn()

    def abort(self) -> None:
        if self._locked:
            self._locked = False
            self._disk.unlock(self._lock_fd)

    def read(self, first: int, count: int) -> list[bytes]:
        try:
            return self._reader.read(first, count)
        except OSError as error:
            raise self._trouble(error) from error

    def scan(self) -> Iterator[list[bytes]]:
        reader, suspected_at = self._reader, None
        try:
            while True:
                mark = self._mark.read()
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
            raise self._trouble(error) from error
