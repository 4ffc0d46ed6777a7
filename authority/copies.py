"""Copies of a book, none of which may become a second authority.

Every copy is born sealed, in one step, and is activated by an event of its own afterwards. So an
interruption at any point leaves either nothing or a sealed book, and can be run again.
"""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from .core import Core
from .engine import ANY_SEAL, Clock, Engine, Job
from .journal import Position, Store, StoreError, locate
from .journal.base import BOOK_ID_BYTES, LOCK_TIMEOUT_SECONDS, Piece, damaged, origin
from .journal.locations import Location
from .lifecycle import RULES_VERSION, Event, Refused, limits, values
from .lifecycle.commands import Activate, Command, Seal, Upgrade
from .plans import commit, drive
from .replay import entries
from .replay.codec import decode, encoder
from .replay.offline import Progress, batches, folding, reading
from .replay.verification import Verdict, audit, verify

_BATCH_RECORDS = 64  # small frames keep the look-up of one old receipt quick
_NAMED_TASKS = 20


class Activation(NamedTuple):
    location: str
    seq: int
    grants_held_for: float  # seconds


class Diagnosis(NamedTuple):
    problem: str | None  # None for a sound book
    kept: int  # events that are sound
    lost: int  # events known to have followed them; there may have been more
    lost_kinds: dict[str, int]  # of those that can still be read
    lost_tasks: list[str]  # the first few that they concern
    written: Activation | None = None


def _connected(location: Location, clock: Clock) -> closing[Core]:
    return closing(Core(Engine(locate(location), clock, LOCK_TIMEOUT_SECONDS)))


def _rebatched(source: Iterable[list[bytes]]) -> Iterator[list[bytes]]:
    for records in source:
        for start in range(0, len(records), _BATCH_RECORDS):
            yield records[start : start + _BATCH_RECORDS]


