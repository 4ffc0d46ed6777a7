"""A state that follows a journal, starting from its newest checkpoint and leaving new ones."""

import logging

from leasebook.journal import Journal, StoreError
from leasebook.journal.base import damaged, origin
from leasebook.lifecycle import RULES_VERSION, Event, State, evolve

from .index import checkpoints
from .index.levels import Overlay, Table
from .index.parts import IndexDamaged
from .records.codec import decode

FLUSH_EVENTS = 4096
_CACHED_EVENTS = 256

# What `evolve` raises for an event that is well-formed but can't follow the ones before it.
MISFITS = (TypeError, ValueError, LookupError, AttributeError)


def misfit(seq: int) -> StoreError:
    return damaged(f"event {seq}", "it does not fit the events before it", seq)


class Fold:
    state: State

    def __init__(self, journal: Journal, flush_events: int = FLUSH_EVENTS) -> None:
        self.journal = journal
        self._flush_events = flush_events
        self._distrusted: set[str] = set()
        self.load()

    def load(self) -> None:
        """Go back to the newest checkpoint that fits the journal, or to the start."""
        journal = self.journal
        checkpoint = self._newest()
        if checkpoint is None:
            journal.seek(origin(journal.book_id))
        self._base = checkpoint.name if checkpoint else None
        self._table = Table(journal.blobs, checkpoint.levels if checkpoint else ())
        self.state = State(self._table, self.event)
        if checkpoint:
            self.state.restore(checkpoint.totals)
        self._start_tail()

    def _newest(self) -> checkpoints.Checkpoint | None:
        self._listed = checkpoints.names(self.journal.blobs)
        for checkpoint in checkpoints.newest_first(self.journal.blobs):
            if checkpoint.name not in self._distrusted and self.journal.seek(checkpoint.position):
                return checkpoint
        return None

    def _start_tail(self) -> None:
        self._base_seq = self.state.seq
        self._tail: list[bytes] = []
        self._tail_bytes = 0
        self._events: dict[int, Event] = {}
        self._flush_at = self._flush_events

    def recover(self) -> None:
        """After `IndexDamaged`: move to a newer checkpoint, or do without the one that failed."""
        self._distrusted.intersection_update(self._listed)
        if self._base:
            self._distrusted.add(self._base)
        self.load()

    def record(self, seq: int) -> bytes:
        if seq > self._base_seq:
            return self._tail[seq - self._base_seq - 1]
        return self.journal.read(seq, 1)[0]

    def event(self, seq: int) -> Event:
        if (event := self._events.get(seq)) is None:
            event = decode(record := self.record(seq), seq)
            if len(record) < 16_384:
                self._remember(event)
        return event

    def _remember(self, event: Event) -> None:
        if len(self._events) >= _CACHED_EVENTS:
            del self._events[next(iter(self._events))]
        self._events[event.seq] = event

    def apply(self, event: Event, record: bytes) -> None:
        self._tail.append(record)
        self._tail_bytes += len(record)
        if event.handoffs:  # the next step of the handoff will want it
            self._remember(event)
        evolve(self.state, event)

    def begin(self) -> None:
        """Catch up, and take the journal's turn."""
        if records := self.journal.preview():
            self._fold(records)
        while True:
            records, ready = self.journal.begin()
            if records:
                self._fold(records)
            if ready:
                return
            self.maintain()

    def _fold(self, records: list[bytes]) -> None:
        state = self.state
        self._tail += records
        self._tail_bytes += sum(map(len, records))
        seq = state.seq
        try:
            for seq, record in enumerate(records, state.seq + 1):
                evolve(state, decode(record, seq))
        except MISFITS as error:
            raise misfit(seq) from error

    def stage(self) -> None:
        """Keep the changes that follow apart, until `settle` says whether they happened."""
        self._staged = self.state.totals(), len(self._tail), self._tail_bytes
        self.state.rows = Overlay(self._table)

    def settle(self, committed: bool) -> None:
        if committed:
            self._table.update(self.state.rows)
        else:
            totals, length, self._tail_bytes = self._staged
            self.state.restore(totals)
            del self._tail[length:]
            self._events.clear()
        self.state.rows = self._table

    def maintain(self, closing: bool = False) -> None:
        """Leave a checkpoint if one is due. Everything folded must be durable, and no lock held."""
        # Large records and many changed rows count as more events.
        weight = len(self._tail) + (self._tail_bytes >> 11) + (len(self._table) >> 4)
        if weight < (max(self._flush_events // 32, 1) if closing else self._flush_at):
            return
        # Another process may be at it, or the disk full. The journal alone is enough meanwhile.
        self._flush_at = weight + max(self._flush_events // 32, 1)
        try:
            with self.journal.blobs.writing() as ours:
                if not self._adopt() and ours:
                    self._flush()
        except IndexDamaged:
            self.recover()
        except StoreError as error:
            if error.code != "store_unavailable":
                raise
            logging.getLogger("leasebook").info("no checkpoint was written: %s", error)

    def _adopt(self) -> bool:
        """Start again from the blobs if someone else has changed it."""
        if checkpoints.names(self.journal.blobs) == self._listed:
            return False
        self.load()
        return True

    def _flush(self) -> None:
        journal = self.journal
        levels = self._table.written(self.state.seq, self._flush_events * 4)
        totals, alone = self.state.totals(), self.state.rules == RULES_VERSION
        self._base = checkpoints.publish(journal.blobs, journal.head, totals, levels, alone)
        self._distrusted.discard(self._base)
        self._listed = checkpoints.names(journal.blobs)
        self._table.flushed(levels)
        self._start_tail()
