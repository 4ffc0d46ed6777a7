"""What happened, and how things stood."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from attrs import frozen

from leasebook.journal.addresses import Location
from leasebook.lifecycle import limits, queries, replies, values
from leasebook.lifecycle.refusals import invalid
from leasebook.lifecycle.state.tables import Now
from leasebook.lifecycle.views import Handoff, Lease, Waiter
from leasebook.replay.records.codec import decode

from .entries import Entry, Filters, entry
from .offline import Directories, OfflineFold, Progress, folding, reading
from .restarting import restarting, resuming


@frozen(slots=False)
class Snapshot:
    """How things stood just after event `seq`."""

    seq: int
    at: datetime | None
    confirmed: bool
    leases: list[Lease]
    handoffs: list[Handoff]
    waiting: list[Waiter]


@resuming
def log(
    location: Location,
    *,
    task: str | None = None,
    owner: str | None = None,
    handoff: str | None = None,
    key: str | None = None,
    kind: str | Iterable[str] | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    archive: Directories = None,
    progress: Progress | None = None,
) -> Iterator[Entry]:
    """The events that meet every filter given, in order."""
    filters = Filters(task, owner, handoff, key, kind, since, until)
    with reading(location, archive) as history:
        history.announce()
        fence = history.base.total("fence") if history.base else 0
        for first, records in history.batches(progress):
            for seq, record in enumerate(records, first):
                fence = (event := decode(record, seq)).number(fence)
                if filters.admit(event):
                    yield entry(event, history.is_confirmed(seq))


def _fold_until(
    fold: OfflineFold, source: Iterator[tuple[int, list[bytes]]], last_seq: int, last_us: int
) -> None:
    for first, records in source:
        for event in fold.follow(records[: last_seq - first + 1]):
            if event.now_us - event.skew_us > last_us:
                return
        if fold.state.seq == last_seq:
            return


@restarting
def state(
    location: Location,
    at: int | datetime | None = None,
    *,
    archive: Directories = None,
    progress: Progress | None = None,
) -> Snapshot:
    """Leases, handoffs and the line just after event `at`, or at that time, or at the end.

    Where the clock stepped back, a time means the first moment at which the clock showed it.
    """
    by_time = isinstance(at, datetime)
    last_us = values.instant_us("at", at) if by_time else limits.CLOCK_US
    last_seq = limits.COUNTER if by_time or at is None else values.counter("at", at)
    with reading(location, archive) as history, folding() as fold:
        base, found = history.base, fold.state
        if base and (
            last_seq < history.start.seq or last_us < base.total("now_us") - base.total("skew_us")
        ):
            raise base.refusal("that is before this book's history begins")
        history.announce()
        fold.start_from(base)
        _fold_until(fold, history.batches(progress), last_seq, last_us)
        if found.seq < last_seq < limits.COUNTER:
            raise invalid("at", f"is {last_seq}, but this book ends at event {found.seq}")
        now = Now(last_us + found.skew_us if by_time else found.now_us, found.skew_us)
        return Snapshot(
            found.seq,
            values.moment(now.book_us - now.skew_us) if by_time or found.seq else None,
            history.is_confirmed(found.seq),
            list(queries.leases(found, now)),
            list(queries.all_handoffs(found, now)),
            [replies.waiter(place, now) for place in queries.line(found, now)],
        )
