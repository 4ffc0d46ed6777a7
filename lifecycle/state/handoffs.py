"""The table of handoffs, and the states that time gives them without an event."""

from typing import cast, get_args

from attrs import define

from leasebook.lifecycle.refusals import Refused
from leasebook.lifecycle.views import HandoffState

from .indexes import FOREVER, Entry, Index, refile
from .leases import LEASES, LeaseRow
from .rows import Row, row
from .tables import State, Table

WAITING: tuple[HandoffState, ...] = ("requested", "deferred")
OPEN: tuple[HandoffState, ...] = (*WAITING, "adopted")
STATES: tuple[HandoffState, ...] = get_args(HandoffState)
_SEQS = ("seq", "reason_seq", "progress_seq", "result_seq", "delivery_seq")


@row(
    3,
    "seq id sender receiver state deadline_us task generation in_step reason_seq progress_seq "
    "result_seq delivery_seq key",
)
@define(weakref_slot=False)
class HandoffRow(Row):
    seq: int  # its request; large values stay in the events that these numbers point to
    id: str
    sender: str
    receiver: str
    state: HandoffState
    deadline_us: int | None
    task: str | None
    generation: int | None  # the one offered, and after adoption the receiver's
    in_step: bool = False  # with the lease
    reason_seq: int = 0
    progress_seq: int = 0
    result_seq: int = 0
    delivery_seq: int = 0
    key: str | None = None  # the adoption's; None too if version 1 of the rules made it

    def lease(self, state: State) -> LeaseRow | None:
        return state[LEASES][self.task] if self.task else None

    def state_at(self, state: State, now_us: int) -> HandoffState:
        """An open handoff is `expired` from its deadline, and `abandoned` once its lease lapses."""
        if self.state not in OPEN:
            return self.state
        deadline_us = FOREVER if self.deadline_us is None else self.deadline_us
        lease = self.lease(state) if self.in_step else None
        if lease and lease.expires_us <= now_us and lease.expires_us < deadline_us:
            return "abandoned"
        return "expired" if deadline_us <= now_us else self.state

    def offered(self, state: State, now_us: int) -> LeaseRow | None:
        """The lease that goes with the work, while the generation that was offered is live."""
        lease = self.lease(state)
        return (
            lease if lease and lease.generation == self.generation and lease.live(now_us) else None
        )

    def offer_ended(self, state: State, now_us: int) -> bool:
        return bool(self.task) and self.state in WAITING and not self.offered(state, now_us)

    def place(self, seq: int, now_us: int, skew_us: int) -> None:
        for name in _SEQS:
            if getattr(self, name) < 0:
                setattr(self, name, seq)
        if self.deadline_us is not None and self.deadline_us < 0:
            self.deadline_us = now_us + ~self.deadline_us

    def store(self, state: State) -> None:
        handoffs, key = state[HANDOFFS], str(self.seq)
        before = None if self.seq == state.seq else handoffs[key]
        handoffs[key] = self
        if before is None:
            state[HANDOFF_SEQS][self.id] = self.seq
        if state.indexed and (old := before._entries() if before else ()) != (
            new := self._entries()
        ):
            refile(state, old, new)

    def _entries(self) -> tuple[Entry, ...]:
        until_us = self.deadline_us if self.state in OPEN and self.deadline_us else FOREVER
        # One that is in step counts for as long as its lease does, in the lease's own index.
        return (
            (INBOXES, f"{self.state}\0{self.receiver}", self.seq, 0 if self.in_step else until_us),
            (OUTBOXES, f"{self.state}\0{self.sender}", self.seq, until_us),
        )


HANDOFFS: Table[HandoffRow] = Table.of("handoffs", HandoffRow)  # by the seq of the request
HANDOFF_SEQS: Table[int] = Table("ids")

# For each stored state and agent, seqs in order of arrival.
INBOXES: Index[int] = Index("in")
OUTBOXES: Index[int] = Index("out")


def at(state: State, seq: int) -> HandoffRow:
    return cast(HandoffRow, state[HANDOFFS][str(seq)])


def find(state: State, id: str) -> HandoffRow:
    if (seq := state[HANDOFF_SEQS][id]) is None:
        raise Refused("unknown_handoff", f"this book has no handoff {id}", id=id)
    return at(state, seq)
