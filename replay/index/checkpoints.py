"""A checkpoint names the index that holds the state at one position of one history."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any, NamedTuple

from msgpack import packb, unpackb

from leasebook.journal import Blobs, Position

from .levels import Levels, blob_names, levels_from
from .parts import LAYOUT

_PREFIX = f"{LAYOUT}checkpoint-"


class Checkpoint(NamedTuple):
    name: str
    position: Position
    totals: tuple[Any, ...]
    levels: Levels


def _name(seq: int, content: bytes) -> str:
    """The name carries the size and the checksum, so one listing tells all there is to check."""
    return f"{_PREFIX}{seq:020}-{len(content)}-{sha256(content).hexdigest()[:16]}"


def names(blobs: Blobs) -> list[str]:
    return sorted((name for name in blobs.names() if name.startswith(_PREFIX)), reverse=True)


def newest_first(blobs: Blobs, listed: list[str]) -> Iterator[Checkpoint]:
    """The checkpoints that are whole. Whether they fit the journal is for the caller to check."""
    for name in listed:
        size = name.split("-")[-2]
        if not (size.isascii() and size.isdigit() and len(size) < 9):
            continue
        content = blobs.read(name, 0, int(size))
        if name.endswith(sha256(content).hexdigest()[:16]):
            position, totals, levels = unpackb(content, use_list=False)
            yield Checkpoint(name, Position(*position), totals, levels_from(levels))


def publish(blobs: Blobs, new: Checkpoint, known: list[str], alone: bool) -> str:
    """Store a checkpoint, and sweep away what it doesn't need. Returns its name.

    One that was not `known` shows that another process took over, which does its own sweeping.
    Unless we are `alone`, an older release may be using the blobs of its own layout.
    """
    content = packb(new[1:])
    name = _name(new.position.seq, content)
    blobs.put(name, content)
    unused = set(blobs.names()) - blob_names(new.levels) - {name}
    if not any(other.startswith(_PREFIX) for other in unused.difference(known)):
        # Checkpoints sort before their parts.
        blobs.remove(sorted(other for other in unused if alone or other.startswith(LAYOUT)))
    return name
