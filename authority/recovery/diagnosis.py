"""What can be saved of a damaged book, and what would be lost."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from leasebook.journal import Position, Store, StoreError
from leasebook.journal.base import Piece, origin
from leasebook.replay.audit import entries
from leasebook.replay.audit.offline import Progress, folding
from leasebook.replay.audit.verification import audit
from leasebook.replay.records.codec import decode

_NAMED_TASKS = 20


def chained(position: Position, pieces: Iterator[Piece]) -> Iterator[list[bytes]]:
    """The records of `pieces`, as far as they continue the chain."""
    for piece in pieces:
        if piece.first + len(piece.records) - 1 <= position.seq:
            continue  # a second copy of a segment
        after = position.after(piece.records)
        if piece.first != position.seq + 1 or not after.hash.startswith(piece.chain):
            return
        position = after
        yield piece.records


def count_sound(store: Store, progress: Progress | None) -> int:
    """How many events, from the first on, pass the audit."""
    book_id, durable, pieces = store.salvage()
    with folding(indexed=True) as fold:
        try:
            for records in chained(origin(book_id or b""), pieces):
                audit(fold, records)
                if progress:
                    progress(fold.state.seq, max(durable, fold.state.seq))
        except StoreError as error:
            if error.code != "book_damaged":
                raise
        return fold.state.seq


def losses(store: Store, kept: int) -> tuple[int, dict[str, int], list[str]]:
    """Of the events after `kept`: their least number, their kinds, and the first few tasks."""
    kinds: Counter[str] = Counter()
    tasks: dict[str, None] = {}
    _, durable, pieces = store.salvage()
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
