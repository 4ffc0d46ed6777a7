"""A state is a few totals and some tables, whose rows can live on disk and be read on demand.

Book time is the wall clock plus a skew that grows whenever the clock steps back, so it never falls.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from heapq import merge
from itertools import takewhile
from operator import attrgetter, itemgetter, methodcaller
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from attrs import fields

# Raise it with any change to what is decided or stored, and keep the older rules for the audit.
RULES_VERSION = 2

# A smaller step back is waited out, and needs no event.
CLOCK_JITTER_US = 100_000


class Now(NamedTuple):
    book_us: int
    skew_us: int


class Table[V]:
    """The name of a table, and how its values become plain tuples on disk and come back."""

    def __init__(
        self,
        name: str,
        flatten: Callable[[V], Any] | None = None,
        revive: Callable[[Any], V] | None = None,
    ) -> None:
        self.name, self.flatten, self.revive = name, flatten, revive
        self.prefix = f"{name[:2]}:"  # of its keys, where all tables share one index
        assert self.prefix not in TABLES
        TABLES[self.prefix] = self

    @staticmethod
    def of(name: str, kind: type[Any]) -> Table[Any]:
        """A table of attrs instances."""
        flatten = attrgetter(*(field.name for field in fields(kind)))
        return Table(name, flatten, lambda values: kind(*values))


TABLES: dict[str, Table[Any]] = {}


class Source[V](Protocol):
    def __getitem__(self, key: str, /) -> V | None: ...

    def scan(self, prefix: str = "", after: str = "") -> Iterator[tuple[str, V]]:
        """The rows whose keys begin with `prefix` and sort after `after`, in order."""


class Rows[V](dict[str, V | None]):
    """The changed rows of one table, over the older ones. A missing or deleted row is None."""

    __slots__ = ("below",)

    def __init__(self, below: Source[V] | None = None) -> None:
        self.below = below

    def __missing__(self, key: str) -> V | None:
        return None if self.below is None else self.below[key]

    def scan(self, prefix: str = "", after: str = "") -> Iterator[tuple[str, V]]:
        keys = sorted(self)
        start = max(bisect_left(keys, prefix), bisect_right(keys, after))
        wanted = takewhile(methodcaller("startswith", prefix), keys[start:])
        recent = ((key, value) for key in wanted if (value := self[key]) is not None)
        if self.below is None:
            return recent
        older = (row for row in self.below.scan(prefix, after) if row[0] not in self)
        return merge(recent, older, key=itemgetter(0))


class State(dict[Table[Any], Rows[Any]]):
    """`state[TABLE]` is the rows of that table, and `state.event(seq)` an earlier event."""

    TOTALS = (
        *("seq", "rules", "now_us", "skew_us", "fence"),
        *("seal", "moved_to", "floor", "grants_from_us", "line_until_us", "unloaded"),
    )
    __slots__ = ("_below", "event", "indexed", *TOTALS)
    totals = property(attrgetter(*TOTALS))

    def __init__(
        self,
        below: Callable[[Table[Any]], Source[Any] | None],
        event: Callable[[int], Any],
        indexed: bool = True,
    ) -> None:
        self._below, self.event = below, event
        self.indexed = indexed  # has receipts and indexes, which only deciding and listing need
        self.seq = self.now_us = self.skew_us = self.fence = self.floor = self.grants_from_us = 0
        self.line_until_us = 0  # from then on nobody has a place in line
        self.unloaded = 0  # chunks of the snapshot that it is being made from
        self.seal: str | None = None
        self.moved_to: str | None = None
        self.rules = RULES_VERSION  # that decided the last event

    def __missing__[V](self, table: Table[V]) -> Rows[V]:
        return self.setdefault(table, Rows(self._below(table)))

    if TYPE_CHECKING:

        def __getitem__[V](self, table: Table[V], /) -> Rows[V]: ...

    def restore(self, totals: tuple[Any, ...]) -> None:
        for name, value in zip(self.TOTALS, totals, strict=True):
            setattr(self, name, value)

    def draft(self) -> State:
        """A state over this one, whose changes can be thrown away or absorbed."""
        draft = State(self.__getitem__, self.event, self.indexed)
        draft.restore(self.totals)
        return draft

    def absorb(self, draft: State) -> None:
        self.restore(draft.totals)
        for table, rows in draft.items():
            self[table].update(rows)

    def now(self, wall_us: int) -> Now:
        behind_us = self.now_us - wall_us - self.skew_us
        if behind_us <= 0:
            return tuple.__new__(Now, (wall_us + self.skew_us, self.skew_us))
        return Now(self.now_us, self.skew_us + (behind_us if behind_us > CLOCK_JITTER_US else 0))
