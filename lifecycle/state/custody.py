"""The two rows that say whether this copy of a book is the authority, and on what terms."""

from attrs import define

from .rows import Row, row
from .tables import State, Table


@row(6, "seal moved_to")
@define
class CustodyRow(Row):
    seal: str | None = None  # backup, moving or moved
    moved_to: str | None = None

    def store(self, state: State) -> None:
        state[CUSTODY]["book"] = self


@row(7, "floor grants_from_us")
@define
class TermsRow(Row):
    floor: int = 0  # numbers up to this may have been granted in history that was lost
    grants_from_us: int = 0

    def place(self, seq: int, now_us: int, skew_us: int) -> None:
        if self.grants_from_us < 0:
            self.grants_from_us = now_us + ~self.grants_from_us

    def store(self, state: State) -> None:
        state[TERMS]["book"] = self
        state.fence = max(state.fence, self.floor)


CUSTODY: Table[CustodyRow] = Table.of("custody", CustodyRow)
TERMS: Table[TermsRow] = Table.of("terms", TermsRow)
_NEVER_SEALED, _NEVER_RESTORED = CustodyRow(), TermsRow()


def custody(state: State) -> CustodyRow:
    return state[CUSTODY]["book"] or _NEVER_SEALED


def terms(state: State) -> TermsRow:
    return state[TERMS]["book"] or _NEVER_RESTORED
