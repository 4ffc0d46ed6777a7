"""Is this journal one that the rules could have written, and do its derived files agree?"""

from collections.abc import Callable, Iterable
from itertools import starmap, zip_longest
from operator import eq
from typing import Any

from attrs import evolve, frozen

from leasebook.journal import Position, StoreError
from leasebook.journal.addresses import Location
from leasebook.journal.base import damaged
from leasebook.lifecycle import Event, Now, Refused, State, decide
from leasebook.lifecycle.operations.attempts import Receive
from leasebook.lifecycle.operations.intents import Unobserved
from leasebook.lifecycle.operations.leases import Claim
from leasebook.lifecycle.operations.line import Wait
from leasebook.lifecycle.refusals import invalid
from leasebook.lifecycle.state import snapshot
from leasebook.replay.fold import misfit
from leasebook.replay.index import checkpoints
from leasebook.replay.index.levels import DiskTables
from leasebook.replay.index.parts import IndexDamaged
from leasebook.replay.records.codec import MISFITS
from leasebook.replay.snapshots import Snapshot

from . import invariants
from .condensing import condensed
from .offline import Directories, History, OfflineFold, Progress, folding, reading
from .restarting import restarting

# Sees each sound event, and the state before it.
Observer = Callable[[State, Event], object]


@frozen(slots=False)
class Verdict:
    """What `verify` found."""

    ok: bool
    seq: int  # the last event that was found sound
    hash: str | None  # its chain hash, if the whole journal was sound
    problem: str | None = None
    first_bad: int | None = None
    unconfirmed: int = 0  # events at the end that are not known to have reached the disk
    torn_bytes: int = 0  # of an unfinished write, which the next writer will set aside
    derived: str = "not compared"  # how the index compares with a fresh fold
    start: int = 0  # the events up to this one were not seen, being in an archive
    archive: str | None = None  # where the latest of those went

    @property
    def head(self) -> str | None:
        """What to note down, in order to check a later copy against this one."""
        return self.hash and f"{self.seq}:{self.hash}"


def _decided_again(state: State, event: Event) -> str | None:
    intent = event.intent
    if type(intent) is Claim:  # the list is not stored, so only the task that was taken is tried
        intent = intent.but(tasks=(event.lease.task,) if event.lease else ())
    elif type(intent) is Wait:
        intent = intent.but(tasks=event.waiter.tasks if event.waiter else ())
    elif type(intent) is Receive:  # nor is which requests it passed over for their inputs
        taken = event.handoffs[0].seq if event.handoffs else 0
        intent = intent.but(checked=taken, passed=range(event.seq))
    try:
        again = decide(state, intent, Now(event.now_us, event.skew_us), event.rules)
    except Refused as refusal:
        if event.rules == 1 and refusal.facts.get("field") == "task":
            return None  # no name was reserved then, so the invariants have to do
        return f"the rules refuse it ({refusal})"
    except Unobserved:
        return "it lacks what was observed of its files or threads"
    except StoreError as error:  # from looking up an earlier receipt, which is not kept here
        if error.code != "book_damaged":
            raise
        return "it repeats an earlier intent"
    if again.seq != event.seq:
        return f"it repeats the intent of event {again.seq}"
    again.place()
    again.number(state.fence)
    if again.rows != event.rows or again.changed != event.changed:
        return "its stored result is not the one that the rules give"
    return None


def audit(fold: OfflineFold, records: list[bytes], observe: Observer | None = None) -> None:
    """Check and apply the next records. Raises `book_damaged` at the first bad one."""
    state = fold.state
    for event in fold.follow(records):
        event.number(state.fence)
        try:
            problem = invariants.broken(state, event) or _decided_again(state, event)
        except MISFITS as error:
            raise misfit(event.seq) from error
        if problem:
            raise damaged(f"event {event.seq} ({event.intent.kind})", problem, event.seq)
        if observe:
            observe(state, event)


def _parsed_head(head: object) -> Position:
    seq, _, link = head.strip().partition(":") if isinstance(head, str) else ("", "", "")
    try:
        if len(link) == 64 and int(seq) >= 0:
            return Position(int(seq), bytes.fromhex(link))
    except ValueError:
        pass
    raise invalid("head", "must be SEQ:HASH, as an earlier verify printed it")


