"""A connection's own descriptors of the database, the log and the log's index, on POSIX systems.

SQLite tells other processes that it has these open by POSIX locks, which a process loses when it
closes any descriptor of the file, as after copying it. Another process then takes itself for the
only user, and deletes the log or resets the index. So the same bytes are locked here with locks
that belong to the descriptor. The offsets are from https://sqlite.org/walformat.html.
"""

import errno
import os
import struct
import sys
import time
from contextlib import suppress

from leasebook.journal.local.disk import Identity, LockTimeout, identity

from .side_files import SHM, WAL

if sys.platform != "win32":
    import fcntl

_IN_USE = {"": (0x40000002, 510), SHM: (128, 1)}  # the start and length of SQLite's shared locks
# Of the index: the page size, the number of frames, and the last frame's checksum and salt.
LogEnd = tuple[int, int, int, int, bytes]
_INDEX_HEADER = struct.Struct("=14xHI4xII8s")
_FRAME_END = struct.Struct(">8sII")
_LOG_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24

# Descriptors that wait to be used again or closed. Closing one while SQLite has its file open in
# this process would itself drop SQLite's locks.
_SPARE: list[int] = []


def _lock(fd: int, start: int, length: int, held: bool) -> bool:
    """Take or free a shared lock that belongs to the descriptor. False where there are none."""
    if sys.platform == "win32":
        return False
    if (command := getattr(fcntl, "F_OFD_SETLK", None)) is None:
        return False
    kind = fcntl.F_RDLCK if held else fcntl.F_UNLCK
    if sys.platform == "linux":
        request = struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)
    else:
        request = struct.pack("qqihh", start, length, 0, kind, os.SEEK_SET)
    try:
        fcntl.fcntl(fd, command, request)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
        return False
    return True


def _identity(fd: int) -> Identity | None:
    with suppress(OSError):  # it may have been closed since it was listed
        return identity(fd)
    return None


def _move(fd: int, source: list[int], target: list[int]) -> None:
    """In one step, which neither a thread nor a signal handler can split. Raises `ValueError`."""
    target.extend(map(source.pop, map(source.index, [fd])))


def close_spares() -> None:
    """Close the spare descriptors of files that nothing else in this process has open."""
    if not (spare := set(_SPARE)):
        return
    others: set[int] = set()
    with suppress(OSError):
        others = set(map(int, os.listdir("/dev/fd"))) - spare
    in_use = set(map(_identity, others))
    for fd in spare:
        if _identity(fd) not in in_use:
            with suppress(ValueError, OSError):
                list(map(os.close, map(_SPARE.pop, map(_SPARE.index, [fd]))))


def _forget_spares() -> None:
    """A child would share their locks with its parent."""
    while _SPARE:
        with suppress(OSError):
            os.close(_SPARE.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_spares)


class Descriptors:
    def __init__(self) -> None:
        self._owned: list[int] = []
        self._by_suffix: dict[str, int] = {}
        self.locked = False  # if so, no connection in any process can delete the log

    def hold(self, path: str, suffix: str, timeout: float) -> None:
        """Open one of the files, and say that it is in use. Raises `OSError`."""
        if sys.platform == "win32":  # there, locks belong to the handle already
            return
        self._by_suffix[suffix] = fd = self._take(path + suffix)
        deadline = time.monotonic() + timeout
        while suffix in _IN_USE:
            try:
                self.locked = _lock(fd, *_IN_USE[suffix], True)
                return
            except BlockingIOError, PermissionError:  # a last close, or a first open
                if time.monotonic() > deadline:
                    raise LockTimeout from None
                time.sleep(0.001)

    def _take(self, path: str) -> int:
        wanted = identity(path) if _SPARE else None
        for fd in list(_SPARE):
            if wanted and _identity(fd) == wanted:
                with suppress(ValueError):
                    _move(fd, _SPARE, self._owned)
                    if _identity(fd) == wanted:  # the number may have changed hands meanwhile
                        return fd
        try:
            # Noting each read's time would slow the log's syncs. Only its owner may ask this.
            self._owned.extend(
                map(os.open, [path], [os.O_RDONLY | getattr(os, "O_NOATIME", 0)], strict=True)
            )
        except PermissionError:
            self._owned.extend(map(os.open, [path], [os.O_RDONLY], strict=True))
        return self._owned[-1]

    def log_end(self) -> LogEnd | None:
        """Where the index says that the log ends. Each commit changes it. None if it is unknown."""
        if sys.platform == "win32":
            return None
        header = os.pread(self._by_suffix[SHM], _INDEX_HEADER.size, 0)
        return _INDEX_HEADER.unpack(header) if len(header) == _INDEX_HEADER.size else None

    def log_reaches(self, end: LogEnd | None) -> bool:
        """Whether the log has that frame. Ask in a write transaction.

        SQLite doesn't look, and would append to an overwritten log what no recovery can find.
        """
        if sys.platform == "win32" or end is None:
            return sys.platform == "win32"
        page_bytes, frames, first, second, salt = end
        if not frames:
            return True
        frame_bytes = _FRAME_HEADER_BYTES + (65536 if page_bytes == 1 else page_bytes)
        offset = _LOG_HEADER_BYTES + (frames - 1) * frame_bytes + 8
        return os.pread(self._by_suffix[WAL], 16, offset) == _FRAME_END.pack(salt, first, second)

    def unlock(self) -> None:
        self.locked = False
        for fd in self._owned:
            with suppress(OSError):
                _lock(fd, 0, 0, False)

    def give_up(self) -> None:
        self.unlock()
        for fd in list(self._owned):
            _move(fd, self._owned, _SPARE)
