"""Pins files by their exact bytes, and tells later whether they are still the same."""

import os
import stat
from collections.abc import Iterable
from hashlib import sha256
from io import FileIO
from pathlib import PurePath

from leasebook.journal.base import raise_if_interrupt
from leasebook.journal.local import paths
from leasebook.lifecycle.refusals import files_not_ready
from leasebook.lifecycle.views import Availability, Pin

_FLAGS = os.O_RDONLY | sum(getattr(os, f, 0) for f in ("O_BINARY", "O_NONBLOCK", "O_NOFOLLOW"))


def relative(listed: Iterable[str], workspace: str) -> tuple[str, ...]:
    """Paths as they are stored: from the workspace, with forward slashes. No file is read."""
    found, workspace = [], paths.shown(workspace)
    for path in map(PurePath, listed):
        if path.is_absolute():
            path = PurePath(paths.shown(str(path)))
            base = workspace if path.is_relative_to(workspace) else os.path.realpath(workspace)
            path = path.relative_to(base) if path.is_relative_to(base) else path
        found.append(path.as_posix())
    return tuple(dict.fromkeys(found))


def _inside(workspace: str, path: str) -> str | None:
    """Where a path really leads, unless that is out of the workspace."""
    if PurePath(path).anchor:
        return None
    place = paths.native(workspace)
    for part in PurePath(path).parts:
        if part == "..":
            break
        status = os.lstat(place := os.path.join(place, part))
        if stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", False):
            break
    else:
        return place  # with no link on the way, there is nothing to resolve
    base = os.path.realpath(paths.native(workspace))
    real = os.path.realpath(paths.native(os.path.join(paths.shown(workspace), path)))
    return real if PurePath(real).is_relative_to(base) else None


def _look(workspace: str, path: str, limit: int) -> Pin | Availability:
    """The file's pin, or the reason why it has none."""
    try:
        if (real := _inside(workspace, path)) is None:
            return "outside_workspace"
        if not stat.S_ISREG(os.stat(real).st_mode):  # opening a device can itself do something
            return "unavailable"
        # In one step, so that no signal can come between the descriptor and its owner.
        with next(map(FileIO, map(os.open, [real], [_FLAGS], strict=True))) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return "unavailable"
            digest, size = sha256(), 0
            while max(size, status.st_size) <= limit and (block := file.read(1 << 18)):
                digest.update(block)
                size += len(block)
    except OSError as error:
        raise_if_interrupt(error)
        return "unavailable"
    return "too_large" if max(size, status.st_size) > limit else Pin(path, digest.hexdigest(), size)


def pin(field: str, workspace: str, listed: tuple[str, ...], limit: int) -> tuple[Pin, ...]:
    found = {path: _look(workspace, path, limit) for path in listed}
    pins = tuple(item for item in found.values() if isinstance(item, Pin))
    if len(pins) < len(listed):
        readiness = {p: item if isinstance(item, str) else "available" for p, item in found.items()}
        where = paths.shown(workspace)
        way_out = f"{field} must be regular files of at most {limit:,} bytes inside {where}"
        raise files_not_ready(field, readiness, way_out)
    return pins


def readiness(workspace: str, pins: tuple[Pin, ...], limit: int) -> dict[str, Availability]:
    found = {pinned: _look(workspace, pinned.path, limit) for pinned in pins}
    return {
        pinned.path: now if isinstance(now, str) else "available" if now == pinned else "changed"
        for pinned, now in found.items()
    }
