"""What a server keeps on disk for the next one that has its name, book and machine.

Each server has one file, and holds a lock beside it for as long as it lives.
"""

import json
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from leasebook.commit.threads import log
from leasebook.workspace import files, finding

Saved = dict[str, Any]


def _lock_of(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"), blocking=False, mode=0o600, thread_local=False)


def _delete(path: Path, lock: FileLock) -> None:
    path.unlink(missing_ok=True)
    lock.release()
    with suppress(OSError):
        os.unlink(lock.lock_file)


class ServerFile:
    def __init__(self, location: str, agent: str) -> None:
        book = finding.local_path(location) or location
        self._family = sha256(ascii((socket.gethostname(), book, agent)).encode()).hexdigest()[:32]
        self._written: bytes | None = None
        self._path: Path | None = None
        try:
            name = f"{self._family}-{os.getpid()}-{os.urandom(4).hex()}.json"
            self._lock = _lock_of(path := files.private_directory("servers") / name)
            self._lock.acquire()
            self._path = path
        except OSError as error:
            log.warning("a restart will lose this server's leases: %s", error)

    def write(self, saved: Saved) -> bool:
        """Returns whether it is on disk. A power cut outlasts the leases, so there is no sync."""
        if self._path and (content := json.dumps(saved).encode()) != self._written:
            try:
                files.replace(self._path, content, sync=False)
                self._written = content
            except OSError as error:
                log.warning("a restart will lose this server's newest leases: %s", error)
                return False
        return bool(self._path)

    def others(self) -> list[Path]:
        found = self._path.parent.glob(f"{self._family}-*.json") if self._path else ()
        return sorted(path for path in found if path != self._path)

    def close(self, saved: Saved) -> None:
        if self._path and not any(saved.values()):
            _delete(self._path, self._lock)
        elif self._path:
            self.write(saved)
            self._lock.release()
        self._path = None


def pid_of(path: Path) -> int:
    return int(path.name.split("-")[1])


def inherit(path: Path, take: Callable[[Saved], bool]) -> bool:
    """Hand another server's file to `take`, which says if it can go. False if that server lives."""
    try:
        (lock := _lock_of(path)).acquire()
    except Timeout:
        return False
    with ExitStack() as locked:
        locked.callback(lock.release)
        try:
            saved = json.loads(path.read_bytes())
        except FileNotFoundError, ValueError:  # another has taken it, or a power cut emptied it
            saved = None
        if not saved or take(saved):
            _delete(path, lock)
    return True
