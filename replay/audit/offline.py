"""A fold that stands apart from the book: it reads records and spills to a temporary directory."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

from leasebook.journal import Journal, locate
from leasebook.journal.addresses import Location
from leasebook.journal.base import unavailable
from leasebook.journal.files.blobs import ScratchBlobs
from leasebook.lifecycle import Event, State, evolve
from leasebook.lifecycle.state.handoffs import HandoffRow
from leasebook.lifecycle.state.tables import Table
from leasebook.replay.fold import MISFITS, misfit
from leasebook.replay.index.levels import DiskTables, blob_names
from leasebook.replay.records.codec import decode

# Called with the events read so far, and the number that the book is known to have.
Progress = Callable[[int, int], object]

_SPILL_ROWS = 8192
# By seq, where in a temporary file an event is that will be read again.
_KEPT: Table[tuple[int, int]] = Table("kept")


def reading(location: Location) -> closing[Journal]:
    return closing(locate(location).open(readonly=True))


def batches(journal: Journal, progress: Progress | None) -> Iterator[tuple[int, list[bytes]]]:
    """Records in batches, each with the seq of its first."""
    for records in journal.scan():
        yield journal.head.seq - len(records) + 1, records
        if progress:
            progress(journal.head.seq, max(journal.head.seq, journal.confirmed))


class OfflineFold:
    def __init__(self, blobs: ScratchBlobs, kept: IO[bytes], indexed: bool) -> None:
        self._blobs, self._kept = blobs, kept
        self._tables = DiskTables(blobs)
        self.state = State(self._tables.source, self._event, indexed)

    def _event(self, seq: int) -> Event:
        offset, size = self.state[_KEPT][str(seq)] or (0, 0)
        self._kept.seek(offset)
        return decode(self._kept.read(size), seq)

    def follow(self, records: list[bytes]) -> Iterator[Event]:
        """The events of the next records. Each is applied after the caller has looked at it."""
        state = self.state
        for seq, record in enumerate(records, state.seq + 1):
            event = decode(record, seq, state)
            yield event
            if event.rows and type(event.rows[-1]) is HandoffRow:  # no others are read again
                state[_KEPT][str(seq)] = self._kept.seek(0, os.SEEK_END), len(record)
                self._kept.write(record)
            try:
                evolve(state, event)
            except MISFITS as error:
                raise misfit(seq) from error
        self._spill()

    def rows(self) -> Iterator[tuple[str, Any]]:
        """What an index of this state would hold."""
        return (row for row in self._tables.rows(self.state) if not row[0].startswith(_KEPT.prefix))

    def _spill(self) -> None:
        """Keeps memory bounded."""
        if sum(map(len, self.state.values())) < _SPILL_ROWS:
            return
        try:
            levels = self._tables.written(self.state, 3 * _SPILL_ROWS)
        except OSError as error:
            raise unavailable("the temporary directory", error) from error
        self._blobs.remove(set(self._blobs.names()) - blob_names(levels))
        self._tables.flushed(self.state, levels)


@contextmanager
def folding(indexed: bool = False) -> Iterator[OfflineFold]:
    with (
        TemporaryDirectory(prefix="leasebook-") as directory,
        closing(ScratchBlobs(directory)) as blobs,
        TemporaryFile() as kept,
    ):
        yield OfflineFold(blobs, kept, indexed)
