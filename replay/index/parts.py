"""The blobs of the index: sorted rows in checksummed blocks.

A part's directory holds the checksum of each block, and the checkpoint holds the checksum of each
directory. So a row can't be lost or changed unnoticed, and a miss is as sure as a hit.
"""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple
from zlib import crc32

from msgpack import Packer, unpackb

from leasebook.journal import Blobs

# Begins each blob's name. Change it with the shape of rows or parts, and the index is rebuilt.
LAYOUT = "v6."

_BLOCK_ROWS = 64
_BLOCK_BYTES = 8192
_CACHED_BYTES = 1 << 20
_CACHED_DIRECTORY_ROWS = 4_000_000  # of the parts that they describe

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


class _Directory(NamedTuple):
    firsts: list[str]  # of each block
    starts: list[int]  # each block's first row, and then the number of rows
    offsets: list[int]  # each block's first byte, and then the directory's
    checksums: list[int]
    hints: bytes  # two bytes of each key's checksum, which spare most misses a read


def write(blobs: Blobs, label: str, keys: list[str], values: list[Any]) -> Part:
    pack = Packer().pack
    starts: list[int] = []
    blocks: list[bytes] = []

    end, fitting = 0, _BLOCK_ROWS
    while (start := end) < len(keys):
        end = min(start + fitting, len(keys))
        while len(block := pack((keys[start:end], values[start:end]))) > _BLOCK_BYTES:
            if end - start == 1:
                break
            end = start + max((end - start) * _BLOCK_BYTES // len(block), 1)
        # Neighbours are of a size, and packing a block twice would double a flush.
        fitting = min(max((end - start) * _BLOCK_BYTES * 7 // 8 // len(block), 1), _BLOCK_ROWS)
        starts.append(start)
        blocks.append(block)
    offsets = list(accumulate(map(len, blocks), initial=0))
    sums = struct.pack(f"<{len(keys)}I", *map(crc32, map(str.encode, keys)))
    hints = memoryview(sums).cast("H")[::2].tobytes()
    firsts = [keys[start] for start in starts]
    directory = pack((firsts, [*starts, len(keys)], offsets, list(map(crc32, blocks)), hints))
    name = f"{LAYOUT}part-{label}-{crc32(directory):08x}"
    blobs.put(name, b"".join([*blocks, directory]))
    return Part(keys[0], keys[-1], name, len(keys), offsets[-1], len(directory), crc32(directory))


class Reader:
    """Reads parts through small caches. Blobs never change, so nothing cached goes stale."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._directories: dict[str, _Directory] = {}
        self._described_rows = 0
        self._blocks: dict[tuple[str, int], Block] = {}
        self._cached_bytes = 0

    def _read(self, part: Part, offset: int, size: int, checksum: int) -> bytes:
        content = self._blobs.read(part.name, offset, size)
        if len(content) != size or crc32(content) != checksum:
            raise IndexDamaged(part.name)
        return content

    def _directory(self, part: Part) -> _Directory:
        return self._directories.get(part.name) or _Directory(*unpackb(self._read(part, *part[4:])))

    def _kept_directory(self, part: Part) -> _Directory:
        if self._described_rows > _CACHED_DIRECTORY_ROWS:
            self._directories, self._described_rows = {}, 0
        self._described_rows += part.rows
        return self._directories.setdefault(part.name, self._directory(part))

    def _kept_block(self, part: Part, directory: _Directory, at: int) -> Block:
        if self._cached_bytes > _CACHED_BYTES:
            self._blocks, self._cached_bytes = {}, 0
        start, end = directory.offsets[at : at + 2]
        content = self._read(part, start, end - start, directory.checksums[at])
        self._cached_bytes += len(content)
        return self._blocks.setdefault((part.name, at), unpackb(content, use_list=False))

    def get(self, runs: tuple[Run, ...], key: str) -> Any:
        """The value in the first run that has the key, or None."""
        hint = (crc32(key.encode()) & 0xFFFF).to_bytes(2, "little")
        for run in runs:
            at = bisect_left(run, key, key=_LAST)
            if at == len(run) or key < (part := run[at]).first:
                continue
            directory = self._directories.get(part.name) or self._kept_directory(part)
            firsts, starts, _, _, hints = directory
            at = bisect_right(firsts, key) - 1
            if hints.find(hint, 2 * starts[at], 2 * starts[at + 1]) >= 0:
                block = self._blocks.get((part.name, at))
                keys, values = block or self._kept_block(part, directory, at)
                at = bisect_left(keys, key)
                if at < len(keys) and keys[at] == key:
                    return values[at]
        return None

    def blocks(self, run: Run, start: str) -> Iterator[Block]:
        """A run's rows from `start` on."""
        for part in run[bisect_left(run, start, key=_LAST) :]:
            firsts, _, offsets, checksums, _ = self._directory(part)
            at = max(bisect_right(firsts, start) - 1, 0)
            ahead = 1
            while at < len(firsts):
                # Reading further ahead each time saves a long scan most of its round trips.
                end = min(at + ahead, len(firsts))
                base = offsets[at]
                content = self._blobs.read(part.name, base, offsets[end] - base)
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
