"""The steps that copy, move, restore and repair share."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing

from leasebook.calls.plans import T, answered, commit, drive
from leasebook.calls.session import Session
from leasebook.commit.engine import Clock, Engine
from leasebook.commit.jobs import ANY_SEAL, Job
from leasebook.journal import Store, StoreError, locate
from leasebook.journal.addresses import Location
from leasebook.journal.base import LOCK_TIMEOUT_SECONDS
from leasebook.lifecycle import RULES_VERSION, Now, Refused, State, decide
from leasebook.lifecycle.operations.custody import OnBook, Seal, Upgrade
from leasebook.replay.audit.offline import Progress, batches, reading
from leasebook.replay.audit.verification import Verdict, verify
from leasebook.replay.records.codec import decode, encoder

Batches = Iterable[list[bytes]]

_BATCH_RECORDS = 64  # small frames keep the look-up of one old receipt quick


def connected(store: Store, clock: Clock) -> closing[Session]:
    return closing(Session(Engine(store.twin(), clock, LOCK_TIMEOUT_SECONDS)))


def asked(session: Session, question: Callable[[State, Now], T]) -> T:
    answer: T = drive(session, answered(Job(question=question, despite=ANY_SEAL)))
    return answer


def committed(session: Session, intent: OnBook) -> int:
    if intent.refusal:
        raise intent.refusal
    return drive(session, commit(intent, ANY_SEAL)).seq


def records_of(location: Location, progress: Progress | None = None) -> Iterator[list[bytes]]:
    with reading(location) as journal:
        for _, records in batches(journal, progress):
            yield records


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


def sealed(source: Batches, *locations: str) -> Iterator[list[bytes]]:
    """The records, then a backup's seal for each location. These take the last event's time."""
    seq, last = 0, None
    for records in source:
        seq, last = seq + len(records), records[-1]
        yield records
    before = decode(last, seq) if last else None
    now = Now(before.now_us, before.skew_us) if before else Now(time.time_ns() // 1000, 0)
    older = before is not None and before.rules < RULES_VERSION
    intents = [*[Upgrade(0)] * older, *map(backup_seal, dict.fromkeys(locations))]
    nothing = State(lambda table: None, lambda seq: None)  # neither depends on what a book holds
    yield [encoder()(decide(nothing, intent, now)) for intent in intents]


def occupied(location: str, what: str = "a book") -> Refused:
    message = f"there is {what} at {location} already; choose a new place"
    return Refused("destination_exists", message, destination=location)


def create(store: Store, book_id: bytes, source: Batches) -> None:
    if not store.create(book_id, rebatched(source)):
        raise occupied(store.location)


def verified(location: Location, progress: Progress | None) -> Verdict:
    verdict = verify(location, progress=progress)
    if not verdict.ok:
        where = locate(location).location
        raise StoreError("book_damaged", f"the copy at {where} is not sound: {verdict.problem}")
    return verdict
