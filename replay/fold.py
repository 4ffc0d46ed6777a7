"""A state that follows a journal, starting from its newest checkpoint and leaving new ones.

A turn with one subject, a task or a handoff, can skip the records that don't name it. The state is
then *partial*: a draft that is true of that subject alone, until `complete` folds the rest.
"""

import logging
from functools import partial
from typing import Any, NamedTuple

from leasebook.journal import Journal, Position, StoreError
from leasebook.journal.base import Stale, archived_meanwhile, damaged, origin
from leasebook.lifecycle import RULES_VERSION, Event, State, evolve
from leasebook.lifecycle.state.handoffs import HandoffRow
from leasebook.lifecycle.state.leases import LEASES, RENEWALS, LeaseRow
lazy from leasebook.lifecycle.state.snapshot import is_needless

from .index import checkpoints
from .index.levels import DiskTables, Levels
from .index.parts import IndexDamaged, Reader
from .records.codec import MISFITS, TIME_BYTES, decode, is_ordinary, spelling
lazy from .snapshots import Snapshot, overtaken

FLUSH_EVENTS = 4096
_CACHED_EVENTS = 256
_UNLOADED = State.TOTALS.index("unloaded")

Savepoint = tuple[State, int, int]


def misfit(seq: int) -> StoreError:
    return damaged(f"event {seq}", "it does not fit the events before it", seq)


class Seed(NamedTuple):
    """All that it takes to follow some leases from one position on, without any index."""

    position: Position
    totals: tuple[Any, ...]
    leases: dict[str, LeaseRow | None]


