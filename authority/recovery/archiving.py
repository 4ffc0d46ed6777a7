"""`archive`: moves old events out of a book that is in use, and leaves a snapshot in their place.

    audit and copy | read back, and condense | commit an `archive` event | store the snapshot |
    read that back | remove

Nothing leaves the book before the last step, and each step can be repeated.
"""

import os
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from tempfile import TemporaryFile
from typing import IO

from attrs import frozen

from leasebook.calls.plans import ask, commit, drive
from leasebook.calls.session import Session
from leasebook.commit.engine import Clock
from leasebook.journal import Journal, Position, Store, StoreError, locate
from leasebook.journal.addresses import Location
from leasebook.journal.base import Stale, damaged, raise_if_interrupt, unavailable
from leasebook.journal.local import paths
from leasebook.lifecycle import RULES_VERSION, values
from leasebook.lifecycle.refusals import invalid
from leasebook.lifecycle.state import snapshot
from leasebook.lifecycle.state.custody import archived
from leasebook.replay import archives
from leasebook.replay.archives import Archive, Piece
from leasebook.replay.audit.condensing import condensed
from leasebook.replay.audit.offline import History, OfflineFold, Progress, folding
from leasebook.replay.audit.verification import audit
from leasebook.replay.records.codec import decode
from leasebook.replay.snapshots import Manifest, Snapshot, overtaken

from . import copying
from .survey import place

KEPT_EVENTS = 1000
_PRUNING_SECONDS = 5  # that it waits for the index, which is only larger without that
_RESTARTS = 5


@frozen(slots=False)
class Archival:
    """What `archive` did."""

    archive: str  # the directory
    cut: int  # the last event that has left the book; 0 if none has
    events: int  # how many left it in this run


