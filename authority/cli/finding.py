"""Which book a command means when it names none."""

import os
from collections.abc import Iterator
from contextlib import suppress

_DOTTED = ".leasebook"


def _upward(directory: str) -> Iterator[str]:
    yield directory
    while directory != (directory := os.path.dirname(directory)):
        yield directory


def _pointed_at(directory: str, name: str) -> str:
    """Where a one-line file of Git's points, or the path itself if it is no such file."""
    with suppress(OSError), open(os.path.join(directory, name), "rb") as file:
        target = os.fsdecode(file.read(8192)).removeprefix("gitdir: ").rstrip("\r\n")
        return os.path.realpath(os.path.join(directory, target))
    return os.path.join(directory, name) if name == ".git" else directory


def default_book(for_init: bool = False) -> str:
    here = os.getcwd()
    nearest = None
    for directory in _upward(here):
        if nearest is None and os.path.lexists(os.path.join(directory, _DOTTED)):
            nearest = os.path.join(directory, _DOTTED)
        if os.path.exists(os.path.join(directory, ".git")):
            common = _pointed_at(_pointed_at(directory, ".git"), "commondir")
            shared = os.path.join(common, "leasebook")
            # A book that was made before `git init` is still the one.
            return nearest if nearest and not os.path.lexists(shared) else shared
    return nearest if nearest and not for_init else os.path.join(here, _DOTTED)
