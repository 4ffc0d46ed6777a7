"""A directory as a store: finding a book in it, and making or replacing one, all or nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgpack import Packer

from leasebook.journal import base
from leasebook.journal.base import (
    Base,
    Batches,
    Journal,
    Salvage,
    StoreError,
    kept_aside,
    not_found,
    unavailable,
)
from leasebook.journal.local.disk import Disk, reporting

from . import frames
from .directory import MACHINE, MARK, SEALED, BookDirectory
from .frames import MARK_OFFSET, SegmentHeader
from .journal import FileJournal
from .replacing import INCOMING, Replacement, is_unfinished
from .salvage import salvage
from .segments import segment_name, segment_names, snapshot_name, snapshot_names
from .trimming import stub

# A book that is being made has this name for its mark, and takes the real one last.
_UNFINISHED = "mark.new"


class FileStore(BookDirectory):
    @reporting
    def open(self, *, readonly: bool = False) -> Journal:
        try:
            if not readonly and self.disk.exists(self.path(SEALED)):
                raise kept_aside(self.location)
            return self._opened(readonly)
        except FileNotFoundError, NotADirectoryError:
            pass
        except StoreError as error:
            if error.code != "book_damaged":
                raise
        # It may have been in the middle of being made or replaced.
        if is_unfinished(names := self._names()) and not readonly:
            with self._locked() as disk:
                Replacement(disk, self.directory).finish()
        with suppress(FileNotFoundError):
            return self._opened(readonly)
        raise self._no_mark(names)

    def _names(self) -> list[str]:
        try:
            return self.disk.names(self.directory)
        except FileNotFoundError:
            raise not_found(self.location) from None
        except OSError:
            if os.path.isfile(self.directory):
                raise not_found(self.location, "that is a file; is it sqlite:///…?") from None
            raise

    def _opened(self, readonly: bool) -> Journal:
        with self.using(self.disk.session(), keep=True) as disk:
            return FileJournal(self, disk, readonly)

    @contextmanager
    def _locked(self, until_a_book: bool = False) -> Iterator[Disk]:
        """With `until_a_book`, the wait also ends, without the lock, once there is a mark."""
        with self.using(self.disk.session()) as disk:
            lock = disk.open_lock(self.directory)
            ours = disk.lock(
                lock, self.timeout, lambda _: until_a_book and disk.exists(self.path(MARK))
            )
            yield disk
            if ours:
                disk.unlock(lock)

    def _no_mark(self, names: list[str]) -> StoreError:
        if is_unfinished(names):
            return unavailable(self.location, "it is being replaced; if that stopped, run it again")
        if _UNFINISHED in names:
            return not_found(self.location, "making it was not finished")
        if segment_names(names):
            return base.damaged(self.path(MARK), "it is missing, so lost events would go unnoticed")
        return not_found(self.location, "that directory holds none")

    def salvage(self) -> Salvage:
        return salvage(self.disk, self.directory)

    @reporting
    def create(self, book_id: bytes, batches: Batches = (), start: Base | None = None) -> bool:
        self.disk.make_directory(self.directory, self._mode)
        if MARK in self.disk.names(self.directory):
            return False
        with self._locked(until_a_book=True) as disk:
            return self._create(disk, book_id, batches, start)

    def _create(self, disk: Disk, book_id: bytes, batches: Batches, start: Base | None) -> bool:
        names = disk.names(self.directory)
        if MARK in names or is_unfinished(names):
            return False
        if _UNFINISHED in names:
            for name in segment_names(names) + snapshot_names(names):
                disk.remove(self.path(name))
        elif segment_names(names):
            raise self._no_mark(names)
        elif others := sorted(set(names) - {"lock", MACHINE, "lost+found", ".DS_Store"}):
            raise unavailable(self.location, f"it is not a book, and holds {others[0]!r}")
        disk.write_file(self.path(_UNFINISHED), b"", self._mode)
        disk.sync_directory(self.directory)
        mark = self._write_segments(disk, book_id, batches, start, self._mode)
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

    @reporting
    def replace(self, book_id: bytes, batches: Batches, start: Base | None = None) -> str:
        self._names()  # which says so if nothing is there
        with self._locked() as disk:
            self._keep_writers_out(disk)
            return self._replace(disk, book_id, batches, start)

    def _keep_writers_out(self, disk: Disk) -> None:
        """Lock the last segment. Nobody is passed while the directory is locked."""
        locked = None
        while disk.can_replace and locked != (last := segment_names(self._names())[-1:]):
            for name in (locked := last):
                disk.lock(disk.open(self.path(name)), self.timeout)

    def _replace(self, disk: Disk, book_id: bytes, batches: Batches, start: Base | None) -> str:
        replacement = Replacement(disk, self.directory)
        replacement.finish()
        names = disk.names(self.directory)
        if SEALED in names:
            raise kept_aside(self.location)
        if MARK not in names and (_UNFINISHED in names or not segment_names(names)):
            raise self._no_mark(names)
        like = self.path(MARK if MARK in names else segment_names(names)[0])
        disk.admit(self.path(MACHINE), like, self.location)
        replacement.discard()
        try:
            replacement.commit(
                self._write_segments(disk, book_id, batches, start, like, INCOMING), like
            )
        except BaseException:
            with suppress(OSError):
                replacement.discard()
            raise
        try:
            aside = replacement.finish()
        except OSError as error:
            raise base.outcome_unknown(self.location, error) from error
        assert aside
        return os.path.join(self.location, aside)

    def _write_segments(
        self,
        disk: Disk,
        book_id: bytes,
        batches: Batches,
        start: Base | None,
        like: str | int,
        suffix: str = "",
    ) -> bytes:
        """Returns the content of their mark."""
        head, pack, remaining = base.origin(book_id), Packer().pack, iter(batches)
        if start:
            head = start.cut
            disk.write_pieces(self.path(snapshot_name(head.seq) + suffix), start.content, like)
            disk.write_file(self.path(segment_name(1) + suffix), stub(self, book_id), like)
        while True:
            path = self.path(segment_name(head.seq + 1) + suffix)
            header = SegmentHeader(book_id, head, self.segment_bytes)
            content = bytearray(frames.segment_header(header))
            while len(content) < self.segment_bytes and (batch := next(remaining, None)):
                before, head = head, head.after(batch)
                content += frames.frame(
                    pack(batch), before[0] + 1, before[0], head[1], len(content)
                )
            disk.write_file(path, bytes(content), like, self.segment_bytes)
            if len(content) < self.segment_bytes:
                return bytes(MARK_OFFSET) + 2 * frames.mark_slot(book_id, head)
