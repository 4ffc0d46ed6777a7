"""Snapshots in the file store, and the removal of the segments that one has made needless.

The snapshot with the highest cut counts, and its name appears only once it is whole. So whoever is
late, or is cut short, can only leave files that nobody opens.

Format 1's release opens the first segment before all else. Without one it would call the book
damaged, and offer to make a second from it. So a bare header stays there, and shows the format.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from leasebook.journal.base import origin
from leasebook.journal.local.disk import Disk

from .directory import MARK, BookDirectory
from .frames import SEGMENT_HEADER_BYTES, SegmentHeader, segment_header
from .segments import after_cut, segment_name, segment_names, snapshot_name, snapshot_names

_DRAFT = "snapshot.new-"


def read(disk: Disk, path: str, offset: int, size: int) -> bytes:
    try:
        fd = disk.open(path)
    except FileNotFoundError:
        return b""
    try:
        return disk.read(fd, size, offset)
    finally:
        disk.close(fd)


def write_draft(disk: Disk, store: BookDirectory, serial: int, content: Iterable[bytes]) -> str:
    """Returns its path. Earlier drafts go, since this one has at least their cut."""
    draft = f"{_DRAFT}{serial:020}"
    _remove(disk, store, (n for n in disk.names(store.directory) if _DRAFT < n < draft))
    try:
        disk.write_pieces(store.path(draft), content, store.path(MARK))
    except Exception:
        _remove(disk, store, [draft])
        raise
    return store.path(draft)


def stub(store: BookDirectory, book_id: bytes) -> bytes:
    """What takes the place of the first segment."""
    return segment_header(SegmentHeader(book_id, origin(book_id), store.segment_bytes))


def trim(disk: Disk, store: BookDirectory, book_id: bytes, cut: int) -> None:
    disk.sync_directory(store.directory)  # whoever named the snapshot may have died before this
    names = disk.names(store.directory)
    segments, kept, first = segment_names(names), snapshot_name(cut), segment_name(1)
    needless = segments[: -len(after_cut(segments, cut))]
    if first in needless and read(disk, store.path(first), SEGMENT_HEADER_BYTES, 1):
        draft = store.path(f"{_DRAFT}-{os.urandom(8).hex()}")
        disk.write_file(draft, stub(store, book_id), store.path(MARK))
        with suppress(FileNotFoundError, PermissionError):  # as for a removal
            disk.rename(draft, store.path(first))
    _remove(disk, store, (name for name in needless if name != first))
    _remove(disk, store, (name for name in snapshot_names(names) if name < kept))
    disk.sync_directory(store.directory)


def _remove(disk: Disk, store: BookDirectory, names: Iterable[str]) -> None:
    for name in names:
        # Windows keeps a file that another process has open; a later run gets it.
        with suppress(FileNotFoundError, PermissionError):
            disk.remove(store.path(name))
