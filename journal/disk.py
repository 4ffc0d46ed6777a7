"""The file store's only way to the disk, so that a simulated one can run the real code."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from filelock import lock_descriptor, unlock_descriptor

_SPIN_SECONDS, _YIELD_SECONDS = 0.00002, 0.001
_PIECE_BYTES = 1 << 16
_BINARY = getattr(os, "O_BINARY", 0)
# A FIFO in place of a file must not hang the open.
_NONBLOCK = getattr(os, "O_NONBLOCK", 0)

if sys.platform == "win32":

    def _read(fd: int, size: int, offset: int) -> bytes:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.read(fd, size)

    def _write(fd: int, content: bytes, offset: int) -> int:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, content)

    _sync = os.fsync
    _yield = partial(time.sleep, 0)
else:
    _read, _write, _yield = os.pread, os.pwrite, os.sched_yield
    if sys.platform == "darwin":
        import fcntl

        def _sync(fd: int) -> None:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # fsync leaves the data in the drive's cache

    else:
        _sync = os.fdatasync


class LockTimeout(OSError):
    def __str__(self) -> str:
        return "another process is stuck while it holds a lock"


class Disk:
    read: Callable[[int, int, int], bytes] = staticmethod(_read)
    write: Callable[[int, bytes, int], int] = staticmethod(_write)
    sync: Callable[[int], None] = staticmethod(_sync)
    close: Callable[[int], None] = staticmethod(os.close)
    names: Callable[[str], list[str]] = staticmethod(os.listdir)
    rename: Callable[[str, str], None] = staticmethod(os.replace)
    remove: Callable[[str], None] = staticmethod(os.unlink)
    unlock: Callable[[int], None] = staticmethod(unlock_descriptor)

    try_lock: Callable[[int], bool] = staticmethod(partial(lock_descriptor, blocking=False))

    def start_writing(self, fd: int, offset: int) -> None:
        """Set the disk to work on a page now, so that it is half done when the sync comes.

        On Linux this advice starts writeback, and drops nothing for a range of less than a page.
        """
        if sys.platform == "linux":
            os.posix_fadvise(fd, offset, 1, os.POSIX_FADV_DONTNEED)

    def open(self, path: str, writable: bool = False) -> int:
        return os.open(path, (os.O_RDWR if writable else os.O_RDONLY) | _BINARY | _NONBLOCK)

    def create(self, path: str, like: str | int) -> int:
        """An empty file with the given mode, or with the mode and owner of another file."""
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC | _BINARY, 0o600)
        _permit(path, like, directory=False)
        return fd

    def make_directory(self, path: str, like: str | int) -> None:
        with suppress(FileExistsError):
            if isinstance(like, int):
                os.makedirs(os.path.dirname(path), exist_ok=True)
            os.mkdir(path, 0o700)
            _permit(path, like, directory=True)

    def open_lock(self, directory: str) -> int:
        """Something to lock that can't be deleted from under its holder."""
        if sys.platform == "win32":
            return os.open(os.path.join(directory, "lock"), os.O_RDWR | os.O_CREAT | _BINARY)
        return os.open(directory, os.O_RDONLY | os.O_DIRECTORY)

    def sync_directory(self, path: str) -> None:
        if sys.platform != "win32":  # there, syncing a file commits its name too
            fd = os.open(path, os.O_RDONLY)
            try:
                (_sync if sys.platform == "darwin" else os.fsync)(fd)
            finally:
                os.close(fd)

    def inode(self, path: str) -> int:
        return os.stat(path).st_ino

    def back_off(self, waited: float) -> None:
        """Pause between tries at a lock. Most waits are shorter than the shortest sleep."""
        if waited < _SPIN_SECONDS:
            return
        if waited < _YIELD_SECONDS:
            _yield()
        else:
            time.sleep(min(waited / 8, 0.005))

    def lock(self, fd: int, timeout: float, needless: Callable[[], bool] | None = None) -> bool:
        """Take the lock, or return False once `needless` says so. Raises `LockTimeout`."""
        if self.try_lock(fd):
            return True
        started = time.monotonic()
        while (waited := time.monotonic() - started) <= timeout:
            # A sync lasts longer than a spin, and the other cores can use this one meanwhile.
            self.back_off(waited + _SPIN_SECONDS if needless else waited)
            if needless and needless():
                return False
            if self.try_lock(fd):
                return True
        raise LockTimeout

    def write_all(self, fd: int, content: bytes, offset: int) -> None:
        done = self.write(fd, content, offset)
        while done < len(content):
            done += self.write(fd, content[done:], offset + done)

    def write_file(self, path: str, content: bytes, like: str | int, size: int = 0) -> None:
        """Create and sync a file, filled up to `size` with zeros."""
        fd = self.create(path, like)
        try:
            # In pieces, because the kernel caches a file in units as large as its writes, and
            # every later commit to a segment pays for the size of the unit that it touches.
            content = content.ljust(size, b"\0")
            for offset in range(0, len(content), _PIECE_BYTES):
                self.write_all(fd, content[offset : offset + _PIECE_BYTES], offset)
            self.sync(fd)
        finally:
            self.close(fd)


def _permit(path: str, like: str | int, directory: bool) -> None:
    """Keep a shared book shared whatever the umask, and a user's book theirs when root writes."""
    if sys.platform == "win32":
        return
    # A file system without owners, or a leftover of another member's, keeps what it has.
    with suppress(PermissionError):
        if isinstance(like, str):
            model = os.stat(like)
            like = model.st_mode & 0o666
            if os.geteuid() == 0:
                os.chown(path, model.st_uid, model.st_gid)
        if directory:
            like |= (like & 0o444) >> 2 | (0o2000 if like & 0o060 else 0)
        os.chmod(path, like)
