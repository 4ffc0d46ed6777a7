"""The file store: the order of writes and syncs that makes a commit durable.

    lock the segment, catch up, write, unlock | sync, raise the mark | answer

Syncing after the unlock lets processes share syncs. In exchange, a frame beyond the mark proves
nothing: its writer may have died before its sync, or the sync may have failed and left the pages
looking clean. A failure is reported to the descriptors that were open at the time, so a handle that
opens a segment writes such frames again, and one that hears of a failure is closed.

A handle may be passed at any moment, as `fencing` describes. So it reads the mark, which shows
that, after all else that an answer or a new mark depends on.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgpack import Packer

from leasebook.journal import base
from leasebook.journal.base import Base, Position, Stale, StoreError
from leasebook.journal.local.disk import REPLACED, Disk, LockTimeout, reporting

from . import fencing, frames, trimming
from .directory import MACHINE, MARK, NEXT_SEGMENT, BookDirectory
from .follower import FileFollower
from .mark import Fenced, MarkFile
from .segments import segment_name, snapshot_name

_CHANGED = "a sync failed, or its segment was overwritten"
# Further behind than this, a handle catches up without the lock.
_NEAR_EVENTS, _NEAR_BYTES = 512, 4 << 20
_CROWD_BYTES = 1 << 17
# While others keep committing, the files are looked at before a write only this often. That look
# keeps a frame out of files that have been moved; the one that answers depend on comes after it.
_LOOK_SECONDS = 0.005


class FileJournal(FileFollower):
    def __init__(self, store: BookDirectory, disk: Disk, readonly: bool) -> None:
        mark = MarkFile(disk, store.path(MARK), False) if readonly else fencing.opened(disk, store)
        super().__init__(store, disk, mark)
        if not readonly:
            disk.admit(store.path(MACHINE), store.path(MARK), self.location)
        self._pack = Packer().pack
        self._directory_fd: int | None = None
        self._locked: int | None = None  # the descriptor through which it has the writers' lock
        self._written = self._previewed = self._tail_checked = False
        self._alone = False  # nobody else wrote between this handle's last two turns
        self._far = True
        self._looked, self._look_at = False, 0.0  # at the files in this turn; when that is due

    def close(self) -> None:
        with suppress(OSError):
            self.abort()
        with suppress(OSError):  # the mark is evidence, and no commit depends on it
            if self._mark.raised:
                self._mark.sync()
        self._store.disconnect(self._disk)

    def padding(self) -> int:
        """Enough to fill the segment, so that the older release finds no tail to mend in it."""
        reader = self._reader
        return max(reader.segment.capacity - reader.offset, 0) * (self.format < base.FORMAT_VERSION)

    def trouble(self, cause: object) -> StoreError:
        if self._written:
            return base.outcome_unknown(self.location, cause)
        if type(cause) is FileNotFoundError:  # opening again finds out what has become of it
            return Stale(self.location, REPLACED)
        return self._store.trouble(cause)

    def _accepts(self, names: list[str]) -> bool:
        disk, store = self._disk, self._store
        if not self._mark.writable:
            return super()._accepts(names)
        if self._stamp is not None:
            disk.admit(store.path(MACHINE), store.path(MARK), self.location)
            return True
        if self._locks_segment():
            second = disk.open(self._reader.segment.path)
            self._mark.read()  # or that could be a copy, which has a lock of its own
            disk.expect_exclusion(second, self.location)
        else:
            disk.expect_exclusion(disk.open_lock(store.directory), self.location)
        return not fencing.remove_copies(disk, store, names)

    def _expect_in_place(self) -> None:
        if not self._in_place():
            self._mark.read()  # a fence accounts for it
            raise self.trouble(REPLACED) if self._written else Stale(self.location, REPLACED)

    def seek(self, position: Position) -> bool:
        self._far = True
        return bool(super().seek(position))

    def _locks_segment(self) -> bool:
        """Format 1's release locks the directory, and on Windows a lock would hide the header."""
        return self._disk.can_replace and self._reader.segment.format > 1

    def _lock(self) -> list[bytes]:
        """Returns what it read while it waited, which would otherwise lengthen its turn."""
        disk, fd, records = self._disk, self._reader.segment.fd, []
        if not self._locks_segment():
            fd = self._directory_fd = self._directory_fd or disk.open_lock(self._store.directory)
        if not disk.try_lock(fd):
            standstill = self._standstill()

            def waiting(seconds: float) -> bool:
                records.extend(self.preview())
                return standstill.look(seconds)

            disk.lock(fd, self._store.timeout, waiting)
        self._locked = fd
        if self._store.was_passed:
            self._store.was_passed = False
            disk.keep_touching(self._store.path(MARK), lambda: self._locked is not None)
        return records

    def _standstill(self, needed_seq: int | None = None) -> fencing.Standstill:
        return fencing.Standstill(self._disk, self._store, self._mark, self._reader, needed_seq)

    def abort(self) -> None:
        if (fd := self._locked) is not None:
            self._locked = None
            self._disk.unlock(fd)

    def preview(self) -> list[bytes]:
        if self._alone or self._far or not self._reader.segment.taken_over:
            return []
        try:
            records, at_end = self._reader.to_end(self.head, self._previewed)
            if records and not at_end:  # a crowd has written since
                records += self._reader.advance(self.head, _CROWD_BYTES)[0]
        except OSError as error:
            raise self.trouble(error) from error
        self.head, self._previewed = self._reader.head, self._previewed or bool(records)
        return records

    def begin(self, passing: bool = False) -> tuple[list[bytes], bool]:
        reader = self._reader
        try:
            if self._far and (records := self._approach()):
                return records, False
            earlier = self._lock()
            mark, previewed = self._mark.read(), self._previewed
            records = []
            if at_end := self._tail_checked and reader.segment.taken_over:
                records, at_end = reader.to_end(mark, previewed, not self._alone)
            self.head, self._previewed, records = reader.head, False, earlier + records
            self._alone = at_end and not (records or previewed)
            self._looked = self._alone or not at_end or self._disk.now() > self._look_at
            if self._looked:
                self._expect_in_place()
                self._look_at = 0.0 if self._alone else self._disk.now() + _LOOK_SECONDS
            if at_end:
                self._far = False
                return records, True
            if not reader.still_there():
                raise Stale(self.location, _CHANGED)
            if mark.seq - self.head.seq > _NEAR_EVENTS and not self._far:
                self._far = True
                self.abort()
                return records, False
            self._far = False
            return records + self._catch_up(mark), self._locked is not None
        except OSError as error:
            raise self.trouble(error) from error

    def _approach(self) -> list[bytes]:
        """Durable records, without the lock. That of a full segment may never be free again."""
        mark, full_until = self._mark.read(), self._reader.before_last_segment()
        if mark.seq - self.head.seq > _NEAR_EVENTS or self._reader.segment.before.seq < full_until:
            return self._advance(mark, max(mark.seq, full_until))
        return []

    def _catch_up(self, mark: Position) -> list[bytes]:
        """Read to the end. Gives up the lock for the next segment, or for many durable bytes."""
        disk, reader = self._disk, self._reader
        self._expect_history(mark)
        found: list[bytes] = []
        size = 0
        while not reader.full:
            offset, unconfirmed = reader.offset, mark.seq <= reader.head.seq
            records, content = reader.advance(mark, 8192)
            self.head = reader.head
            if unconfirmed and content and not reader.segment.taken_over:
                disk.write_all(reader.segment.fd, content, offset)
            found += records
            if (size := size + len(content)) > _NEAR_BYTES and reader.head.seq < mark.seq:
                self.abort()
                return found
            if not records or reader.at_end():
                break
        if not reader.segment.taken_over:
            disk.sync_directory(self._store.directory)  # its maker may have died before doing so
            reader.segment.taken_over = True
        if reader.full:
            if mark.seq < self.head.seq:
                self._make_durable()
            if reader.has_next():
                self.abort()
                reader.enter_next()
                return found
        if not (self._tail_checked and mark.seq <= self.head.seq and reader.at_end()):
            self._check_tail(mark)
        return found

    def _check_tail(self, mark: Position) -> None:
        reader = self._reader
        verdict, vouched, debris, _ = reader.tail(mark)
        if verdict != "clean":
            self._mark.read()  # if it has been passed, what it sees is no evidence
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

    def _roll(self) -> int | None:
        """Start the next segment. Catching up has made the full one durable.

        Returns a descriptor that has its lock from before it had its name, so the turn goes on.
        """
        store, disk, size = self._store, self._disk, self._store.segment_bytes
        header = frames.segment_header(frames.SegmentHeader(self.book_id, self.head, size))
        fencing.remove_drafts(disk, store, NEXT_SEGMENT, disk.names(store.directory))
        draft, claim = store.path(f"{NEXT_SEGMENT}-{os.urandom(8).hex()}"), None
        try:
            disk.write_draft(draft, header, store.path(MARK), size)
            if disk.can_replace:
                disk.try_lock(claim := disk.open(draft))
            self._mark.read()  # whoever passes it from now on removes the draft
            self._expect_in_place()
            disk.publish_draft(store.path(segment_name(self.head.seq + 1)))
        except FileNotFoundError:
            raise Stale(self.location, "another process removed its draft") from None
        self._mark.sync()
        if claim is not None:
            self.abort()
            self._locked = claim
        self._reader.enter_next()
        self._reader.segment.taken_over = True
        self._mark.read()  # or what it has opened could be a copy, which `claim` doesn't lock
        return claim

    def append(self, records: list[bytes], passable: bool = False) -> bool:
        disk, reader, before = self._disk, self._reader, self.head
        try:
            if not records:
                if not self._looked:
                    self._expect_in_place()
                self._mark.read()
                self.abort()
                return True
            claim = self._roll() if reader.offset >= reader.segment.capacity else None
            head, offset = before.after(records), reader.offset
            durable = min(self._mark.position.seq, before.seq)
            frame = frames.frame(self._pack(records), before.seq + 1, durable, head.hash, offset)
            self._written = True
            disk.write_all(reader.segment.fd, frame, offset)
            if self._alone:
                disk.start_writing(reader.segment.fd, offset)
            self.abort()
            if claim is not None:
                disk.close(claim)
        except OSError as error:
            raise self.trouble(error) from error
        except Fenced:
            self._store.was_passed = True
            raise
        reader.passed(frame, head)
        self.head = head
        return True

    def confirm(self) -> None:
        try:
            if self._mark.position.seq < self.head.seq:
                self._make_durable()
        except OSError as error:
            raise self.trouble(error) from error
        except Fenced:
            self._store.was_passed = True
            raise
        self._written = False

    def _make_durable(self) -> None:
        """Sync, and raise the mark. Those who wait for its lock usually find that done for them."""
        disk, reader, mark, seq = self._disk, self._reader, self._mark, self.head.seq
        if not self._alone:
            disk.give_way()  # so that more commits share the sync
            if mark.read().seq >= seq:
                return self._expect_unchanged()
        if not (
            disk.try_lock(mark.fd)
            or disk.lock(mark.fd, self._store.timeout, self._standstill(seq).look)
        ):
            return self._expect_unchanged()
        try:
            reached = self.head if self._alone else reader.furthest()
            if mark.read().seq >= seq:
                return self._expect_unchanged()
            self._expect_in_place()
            raised = mark.slot_for(reached)
            disk.sync(reader.segment.fd)
            mark.write(raised)
        finally:
            disk.unlock(mark.fd)

    def _expect_unchanged(self) -> None:
        """A failed sync may have cost these bytes, and others then written different ones."""
        if not self._reader.still_there():
            raise self.trouble("a sync failed")

    @reporting
    def set_base(self, base: Base) -> None:
        draft = trimming.write_draft(self._disk, self._store, base.serial, base.content)
        with self._irreplaceable(), suppress(FileNotFoundError):  # a later one has removed it
            self._disk.rename(draft, self._store.path(snapshot_name(base.cut.seq)))

    @reporting
    def trim(self, cut: int) -> None:
        with self._irreplaceable():
            trimming.trim(self._disk, self._store, self.book_id, cut)

    @contextmanager
    def _irreplaceable(self) -> Iterator[None]:
        """For as long as this lasts, no restore can put another book in this one's place."""
        disk = self._disk
        fd, started = disk.open_lock(self._store.directory), disk.now()
        try:
            while not disk.try_share(fd):
                if (waited := disk.now() - started) > self._store.timeout:
                    raise LockTimeout
                disk.back_off(waited)
            if not self._mark.in_place():
                raise Stale(self.location, REPLACED)
            yield
        finally:
            disk.close(fd)
