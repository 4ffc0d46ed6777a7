"""`copy`, `move`, `restore` and `repair`. No copy of a book may become a second authority.

Every copy is born sealed, in one step, and is activated by an event of its own afterwards. So an
interruption at any point leaves either nothing or a sealed book, and can be run again.
"""

import os
import time
from collections.abc import Iterator
from contextlib import closing

from attrs import evolve, frozen

from leasebook.commit.engine import Clock
from leasebook.journal import StoreError, locate
from leasebook.journal.addresses import Location
from leasebook.journal.base import BOOK_ID_BYTES, damaged
from leasebook.lifecycle import Now, Refused, State
from leasebook.lifecycle.operations.custody import Activate, Seal
from leasebook.lifecycle.refusals import invalid
from leasebook.replay.audit.offline import Directories, Progress, archive_at, reading
from leasebook.replay.audit.restarting import restarting
from leasebook.replay.audit.verification import Verdict, verify

from . import copying, diagnosis, survey
from .activating import Activation, Order, activate, install
from .copying import Contents

__all__ = ["Activation", "Diagnosis", "copy", "move", "repair", "restore"]


@frozen(slots=False)
class Diagnosis:
    """What `repair` found, and what it wrote."""

    problem: str | None  # None for a sound book
    kept: int  # events that are sound
    lost: int  # events known to have followed them; there may have been more
    lost_kinds: dict[str, int]  # of those that can still be read
    lost_tasks: list[str]  # the first few that they concern
    written: Activation | None = None
    needs_archive: bool = False  # what is sound doesn't reach the cut, so nothing can be saved yet


def _id_of(location: Location) -> bytes:
    with closing(locate(location).open(readonly=True)) as journal:
        return journal.book_id


@restarting
def copy(
    source: Location,
    destination: Location,
    *,
    shared: bool = False,
    progress: Progress | None = None,
) -> Verdict:
    """Write a sealed backup of a book, which may be live, and verify it.

    The backup records where it came from, without any password. The source is only read.
    """
    contents = copying.sealed(copying.contents_of(source, progress), locate(source).location)
    copying.create(locate(destination, shared=shared), _id_of(source), contents)
    return copying.verified(destination, progress)


def _through(location: Location, contents: Contents, last: int) -> Iterator[list[bytes]]:
    if (yield from copying.first(last - contents.cut, contents.batches)):
        raise damaged(locate(location).location, f"it ends before event {last}")


def _holds_the_seal(source: Location, destination: Location, seq: int) -> bool:
    with closing(locate(destination).open(readonly=True)) as journal, reading(source) as history:
        ends = (position for _, position in history.cut_at({seq}, None) if position.seq == seq)
        return any(map(journal.seek, ends))


def _move_so_far(state: State, now: Now) -> tuple[str | None, str | None, int]:
    """The seal, where it points, and the event that began the move, which later ones may follow."""
    seq, began = state.seq, Seal("moving", state.moved_to)
    while state.seal in ("moving", "moved") and state.event(seq).intent != began:
        seq -= 1
    return state.seal, state.moved_to, seq


def move(
    source: Location,
    destination: Location,
    *,
    shared: bool = False,
    clock: Clock = time.time,
    progress: Progress | None = None,
) -> Activation:
    """Move a live book to another place or store. Leases go on; the source answers no more."""
    old, new, book_id = locate(source), locate(destination, shared=shared), _id_of(source)
    with copying.connected(old, clock) as session:
        seal, moved_to, sealed_at = copying.asked(session, _move_so_far)
        if seal == "moving" and moved_to and survey.place(moved_to) == survey.place(old.location):
            message = "this is the copy of a move that was not finished; run that move again"
            raise Refused("not_the_authority", message, moved_to=moved_to)
        # A seal would take a book with old damage, which still grants, out of service.
        if not seal and (problem := verify(source, progress=progress).problem):
            raise StoreError("book_damaged", problem)
        copied = False
        if seal in ("moving", "moved") and moved_to == new.location:
            try:
                copied = _holds_the_seal(source, destination, sealed_at)
            except StoreError as error:
                if error.code != "book_not_found" or seal == "moved":
                    raise

        contents = copying.contents_of(source, progress)

        def records() -> Iterator[list[bytes]]:
            # Sealed only once the destination has been found usable and asks for records.
            last = copying.committed(session, Seal("moving", new.location))
            yield from _through(source, contents, last)

        if not copied:
            copying.create(new, book_id, contents._replace(batches=records()))
        if seal != "moved":
            copying.verified(destination, progress)
            copying.committed(session, Seal("moved", new.location))
    with copying.connected(new, clock) as session:
        seal, moved_to, _ = copying.asked(session, _move_so_far)
        if seal and (seal, moved_to) != ("moving", new.location):
            message = f"the move was finished, but {new.location} has since been sealed"
            raise Refused("not_the_authority", message, moved_to=moved_to)
        return Activation(new.location, copying.committed(session, Activate(cause="move")), 0)