def _sealed(source: Iterable[list[bytes]]) -> Iterator[list[bytes]]:
    """The records, then the event that makes them a backup. It takes the last event's time."""
    seq, last = 0, None
    for records in source:
        seq, last = seq + len(records), records[-1]
        yield records
    before = decode(last, seq) if last else None
    when = (before.now_us, before.skew_us) if before else (time.time_ns() // 1000, 0)
    older = before is not None and before.rules < RULES_VERSION
    commands: list[Command] = [*[Upgrade(b"")] * older, Seal("backup", None)]
    yield [encoder()(Event(0, RULES_VERSION, *when, one, True, None, ())) for one in commands]


def _create(store: Store, book_id: bytes, source: Iterable[list[bytes]]) -> None:
    if not store.create(book_id, _rebatched(source)):
        message = f"there is a book at {store.location} already; choose a new place"
        raise Refused("destination_exists", message, destination=store.location)


def _verified(location: Location, progress: Progress | None) -> Verdict:
    verdict = verify(location, progress=progress)
    if not verdict.ok:
        where = locate(location).location
        raise StoreError("book_damaged", f"the copy at {where} is not sound: {verdict.problem}")
    return verdict


def copy(
    source: Location,
    destination: Location,
    *,
    shared: bool = False,
    progress: Progress | None = None,
) -> Verdict:
    """Write a sealed backup of a book, which may be live, and verify it."""
    with reading(source) as journal:
        records = (records for _, records in batches(journal, progress))
        _create(locate(destination, shared=shared), journal.book_id, _sealed(records))
    return _verified(destination, progress)


def _committed(core: Core, command: Command) -> int:
    seq: int = drive(core, commit(command, Job((command,), despite=ANY_SEAL))).seq
    return seq


def _activated(location: Location, cause: str, workers_stopped: bool, clock: Clock) -> Activation:
    with _connected(location, clock) as core:
        job = Job(question=lambda state, now: (state.seal, state.grants_from_us), despite=ANY_SEAL)
        core.engine.call(job)
        (seal, grants_from_us), now = job.answer, job.now
        if workers_stopped and seal is None and now.book_us < grants_from_us:
            cause = "workers_stopped"  # nothing has been granted since it was restored
        hold = 0 if workers_stopped else limits.TTL_SECONDS
        # No book grants once a microsecond, so this is above any number that was lost.
        command = Activate(cause, now.book_us - now.skew_us, hold * 1_000_000)
        return Activation(core.engine.store.location, _committed(core, command), hold)


def restore(
    backup: Location,
    to: Location | None = None,
    *,
    workers_stopped: bool = False,
    shared: bool = False,
    clock: Clock = time.time,
    progress: Progress | None = None,
) -> Activation:
    """Make a copy the authority, in place or at `to`. It may lack the latest history.

    So its leases end, its numbers jump, and it grants nothing for the longest ttl, unless the
    caller confirms that every worker is stopped.
    """
    values.flag("workers_stopped", workers_stopped)
    if to is None:
        _verified(backup, progress)
    else:
        copy(backup, to, shared=shared, progress=progress)
    return _activated(backup if to is None else to, "restore", workers_stopped, clock)


def _first(count: int, source: Iterable[list[bytes]]) -> Iterator[list[bytes]]:
    for records in source:
        if count <= 0:
            return
        yield records[:count]
        count -= len(records)


def _through(location: Location, last: int, progress: Progress | None) -> Iterator[list[bytes]]:
    with reading(location) as journal:
        yield from _first(last, (records for _, records in batches(journal, progress)))
        if journal.head.seq < last:
            raise damaged(journal.location, f"it ends before event {last}")


def _holds_the_seal(source: Location, destination: Location, book_id: bytes, seq: int) -> bool:
    position = origin(book_id)
    with reading(destination) as journal:
        for records in _through(source, seq, None):
            position = position.after(records)
        return journal.seek(position)


def move(
    source: Location,
    destination: Location,
    *,
    shared: bool = False,
    clock: Clock = time.time,
    progress: Progress | None = None,
) -> Activation:
    """Move a live book to another place or store. Leases go on; the source answers no more."""
    store = locate(destination, shared=shared)
    with reading(source) as journal:
        book_id = journal.book_id
    with _connected(source, clock) as core:
        job = Job(question=lambda state, now: (state.seal, state.moved_to), despite=ANY_SEAL)
        core.engine.call(job)
        seal, moved_to = job.answer
        sealed_at = job.seq - (seal == "moved")
        copied = False
        if seal in ("moving", "moved") and moved_to == store.location:
            try:
                copied = _holds_the_seal(source, destination, book_id, sealed_at)
            except StoreError as error:
                if error.code != "book_not_found" or seal == "moved":
                    raise

        def records() -> Iterator[list[bytes]]:
            # Sealed only once the destination has been found usable and asks for records.
            yield from _through(source, _committed(core, Seal("moving", store.location)), progress)

        if not copied:
            _create(store, book_id, records())
        if seal != "moved":
            _verified(destination, progress)
            _committed(core, Seal("moved", store.location))
    with _connected(destination, clock) as core:
        return Activation(store.location, _committed(core, Activate("move", 0, 0)), 0)


def _chained(position: Position, pieces: Iterator[Piece]) -> Iterator[list[bytes]]:
    """The records of `pieces`, as far as they continue the chain."""
    for piece in pieces:
        if piece.first + len(piece.records) - 1 <= position.seq:
            continue  # a second copy of a segment
        after = position.after(piece.records)
        if piece.first != position.seq + 1 or not after.hash.startswith(piece.chain):
            return
        position = after
        yield piece.records


def _diagnosed(store: Store, problem: str, progress: Progress | None) -> Diagnosis:
    book_id, durable, pieces = store.salvage()
    with folding(remembers=True) as fold:
        try:
            for records in _chained(origin(book_id or b""), pieces):
                audit(fold, records)
                if progress:
                    progress(fold.state.seq, max(durable, fold.state.seq))
        except StoreError as error:
            if error.code != "book_damaged":
                raise
        kept = fold.state.seq
    kinds: Counter[str] = Counter()
    tasks: dict[str, None] = {}
    for piece in store.salvage().pieces:
        for seq, record in enumerate(piece.records, piece.first):
            if seq > kept:
                durable = max(durable, seq)
                with suppress(StoreError):
                    event = decode(record, seq)
                    kinds[event.command.kind] += 1
                    if len(tasks) < _NAMED_TASKS and (task := entries.task_of(event)):
                        tasks[task] = None
    return Diagnosis(problem, kept, max(durable - kept, 0), dict(kinds), list(tasks))


def repair(
    location: Location,
    to: Location | None = None,
    *,
    workers_stopped: bool = False,
    shared: bool = False,
    clock: Clock = time.time,
    progress: Progress | None = None,
) -> Diagnosis:
    """Say what is damaged and what would be lost. With `to`, write a new book from the rest.

    The original is never touched. The new book is activated as by `restore`.
    """
    values.flag("workers_stopped", workers_stopped)
    verdict = verify(location, progress=progress)
    if verdict.problem is None:
        if to is not None:
            raise Refused("not_damaged", "this book is sound; use copy or move instead")
        return Diagnosis(None, verdict.seq, 0, {}, [])
    store = locate(location)
    diagnosis = _diagnosed(store, verdict.problem, progress)
    if to is None:
        return diagnosis
    found_id, _, pieces = store.salvage()
    book_id = found_id or os.urandom(BOOK_ID_BYTES)
    sound = _first(diagnosis.kept, _chained(origin(book_id), pieces))
    _create(locate(to, shared=shared), book_id, _sealed(sound))
    _verified(to, progress)
    return diagnosis._replace(written=_activated(to, "repair", workers_stopped, clock))
