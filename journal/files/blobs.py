"""The index's blobs as files in a directory."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from leasebook.journal.base import Blobs, unavailable
from leasebook.journal.local.disk import Disk

_OPEN_FILES = 32
_STILL_SECONDS = 2.0


class FileBlobs(Blobs):
    def __init__(self, disk: Disk, directory: str, like: str | int) -> None:
        self._disk, self._directory, self._like = disk, directory, like
        self._open: dict[str, int] = {}
        self._refused: tuple[set[str] | None, float] = None, 0.0  # the names then, and since when

    def close(self) -> None:
        while self._open:
            self._disk.close(self._open.popitem()[1])

    def names(self) -> list[str]:
        self.close()  # whoever lists is about to move on to newer blobs
        try:
            return [name for name in self._disk.names(self._directory) if name != "lock"]
        except OSError:
            return []

    def read(self, name: str, offset: int, size: int) -> bytes:
        try:
            if (fd := self._open.get(name)) is None:
                if len(self._open) >= _OPEN_FILES:
                    self._disk.close(self._open.pop(next(iter(self._open))))
                fd = self._open[name] = self._disk.open(os.path.join(self._directory, name))
            return self._disk.read(fd, size, offset)
        except FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError:
            return b""
        except OSError as error:  # running out of descriptors is no reason to rebuild an index
            raise unavailable(self._directory, error) from error

    @contextmanager
    def writing(self) -> Iterator[bool]:
        disk = self._disk
        try:
            for directory in (os.path.dirname(self._directory), self._directory):
                disk.make_directory(directory, self._like)
            lock = os.path.join(self._directory, "lock")
            fd = disk.open(lock, True) if disk.exists(lock) else disk.create(lock, self._like)
            try:
                if not (ours := disk.try_lock(fd)) and self._stands_still():
                    self.remove(["lock"])
                yield ours
            finally:
                disk.close(fd)
        except OSError as error:
            raise unavailable(self._directory, error) from error

    def _stands_still(self) -> bool:
        """Whether the lock's holder seems to have stopped. Two writers cost a rebuild at worst."""
        if (names := set(self.names())) != self._refused[0]:
            self._refused = names, self._disk.now()
        return self._disk.now() - self._refused[1] > _STILL_SECONDS

    def put(self, name: str, content: bytes) -> None:
        self._disk.write_file(os.path.join(self._directory, name), content, self._like)
        self._disk.sync_directory(self._directory)

    def remove(self, names: Iterable[str]) -> None:
        self.close()
        for name in names:
            # Windows keeps a file that another process has open; a later sweep gets it.
            with suppress(OSError):
                self._disk.remove(os.path.join(self._directory, name))


class ScratchBlobs(FileBlobs):
    """Blobs that one process uses and throws away, so nothing is synced."""

    def __init__(self, directory: str) -> None:
        super().__init__(Disk(), directory, 0o600)

    def put(self, name: str, content: bytes) -> None:
        with open(os.path.join(self._directory, name), "wb") as file:
            file.write(content)