def _is_waiting(state: State, now: Now) -> bool:
    """Whether the book was restored and still holds its grants, so that it has made none since."""
    return state.seal is None and now.book_us < state.grants_from_us


def restore(
    backup: Location,
    to: Location | None = None,
    *,
    replace: Location | None = None,
    fork: bool = False,
    source_gone: bool = False,
    workers_stopped: bool = False,
    shared: bool = False,
    clock: Clock = time.time,
    progress: Progress | None = None,
) -> Activation:
    """Make a copy the authority: in place, at the new location `to`, or in place of `replace`.

    It is `source_active` while the book that was copied may still be in use, unless that is the
    one replaced, or the result is a `fork` with an id of its own, or the caller says that the
    source is gone.

    The copy may lack the latest history. So its leases end, its numbers jump, and it grants nothing
    for the longest ttl, unless the caller confirms that every worker is stopped. Confirming that
    later, of the restored book, ends the wait.
    """
    order = Order(
        "restore", to, replace, fork, source_gone, workers_stopped, shared, clock, progress
    )
    store, in_place = locate(backup), order.destination is None
    if in_place and workers_stopped and not source_gone:
        with copying.connected(store, clock) as session:
            if copying.asked(session, _is_waiting):
                return activate(store, order, "workers_stopped")
    found = survey.standing(store)
    copying.verified(backup, progress)
    if in_place and found.seal == "moved":
        moved_to = found.seals[-1].destination
        raise Refused("not_the_authority", f"this book has moved to {moved_to}", moved_to=moved_to)
    return install(found, _id_of(backup), lambda: copying.contents_of(backup, progress), order)


def repair(
    location: Location,
    to: Location | None = None,
    *,
    replace: Location | None = None,
    fork: bool = False,
    source_gone: bool = False,
    workers_stopped: bool = False,
    shared: bool = False,
    clock: Clock = time.time,
    archive: Directories = None,
    progress: Progress | None = None,
) -> Diagnosis:
    """Say what is damaged and what would be lost. With `to` or `replace`, save the rest.

    The new book is written and activated as by `restore`, and on the same conditions. With
    `archive` it is made from that and not from the snapshot, so it has the whole history again.
    """
    order = Order(
        "repair", to, replace, fork, source_gone, workers_stopped, shared, clock, progress
    )
    store, where = locate(location), order.destination
    if source_gone and where is None:
        raise invalid("source_gone", "needs `to` or `replace`, to say where the result goes")
    found = None if where is None else survey.standing(store)
    verdict = verify(location, progress=progress)
    if verdict.problem is None:
        sound = Diagnosis(None, verdict.seq, 0, {}, [])
        if found is None:
            return sound
        if replace is None or not found.names_itself("backup"):
            raise Refused("not_damaged", "this book is sound; use copy or move instead")
        # A repair stopped after it had replaced the book.
        written = install(found, _id_of(location), lambda: copying.contents_of(location), order)
        return evolve(sound, written=written)
    remains = diagnosis.Remains(store, archive_at(archive))
    kept = remains.last_sound(progress)
    report = Diagnosis(verdict.problem, kept, *diagnosis.losses(store, kept))
    if kept < remains.cut:
        cause = (remains.obstacle if archive else None) or verdict.problem
        report = evolve(report, problem=cause, needs_archive=True)
    if found is None:
        return report
    if report.needs_archive:
        needed = f"must have all of events 1 to {remains.cut}, which were archived"
        raise invalid("archive", f"{needed}: {report.problem}")
    book_id = found.book_id or os.urandom(BOOK_ID_BYTES)
    return evolve(report, written=install(found, book_id, lambda: remains.contents(kept), order))
