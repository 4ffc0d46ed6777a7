"""A journal in this process's memory, for tests of programs that use a book."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext

from .addresses import MEMORY
from .base import (
    FORMAT_VERSION,
    Blobs,
    Closed,
    Journal,
    Piece,
    Position,
    Salvage,
    Store,
    origin,
    unavailable,
)


class MemoryStore(Store):
    location = MEMORY

    def __init__(self, book_id: bytes) -> None:
        super().__init__()
        self.book_id, self.blobs = book_id, _Blobs()
        # By the seq of its first event: a commit's records, and the position after them.
        self.commits: dict[int, tuple[list[bytes], Position]] = {}
        self._pid = os.getpid()

    def open(self, *, readonly: bool = False) -> Journal:
        if os.getpid() != self._pid:
            raise Closed(MEMORY, "a book in memory can't be shared with a forked process")
        return _MemoryJournal(self)

    def create(self, book_id: bytes, batches: Iterable[list[bytes]] = ()) -> bool:
        return False

    def replace(self, book_id: bytes, batches: Iterable[list[bytes]]) -> str:
        raise unavailable(self.location, "a book in memory has nowhere to be kept aside")

    def salvage(self) -> Salvage:
        pieces = (Piece(seq, records, end.hash) for seq, (records, end) in self.commits.items())
        return Salvage(self.book_id, 0, pieces)


class _MemoryJournal(Journal):
    format = FORMAT_VERSION

    def __init__(self, store: MemoryStore) -> None:
        self.location, self.book_id, self.blobs = MEMORY, store.book_id, store.blobs
        self.head, self._commits = origin(store.book_id), store.commits

    def _start_of(self, seq: int) -> int:
        return next((first for first in range(seq, 0, -1) if first in self._commits), 0)

    def seek(self, position: Position) -> bool:
        first = self._start_of(position.seq)
        if found := position == (self._commits[first][1] if first else origin(self.book_id)):
            self.head = position
        return found

    def begin(self) -> tuple[list[bytes], bool]:
        return [record for records in self.scan() for record in records], True

    def append(self, records: list[bytes]) -> bool:
        if records:
            commit = records, self.head.after(records)
            # Only a signal handler can have come between, and one step settles who was first.
            if self._commits.setdefault(self.head.seq + 1, commit) is not commit:
                raise unavailable(MEMORY, "another commit came first")
            self.head = commit[1]
        return True

    def abort(self) -> None:
        """A turn takes no lock."""

    def read(self, first: int, count: int) -> list[bytes]:
        start = self._start_of(first)
        return self._commits[start][0][first - start :][:count]

    def scan(self) -> Iterator[list[bytes]]:
        while commit := self._commits.get(self.head.seq + 1):
            self.head, self.confirmed = commit[1], commit[1].seq
            yield commit[0]

    def latest(self) -> int:
        return next(reversed(self._commits.values()), ((), self.head))[1].seq

    def close(self) -> None:
        """There is nothing to close."""


class _Blobs(Blobs):
    def __init__(self) -> None:
        self._blobs: dict[str, bytes] = {}

    def names(self) -> list[str]:
        return list(self._blobs)

    def read(self, name: str, offset: int, size: int) -> bytes:
        return self._blobs.get(name, b"")[offset : offset + size]

    def writing(self) -> AbstractContextManager[bool]:
        return nullcontext(True)

    def put(self, name: str, content: bytes) -> None:
        self._blobs[name] = content

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._blobs.pop(name, None)
