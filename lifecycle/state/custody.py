"""The two rows that say whether this copy of a book is the authority, and on what terms.

Every turn asks for them, so a state keeps their values among its totals.
"""

from attrs import define

from .rows import Row, row
from .tables import State


@row(6, "seal moved_to")
@define
class CustodyRow(Row):
    seal: str | None = None  # backup, moving or moved
    moved_to: str | None = None

    def store(self, state: State) -> None:
        state.seal, state.moved_to = self.seal, self.moved_to


@row(7, "floor grants_from_us")
@define
class TermsRow(Row):
    floor: int = 0  # numbers up to this may have been granted in history that was lost
    grants_from_us: int = 0

    def place(self, seq: int, now_us: int, skew_us: int) -> None:
        if self.grants_from_us < 0:
            self.grants_from_us = now_us + ~self.grants_from_us

    def store(self, state: State) -> None:
        state.floor, state.grants_from_us = self.floor, self.grants_from_us
        state.fence = max(state.fence, self.floor)
