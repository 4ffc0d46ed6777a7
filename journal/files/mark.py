"""The mark: a position up to which the journal is durable, raised before any answer.

It is raised only under its own lock, so it never falls.
"""

from leasebook.journal.base import Position, Stale, damaged
from leasebook.journal.local.disk import Disk

from . import frames
from .frames import FENCE, FENCE_OFFSET, MARK_BYTES, MARK_OFFSET, SLOT_BYTES

_SLOTS_AT = MARK_OFFSET - FENCE_OFFSET


class Fenced(Stale):
    """Others have gone on with copies of the files that this handle has open."""


class MarkFile:
    position = Position(0, b"")
    book_id: bytes
    _older_slot: int  # where it begins among the slots

    def __init__(self, disk: Disk, path: str, writable: bool) -> None:
        self._disk, self._path, self.writable = disk, path, writable
        self.fd = disk.open(path, writable)
        self._content = b""
        self.raised = self.fenced = False  # the first by this handle, since its last sync
        try:
            self.read()
        except Fenced:
            self.fenced = True

    def in_place(self) -> bool:
        return self._disk.is_at(self.fd, self._path)

    def sync(self) -> None:
        self.raised = False
        self._disk.sync(self.fd)

    def fence(self) -> None:
        self._disk.write_all(self.fd, FENCE, FENCE_OFFSET)

    def read(self, tries: int = 3) -> Position:
        """Raises `Fenced` to a writer. A reader can go on until the copies have their names."""
        content = self._disk.read(self.fd, _SLOTS_AT + MARK_BYTES, FENCE_OFFSET)
        if content == self._content and content:
            return self.position
        if content.startswith(FENCE) and self.writable:
            raise Fenced(self._path, "another process took this one for stopped, and passed it")
        if not (found := frames.parse_mark(content[_SLOTS_AT:])):
            if tries > 1:  # a slow read could catch both slots being written
                return self.read(tries - 1)
            raise damaged(self._path, "it fails its checksum")
        if self._content and (found[0].seq < self.position.seq or found[1] != self.book_id):
            raise Stale(self._path, "it was overwritten while it was open")
        self._content = content
        self.position, self.book_id, self._older_slot = found
        return self.position

    def slot_for(self, position: Position) -> tuple[Position, bytes, bytes]:
        """What `write` needs, which can be made while the disk works."""
        new, start = frames.mark_slot(self.book_id, position), _SLOTS_AT + self._older_slot
        return position, new, self._content[:start] + new + self._content[start + SLOT_BYTES :]

    def write(self, raised: tuple[Position, bytes, bytes]) -> None:
        self._disk.write_all(self.fd, raised[1], MARK_OFFSET + self._older_slot)
        self.position, _, self._content = raised
        self._older_slot, self.raised = SLOT_BYTES - self._older_slot, True
