"""The mark: a position up to which the journal is durable, raised before any answer.

Its lock is the turn to sync. So it never falls, and those who wait for the turn usually find that
the sync before has covered them too.
"""

from leasebook.journal.base import Position, Stale, damaged
from leasebook.journal.local.disk import Disk

from . import frames
from .frames import MARK_BYTES, MARK_OFFSET, SLOT_BYTES


class MarkFile:
    position = Position(0, b"")
    book_id: bytes
    _slot: int

    def __init__(self, disk: Disk, path: str, writable: bool, timeout: float) -> None:
        self._disk, self._path, self._timeout = disk, path, timeout
        self._fd = disk.open(path, writable)
        self._content: bytes | None = None
        self.raised = False  # by this handle, since its last sync
        self.read()

    def in_place(self) -> bool:
        return self._disk.is_at(self._fd, self._path)

    def sync(self) -> None:
        self.raised = False
        self._disk.sync(self._fd)

    def read(self) -> Position:
        for _ in range(3):  # a slow read could catch both slots being written
            content = self._disk.read(self._fd, MARK_BYTES, MARK_OFFSET)
            if content == self._content:
                return self.position
            if found := frames.parse_mark(content):
                if self._content and (
                    found.position.seq < self.position.seq or found.book_id != self.book_id
                ):
                    raise Stale(self._path, "it was overwritten while it was open")
                self._content = content
                self.position, self.book_id, self._slot = found
                return self.position
        raise damaged(self._path, "it fails its checksum")

    def take_turn(self, seq: int) -> bool:
        """Take the turn to sync, unless someone else's sync reaches `seq` first."""
        if not self._disk.lock(self._fd, self._timeout, lambda: self.read().seq >= seq):
            return False
        if self.read().seq < seq:
            return True
        self.end_turn()
        return False

    def end_turn(self) -> None:
        self._disk.unlock(self._fd)

    def slot_for(self, position: Position) -> tuple[Position, bytes]:
        return position, frames.mark_slot(self.book_id, position)

    def write(self, raised: tuple[Position, bytes]) -> None:
        (position, new), slot, old = raised, 1 - self._slot, self._content or b""
        self._disk.write_all(self._fd, new, MARK_OFFSET + slot * SLOT_BYTES)
        self._content = old[:SLOT_BYTES] + new if slot else new + old[SLOT_BYTES:]
        self.position, self._slot, self.raised = position, slot, True