@frozen
class Archiver:
    store: Store
    archive: Archive
    before_us: int | None = None
    kept: int = KEPT_EVENTS
    mode: int = 0o600
    clock: Clock = time.time
    progress: Progress | None = None

    def run(self) -> Archival:
        for _ in range(_RESTARTS):
            with suppress(Stale):  # another run, or a restore, has changed the book
                return self._attempt()
        return self._attempt()

    def _attempt(self) -> Archival:
        with copying.connected(self.store, self.clock) as session:
            drive(session, ask(lambda state, now: None, True))  # a sealed book stays as it is
            with self._opened(readonly=True) as journal:
                earlier = Snapshot.of(journal)
            # Then a directory that has gone is more likely unmounted than meant to be made anew.
            used = earlier is not None and earlier.manifest.destination == self.archive.location
            with self.archive.writing(self.mode, create=not used):
                moved = self._move(session)
                return Archival(self.archive.location, self._trim(session), moved)

    def _opened(self, readonly: bool = False) -> closing[Journal]:
        return closing(self.store.open(readonly=readonly))

    def _move(self, session: Session) -> int:
        """All but the removal. Returns how many events the book no longer needs."""
        head, planned = drive(
            session, ask(lambda state, now: (state.seq, archived(state).cut), True)
        )
        with self._opened(readonly=True) as journal, TemporaryFile() as file:
            history = History(journal)
            try:
                cut = self._cut(history, head, planned)
                moved = cut and self._start_from(session, self._condensed(history, cut, file))
            except StoreError as error:
                raise overtaken(journal, history.start.seq, error) from error.__cause__
            return cut - history.start.seq if cut and moved else 0

    def _expect_ours(self, history: History) -> None:
        """The directory has no other book's pieces, and still has those that went there last."""
        archive, earlier = self.archive, history.snapshot
        spans, book_id = archive.spans(), history.journal.book_id
        if spans and archive.piece(spans[-1]).book_id != book_id:
            raise copying.occupied(archive.location, "another book's archive")
        if earlier and earlier.manifest.destination == archive.location:
            cut = earlier.position.seq
            if not any(span.first <= cut <= span.last for span in spans):
                lacks = f"{archive.location} no longer has event {cut}, which was archived there"
                problem = f"can't be used: {lacks}; mount its volume, or choose a new directory"
                raise invalid("to", problem)

    def _cut(self, history: History, head: int, planned: int) -> int | None:
        """Where to cut, if anywhere. An interrupted run may have `planned` more than this would."""
        self._expect_ours(history)
        start, journal = history.start.seq, history.journal

        def wall_us(seq: int) -> int:
            event = decode(journal.read(seq, 1)[0], seq)
            return event.now_us - event.skew_us

        old = range(start + 1, head - self.kept + 1)
        count = (
            len(old) if self.before_us is None else bisect_left(old, self.before_us, key=wall_us)
        )
        wanted = max(start + count, planned)
        cut = journal.commit_before(wanted) if wanted > start else 0
        return cut if start < cut >= planned else None

    def _condensed(self, history: History, cut: int, file: IO[bytes]) -> Snapshot:
        """Put the events up to `cut` in the archive, and make a snapshot of what is read back."""
        with folding(indexed=True) as fold:
            fold.start_from(history.base)
            end = self._copied(history, cut, fold)
            self.archive.sync()
            read_back = self.archive.between(history.start, end)
            totals = snapshot.totals(fold.state)
            manifest = Manifest(RULES_VERSION, *end, self.archive.location, totals, ())
            return Snapshot.written(file, manifest, *condensed(fold.state, history.base, read_back))

    def _copied(self, history: History, cut: int, fold: OfflineFold) -> Position:
        """Audit the events, and add those that the archive lacks. Returns their end."""
        ends = (end for _, end in self.archive.following(history.start, cut))
        there = max(ends, default=history.start)
        piece, size = Piece(history.journal.book_id, there, []), 0
        for records, position in self._until(history, there.seq, cut):
            audit(fold, records)
            if position.seq == there.seq and position != there:
                raise copying.occupied(self.archive.location, "another history of this book")
            if position.seq > there.seq:
                piece.records.extend(records)
                size += sum(map(len, records))
                if size >= archives.PIECE_BYTES or position.seq == cut:
                    self.archive.add(piece)
                    piece, size = piece._replace(before=position, records=[]), 0
        return position

    def _until(
        self, history: History, stop: int, cut: int
    ) -> Iterator[tuple[list[bytes], Position]]:
        for records, position in history.cut_at({stop, cut}, None):
            yield records, position
            if self.progress:
                self.progress(position.seq - history.start.seq, cut - history.start.seq)
            if position.seq == cut:
                return
        raise damaged(self.store.location, f"it ends before event {cut}")

    def _start_from(self, session: Session, made: Snapshot) -> bool:
        """Commit the event that vouches for a snapshot, and store that. False if it is too late."""
        serial = drive(session, commit(made.manifest.intent())).seq
        last = copying.asked(session, lambda state, now: archived(state))
        if last.cut != made.position.seq:
            return False
        with self._opened() as journal:
            # That may be the event of a run that was interrupted, and whose archive is as good.
            vouching = decode(journal.read(last.seq, 1)[0], last.seq).intent
            made.manifest = made.manifest._replace(destination=vouching.destination)
            if fits := vouching == made.manifest.intent() and journal.seek(made.position):
                journal.set_base(made.base(last.seq)._replace(serial=serial))
            return bool(fits)

    def _trim(self, session: Session) -> int:
        """Remove what the stored snapshot stands for. Returns its cut."""
        with self._opened() as journal:
            if not (stored := Snapshot.of(journal)):
                return 0
            stored.check()
            self._prune(session, cut := stored.position.seq)
            journal.trim(cut)
        return cut

    def _prune(self, session: Session, cut: int) -> None:
        """This also leaves a checkpoint after the cut, for workers that have fallen behind it."""
        clean: set[str] = set()
        while True:
            known, deadline = len(clean), time.monotonic() + _PRUNING_SECONDS
            while len(clean) == known:
                copying.asked(session, lambda state, now: None)
                if session.engine.prune(cut, clean) or time.monotonic() > deadline:
                    return
                time.sleep(0.01)


def archive(
    location: Location,
    to: values.Path,
    before: datetime | None = None,
    *,
    shared: bool = False,
    clock: Clock = time.time,
    progress: Progress | None = None,
) -> Archival:
    """Move old events, compressed, into the directory `to`, while the book stays in use.

    Those from `before` on stay, and so do the last 1,000. If it is interrupted, run it again.
    """
    store, directory = locate(location), paths.shown(values.directory("to", to))
    if not os.fspath(to) or "://" in os.fspath(to):
        raise invalid("to", "must be the path of a directory")
    if (place(directory) + os.sep).startswith(place(store.location) + os.sep):
        raise invalid("to", "must not be inside the book")
    before_us = None if before is None else values.instant_us("before", before)
    mode = 0o660 if values.flag("shared", shared) else 0o600
    target = Archive([values.text("to", directory)])
    try:
        return Archiver(store, target, before_us, KEPT_EVENTS, mode, clock, progress).run()
    except OSError as error:  # the book and the archive report their own
        raise_if_interrupt(error)
        raise unavailable("the temporary directory", error) from error
