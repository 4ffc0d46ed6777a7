"""A fold that stands apart from the book: it reads records and spills to a temporary directory."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

from leasebook.journal import Journal, locate
from leasebook.journal.addresses import Location
from leasebook.journal.base import unavailable
from leasebook.journal.files.blobs import ScratchBlobs
from leasebook.lifecycle import Event, State, evolve
from leasebook.replay.fold import MISFITS, misfit
from leasebook.replay.index.levels import Table, blob_names
from leasebook.replay.records.codec import decode

# Called with the events read so far, and the number that the book is known to have.
Progress = Callable[[int, int], object]

_SPILL_ROWS = 8192
EVENT_ROWS = "E"


def reading(location: Location) -> closing[Journal]:
    return closing(locate(location).open(readonly=True))


def batches(journal: Journal, progress: Progress | None) -> Iterator[tuple[int, list[bytes]]]:
    """Records in batches, each with the seq of its first."""
    for records in journal.scan():
        yield journal.head.seq - len(records) + 1, records
        if progress:
            progress(journal.head.seq, max(journal.head.seq, journal.confirmed))


class OfflineFold:
    def __init__(self, blobs: ScratchBlobs, kept: IO[bytes], remembers: bool) -> None:
        self._blobs, self._kept = blobs, kept
        self.table = Table(blobs)
        self.state = State(self.table, self._event, remembers)

    def _event(self, seq: int) -> Event:
        offset, size = self.table[f"{EVENT_ROWS}{seq}"] or (0, 0)
        self._kept.seek(offset)
        return decode(self._kept.read(size), seq)

    def apply(self, event: Event, record: bytes) -> None:
        if event.handoffs:  # the only events that are read again
            self.table[f"{EVENT_ROWS}{event.seq}"] = self._kept.seek(0, os.SEEK_END), len(record)
            self._kept.write(record)
        try:
            evolve(self.state, event)
        except MISFITS as error:
            raise misfit(event.seq) from error

    def spill(self) -> None:
        """Call between batches, to keep memory bounded."""
        if len(self.table) < _SPILL_ROWS:
            return
        try:
            levels = self.table.written(self.state.seq, 3 * _SPILL_ROWS)
        except OSError as error:
            raise unavailable("the temporary directory", error) from error
        self._blobs.remove(set(self._blobs.names()) - blob_names(levels))
        self.table.flushed(levels)


@contextmanager
def folding(remembers: bool = False) -> Iterator[OfflineFold]:
    with (
        TemporaryDirectory(prefix="leasebook-") as directory,
        closing(ScratchBlobs(directory)) as blobs,
        TemporaryFile() as kept,
    ):
        yield OfflineFold(blobs, kept, remembers)
