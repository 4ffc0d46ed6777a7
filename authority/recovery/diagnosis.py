"""What can be saved of a damaged book, and what would be lost."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from leasebook.journal import Position, Store, StoreError
from leasebook.journal.base import Piece, Salvage, origin
from leasebook.lifecycle import RULES_VERSION, State, limits
from leasebook.lifecycle.refusals import invalid
from leasebook.replay.archives import Archive
from leasebook.replay.audit import entries
from leasebook.replay.audit.offline import Progress, folding
from leasebook.replay.audit.verification import audit
from leasebook.replay.records.codec import decode
from leasebook.replay.snapshots import Snapshot

from . import copying
from .copying import Contents

_NAMED_TASKS = 20


def chained(position: Position, pieces: Iterator[Piece]) -> Iterator[list[bytes]]:
    """The records of `pieces`, as far as they continue the chain."""
    for piece in pieces:
        if piece.first + len(piece.records) - 1 <= position.seq:
            continue  # archived, or a second copy of a segment
        records = piece.records[max(position.seq + 1 - piece.first, 0) :]
        after = position.after(records)
        if piece.first > position.seq + 1 or not after.hash.startswith(piece.chain):
            return
        position = after
        yield records


class Remains:
    """What can be read of a damaged book, from its archive on if given, or else its snapshot."""

    def __init__(self, store: Store, archive: Archive | None) -> None:
        self._store, self._archive = store, archive
        self.obstacle: str | None = None  # what ended `last_sound`

    def _read(self) -> tuple[Snapshot | None, Iterator[list[bytes]], int]:
        """Where it starts, its records, and how many are known to have existed."""
        found = self._store.salvage()
        self.cut = found.cut
        if self._archive:
            return None, self._after_archive(self._archive, found), found.durable
        snapshot = None
        if found.cut:
            snapshot = Snapshot.parsed(self._store.location, found.cut, found.read_snapshot)
        start = snapshot.position if snapshot else origin(found.book_id or b"")
        return snapshot, chained(start, found.pieces), found.durable

    def _after_archive(self, archive: Archive, found: Salvage) -> Iterator[list[bytes]]:
        at = start = archive.beginning()
        if found.book_id and at != origin(found.book_id):
            raise invalid(
                "archive", "is another book's, or that of the book which this is a fork of"
            )
        if cut := self._position_at(archive, found.cut):
            yield from archive.between(start, at := cut)
        else:
            until = found.cut or found.durable or limits.COUNTER
            for records, at in archive.following(start, until):  # noqa: B007
                yield records
        yield from chained(at, found.pieces)

    def _position_at(self, archive: Archive, cut: int) -> Position | None:
        """Of the histories in the archive, that which the book's own events continue."""
        for position in archive.positions(cut):
            if next(chained(position, self._store.salvage().pieces), None):
                return position
        return None

    def last_sound(self, progress: Progress | None) -> int:
        """The last event up to which all pass the audit."""
        with folding(indexed=True) as fold:
            try:
                snapshot, batches, durable = self._read()
                if snapshot:
                    snapshot.check()
                fold.start_from(snapshot)
                for records in batches:
                    audit(fold, records)
                    if progress:
                        progress(fold.state.seq, max(durable, fold.state.seq))
            except StoreError as error:
                if error.code != "book_damaged":
                    raise
                self.obstacle = error.message
            self._rules = fold.state.rules
            return 0 if fold.state.unloaded else fold.state.seq

    def contents(self, last: int) -> Contents:
        """Up to `last_sound`. If the event that vouched for a snapshot is lost, it gets another."""
        snapshot, batches, _ = self._read()
        if not snapshot:
            return Contents(None, copying.first(last, batches))
        sound = copying.first(last - snapshot.position.seq, batches)
        if last >= snapshot.event_seq:
            return Contents(snapshot.base(snapshot.event_seq), sound)
        snapshot.begin(before := State(lambda table: None, lambda seq: None))
        vouched = copying.followed_by(sound, [snapshot.manifest.intent()], before)
        upgraded = self._rules < RULES_VERSION  # which puts an event before that one
        return Contents(snapshot.base(last + 1 + upgraded), vouched)


def losses(store: Store, kept: int) -> tuple[int, dict[str, int], list[str]]:
    """Of the events after `kept`: their least number, their kinds, and the first few tasks."""
    kinds: Counter[str] = Counter()
    tasks: dict[str, None] = {}
    _, durable, pieces, *_ = store.salvage()
    for piece in pieces:
        for seq, record in enumerate(piece.records, piece.first):
            if seq > kept:
                durable = max(durable, seq)
                with suppress(StoreError):
                    event = decode(record, seq)
                    kinds[event.intent.kind] += 1
                    if len(tasks) < _NAMED_TASKS and (task := entries.task_of(event)):
                        tasks[task] = None
    return max(durable - kept, 0), dict(kinds), list(tasks)
