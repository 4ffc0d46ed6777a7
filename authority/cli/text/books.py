"""What the commands that audit, copy or mend a whole book say."""

from collections.abc import Iterator

lazy from leasebook import Activation, Archival, Diagnosis, Snapshot, Verdict

from . import handoffs, leases
from .phrases import counted, dated, fields, span
from .suggestions import Suggest


def verdict(found: Verdict) -> Iterator[str]:
    yield f"The book is sound: {counted(found.seq - found.start, 'event')} passed every check."
    unsure = f"{counted(found.unconfirmed, 'event')} at the end may not have reached the disk"
    torn = f"{counted(found.torn_bytes, 'byte')} of an unfinished write will be set aside"
    yield from fields(
        [
            ("Head", found.head),
            ("Index", found.derived),
            ("Begins", found.start and f"at event {found.start + 1}"),
            ("Archive", found.archive),
            ("Note", found.unconfirmed and unsure),
            ("Note", found.torn_bytes and torn),
        ]
    )


def snapshot(found: Snapshot) -> Iterator[str]:
    at = f", at {dated(found.at)}" if found.at else ""
    yield f"After event {found.seq:,}{at}{'' if found.confirmed else ' (unconfirmed)'}:"
    if found.leases:
        yield from ("", *leases.listing(found.leases, found.at))
    if found.handoffs:
        yield from ("", *handoffs.listing(found.handoffs, found.at))
    if found.waiting:
        yield from ("", *leases.line(found.waiting, found.at))
    if not (found.leases or found.handoffs or found.waiting):
        yield "No leases and no handoffs."


def backup(location: str, found: Verdict) -> Iterator[str]:
    yield f"Copied and verified {counted(found.seq - found.start, 'event')}. The backup is sealed."
    yield from fields([("Backup", location), ("Head", found.head)])


def activation(found: Activation) -> Iterator[str]:
    yield f"{found.location} is now the authority, with {counted(found.seq, 'event')}."
    yield from fields([("Kept aside", found.kept_aside), ("Sealed", "\n".join(found.sealed))])
    if found.grants_held_for:
        yield f"It grants no lease for {span(found.grants_held_for)}. Once every worker is stopped:"
        yield f"  {lifting(found.location)}"


def lifting(location: str) -> str:
    """The command that ends the wait after a restore."""
    return Suggest(None)("restore", location, **{"workers-stopped": True})


def diagnosis(found: Diagnosis) -> Iterator[str]:
    if found.problem is None:
        yield f"The book is sound, with {counted(found.kept, 'event')}."
    else:
        yield f"Kept {counted(found.kept, 'event')}, and lost at least {found.lost:,}."
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in found.lost_kinds.items())
        lost = [("Lost", kinds), ("About", ", ".join(found.lost_tasks))]
        yield from fields([("Damage", found.problem), *lost])
    if found.written:
        yield from activation(found.written)


def archival(found: Archival) -> Iterator[str]:
    if found.events:
        yield f"Moved {counted(found.events, 'event')} to {found.archive}."
    else:
        yield "Nothing to archive: the last 1,000 events stay, and so do any from --before on."
    if found.cut:
        yield f"The book now begins at event {found.cut + 1}."
