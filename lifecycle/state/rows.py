"""A row is one stored result of an event. The fold applies rows, and never decides.

A decision doesn't know its place in the journal. So where a row needs its own event's seq, time,
skew or fence it has `OWN`, and `later(n)` for n more than that, until it is placed.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar, Self

from attrs import fields

from .tables import State

OWN = ~0
later = int.__invert__


class Row:
    __slots__ = ()
    tag: ClassVar[int]
    layout: ClassVar[list[str]]
    stored: ClassVar[Callable[[Row], tuple[Any, ...]]]  # its tag, and its layout's values
    _values: ClassVar[Callable[[Row], tuple[Any, ...]]]

    def place(self, seq: int, now_us: int, skew_us: int) -> None:
        """Fill in what it takes from its own event, apart from a fence."""

    def store(self, state: State) -> None:
        """Put it in its table, and keep up whatever follows from it."""
        raise NotImplementedError

    def but(self, **changes: Any) -> Self:
        copy = type(self)(*type(self)._values(self))
        for name, value in changes.items():
            setattr(copy, name, value)
        return copy


ROWS: dict[int, type[Row]] = {}


def row[R: type[Row]](tag: int, layout: str) -> Callable[[R], R]:
    """Declare how a row is stored. Tag and layout are the format, so no rename can change them."""

    def declare(kind: R) -> R:
        names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
        kind.tag, kind.layout = tag, layout.split()
        assert names[: len(kind.layout)] == kind.layout and tag not in ROWS
        ROWS[tag] = kind
        kind.stored, kind._values = attrgetter("tag", *kind.layout), attrgetter(*names)
        return kind

    return declare
