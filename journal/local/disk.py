"""The file store's only way to the disk, so that a simulated one can run the real code."""

import errno
import os
import sys
import time
from _thread import start_new_thread
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial, wraps
from typing import Any, cast

from leasebook.journal.base import StoreError, busy, unavailable

from . import machines
from .permissions import permit

REPLACED = "its files were deleted or replaced while it was open"
Identity = tuple[int, int]  # a file's device and inode

_SPIN_SECONDS, _YIELD_SECONDS = 0.00002, 0.001
_TOUCH_SECONDS = 0.05
_PIECE_BYTES = 1 << 16
_BINARY = getattr(os, "O_BINARY", 0)
# A FIFO in place of a file must not hang the open.
_NONBLOCK = getattr(os, "O_NONBLOCK", 0)
# How a file system says that it has no such operation, as opposed to failing at it.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EROFS)
# Changes that are closer together than this may get the same time stamp.
_TICK_NS, _COARSE_TICK_NS = 16_000_000, 2_000_000_000


def full_sync(fd: int) -> None:
    """On macOS, fsync leaves the data in the drive's cache. On some mounts it is all there is."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(fd)


if sys.platform == "win32":
    from filelock import lock_descriptor
    from filelock import unlock_descriptor as _unlock

    def _read(fd: int, size: int, offset: int) -> bytes:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.read(fd, size)

    def _write(fd: int, content: bytes, offset: int) -> int:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, content)

    _sync, _yield = os.fsync, partial(time.sleep, 0)
    _try_lock = _try_share = partial(lock_descriptor, blocking=False)
else:
    from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock

    # The same locks as filelock's, whose layers a commit would pay for four times.
    def _try_lock(fd: int, how: int = LOCK_EX | LOCK_NB) -> bool:
        try:
            flock(fd, how)
        except BlockingIOError, PermissionError:
            return False
        return True

    def _unlock(fd: int) -> None:
        flock(fd, LOCK_UN)

    _try_share = partial(_try_lock, how=LOCK_SH | LOCK_NB)
    _read, _write, _yield = os.pread, os.pwrite, os.sched_yield
    _sync = getattr(os, "fdatasync", full_sync) if sys.platform != "darwin" else full_sync


class LockTimeout(OSError):
    def __str__(self) -> str:
        return "another process is stuck while it holds a lock"


def trouble(location: str, timeout: float, cause: object) -> StoreError:
    return busy(location, timeout) if type(cause) is LockTimeout else unavailable(location, cause)


def reporting[Method: Callable[..., Any]](method: Method) -> Method:
    """Has a method raise its object's `trouble` in place of an `OSError`."""

    @wraps(method)
    def reported(self: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return method(self, *arguments, **options)
        except OSError as error:
            raise self.trouble(error) from error

    return cast(Method, reported)


def status(file: str | int) -> os.stat_result | None:
    """Of a path or a descriptor. None if there is no such file."""
    try:
        return os.stat(file)
    except FileNotFoundError, NotADirectoryError:
        return None


def identity(file: str | int) -> Identity | None:
    return (found.st_dev, found.st_ino) if (found := status(file)) else None


class Disk:
    """One of these is a `Connection`: it knows every descriptor that was opened through it."""

    read: Callable[[int, int, int], bytes] = staticmethod(_read)
    write: Callable[[int, bytes, int], int] = staticmethod(_write)
    sync: Callable[[int], None] = staticmethod(_sync)
    names: Callable[[str], list[str]] = staticmethod(os.listdir)
    rename: Callable[[str, str], None] = staticmethod(os.replace)
    remove: Callable[[str], None] = staticmethod(os.unlink)
    unlock: Callable[[int], None] = staticmethod(_unlock)
    try_lock: Callable[[int], bool] = staticmethod(_try_lock)
    try_share: Callable[[int], bool] = staticmethod(_try_share)
    give_way: Callable[[], None] = staticmethod(_yield)
    now: Callable[[], float] = staticmethod(time.monotonic)
    can_replace = sys.platform != "win32"  # a file that another process has open
    admit: Callable[[str, str, str], None] = staticmethod(machines.admit)

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        self._draft = ""
        self._severed = False

    def session(self) -> Disk:
        """The same disk, for another handle."""
        return type(self)()

    def _open(self, path: str, flags: int) -> int:
        # Opened and noted in one step, between which no signal handler can run.
        self._descriptors.extend(map(os.open, [path], [flags | _BINARY], [0o600], strict=True))
        if self._severed:
            raise OSError(errno.EBADF, "a signal handler took this handle's turn")
        return self._descriptors[-1]

    def close(self, fd: int) -> None:
        if fd in self._descriptors:
            # Closed and forgotten in one step too: the number may at once be someone else's.
            list(map(os.close, map(self._descriptors.pop, [self._descriptors.index(fd)])))

    def disconnect(self) -> None:
        while self._descriptors:
            with suppress(OSError):
                self.close(self._descriptors[-1])

    def sever(self) -> None:
        self._severed = True
        with open(os.devnull, "rb", buffering=0) as nothing:
            for fd in self._descriptors:
                os.dup2(nothing.fileno(), fd, inheritable=False)
        if self._draft:  # or it could still be given its name, without the lock
            with suppress(OSError):
                os.unlink(self._draft)

    def start_writing(self, fd: int, offset: int) -> None:
        """Set the disk to work on a page now, so that it is half done when the sync comes.

        On Linux this advice starts writeback, and drops nothing for a range of less than a page.
        """
        if sys.platform == "linux":
            os.posix_fadvise(fd, offset, 1, os.POSIX_FADV_DONTNEED)

    def open(self, path: str, writable: bool = False) -> int:
        return self._open(path, (os.O_RDWR if writable else os.O_RDONLY) | _NONBLOCK)

    def create(self, path: str, like: str | int) -> int:
        """An empty file with the given mode, or with the mode and owner of another file."""
        fd = self._open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        permit(path, like)
        return fd

    def ensure(self, path: str, like: str | int) -> None:
        """Make an empty file if there is none, with its mode and group from the start.

        It is made under another name, also because closing a file drops this process's locks on it.
        """
        if os.path.exists(path):
            return
        draft = f"{path}.{os.urandom(8).hex()}"
        try:
            self.close(self.create(draft, like))
            with suppress(FileExistsError):
                (os.rename if sys.platform == "win32" else os.link)(draft, path)
        finally:
            with suppress(OSError):  # Windows can't, if an interrupt has left it open
                os.unlink(draft)

    def make_directory(self, path: str, like: str | int) -> None:
        with suppress(FileExistsError):
            if isinstance(like, int):
                os.makedirs(os.path.dirname(path), exist_ok=True)
            os.mkdir(path, 0o700)
            permit(path, like, directory=True)

    def open_lock(self, directory: str) -> int:
        """Something to lock that can't be deleted from under its holder."""
        if sys.platform == "win32":
            return self._open(os.path.join(directory, "lock"), os.O_RDWR | os.O_CREAT)
        return self._open(directory, os.O_RDONLY | os.O_DIRECTORY)

    def sync_directory(self, path: str) -> None:
        if sys.platform != "win32":  # there, syncing a file commits its name too
            self.sync_path(path)

    def sync_path(self, path: str) -> None:
        """Where the file system can. Only Windows asks for the right to write."""
        fd = self.open(path, writable=sys.platform == "win32")
        try:
            full_sync(fd)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        finally:
            self.close(fd)

    def exists(self, path: str) -> bool:
        return status(path) is not None

    def is_at(self, fd: int, path: str) -> bool:
        """Whether `path` still leads to the open file. On Windows, that can't be replaced."""
        return sys.platform == "win32" or identity(fd) == identity(path)

    def stamp(self, path: str, known: object = None) -> object:
        """`known` itself only if the file, or the directory's names, are as when that was made."""
        try:
            found = os.stat(path)
        except FileNotFoundError, NotADirectoryError:
            return object()
        changed_ns = found.st_mtime_ns if sys.platform == "win32" else found.st_ctime_ns
        if (stamp := (found.st_ino, changed_ns)) == known:
            return known
        tick_ns = _TICK_NS if changed_ns % 1_000_000 else _COARSE_TICK_NS
        return object() if -tick_ns < time.time_ns() - changed_ns < tick_ns else stamp

    def keep_touching(self, path: str, busy: Callable[[], bool]) -> None:
        """Change a file's stamp again and again, for as long as this process runs and is `busy`."""

        def touch() -> None:
            with suppress(OSError):
                while busy() and self._descriptors and not self._severed:
                    os.utime(path)
                    time.sleep(_TOUCH_SECONDS)

        start_new_thread(touch, ())

    def back_off(self, waited: float) -> None:
        """Pause between tries at a lock. Most waits are shorter than the shortest sleep."""
        if waited < _SPIN_SECONDS:
            return
        if waited < _YIELD_SECONDS:
            _yield()
        else:
            time.sleep(min(waited / 4, 0.02))  # or a crowd of waiters would starve the holder

    def lock(
        self, fd: int, timeout: float, needless: Callable[[float], bool] | None = None
    ) -> bool:
        """Take the lock, or return False once `needless` says so. Raises `LockTimeout`."""
        if self.try_lock(fd):
            return True
        started = self.now()
        while (waited := self.now() - started) <= timeout:
            self.back_off(waited)
            if needless and waited > _SPIN_SECONDS and needless(waited):
                return False
            if self.try_lock(fd):
                return True
        raise LockTimeout

    def lock_keenly(self, fd: int, timeout: float) -> None:
        """For a lock that is held across a sync, and so is seldom free when a sleeper looks.

        After each sleep it tries as eagerly as a newcomer does, for about as long as one turn.
        """

        def granted_soon(waited: float) -> bool:
            until = self.now() + _YIELD_SECONDS * (waited >= _YIELD_SECONDS)
            while not (granted := self.try_lock(fd)) and self.now() < until:
                self.give_way()
            return granted

        self.lock(fd, timeout, granted_soon)

    def expect_exclusion(self, second: int, location: str) -> None:
        """With a lock held, another descriptor of it must not get it. Closes that."""
        granted = self.try_lock(second)
        self.close(second)
        if granted:
            cause = "its file system grants one lock to two callers"
            raise unavailable(location, f"{cause}; use a local disk, or PostgreSQL")

    def write_all(self, fd: int, content: bytes, offset: int) -> None:
        done = self.write(fd, content, offset)
        while done < len(content):
            done += self.write(fd, content[done:], offset + done)

    def write_file(self, path: str, content: bytes, like: str | int, size: int = 0) -> None:
        """Create and sync a file, filled up to `size` with zeros."""
        # In pieces, because the kernel caches a file in units as large as its writes, and
        # every later commit to a segment pays for the size of the unit that it touches.
        content = content.ljust(size, b"\0")
        steps = range(0, len(content), _PIECE_BYTES)
        self.write_pieces(path, (content[at : at + _PIECE_BYTES] for at in steps), like)

    def write_pieces(self, path: str, pieces: Iterable[bytes], like: str | int) -> None:
        fd, offset = self.create(path, like), 0
        try:
            for piece in pieces:
                self.write_all(fd, piece, offset)
                offset += len(piece)
            self.sync(fd)
        finally:
            self.close(fd)

    def read_file(self, path: str, uncached: bool = False) -> Iterator[bytes]:
        """In pieces. With `uncached`, what has been synced comes from the disk, where it can."""
        fd, offset = self.open(path), 0
        try:
            if uncached:
                self.drop_cache(fd)
            while piece := self.read(fd, _PIECE_BYTES, offset):
                offset += len(piece)
                yield piece
        finally:
            self.close(fd)

    def drop_cache(self, fd: int) -> None:
        if sys.platform == "linux":
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def publish(self, draft: str, path: str, content: bytes, like: str) -> None:
        self.write_draft(draft, content, like)
        self.publish_draft(path)

    def write_draft(self, draft: str, content: bytes, like: str, size: int = 0) -> None:
        """Write a file under a name that nobody else uses."""
        self._draft = draft
        self.write_file(draft, content, like, size)

    def publish_draft(self, path: str) -> None:
        """Durably give that file its own name."""
        self.rename(self._draft, path)
        self._draft = ""
        self.sync_directory(os.path.dirname(path))
