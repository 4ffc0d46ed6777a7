"""The blobs of the index: sorted rows in checksummed blocks.

A part's directory holds the checksum of each block, and the checkpoint holds the checksum of each
directory. So a row can't be lost or changed unnoticed, and a miss is as sure as a hit.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple
from zlib import crc32

from msgpack import Packer, unpackb

from leasebook.journal import Shelf

_BLOCK_ROWS = 64
_BLOCK_BYTES = 16_384
_CACHED_BYTES = 8 << 20
_CACHED_DIRECTORIES = 256

ABSENT = object()

Block = tuple[tuple[str, ...], tuple[Any, ...]]  # keys in order, and their values


class IndexDamaged(Exception):
    """A blob is missing or wrong. A newer checkpoint may just have replaced it."""


class Part(NamedTuple):
    first: str
    last: str
    name: str
    rows: int
    directory_offset: int
    directory_size: int
    directory_checksum: int


Run = tuple[Part, ...]  # in key order, without overlap
_LAST = itemgetter(1)


def write(shelf: Shelf, label: str, keys: list[str], values: list[Any]) -> Part:
    pack = Packer().pack
    firsts: list[str] = []
    blocks: list[bytes] = []

    def add(start: int, end: int) -> None:
        block = pack((keys[start:end], values[start:end]))
        if len(block) > _BLOCK_BYTES and end - start > 1:
            add(start, (start + end) // 2)
            add((start + end) // 2, end)
        else:
            firsts.append(keys[start])
            blocks.append(block)

    for start in range(0, len(keys), _BLOCK_ROWS):
        add(start, min(start + _BLOCK_ROWS, len(keys)))
    offsets = [0]
    for block in blocks:
        offsets.append(offsets[-1] + len(block))
    directory = pack((firsts, offsets, list(map(crc32, blocks))))
    name = f"part-{label}-{crc32(directory):08x}"
    shelf.put(name, b"".join([*blocks, directory]))
    return Part(keys[0], keys[-1], name, len(keys), offsets[-1], len(directory), crc32(directory))


class Reader:
    """Reads parts through small caches. Blobs never change, so nothing cached goes stale."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._directories: dict[str, tuple[Any, ...]] = {}
        self._blocks: dict[tuple[str, int], bytes] = {}
        self._cached_bytes = 0
        self._unpacked: tuple[bytes, Block] = (b"", ((), ()))

    def _read(self, part: Part, offset: int, size: int, checksum: int) -> bytes:
        content = self._shelf.read(part.name, offset, size)
        if len(content) != size or crc32(content) != checksum:
            raise IndexDamaged(part.name)
        return content

    def _directory(self, part: Part) -> tuple[Any, ...]:
        if (directory := self._directories.get(part.name)) is None:
            if len(self._directories) >= _CACHED_DIRECTORIES:
                del self._directories[next(iter(self._directories))]
            directory = unpackb(self._read(part, *part[4:]), use_list=False)
            self._directories[part.name] = directory
        return directory

    def get(self, runs: tuple[Run, ...], key: str) -> Any:
        """The value in the first run that has the key, or ABSENT."""
        spelled = key.encode()
        for run in runs:
            at = bisect_left(run, key, key=_LAST)
            if at == len(run) or key < (part := run[at]).first:
                continue
            firsts, offsets, checksums = self._directory(part)
            at = bisect_right(firsts, key) - 1
            if (block := self._blocks.get((part.name, at))) is None:
                block = self._read(part, offsets[at], offsets[at + 1] - offsets[at], checksums[at])
                if self._cached_bytes > _CACHED_BYTES:
                    self._blocks, self._cached_bytes = {}, 0
                self._blocks[part.name, at] = block
                self._cached_bytes += len(block)
            if spelled in block:  # most look-ups miss, and need not unpack anything
                if self._unpacked[0] is not block:
                    self._unpacked = block, unpackb(block, use_list=False)
                keys, values = self._unpacked[1]
                at = bisect_left(keys, key)
                if at < len(keys) and keys[at] == key:
                    return values[at]
        return ABSENT

    def blocks(self, run: Run, start: str) -> Iterator[Block]:
        """A run's rows from `start` on."""
        for part in run[bisect_left(run, start, key=_LAST) :]:
            firsts, offsets, checksums = self._directory(part)
            at = max(bisect_right(firsts, start) - 1, 0)
            ahead = 1
            while at < len(firsts):
                # Reading further ahead each time saves a long scan most of its round trips.
                end = min(at + ahead, len(firsts))
                base = offsets[at]
                content = self._shelf.read(part.name, base, offsets[end] - base)
                for i in range(at, end):
                    block = content[offsets[i] - base : offsets[i + 1] - base]
                    if not block or crc32(block) != checksums[i]:
                        raise IndexDamaged(part.name)
                    keys, values = unpackb(block, use_list=False)
                    if (skip := bisect_left(keys, start)) < len(keys):
                        yield keys[skip:], values[skip:]
                at, ahead = end, min(ahead * 2, 32)


def merged(sources: list[Iterator[Block]]) -> Iterator[tuple[list[str], list[Any]]]:
    """Merge sorted sources, newest first, a block at a time so that the work is done in C."""
    current = [(block, source) for source in reversed(sources) if (block := next(source, None))]
    while current:
        bound = min(keys[-1] for (keys, _), _ in current)
        rows: dict[str, Any] = {}
        following = []
        for (keys, values), source in current:
            cut = bisect_right(keys, bound)
            rows.update(zip(keys[:cut], values, strict=False))
            if block := (keys[cut:], values[cut:]) if cut < len(keys) else next(source, None):
                following.append((block, source))
        current = following
        order = sorted(rows)
        yield order, list(map(rows.__getitem__, order))
