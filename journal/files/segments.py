"""Reading the file store: its segments, and the verdict on what follows the last event.

A frame goes into a segment if it starts before that segment's capacity, so a reader knows from the
offset alone when to go on to the next file, which is named for its first event. After an error,
the files are closed with the handle's `Disk`.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from leasebook.journal.base import Position, Stale, StoreError, archived_meanwhile, damaged, origin
from leasebook.journal.local.disk import Disk

from . import frames
from .frames import FRAME_HEADER_BYTES, SEGMENT_HEADER_BYTES, Frame

_is_segment = re.compile(r"[0-9]{20}\.seg").fullmatch
_is_snapshot = re.compile(r"[0-9]{20}\.snapshot").fullmatch
NO_LIMIT = 1 << 64
_CHUNK_BYTES = 1 << 18
_BLANK = bytes(FRAME_HEADER_BYTES)
_ZEROS = bytes(1 << 17)
_SEARCH_BYTES = 1 << 11
_COMPARED_BYTES = 128
_NEAR_BYTES = 1 << 12


def segment_name(first: int) -> str:
    return f"{first:020}.seg"


def segment_names(names: list[str]) -> list[str]:
    """The segments among a directory's names, in order."""
    return sorted(filter(_is_segment, names))


def snapshot_name(cut: int) -> str:
    return f"{cut:020}.snapshot"


def snapshot_names(names: list[str]) -> list[str]:
    return sorted(filter(_is_snapshot, names))


def cut_of(names: list[str]) -> int:
    """The last event for which a snapshot among a directory's names stands, or 0."""
    return int(max(filter(_is_snapshot, names), default="0")[:20])


def after_cut(segments: list[str], cut: int) -> list[str]:
    """Those of the segments that may have a later event."""
    return segments[max(bisect_right(segments, segment_name(cut + 1)) - 1, 0) :]


def first_event(name: str) -> int:
    return int(name[:20])


def before_last(names: list[str]) -> int:
    """The event before the last of these segments, which was durable when that was made."""
    return first_event(names[-1]) - 1 if names else 0


def judge_tail(head: int, vouched: int, debris: bool) -> str:
    """What it means that no frame follows event `head`.

    `vouched` is the last event that the mark, a later frame or a later segment says was durable.
    """
    if vouched > head:
        return "damaged"  # it may have been acknowledged, so it must never be cut off
    return "torn" if debris else "clean"


def sound_frames(
    content: bytes, offset: int, frame_at: Callable[[int], Frame | None]
) -> Iterator[Frame]:
    """The frames that start anywhere in `content`, which was read at `offset`."""
    at = content.find(frames.FRAME_MAGIC)
    while at >= 0:
        if frame := frame_at(offset + at):
            yield frame
        at = content.find(frames.FRAME_MAGIC, frame.end - offset if frame else at + 1)


class Tail(NamedTuple):
    verdict: str
    vouched: int
    debris: bytes
    last: int  # the last event that any frame holds, or else the head


class Segment:
    """One open segment file."""

    def __init__(self, disk: Disk, directory: str, first: int, writable: bool) -> None:
        self.disk = disk
        # Whether what happened to this file before it was opened has been made good.
        self.taken_over = False
        self.path = os.path.join(directory, segment_name(first))
        self.fd = disk.open(self.path, writable)
        header = frames.parse_segment_header(disk.read(self.fd, SEGMENT_HEADER_BYTES, 0), self.path)
        self.book_id, self.before, self.capacity, self.format = header
        if self.before.seq != first - 1:
            raise damaged(self.path, f"it starts at event {self.before.seq + 1}", first)

    def close(self) -> None:
        self.disk.close(self.fd)

    def frame_at(self, offset: int) -> Frame | None:
        content = self.disk.read(self.fd, 512, offset)
        if not (size := frames.claimed_size(content)):
            return None
        content = content[:size] if size <= 512 else self.disk.read(self.fd, size, offset)
        return frames.parse_frame(content, offset)

    def find(self, seq: int) -> Frame | None:
        """The frame that holds event `seq`, by bisection: frames can be recognised anywhere."""
        low, high = SEGMENT_HEADER_BYTES, self.capacity
        while high - low > _SEARCH_BYTES:
            middle = (low + high) // 2
            window = self.disk.read(self.fd, _SEARCH_BYTES, middle)
            probe = next(sound_frames(window, middle, self.frame_at), None)
            if probe and probe.first <= seq:
                low = probe.offset
            else:
                high = middle
        while frame := self.frame_at(low):
            if seq <= frame.last:
                return frame if frame.first <= seq else None
            low = frame.end
        return None

    def frame_of(self, seq: int) -> Frame:
        if frame := self.find(seq):
            return frame
        raise damaged(self.path, f"event {seq} is missing or unreadable", seq)

    def debris(self, offset: int) -> bytes:
        """Whatever is not zero from `offset` on."""
        at = end = offset
        while piece := self.disk.read(self.fd, len(_ZEROS), at):
            at += len(piece)
            if not _ZEROS.startswith(piece):
                end = at
        content = self.disk.read(self.fd, end - offset, offset) if end > offset else b""
        return content.rstrip(b"\0")