class Fold:
    """From a `seed`, it knows only those leases and what happens after, and leaves nothing."""

    state: State
    _snapshot: Snapshot | None = None  # as of the last look

    def __init__(
        self, journal: Journal, flush_events: int = FLUSH_EVENTS, seed: Seed | None = None
    ) -> None:
        self.journal, self._flush_events, self._seed = journal, flush_events, seed
        self._distrusted: set[str] = set()
        self._reader = Reader(journal.blobs)  # most parts outlast a checkpoint
        self.load()

    def load(self) -> None:
        """Go back to the newest checkpoint that fits the journal, or to where that starts."""
        journal, seed = self.journal, self._seed
        checkpoint = None if seed else self._newest()
        snapshot = None if seed or checkpoint else self.snapshot()
        start = seed or snapshot
        if not checkpoint and not journal.seek(
            start.position if start else origin(journal.book_id)
        ):
            lost = damaged(journal.location, "it no longer has the history that this handle saw")
            raise self.explained(lost, start.position.seq if start else 0)
        self._start_from(checkpoint)
        if snapshot:
            snapshot.begin(self.state)
            self._start_tail()
        if seed:
            self.state.restore(seed.totals)
            self.state[LEASES].update(seed.leases)
            self._start_tail()

    def snapshot(self) -> Snapshot | None:
        """The one that the journal starts from now."""
        if (cut := self.journal.cut()) != (self._snapshot.position.seq if self._snapshot else 0):
            self._snapshot = Snapshot.of(self.journal) if cut else None
        return self._snapshot

    def explained(self, error: StoreError, seq: int | None = None) -> StoreError:
        """`Stale` in place of an error that comes only of having fallen behind an archiving."""
        if error.code != "book_damaged":
            return error
        return overtaken(self.journal, self.journal.head.seq if seq is None else seq, error)

    def load_chunk(self) -> None:
        """One step from the snapshot to a state. Checkpoints on the way let others take over."""
        if not (snapshot := self.snapshot()) or snapshot.position.seq != self.state.seq:
            raise archived_meanwhile(self.journal.location)
        self._tail_bytes += snapshot.load_chunk(self.state) << 9  # four weigh as much as an event

    def _start_from(self, checkpoint: checkpoints.Checkpoint | None) -> None:
        self._base = checkpoint.name if checkpoint else None
        levels = checkpoint.levels if checkpoint else ()
        self._tables = DiskTables(self.journal.blobs, levels, self._reader)
        self.state = State(self._tables.source, self.event)
        if checkpoint:
            self.state.restore(checkpoint.totals)
        self._start_tail()

    def _newest(self) -> checkpoints.Checkpoint | None:
        self._listed = checkpoints.names(self.journal.blobs)
        for checkpoint in checkpoints.newest_first(self.journal.blobs, self._listed):
            if checkpoint.totals[_UNLOADED] and checkpoint.position.seq != self.journal.cut():
                continue
            if checkpoint.name not in self._distrusted and self.journal.seek(checkpoint.position):
                return checkpoint
        return None

    def _start_tail(self) -> None:
        self._base_seq = self.state.seq
        self._tail: list[bytes] = []
        self._tail_bytes = 0
        self._events: dict[int, Event] = {}
        self._flush_at, self._weigh_at = self._flush_events, 0
        self._skip_nothing()

    def _skip_nothing(self) -> None:
        self.partial = False
        self._skipped = bytearray()
        self._searched: dict[str, int] = {}  # by subject, how much of that lacks its name

    def recover(self) -> None:
        """After `IndexDamaged`: move to a newer checkpoint, or do without the one that failed."""
        self._distrusted.intersection_update(self._listed)
        if self._base:
            self._distrusted.add(self._base)
        self.load()

    def record(self, seq: int) -> bytes:
        """Raises `receipt_archived`."""
        if seq > self._base_seq:
            return self._tail[seq - self._base_seq - 1]
        known = self._snapshot
        try:
            if known and seq <= known.position.seq:
                return known.record(seq)
            return self.journal.read(seq, 1)[0]
        except StoreError as error:
            gone = error.code == "book_damaged" or isinstance(error, Stale)
            if not gone or self.snapshot() is known:
                raise
        return self.record(seq)

    def records(self, first: int, count: int) -> list[bytes]:
        """Some that are in the journal. Raises `receipt_archived` if the first no longer is."""
        try:
            return self.journal.read(first, count)
        except StoreError as error:
            snapshot = self.snapshot() if error.code == "book_damaged" else None
            if not snapshot or first > snapshot.position.seq:
                raise
            raise snapshot.refusal(f"event {first} is next") from None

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
        """Place and fold an event that has just been decided."""
        for row in event.rows:
            row.place(event.seq, event.now_us, event.skew_us)
            if type(row) is HandoffRow:  # its next step will want this event
                self._remember(event)
            elif self.partial and type(row) is LeaseRow and row.fence < 0:
                self.complete()  # a fence follows from all the grants before it
        self._tail.append(record)
        self._tail_bytes += len(record)
        evolve(self.state, event)

    def begin(self, subject: str | None = None) -> bool:
        """Catch up, by a bounded step. True once that is complete and the journal's turn ours.

        With a `subject`, the state may be left partial.
        """
        if self.state.unloaded:
            self.load_chunk()
            return False
        if (records := self.journal.preview()) or self.partial:
            self.take(records, subject)
        records, ready = self.journal.begin(subject is not None)
        if records:
            self.take(records, subject)
        return ready

    def take(self, records: list[bytes], subject: str | None) -> None:
        """Take in the next records, and fold only if a skipped one may concern `subject`."""
        if subject is None:
            return self.extend(records)
        self._skipped += b"".join(records)
        named = self._skipped.find(spelling(subject), self._searched.get(subject, 0)) >= 0
        if named or not all(map(is_ordinary, records)):
            return self.extend(records)
        if records:
            if not self.partial:
                self.partial, self._whole, self.state = True, self.state, self.state.draft()
            self._tail += records
            self._tail_bytes += sum(map(len, records))
            self.state.seq += len(records)
            self.state.now_us = int.from_bytes(records[-1][TIME_BYTES])
        self._searched[subject] = len(self._skipped)

    def extend(self, records: list[bytes]) -> None:
        self._tail += records
        self._tail_bytes += sum(map(len, records))
        self.complete()

    def complete(self) -> None:
        """Fold all that has been read."""
        if self.partial:
            self.state = self._whole
        if self._skipped:
            self._skip_nothing()
        state = self.state
        seq = state.seq
        try:
            for seq, record in enumerate(self._tail[state.seq - self._base_seq :], state.seq + 1):
                evolve(state, decode(record, seq, state))
        except MISFITS as error:
            raise misfit(seq) from error

    def savepoint(self) -> Savepoint:
        """Keep the changes that follow apart, until `settle` says whether they happened."""
        saved = self.state, len(self._tail), self._tail_bytes
        self.state = self.state.draft()
        return saved

    def settle(self, saved: Savepoint, happened: bool) -> None:
        draft, self.state = self.state, saved[0]
        if happened:
            self.state.absorb(draft)
        else:
            _, length, self._tail_bytes = saved
            del self._tail[length:]
            self._events.clear()

    def maintain(self, closing: bool = False) -> None:
        """Leave a checkpoint if one is due. Everything folded must be durable, and no lock held."""
        # Large records and many changed rows count as more events.
        if (weight := len(self._tail) + (self._tail_bytes >> 11)) < self._weigh_at and not closing:
            return
        self._weigh_at = weight + (self._flush_events >> 8)
        weight += sum(map(len, self.state.values())) >> 4
        if self._seed or weight < (max(self._flush_events // 32, 1) if closing else self._flush_at):
            return
        # Another process may be at it, or the disk full. The journal alone is enough meanwhile.
        self._flush_at = weight + max(self._flush_events // 32, 1)
        folding = False  # trouble then leaves the state half changed
        try:
            with self.journal.blobs.writing() as ours:
                folding = True
                if flushing := not self.adopt() and ours:
                    self.complete()
                folding = False
                if flushing:
                    self._flush()
        except IndexDamaged:
            self.recover()
        except StoreError as error:
            if folding or error.code != "store_unavailable":
                raise
            logging.getLogger("leasebook").info("no checkpoint was written: %s", error)

    def adopt(self) -> bool:
        """Start again from the newest checkpoint, if someone else has changed what there is."""
        if (listed := checkpoints.names(self.journal.blobs)) == self._listed:
            return False
        newest = next(checkpoints.newest_first(self.journal.blobs, listed), None)
        later = self._tail[newest.position.seq - self._base_seq :] if newest else []
        whole = newest and not (later and newest.totals[_UNLOADED])
        if newest and whole and newest.position.after(later) == self.journal.head:
            self._listed = listed
            self._start_from(newest)
            self.extend(later)
        else:
            self.load()
        return True

    def prune(self, cut: int, clean: set[str]) -> bool:
        """One step in ridding the index of what points to archived events. True after the last.

        `clean` has the parts that are known to need nothing. The terms are those of `maintain`.
        """
        try:
            with self.journal.blobs.writing() as ours:
                if self.adopt() or not ours:
                    return False
                self.complete()
                needless = partial(is_needless, self.state, cut)
                levels = self._tables.written(self.state, 0)
                levels, finished = self._tables.pruned(levels, RENEWALS, needless, clean)
                self._publish(levels)
        except IndexDamaged:
            self.recover()
            return False
        return finished

    def _flush(self) -> None:
        self._publish(self._tables.written(self.state, max(self._flush_events // 4, 16)))

    def _publish(self, levels: Levels) -> None:
        journal, state = self.journal, self.state
        made = checkpoints.Checkpoint("", journal.head, state.totals, levels)
        alone = state.rules == RULES_VERSION
        self._base = checkpoints.publish(journal.blobs, made, self._listed, alone)
        self._listed = checkpoints.names(journal.blobs)
        self._distrusted.discard(self._base)
        self._tables.flushed(state, levels)
        self._start_tail()
