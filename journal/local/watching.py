"""Waits for a file to be written, where the system can tell of that."""

import os
import select
import sys
from contextlib import suppress

_WRITTEN_OR_REPLACED = 0x2 | 0x4  # IN_MODIFY, and IN_ATTRIB for the link that a rename takes away


class FileWatch:
    """For one thread. It needs Linux, and one of the inotify instances that a user may have."""

    def __init__(self, path: str) -> None:
        self._path, self._fd, self._watched = os.fsencode(path), -1, -1
        if sys.platform == "linux":
            import ctypes

            self._libc = ctypes.CDLL(None)
            self._fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def wait(self, seconds: float) -> bool:
        """Return once it has been written since the last call, or may have. False if unable to."""
        if self._fd < 0:
            return False
        watched = self._libc.inotify_add_watch(self._fd, self._path, _WRITTEN_OR_REPLACED)
        known, self._watched = self._watched, watched
        if watched == known >= 0:
            poll = select.poll()
            poll.register(self._fd, select.POLLIN)
            poll.poll(seconds * 1000)
            with suppress(BlockingIOError):
                os.read(self._fd, 4096)
        return bool(watched >= 0)

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)
