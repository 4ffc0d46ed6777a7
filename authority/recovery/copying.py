"""The steps that copy, move, restore and repair share."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import NamedTuple

from leasebook.calls.plans import answered, commit, drive
from leasebook.calls.session import Session
from leasebook.commit.engine import Clock, Engine
from leasebook.commit.jobs import ANY_SEAL, Job
from leasebook.journal import Store, StoreError, locate
from leasebook.journal.addresses import Location
from leasebook.journal.base import LOCK_TIMEOUT_SECONDS, Base, Batches, archived_meanwhile
from leasebook.lifecycle import RULES_VERSION, Event, Now, Refused, State, decide
from leasebook.lifecycle.operations.custody import OnBook, Seal, Upgrade
from leasebook.replay.audit.offline import Progress, reading
from leasebook.replay.audit.verification import Verdict, verify
from leasebook.replay.records.codec import decode, encoder

_BATCH_RECORDS = 64  # small frames keep the look-up of one old receipt quick


def connected(store: Store, clock: Clock) -> closing[Session]:
    return closing(Session(Engine(store.twin(), clock, LOCK_TIMEOUT_SECONDS)))


def asked[T](session: Session, question: Callable[[State, Now], T]) -> T:
    answer: T = drive(session, answered(Job(question=question, despite=ANY_SEAL)))
    return answer


def committed(session: Session, intent: OnBook) -> int:
    if intent.refusal:
        raise intent.refusal
    return drive(session, commit(intent, ANY_SEAL)).seq


def records_of(
    location: Location, progress: Progress | None = None, cut: int | None = None
) -> Iterator[list[bytes]]:
    """Those that the book has itself, which must still begin after `cut`."""
    with reading(location) as history:
        if cut not in (None, history.start.seq):
            raise archived_meanwhile(history.journal.location)
        for _, records in history.batches(progress):
            yield records


class Contents(NamedTuple):
    """All that a new book is made of."""

    base: Base | None
    batches: Batches

    @property
    def cut(self) -> int:
        return self.base.cut.seq if self.base else 0


def contents_of(location: Location, progress: Progress | None = None) -> Contents:
    """Most of it is read only as it is asked for."""
    with reading(location) as history:
        if not (snapshot := history.snapshot):
            return Contents(None, records_of(location, progress, 0))

    def content() -> Iterator[bytes]:
        with reading(location) as history:
            if not (found := history.snapshot) or found.position != snapshot.position:
                raise archived_meanwhile(history.journal.location)
            found.check()  # or the copy would get the blame, and be left behind
            yield from found.base(found.event_seq).content

    base = Base(snapshot.position, content(), snapshot.event_seq)
    return Contents(base, records_of(location, progress, snapshot.position.seq))


def first(count: int, source: Batches) -> Generator[list[bytes], None, bool]:
    """So many records. Returns whether there were too few."""
    for records in source:
        if count <= 0:
            break
        yield records[:count]
        count -= len(records)
    return count > 0


def rebatched(source: Batches) -> Iterator[list[bytes]]:
    for records in source:
        for start in range(0, len(records), _BATCH_RECORDS):
            yield records[start : start + _BATCH_RECORDS]


def backup_seal(location: str) -> Seal:
    """A seal that points to `location`, unless that is a path which is not text."""
    return Seal("backup") if (seal := Seal("backup", location)).refusal else seal


def followed_by(source: Batches, intents: list[OnBook], before: State | None = None) -> Batches:
    """The records, and then events that depend on nothing in them, at the last one's time.

    `before` is the state that the records begin from, if it is not the empty one.
    """
    last: Event | State | None = before
    for records in source:
        last = decode(records[-1], 0) if records else last
        yield records
    now = Now(last.now_us, last.skew_us) if last is not None else Now(time.time_ns() // 1000, 0)
    older = last is not None and last.rules < RULES_VERSION
    nothing = State(lambda table: None, lambda seq: None)
    yield [encoder()(decide(nothing, one, now)) for one in (*[Upgrade(0)] * older, *intents)]


def sealed(source: Contents, location: str) -> Contents:
    """With a backup's seal, which points to that location."""
    return source._replace(batches=followed_by(source.batches, [backup_seal(location)]))


def occupied(location: str, what: str = "a book") -> Refused:
    message = f"there is {what} at {location} already; choose a new place"
    return Refused("destination_exists", message, destination=location)


def create(store: Store, book_id: bytes, source: Contents) -> None:
    if not store.create(book_id, rebatched(source.batches), source.base):
        raise occupied(store.location)


def verified(location: Location, progress: Progress | None) -> Verdict:
    verdict = verify(location, progress=progress)
    if not verdict.ok:
        where = locate(location).location
        raise StoreError("book_damaged", f"the copy at {where} is not sound: {verdict.problem}")
    return verdict
