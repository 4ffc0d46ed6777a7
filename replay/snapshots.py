"""The snapshot that an archived book starts from. docs/format.md describes its bytes.

It is chunks of entries, and of the old events that stay. A manifest has each chunk's hash, and an
`archive` event has the digest of those, which gives the snapshot its place in the chain.
"""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from itertools import accumulate, chain
from struct import Struct
from typing import IO, Any, NamedTuple
from zlib import crc32

from msgpack import Packer, Unpacker, packb, unpackb

from leasebook.journal import Journal, Position, StoreError
from leasebook.journal.base import Base, archived_meanwhile, damaged, too_new
from leasebook.lifecycle import RULES_VERSION, Refused, State
from leasebook.lifecycle.operations.custody import Archive
from leasebook.lifecycle.state import snapshot
from leasebook.lifecycle.state.rows import ROWS, Row
from leasebook.lifecycle.state.snapshot import Entry
from leasebook.lifecycle.values import moment

from .compression import compressed, decompressed
from .records.codec import MISFITS, decode
from .records.shapes import READERS

_MAGIC = b"LEASESN\n"
# magic, checksum of the rest and the manifest | its archive event, length of the manifest
_HEADER, _CHECKED = Struct("<8sIQI"), Struct("<QI")
_CHUNK_BYTES, _MANIFEST_BYTES, _COPIED_BYTES = 1 << 16, 1 << 28, 1 << 20
_CACHED_CHUNKS = 16

Read = Callable[[int, int], bytes]  # takes an offset and a size
Kept = tuple[int, bytes | int]  # an event's seq, and its record or else its time on the wall clock


class Manifest(NamedTuple):
    rules: int  # that its rows are stored under
    cut: int
    hash: bytes
    destination: str
    totals: tuple[Any, ...]
    chunks: tuple[tuple[int, bytes, int], ...]  # its first event or 0 for entries, hash and size

    def intent(self) -> Archive:
        """The event that vouches for it."""
        vouched = self.rules, self.totals, [chunk[:2] for chunk in self.chunks]
        link, digest = self.hash.hex(), sha256(packb(vouched)).hexdigest()
        return Archive(cut=self.cut, hash=link, digest=digest, destination=self.destination)


def _chunks(items: Iterable[Any]) -> Iterator[tuple[Any, bytes]]:
    """The first item of each, and its content."""
    pack, content, first = Packer().pack, bytearray(), None
    for item in items:
        first = first if content else item
        content += pack(item)
        if len(content) >= _CHUNK_BYTES:
            yield first, bytes(content)
            content.clear()
    if content:
        yield first, bytes(content)


