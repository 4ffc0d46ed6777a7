"""Swaps a SQLite book's files for a new database, so that a crash at any step loses nothing.

From the first step to the last, a marker names the place where the old book is kept. While it is
there, writers are refused, readers get the old book, and another run goes on from where this was.
"""

import os
import shutil

from leasebook.journal.addresses import aside_suffix
from leasebook.journal.local.disk import Disk
from leasebook.journal.local.permissions import permit

from . import side_files
from .side_files import LOCK, REPLACING, SEALED, SHM, WAL, remove

DRAFT = "-new-"
_NEW = ".new"


def _duplicate(disk: Disk, source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileNotFoundError:
        pass
    except OSError:  # Linux may forbid a link to another user's file
        shutil.copyfile(source, draft := target + _NEW)
        permit(draft, source)
        disk.sync_path(draft)
        disk.rename(draft, target)
    disk.sync_directory(os.path.dirname(target))


def begin(disk: Disk, path: str) -> str:
    """With the writers' lock: shut writers out. Returns the path for the old book."""
    if aside := side_files.set_aside(path):
        return aside
    suffix = aside_suffix()
    disk.publish(path + REPLACING + _NEW, path + REPLACING, suffix.encode(), path)
    return path + suffix


def finish(disk: Disk, path: str, draft: str, aside: str, lock_fd: int) -> None:
    """Keep the old book at `aside`, and give the database at `draft` its name."""
    directory, name = os.path.split(path)
    if not os.path.exists(aside):  # which comes last, and so says that the rest is there
        disk.publish(aside + SEALED + _NEW, aside + SEALED, b"", path)
        disk.publish(aside + LOCK + _NEW, aside + LOCK, side_files.read_marks(path), path)
        remove(aside, WAL)
        _duplicate(disk, path + WAL, aside + WAL)
        _duplicate(disk, path, aside)
    remove(path, WAL, SHM)
    disk.sync_directory(directory)
    disk.rename(draft, path)
    remove(path, WAL, SHM, SEALED)  # a reader of the old file may have made the first two anew
    side_files.clear_marks(disk, lock_fd)
    disk.sync_directory(directory)
    remove(path, REPLACING)
    disk.sync_directory(directory)
    for other in disk.names(directory):
        if other.startswith(name + DRAFT):  # left by a run that was killed
            remove(os.path.join(directory, other), "")