def _same(ours: Iterable[Any], theirs: Iterable[Any]) -> bool:
    return all(starmap(eq, zip_longest(ours, theirs)))


def _compared(fold: OfflineFold, history: History, checkpoint: checkpoints.Checkpoint) -> str:
    stored = DiskTables(history.journal.blobs, checkpoint.levels)
    (state := State(stored.source, fold.state.event)).restore(checkpoint.totals)
    if state.unloaded:
        return "being rebuilt"
    try:
        if history.snapshot:  # the layout of its indexes depends on where it was folded from
            same = snapshot.totals(state) == snapshot.totals(fold.state)
            same = same and _same(snapshot.entries(state), snapshot.entries(fold.state))
        else:
            same = state.totals == fold.state.totals and _same(fold.rows(), stored.rows())
    except IndexDamaged:
        return "unreadable or since replaced; it is rebuilt when needed"
    return "agrees" if same else "disagrees"


def _check_snapshot(fold: OfflineFold, history: History, stored: Snapshot) -> None:
    """With the fold at the cut: the snapshot must be what the archive comes to."""
    kept, entries = condensed(fold.state, None, history.archived())
    same = _same(kept, stored.kept()) and _same(entries, stored.entries())
    if not same or stored.manifest.totals != snapshot.totals(fold.state):
        raise damaged(stored.where, "it differs from the fold of the archive", history.cut.seq)


def examine(
    location: Location,
    fold: OfflineFold,
    head: str | None = None,
    progress: Progress | None = None,
    observe: Observer | None = None,
    archive: Directories = None,
) -> Verdict:
    noted = None if head is None else _parsed_head(head)
    try:
        history = fold.opened.enter_context(reading(location, archive))
        journal, base = history.journal, history.base
        if base and noted and noted.seq < history.start.seq:
            raise base.refusal(f"the head that was noted is event {noted.seq}")
        if base:
            base.check()
        fold.start_from(base)
        if history.archive:
            history.archive.check(history.start, history.cut, journal.book_id)
        listed = checkpoints.names(journal.blobs)
        checkpoint = next(checkpoints.newest_first(journal.blobs, listed), None)
        index = "stale; it is rebuilt when needed" if checkpoint else "absent"
        stops = {at.seq for at in (noted, checkpoint and checkpoint.position) if at}
        for records, position in history.cut_at(stops, progress):
            audit(fold, records, observe)
            if history.snapshot and not base and position == history.cut:
                _check_snapshot(fold, history, history.snapshot)
            if noted and noted.seq == position.seq and noted != position:
                problem = f"the history up to event {noted.seq} is not the one that was noted"
                return Verdict(False, position.seq, position.hash.hex(), problem)
            if checkpoint and checkpoint.position == position:
                index = _compared(fold, history, checkpoint)
    except StoreError as error:
        if error.code != "book_damaged":
            raise
        return Verdict(False, fold.state.seq, None, error.message, fold.state.seq + 1)
    seq, link = journal.head
    unconfirmed = max(seq - journal.confirmed, 0)
    found = Verdict(True, seq, link.hex(), None, None, unconfirmed, journal.torn_bytes, index)
    if base:
        found = evolve(found, start=base.position.seq, archive=base.manifest.destination)
    if noted and noted.seq > seq:
        problem = f"the history was shortened: it ends at event {seq}, not {noted.seq} or later"
        return evolve(found, ok=False, problem=problem, first_bad=seq + 1)
    if index == "disagrees":
        problem = "the index disagrees with the journal; delete it, and it will be rebuilt"
        return evolve(found, ok=False, problem=problem)
    return found


@restarting
def verify(
    location: Location,
    *,
    head: str | None = None,
    archive: Directories = None,
    progress: Progress | None = None,
) -> Verdict:
    """Check the frames and the chain, decide every intent again, and compare the index.

    `head` is one that an earlier verdict gave; the journal must still pass through it. With
    `archive`, that is checked too, and so is the snapshot against it.
    """
    with folding(indexed=True) as fold:
        return examine(location, fold, head, progress, archive=archive)
