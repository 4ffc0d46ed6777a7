"""The bytes of the file store. docs/format.md describes them for other readers."""

from hashlib import sha256
from struct import Struct
from typing import NamedTuple
from zlib import crc32

from msgpack import unpackb

from leasebook.journal.base import FORMAT_VERSION, Position, damaged, too_new, unpacked_body

# Neither byte occurs in UTF-8, so no text can pass for the start of a frame.
FRAME_MAGIC = b"\xc1\xff"
# magic, checksum of the rest | body length, first seq, earlier events not yet durable, chain
_FRAME = Struct("<2sIIQI8s")
_FRAME_CHECKED = Struct("<IQI8s")
FRAME_HEADER_BYTES = _FRAME.size
MAX_BODY_BYTES = 1 << 28

_SEGMENT = Struct("<8sI16sQ32sI")  # magic, format, book id, last seq before, its hash, capacity
_SEGMENT_MAGIC = b"LEASEBK\n"
SEGMENT_HEADER_BYTES = _SEGMENT.size + 4

_MARK = Struct("<16sQ32s")  # book id, seq, hash
SLOT_BYTES = _MARK.size + 4
# Two slots, written in turn, so that a write which is cut short spoils only the older one.
MARK_BYTES = 2 * SLOT_BYTES
# Windows locks a file's first byte, and lets nobody else read it.
MARK_OFFSET, FENCE_OFFSET = 8, 1
FENCE = b"fenced"
_SOUND = crc32(bytes(4))  # the checksum of anything that ends with its own checksum


class SegmentHeader(NamedTuple):
    book_id: bytes
    before: Position
    capacity: int
    format: int = FORMAT_VERSION


class Frame(NamedTuple):
    offset: int
    end: int
    first: int
    last: int
    durable: int  # the last event that its writer knew to be durable
    chain: bytes
    records: list[bytes]


def _summed(content: bytes) -> bytes:
    return content + crc32(content).to_bytes(4, "little")


def segment_header(header: SegmentHeader) -> bytes:
    fields = (header.book_id, *header.before, header.capacity)
    return _summed(_SEGMENT.pack(_SEGMENT_MAGIC, header.format, *fields))


def parse_segment_header(content: bytes, where: str) -> SegmentHeader:
    if len(content) != SEGMENT_HEADER_BYTES or _summed(content[:-4]) != content:
        raise damaged(where, "its header fails its checksum")
    magic, version, book_id, seq, link, capacity = _SEGMENT.unpack_from(content)
    if magic != _SEGMENT_MAGIC or version < 1 or capacity <= SEGMENT_HEADER_BYTES:
        raise damaged(where, "its header is not that of a segment")
    if version > FORMAT_VERSION:
        raise too_new(where, f"format {version}")
    return SegmentHeader(book_id, Position(seq, link), capacity, version)


def mark_slot(book_id: bytes, position: Position) -> bytes:
    return _summed(_MARK.pack(book_id, *position))


def parse_mark(content: bytes) -> tuple[Position, bytes, int] | None:
    """The position and book id of the higher slot that is sound, and where the other begins."""
    second_is_higher = content[83:75:-1] > content[23:15:-1]  # their seqs, high byte first
    for start in (SLOT_BYTES, 0) if second_is_higher else (0, SLOT_BYTES):
        if len(slot := content[start : start + SLOT_BYTES]) == SLOT_BYTES and crc32(slot) == _SOUND:
            book_id, seq, link = _MARK.unpack_from(slot)
            return tuple.__new__(Position, (seq, link)), book_id, SLOT_BYTES - start
    return None


def frame(body: bytes, first: int, durable: int, link: bytes, offset: int) -> bytes:
    """The checksum starts from the frame's offset, so a frame is valid in one place only."""
    checked = _FRAME_CHECKED.pack(len(body), first, first - 1 - durable, link) + body
    return FRAME_MAGIC + crc32(checked, offset).to_bytes(4, "little") + checked


def claimed_size(content: bytes, at: int = 0) -> int:
    """The size of the frame that seems to start at `at`, or 0. Nothing is checked yet."""
    if len(content) - at < FRAME_HEADER_BYTES:
        return 0
    magic, _, length, *_ = _FRAME.unpack_from(content, at)
    return FRAME_HEADER_BYTES + length if magic == FRAME_MAGIC and length <= MAX_BODY_BYTES else 0


def parse_frame(content: bytes, offset: int) -> Frame | None:
    """The frame that is exactly `content`, if it was written at `offset`."""
    _, checksum, length, first, lag, chain = _FRAME.unpack_from(content)
    if len(content) != FRAME_HEADER_BYTES + length or crc32(content[6:], offset) != checksum:
        return None
    if not (records := unpacked_body(content[FRAME_HEADER_BYTES:])):
        return None
    last, durable = first + len(records) - 1, first - 1 - lag
    return Frame(offset, offset + len(content), first, last, durable, chain, records)


def follow(
    content: bytes, offset: int, head: Position, until: int, capacity: int
) -> tuple[list[bytes], Position, int]:
    """Read the frames in `content` that continue the chain, up to the one that reaches `until`.

    Returns their records, the new head and the number of bytes that they take.
    """
    seq, link = head
    found: list[bytes] = []
    at, size = 0, len(content)
    unpack = _FRAME.unpack_from
    while seq < until and at + FRAME_HEADER_BYTES <= size and offset + at < capacity:
        magic, checksum, length, first, _, chain = unpack(content, at)
        end = at + FRAME_HEADER_BYTES + length
        if magic != FRAME_MAGIC or first != seq + 1 or end > size:
            break
        if crc32(content[at + 6 : end], offset + at) != checksum:
            break
        next_link = link
        try:
            records = unpackb(content[at + FRAME_HEADER_BYTES : end])
            for record in records:
                next_link = sha256(next_link + record).digest()
        except ValueError, TypeError:
            break
        if type(records) is not list or not records or next_link[:8] != chain:
            break
        found += records
        seq, link, at = seq + len(records), next_link, end
    return found, tuple.__new__(Position, (seq, link)), at