class Reader:
    """A cursor over the segments of one book."""

    def __init__(self, disk: Disk, directory: str, book_id: bytes, writable: bool) -> None:
        self.disk, self.directory, self.book_id, self.writable = disk, directory, book_id, writable
        self.head, self.offset = origin(book_id), SEGMENT_HEADER_BYTES
        self._last_bytes = b""
        self._last_read: Frame | None = None
        self._list()
        self.segment = self._open(self._first_before(0), writable)
        if self._cut:  # the snapshot vouches for the hash, once it is sought
            self.head = self.segment.before
        elif self.segment.before != self.head:
            raise damaged(self.segment.path, "it does not start the chain", 1)

    def _list(self, names: list[str] | None = None) -> None:
        names = self.disk.names(self.directory) if names is None else names
        self._cut = cut_of(names)
        self._names = after_cut(segment_names(names), self._cut)

    def _open(self, first: int, writable: bool) -> Segment:
        segment = None
        with suppress(FileNotFoundError):
            segment = Segment(self.disk, self.directory, first, writable)
        # An archiving leaves only the header of the first.
        if not segment or (first == 1 and not self.disk.read(segment.fd, 1, SEGMENT_HEADER_BYTES)):
            if cut_of(self.disk.names(self.directory)) > self._cut:
                raise archived_meanwhile(self.directory)
            path = os.path.join(self.directory, segment_name(first))
            raise damaged(path, f"this segment is {'empty' if segment else 'missing'}", first)
        if segment.book_id != self.book_id:
            raise damaged(segment.path, "it belongs to another book than the mark", first)
        return segment

    def _first_before(self, seq: int) -> int:
        at = bisect_right(self._names, segment_name(seq))
        found = first_event(self._names[max(at - 1, 0)]) if self._names else 1
        return found if at else min(found, self._cut + 1)

    def _move(self, segment: Segment, offset: int, head: Position) -> None:
        left, self.segment, self.offset, self.head = self.segment, segment, offset, head
        self._last_bytes = b""
        left.close()

    @property
    def full(self) -> bool:
        return self.offset >= self.segment.capacity

    def seek(self, position: Position) -> bool:
        if position == self.head:
            return position.seq >= self._cut
        self._list()
        if position.seq < self._cut:
            return False
        segment = self._open(self._first_before(position.seq), self.writable)
        if position == segment.before:
            self._move(segment, SEGMENT_HEADER_BYTES, position)
        elif (
            (frame := segment.find(position.seq))
            and frame.last == position.seq
            and frame.chain == position[1][:8]
        ):
            self._move(segment, frame.end, position)
        else:
            segment.close()
        return self.segment is segment

    def before_last_segment(self) -> int:
        """As of the last listing."""
        return before_last(self._names)

    def has_later_segment(self) -> bool:
        return before_last(segment_names(self.disk.names(self.directory))) > self.segment.before.seq

    def has_next(self) -> bool:
        """Whether a segment follows this one, which is full."""
        if (name := segment_name(self.head.seq + 1)) not in self._names:
            self._list()
        return name in self._names

    def reopen_if_copied(self) -> None:
        """Go over to the copy of this segment that was made to pass a stopped writer."""
        path, head = self.segment.path, self.head
        if self.disk.is_at(self.segment.fd, path) or not self.disk.exists(path):
            return
        segment = self._open(self.segment.before.seq + 1, self.writable)
        self._move(segment, SEGMENT_HEADER_BYTES, segment.before)
        if not self.seek(head):
            raise Stale(path, "an unconfirmed commit was dropped while it was being read")

    def enter_next(self) -> bool:
        """Go on from a full segment to the next, if it exists."""
        if not self.has_next():
            return False
        segment = self._open(first := self.head.seq + 1, self.writable)
        if segment.before != self.head:
            raise damaged(segment.path, "it does not continue the segment before it", first)
        self._move(segment, SEGMENT_HEADER_BYTES, self.head)
        return True

    def advance(
        self, mark: Position, size: int = _CHUNK_BYTES, limit: int = NO_LIMIT
    ) -> tuple[list[bytes], bytes]:
        """Some more records of this segment, and their frames. Stops at the mark, to check it."""
        segment = self.segment
        content = self.disk.read(segment.fd, size, self.offset)
        if (claimed := frames.claimed_size(content)) > size == len(content):
            content = self.disk.read(segment.fd, claimed, self.offset)
        before_mark = self.head.seq < mark.seq
        until = mark.seq if before_mark else limit
        records, head, used = frames.follow(
            content, self.offset, self.head, until, segment.capacity
        )
        if before_mark and head.seq >= until and head != mark:
            raise damaged(segment.path, f"event {until} is not the one that the mark names", until)
        self.head, self.offset = head, self.offset + used
        if used:
            self._last_bytes = content[:used]
        return records, content[:used]

    def to_end(
        self, mark: Position, unconfirmed: bool, expected: bool = True
    ) -> tuple[list[bytes], bool]:
        """The next few records, with one read, and whether they are known to be the last.

        `unconfirmed` is whether what was last read may have gone since. Unless some are `expected`,
        it only looks for the end.
        """
        seen = self._last_bytes if unconfirmed else self._last_bytes[-_COMPARED_BYTES:]
        segment, start = self.segment, len(seen)
        size = start + (_NEAR_BYTES if expected else len(_BLANK))
        content = self.disk.read(segment.fd, size, self.offset - start)
        if not content.startswith(seen):
            return [], False
        records: list[bytes] = []
        if not content.startswith(_BLANK, start):
            content = content[start:]
            records, self.head, start = frames.follow(
                content, self.offset, self.head, NO_LIMIT, segment.capacity
            )
            if records:
                self.offset, self._last_bytes = self.offset + start, content[:start]
        at_end = self.offset < segment.capacity and content.startswith(_BLANK, start)
        return records, at_end and (mark == self.head or mark.seq < self.head.seq)

    def passed(self, frame: bytes, head: Position) -> None:
        """Step over a frame that this handle has written."""
        self.offset, self.head, self._last_bytes = self.offset + len(frame), head, frame

    def still_there(self) -> bool:
        """Whether the bytes that were last read or written are still the segment's."""
        seen, fd = self._last_bytes, self.segment.fd
        return not seen or self.disk.read(fd, len(seen), self.offset - len(seen)) == seen

    def furthest(self) -> Position:
        """How far the chain goes on from here, without moving."""
        content = self.disk.read(self.segment.fd, _NEAR_BYTES, self.offset)
        return frames.follow(content, self.offset, self.head, NO_LIMIT, self.segment.capacity)[1]

    def at_end(self) -> bool:
        """Whether the next frame belongs here, right after the one that was last seen."""
        expected = self._last_bytes[-_COMPARED_BYTES:] + _BLANK
        segment, start = self.segment, self.offset + len(_BLANK) - len(expected)
        return (
            self.offset < segment.capacity
            and self.disk.read(segment.fd, len(expected), start) == expected
        )

    def lacks_segments(self, names: list[str]) -> bool:
        """Whether `names`, the directory's, lack a file that was once there and is not archived."""
        if (cut := cut_of(names)) < self._cut or not {*names} >= {*after_cut(self._names, cut)}:
            return True
        self._list(names)
        return False

    def tail(self, mark: Position) -> Tail:
        debris = self.segment.debris(self.offset)
        found = list(sound_frames(debris, self.offset, self.segment.frame_at))
        vouched = max(mark.seq, self.before_last_segment(), *(frame.durable for frame in found))
        verdict = judge_tail(self.head.seq, vouched, bool(debris))
        return Tail(verdict, vouched, debris, found[-1].last if found else self.head.seq)

    def damage(self, vouched: int) -> StoreError:
        first = self.head.seq + 1
        problem = f"event {first} is missing or unreadable at byte {self.offset}"
        if self.full:
            problem = f"the next segment, {segment_name(first)}, is missing"
        return damaged(self.segment.path, f"{problem}, but events to {vouched} were durable", first)

    def _having(self, seq: int) -> closing[Segment]:
        if seq > self.head.seq:  # it may be in one that is newer than the listing
            self._list()
        return closing(self._open(self._first_before(seq), writable=False))

    def commit_before(self, seq: int) -> int:
        with self._having(seq + 1) as segment:
            return segment.frame_of(seq + 1).first - 1

    def read(self, first: int, count: int) -> list[bytes]:
        if first <= self._cut:  # it may still be in the first segment, but no longer counts
            raise damaged(self.directory, f"event {first} has been archived", first)
        # Events that are wanted one after another were often committed together.
        if (frame := self._last_read) and frame.first <= first <= frame.last:
            return frame.records[first - frame.first :][:count]
        with self._having(first) as segment:
            self._last_read = frame = segment.frame_of(first)
            start, records = frame.offset, frame.records[first - frame.first :]
            while len(records) < count and frame.end - start < _CHUNK_BYTES:
                frame = segment.frame_at(frame.end)
                if frame is None or frame.first != first + len(records):
                    break
                records += frame.records
            return records[:count]
