"""The file store: the order of writes and syncs that makes a commit durable.

    lock, catch up, write, unlock | sync, raise the mark | answer

Syncing after the unlock lets processes share syncs. In exchange, a frame beyond the mark proves
nothing: its writer may have died before its sync, or the sync may have failed and left the pages
looking clean. A failure is reported to the descriptors that were open at the time, so a handle that
opens a segment writes such frames again, and one that hears of a failure is closed.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

from msgpack import Packer

from leasebook.journal import base
from leasebook.journal.base import Journal, Position, Stale, StoreError, damaged, unavailable
from leasebook.journal.local import machines
from leasebook.journal.local.disk import REPLACED, Disk, reporting

from . import frames
from .blobs import FileBlobs
from .directory import MACHINE, MARK, SEALED, BookDirectory
from .mark import MarkFile
from .segments import NO_LIMIT, Reader, segment_name

_DRAFT = "segment.new"
# Format 1's release sweeps all that it finds in `index`, even after it has been shut out.
_INDEX = os.path.join("index", "2")
_CHANGED = "a sync failed, or its segment was overwritten"
_UNSURE = (
    "its last commit is not confirmed, as after a crash, and may have been acknowledged. "
    "Open the book once for writing"
)
# Further behind than this, a handle catches up without the lock.
_NEAR_EVENTS, _NEAR_BYTES = 512, 4 << 20


class FileJournal(Journal):
    def __init__(self, store: BookDirectory, disk: Disk, readonly: bool) -> None:
        self.location, self._store, self._disk = store.location, store, disk
        self._mark = MarkFile(disk, store.path(MARK), not readonly, store.timeout)
        self.book_id = self._mark.book_id
        self._reader = Reader(disk, store.directory, self.book_id, not readonly)
        if not readonly:
            disk.admit(store.path(MACHINE), store.path(MARK), self.location)
            self._lock_fd = disk.open_lock(store.directory)
        self.blobs = FileBlobs(disk, store.path(_INDEX), store.path(MARK))
        self._stamp: object = None  # of the directory, when its names were last found in order
        self.head = self._reader.head
        self._pack = Packer().pack
        self._locked = self._written = self._previewed = self._tail_checked = False
        self._alone = False  # nobody else wrote between this handle's last two turns
        self._far = True
        # For `follow`. After a power failure the mark lags, so it is trusted to cover all that was
        # acknowledged only once it has reached the last event that was there at the start.
        self._vouched, self._unsure = 0, NO_LIMIT
        self._outdated: StoreError | None = None

    def close(self) -> None:
        with suppress(OSError):
            self.abort()
        with suppress(OSError):  # the mark is evidence, and no commit depends on it
            if self._mark.raised:
                self._mark.sync()
        self._store.disconnect(self._disk)

    @property
    def format(self) -> int:
        return self._reader.segment.format

    def padding(self) -> int:
        """Enough to fill the segment, so that the older release finds no tail to mend in it."""
        reader = self._reader
        return max(reader.segment.capacity - reader.offset, 0) * (self.format < base.FORMAT_VERSION)

    def _in_place(self) -> bool:
        """Whether a process that opened the book now would get the files that this handle has.

        Asking about the segment itself would slow its next sync, so the directory is asked first.
        """
        disk, store, segment = self._disk, self._store, self._reader.segment
        if (stamp := disk.stamp(store.directory)) == self._stamp:
            return True
        if not (
            disk.is_at(segment.fd, segment.path) and self._mark.in_place()
        ) or self._reader.lacks_segments(names := disk.names(store.directory)):
            return False
        if not self._reader.writable:
            elsewhere = machines.doubt(store.path(MACHINE), store.path(MARK), self.location)
            self._outdated = base.kept_aside(self.location) if SEALED in names else elsewhere
        elif not disk.is_at(self._lock_fd, store.directory):
            return False
        elif self._stamp is None:
            disk.expect_exclusion(disk.open_lock(store.directory), self.location)
        else:
            disk.admit(store.path(MACHINE), store.path(MARK), self.location)
        self._stamp = stamp
        return True

    @reporting
    def seek(self, position: Position) -> bool:
        found = self._reader.seek(position)
        self.head, self._far = self._reader.head, True
        return found

    @reporting
    def latest(self) -> int:
        return max(self._mark.read().seq, self.head.seq)

    def _advance(self, mark: Position, limit: int = NO_LIMIT) -> list[bytes]:
        """Without the lock: the next records, from the next segment if this one is full."""
        self._expect_history(mark)
        if self._reader.full:
            self._reader.enter_next()
        records, _ = self._reader.advance(mark, limit=limit)
        self.head = self._reader.head
        return records

    def _expect_history(self, mark: Position) -> None:
        if mark.seq == self.head.seq and mark != self.head:
            raise damaged(self._store.path(MARK), "it names another history", mark.seq)

    @reporting
    def follow(self) -> tuple[list[bytes], bool]:
        reader, mark = self._reader, self._mark.read()
        if not (self._in_place() and reader.still_there()):
            raise Stale(self.location, REPLACED)
        durable = self._vouched = max(mark.seq, self._vouched, self.head.seq)
        behind = self.head.seq < durable
        if not (records := self._advance(mark, durable)) and behind:
            raise reader.damage(durable)
        if durable <= self.head.seq < self._unsure:
            _, vouched, _, last = reader.tail(mark)
            self._vouched = max(durable, vouched)
            if last <= vouched and (vouched > durable or (reader.full and reader.enter_next())):
                return records, False  # the end is in a later segment
            self._unsure = min(self._unsure, last)
        self.unconfirmed = self.head.seq < self._unsure and not self._outdated
        self.doubt = unavailable(self.location, _UNSURE) if self.unconfirmed else self._outdated
        return records, self.head.seq >= self._vouched

    @reporting
    def preview(self) -> list[bytes]:
        if self._alone or self._far or not self._reader.segment.taken_over:
            return []
        records, _ = self._reader.advance(self._mark.position, 8192)
        self.head, self._previewed = self._reader.head, bool(records)
        return records

    @reporting
    def begin(self) -> tuple[list[bytes], bool]:
        disk, reader = self._disk, self._reader
        if self._far:
            mark = self._mark.read()
            if mark.seq - self.head.seq > _NEAR_EVENTS and (records := self._advance(mark)):
                return records, False
        disk.lock(self._lock_fd, self._store.timeout)
        self._locked = True
        if not self._in_place():
            raise Stale(self.location, REPLACED)
        mark = self._mark.read()
        previewed, self._previewed = self._previewed, False
        if previewed and not reader.still_there():
            raise Stale(self.location, _CHANGED)
        self._alone = False
        if (
            self._tail_checked
            and (mark == self.head or (previewed and mark < self.head))
            and reader.at_end()
        ):
            self._alone = not previewed
            return [], True
        if not reader.still_there():
            raise Stale(self.location, _CHANGED)
        if mark.seq - self.head.seq > _NEAR_EVENTS and not self._far:
            self._far = True
            self.abort()
            return [], False
        self._far = False
        return self._catch_up(mark), self._locked

    def _catch_up(self, mark: Position) -> list[bytes]:
        """Read to the end, or give up the lock part-way if the durable records are large."""
        disk, reader = self._disk, self._reader
        self._expect_history(mark)
        found: list[bytes] = []
        size = 0
        while True:
            if reader.full:
                if mark.seq < self.head.seq:
                    self._make_durable()
                if not reader.enter_next():
                    break
            offset, unconfirmed = reader.offset, mark.seq <= reader.head.seq
            records, content = reader.advance(mark, 8192)
            self.head = reader.head
            if unconfirmed and content and not reader.segment.taken_over:
                disk.write_all(reader.segment.fd, content, offset)
            found += records
            if (size := size + len(content)) > _NEAR_BYTES and reader.head.seq < mark.seq:
                self.abort()
                return found
            if not reader.full and (not records or reader.at_end()):
                break
        if not (self._tail_checked and mark.seq <= self.head.seq and reader.at_end()):
            self._check_tail(mark)
        if not reader.segment.taken_over:
            disk.sync_directory(self._store.directory)  # its maker may have died before doing so
            reader.segment.taken_over = True
        return found

    def _check_tail(self, mark: Position) -> None:
        reader = self._reader
        verdict, vouched, debris, _ = reader.tail(mark)
        if verdict == "damaged":
            raise reader.damage(vouched)
        if verdict == "torn":
            if reader.advance(mark)[0]:  # a signal handler's exception was taken for a bad frame
                raise Stale(self.location, "a read was interrupted")
            name = f"torn-after-{self.head.seq}-{self.head.after([debris]).hash[:4].hex()}"
            self._disk.write_file(self._store.path(name), debris, self._store.path(MARK))
            self._disk.sync_directory(self._store.directory)
            self._disk.write_all(reader.segment.fd, bytes(len(debris)), reader.offset)
            self._disk.sync(reader.segment.fd)
        self._tail_checked = True

    def _roll(self) -> None:
        """Start the next segment. Catching up has made the full one durable."""
        store, disk = self._store, self._disk
        size = store.segment_bytes
        header = frames.segment_header(frames.SegmentHeader(self.book_id, self.head, size))
        for name in disk.names(store.directory):
            if name.startswith(_DRAFT):
                with suppress(FileNotFoundError):
                    disk.remove(store.path(name))
        draft, name = f"{_DRAFT}-{os.urandom(8).hex()}", segment_name(self.head.seq + 1)
        disk.publish(store.path(draft), store.path(name), header, store.path(MARK), size)
        self._mark.sync()
        self._reader.enter_next()

    @reporting
    def append(self, records: list[bytes]) -> bool:
        disk, reader, before = self._disk, self._reader, self.head
        if records:
            if reader.offset >= reader.segment.capacity:
                self._roll()
            head, offset = before.after(records), reader.offset
            durable = min(self._mark.position.seq, before.seq)
            frame = frames.frame(self._pack(records), before.seq + 1, durable, head.hash, offset)
            self._written = True
            disk.write_all(reader.segment.fd, frame, offset)
            if self._alone:
                disk.start_writing(reader.segment.fd, offset)
            reader.passed(frame, head)
            self.head = head
        self.abort()
        return True

    def trouble(self, cause: object) -> StoreError:
        if self._written:
            return base.outcome_unknown(self.location, cause)
        return self._store.trouble(cause)

    @reporting
    def confirm(self) -> None:
        unconfirmed = self._mark.position.seq < self.head.seq
        # A turn that only read what was durable looked at the files when it had the lock.
        if (unconfirmed or self._written) and not self._in_place():
            raise self.trouble(REPLACED)
        if unconfirmed:
            self._make_durable()
        self._written = False

    def _make_durable(self) -> None:
        disk, reader, mark = self._disk, self._reader, self._mark
        if not mark.take_turn(self.head.seq):
            # A failed sync may have cost these bytes, and others then written different ones.
            if not reader.still_there():
                raise self.trouble("a sync failed")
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

    @reporting
    def read(self, first: int, count: int) -> list[bytes]:
        return self._reader.read(first, count)

    def scan(self) -> Iterator[list[bytes]]:
        reader, suspected_at = self._reader, None
        try:
            while True:
                mark = self._mark.read()
                self.confirmed = mark.seq
                if records := self._advance(mark):
                    yield records
                    continue
                verdict, vouched, debris, _ = reader.tail(mark)
                if verdict != "damaged":
                    self.torn_bytes = len(debris)
                    return
                # A live writer may have got ahead between the two looks, so look once more.
                if suspected_at == self.head:
                    raise reader.damage(vouched)
                suspected_at = self.head
        except OSError as error:
            raise self.trouble(error) from error