class Snapshot:
    """Each chunk is checked as it is read. Raises `book_damaged`."""

    def __init__(self, where: str, manifest: Manifest, read: Read, event_seq: int = 0) -> None:
        self.where, self.manifest, self._read, self.event_seq = where, manifest, read, event_seq
        self.position = Position(manifest.cut, manifest.hash)
        self._offsets = list(accumulate((size for *_, size in manifest.chunks), initial=0))
        self._firsts = [first for first, *_ in manifest.chunks if first]  # these chunks come first
        self._cached: dict[int, dict[int, bytes | int]] = {}

    @classmethod
    def written(
        cls, file: IO[bytes], manifest: Manifest, kept: Iterable[Kept], entries: Iterable[Entry]
    ) -> Snapshot:
        """A new one, whose chunks are in a temporary file. `manifest` lacks them."""
        chunks = []
        dated = ((first[0], content) for first, content in _chunks(kept))
        for first, content in chain(dated, ((0, content) for _, content in _chunks(entries))):
            chunks.append((first, sha256(content).digest(), file.write(compressed(content))))

        def read(offset: int, size: int) -> bytes:
            file.seek(offset, os.SEEK_SET)
            return file.read(size)

        return cls("the new snapshot", manifest._replace(chunks=tuple(chunks)), read)

    @classmethod
    def parsed(cls, location: str, cut: int, read: Callable[[int, int, int], bytes]) -> Snapshot:
        """One that a store has, checked only against itself."""
        where = f"the snapshot of {location} at event {cut}"
        header = read(cut, 0, _HEADER.size).ljust(_HEADER.size, b"\0")
        magic, checksum, event_seq, size = _HEADER.unpack(header)
        content = read(cut, _HEADER.size, size) if 0 < size < _MANIFEST_BYTES else b""
        try:
            if magic != _MAGIC or crc32(header[-_CHECKED.size :] + content) != checksum:
                raise ValueError("its header fails its checksum")
            if (values := unpackb(content, use_list=False))[0] > RULES_VERSION:
                raise too_new(where, f"version {values[0]} of the rules")
            if (manifest := Manifest(*values)).cut != cut:
                raise ValueError(f"it is that of event {manifest.cut}")
            start = _HEADER.size + size
            return cls(where, manifest, lambda at, size: read(cut, start + at, size), event_seq)
        except MISFITS as error:
            raise damaged(where, str(error), cut) from None

    @classmethod
    def of(cls, journal: Journal) -> Snapshot | None:
        """The one that a journal starts from now, if it has the event that vouches for it."""
        if not (cut := journal.cut()):
            return None

        def read(cut: int, offset: int, size: int) -> bytes:
            if len(content := journal.read_snapshot(cut, offset, size)) < size:
                raise overtaken(
                    journal, cut, damaged(journal.location, "its snapshot is cut short")
                )
            return content

        try:
            found = cls.parsed(journal.location, cut, read)
            seq = found.event_seq
            record = journal.read(seq, 1) if cut < seq else None
            if not record or decode(record[0], seq).intent != found.manifest.intent():
                raise damaged(found.where, f"event {seq} does not vouch for it", cut)
        except StoreError as error:
            raise overtaken(journal, cut, error) from None
        return found

    def base(self, event_seq: int) -> Base:
        """Its bytes, for a journal in which that event vouches for it."""
        manifest, size = packb(self.manifest), self._offsets[-1]
        checksum = crc32(_CHECKED.pack(event_seq, len(manifest)) + manifest)
        header = _HEADER.pack(_MAGIC, checksum, event_seq, len(manifest)) + manifest
        steps = range(0, size, _COPIED_BYTES)
        chunks = (self._read(at, min(_COPIED_BYTES, size - at)) for at in steps)
        return Base(self.position, chain([header], chunks), event_seq)

    def _chunk(self, at: int) -> list[Any]:
        _, digest, size = self.manifest.chunks[at]
        try:
            content = decompressed(self._read(self._offsets[at], size))
            if sha256(content).digest() != digest:
                raise ValueError("it has another hash")
            (unpacker := Unpacker(use_list=False, max_buffer_size=0)).feed(content)
            return list(unpacker)
        except ValueError as error:
            raise damaged(self.where, f"chunk {at + 1} is unreadable ({error})") from None

    def check(self) -> None:
        for at in range(len(self.manifest.chunks)):
            self._chunk(at)

    def kept(self) -> Iterator[Kept]:
        return chain.from_iterable(map(self._chunk, range(len(self._firsts))))

    def entries(self) -> Iterator[Entry]:
        chunks = range(len(self._firsts), len(self.manifest.chunks))
        return chain.from_iterable(map(self._chunk, chunks))

    def record(self, seq: int) -> bytes:
        """That of an event up to the cut. Raises `receipt_archived` if it has left."""
        if (at := bisect_right(self._firsts, seq) - 1) not in self._cached:
            if len(self._cached) >= _CACHED_CHUNKS:
                del self._cached[next(iter(self._cached))]
            self._cached[at] = dict(self._chunk(at)) if at >= 0 else {}
        if isinstance(found := self._cached[at].get(seq), bytes):
            return found
        problem = f"this key was used before, so nothing is applied; its receipt is event {seq}"
        raise self.refusal(problem, seq=seq, at=None if found is None else moment(found))

    def refusal(self, problem: str, **facts: Any) -> Refused:
        cut, archive = self.position.seq, self.manifest.destination
        message = f"{problem}, and events up to {cut} have gone to the archive at {archive}"
        return Refused("receipt_archived", message, archive=archive, cut=cut, **facts)

    def total(self, name: str) -> Any:
        return self.manifest.totals[snapshot.TOTALS.index(name)]

    def begin(self, state: State) -> None:
        """Give an empty state its totals. `load_chunk` adds the rest, while any is `unloaded`."""
        for name in snapshot.TOTALS:
            setattr(state, name, self.total(name))
        state.seq, state.unloaded = self.position.seq, len(self._offsets) - 1 - len(self._firsts)

    def load_chunk(self, state: State) -> int:
        """Returns how many entries it had."""

        def read(tag: int, values: Any) -> Row:
            row: Row = READERS[ROWS[tag]](values, self.manifest.rules)
            return row

        entries = self._chunk(len(self.manifest.chunks) - state.unloaded)
        try:
            for entry in entries:
                snapshot.restore(state, entry, read)
        except MISFITS as error:
            raise damaged(self.where, f"an entry does not fit the others ({error})") from error
        state.unloaded -= 1
        return len(entries)


def overtaken(journal: Journal, seq: int, error: StoreError) -> StoreError:
    """What looks like damage after event `seq` may only mean that more has been archived since."""
    if error.code == "book_damaged" and journal.cut() > seq:
        return archived_meanwhile(journal.location)
    return error
