"""Keeps a second machine away from a book on a shared file system.

A file lock there may exclude only the processes of one kernel. So a small text file beside the
journal names the machine that writes it.
"""

import os
import sys
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from leasebook.journal.base import StoreError, unavailable

from .permissions import permit

# How the names of such file systems begin.
_SHARED = (
    *("nfs", "smb", "cifs", "9p", "v9fs", "virtiofs", "fuse", "macfuse", "osxfuse"),
    *("vboxsf", "prl_fs", "fakeowner", "drvfs", "ceph", "lustre", "gpfs", "afpfs", "webdav"),
)


class Machine(NamedTuple):
    """The lines of the record."""

    host: str
    system: str
    boot_id: str
    device: str  # with the boot id, it spares a look at the mounts
    file_system: str


@cache
def _boot_id() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


def _host() -> str:
    return os.environ.get("COMPUTERNAME", "") if sys.platform == "win32" else os.uname().nodename


def file_system(path: str) -> str:
    """The name of the kind of file system that holds `path`; empty if it can't be told."""
    if sys.platform == "win32":
        with suppress(OSError):  # not every system can resolve a long path
            path = os.path.realpath(path)
        return "smb" if path.upper().startswith("\\\\?\\UNC\\") else ""
    if sys.platform == "darwin":
        import ctypes

        libc, found = ctypes.CDLL(None), ctypes.create_string_buffer(4096)
        (getattr(libc, "statfs$INODE64", None) or libc.statfs)(os.fsencode(path), found)
        return found.raw[72:88].partition(b"\0")[0].decode()  # f_fstypename
    device = os.stat(path).st_dev
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for words in map(str.split, mounts):
            if words[2] == f"{os.major(device)}:{os.minor(device)}":
                return words[words.index("-") + 1]
    return ""


def _recorded(record: str) -> Machine | None:
    """Raises `FileNotFoundError`. One that a crash has left unfinished is None."""
    with open(record, "rb", buffering=0) as file:
        lines = os.fsdecode(file.read(4096)).split("\n")[:-1]
    return Machine(*lines) if len(lines) == len(Machine._fields) else None


def admit(record: str, like: str, location: str, writing: bool = True) -> None:
    """Note in the file `record` that this machine writes the book, or raise `StoreError`.

    `like` is a file of the book, whose permissions the record takes. Raises `OSError` too.
    """
    device = str(os.stat(like).st_dev)
    try:
        other, mode = _recorded(record), "wb"
    except FileNotFoundError:
        other, mode = None, "xb"
    if other and other.boot_id and (other.boot_id, other.device) == (_boot_id(), device):
        return
    ours = Machine(_host(), sys.platform, _boot_id(), device, file_system(like))
    shared = [m.file_system for m in (ours, other) if m and m.file_system.startswith(_SHARED)]
    if other == ours:
        return
    if other and shared and other[:2] != ours[:2] and other.boot_id != (ours.boot_id or None):
        raise unavailable(
            location,
            f"it is written by another machine, {other.host!r} ({other.system}), and locks on "
            f"{shared[0]} can't keep two machines apart. Use a PostgreSQL book for several "
            f"machines. To take this one over, stop every worker there and delete {record}",
        )
    try:
        if writing:
            with open(record, mode, buffering=0) as file:
                file.write(os.fsencode("".join(f"{line}\n" for line in ours)))
            permit(record, like)
    except FileExistsError:  # another process came first, perhaps on another machine
        if _recorded(record):
            admit(record, like, location)
    except OSError:
        if shared:  # on a local disk the locks are enough, so a full one stays readable
            raise


def doubt(record: str, like: str, location: str) -> StoreError | None:
    """For a reader, which may see another machine's writes late."""
    try:
        admit(record, like, location, writing=False)
    except StoreError as error:
        return error
    return None
