"""The table of handoffs, and the states that time and other handoffs give them without an event."""

from collections.abc import Iterator
from typing import cast, get_args

from attrs import define, field

from leasebook.lifecycle import limits
from leasebook.lifecycle.refusals import Refused
from leasebook.lifecycle.views import Ending, HandoffState

from . import queues, troubles
from .indexes import FOREVER, Entry, Index, refile
from .leases import LEASES, LeaseRow
from .rows import OWN, Row, later, row
from .tables import State, Table

WAITING: tuple[HandoffState, ...] = ("requested", "deferred")
OPEN: tuple[HandoffState, ...] = (*WAITING, "adopted")
STATES: tuple[HandoffState, ...] = get_args(HandoffState)
OUTSTANDING = tuple(state for state in STATES if state not in ("consumed", "cancelled"))
_TROUBLES: dict[HandoffState, troubles.Kind] = {
    "adopted": "abandoned",
    "abandoned": "abandoned",
    "expired": "abandoned",
    "reported": "failed",
    "declined": "declined",
}
_LONGEST_BACKOFF_US = limits.BACKOFF_SECONDS * 1_000_000

# An attempt's number, start, end, ending, and the event that ended it, or 0.
Past = tuple[int, int, int, str, int]
Blocked = dict[int, bool]  # what one question has found out so far, by seq


@row(
    3,
    "seq id sender receiver state deadline_us task generation in_step reason_seq progress_seq "
    "result_seq delivery_seq key pinned failed priority ready_us retries backoff_us after "
    "own_lease attempt started_us ended_us ending ending_seq earlier",
)
@define(weakref_slot=False)
class HandoffRow(Row):
    seq: int  # its request; large values stay in the events that these numbers point to
    id: str
    sender: str
    receiver: str
    state: HandoffState
    deadline_us: int | None
    task: str | None  # that of the offered lease
    generation: int | None  # the one offered, and after adoption the receiver's
    in_step: bool = False  # with its lease
    reason_seq: int = 0
    progress_seq: int = 0
    result_seq: int = 0
    delivery_seq: int = 0
    key: str | None = None  # the adoption's; None too if version 1 of the rules made it
    pinned: bool = False  # it has inputs
    failed: bool = False  # says its result
    priority: int = 0
    ready_us: int = 0
    retries: int = 0  # attempts that may follow the one that is running, or is next
    backoff_us: int = 0  # before the first of those
    after: tuple[int, ...] = ()  # the handoffs that it follows, until it is adopted
    own_lease: bool = False  # its lease is that, and not an offered one
    # The latest attempt, and those before it.
    attempt: int = 0
    started_us: int = 0
    ended_us: int = 0
    ending: str | None = None
    ending_seq: int = 0
    earlier: tuple[Past, ...] = ()
    unmet: int = field(default=0, eq=False)  # of `after`, how many have not succeeded

    @property
    def own_task(self) -> str:
        return queues.OWN_TASK + self.id

    @property
    def succeeded(self) -> bool:
        return self.state in ("reported", "consumed") and not self.failed

    @property
    def trouble(self) -> troubles.Kind | None:
        """The kind that it is, or will be if it ends with no event of its own."""
        if self.state not in WAITING:
            return _TROUBLES.get(self.state) if self.failed or self.state != "reported" else None
        if self.task or self.deadline_us:
            return "unadoptable"
        return "blocked" if self.unmet else None

    def lease(self, state: State) -> LeaseRow | None:
        task = self.own_task if self.own_lease else self.task
        return state[LEASES][task] if task else None

    def offered(self, state: State, now_us: int) -> LeaseRow | None:
        """The lease that goes with the work, while the generation that was offered is live."""
        lease = state[LEASES][self.task] if self.task else None
        return (
            lease if lease and lease.generation == self.generation and lease.live(now_us) else None
        )

    def offer_ended(self, state: State, now_us: int) -> bool:
        return bool(self.task) and self.state in WAITING and not self.offered(state, now_us)

    def settled(self, state: State, now_us: int) -> HandoffRow:
        """The row with what a lapse or its deadline has done to it. That may be this very row."""
        if self.state not in OPEN:
            return self
        found, deadline_us = self, FOREVER if self.deadline_us is None else self.deadline_us
        lease = self.lease(state) if self.in_step else None
        if lease and lease.expires_us <= now_us and lease.expires_us < deadline_us:
            found = self.interrupted("lapsed", lease.expires_us, lease.expires_us)
        if deadline_us <= now_us and found.state in OPEN:
            return found.ended("expired", "expired", deadline_us)
        return found

    def state_at(self, state: State, now_us: int, known: Blocked | None = None) -> HandoffState:
        found = (
            self.settled(state, now_us).state if self.in_step or self.deadline_us else self.state
        )
        if found not in WAITING:
            return found
        if self.task and not self.offered(state, now_us):
            return "abandoned"
        return "blocked" if self.after and _is_blocked(state, self, now_us, known) else found

    def ended(self, target: HandoffState, ending: Ending, at_us: int = OWN) -> HandoffRow:
        """In that state, and with that end to any attempt that is running."""
        after = self.but(state=target, in_step=False)
        if self.state == "adopted" and self.attempt:
            after.ending, after.ended_us, after.ending_seq = ending, at_us, min(at_us, 0)
        return after

    def interrupted(self, ending: Ending, at_us: int = OWN, from_us: int = OWN) -> HandoffRow:
        """After an attempt that gave no report. Its back-off counts from `from_us`."""
        if ending == "returned":
            return self.ended("requested", ending)
        if self.retries:
            after = self.ended("requested", ending, at_us)
            after.ready_us = later(self.backoff_us) if from_us < 0 else from_us + self.backoff_us
            after.retries -= 1
            after.backoff_us = min(2 * self.backoff_us, _LONGEST_BACKOFF_US)
            return after
        if ending == "aborted":
            return self.ended("reported", ending).but(failed=True, result_seq=OWN)
        return self.ended("abandoned", ending, at_us)

    def place(self, seq: int, now_us: int, skew_us: int) -> None:
        if self.seq < 0:
            self.seq = seq
        elif min(self.reason_seq, self.progress_seq, self.result_seq, self.delivery_seq) < 0:
            for name in ("reason_seq", "progress_seq", "result_seq", "delivery_seq"):
                if getattr(self, name) < 0:
                    setattr(self, name, seq)
        if self.deadline_us is not None and self.deadline_us < 0:
            self.deadline_us = now_us + ~self.deadline_us
        if self.ready_us < 0:
            self.ready_us = now_us + ~self.ready_us
        if self.started_us < 0:
            self.started_us = now_us
        if self.ended_us < 0:
            self.ended_us, self.ending_seq = now_us, seq

    def store(self, state: State) -> None:
        handoffs, key = state[HANDOFFS], str(self.seq)
        before = None if self.seq == state.seq else handoffs[key]
        handoffs[key] = self
        if before is None:
            state[HANDOFF_SEQS][self.id] = self.seq
        if not state.indexed:
            return
        self.unmet = before.unmet if before else len(self.after)
        old, new = before._entries(state) if before else [], self._entries(state)
        if before is None and self.after:
            new += [(FOLLOWERS, str(seq), self.seq, FOREVER) for seq in self.after]
        if self.own_lease and before and (self.retries or before.retries):
            retry = self.in_step and self.retries and (self.priority, self.backoff_us)
            state[queues.RETRIES][self.own_task] = retry or None
        if old != new or (self.in_step and self.retries):
            refile(state, old, new)
        self._recount(state, before)
        if self.result_seq == state.seq and not self.failed:
            _free_followers(state, key)

    def _recount(self, state: State, before: HandoffRow | None) -> None:
        """One that is adopted is counted but not filed, which spares most jobs an index."""
        old, new = before.trouble if before else None, self.trouble
        if before and old:
            troubles.count(state, old, -1)
            if before.state == "adopted":
                old, state[troubles.ATTEMPTED_US][self.receiver] = None, state.now_us
        if new:
            troubles.count(state, new, 1)
            if self.state == "adopted":
                new = None
        if old != new:
            refile(state, (before or self)._trouble_entries(old), self._trouble_entries(new))

    def _trouble_entries(self, kind: troubles.Kind | None) -> Iterator[Entry]:
        """A deadline says until when it may be live. An offer is found from its lease."""
        offers = kind == "unadoptable" and self.task
        if kind:
            yield troubles.FILED, kind, self.seq, 0 if offers else self.deadline_us or 0
        if offers:
            yield troubles.OFFERS, troubles.offer(offers, self.generation), self.seq, FOREVER

    def _entries(self, state: State) -> list[Entry]:
        until_us = self.deadline_us if self.state in OPEN and self.deadline_us else FOREVER
        # A last attempt counts for as long as its lease does, in the lease's own index.
        inbox_us = 0 if self.in_step and not self.retries else until_us
        entries: list[Entry] = [
            (INBOXES, f"{self.state}\0{self.receiver}", self.seq, inbox_us),
            (OUTBOXES, f"{self.state}\0{self.sender}", self.seq, until_us),
        ]
        if self.state == "requested" and not self.unmet:
            from_us = self.ready_us
        elif self.in_step and self.retries and (lease := self.lease(state)):
            from_us = lease.expires_us + self.backoff_us
        else:
            return entries
        place = self.receiver, self.priority, self.seq
        return [*entries, queues.entry(*place, from_us, self.deadline_us, bool(self.task))]


HANDOFFS: Table[HandoffRow] = Table.of("handoffs", HandoffRow)  # by the seq of the request
HANDOFF_SEQS: Table[int] = Table("ids")

# For each stored state and agent, seqs in order of arrival.
INBOXES: Index[int] = Index("in")
OUTBOXES: Index[int] = Index("out")
FOLLOWERS: Index[int] = Index("after")  # for each handoff, those that wait for it to succeed


def at(state: State, seq: int) -> HandoffRow:
    return cast(HandoffRow, state[HANDOFFS][str(seq)])


def find(state: State, id: str) -> HandoffRow:
    if (seq := state[HANDOFF_SEQS][id]) is None:
        raise Refused("unknown_handoff", f"this book has no handoff {id}", id=id)
    return at(state, seq)


def _free_followers(state: State, key: str) -> None:
    for seq in list(FOLLOWERS.walk(state, key)):
        before = at(state, seq)
        state[HANDOFFS][str(seq)] = after = before.but(unmet=before.unmet - 1)
        refile(state, [(FOLLOWERS, key, seq, 0)], after._entries(state)[2:])
        after._recount(state, before)


def _is_blocked(state: State, first: HandoffRow, now_us: int, known: Blocked | None) -> bool:
    """Whether any handoff that it follows, however far back, has ended without success."""
    known = {} if known is None else known
    path = [(first.seq, iter(first.after))]  # not by recursion, since a chain may be long
    while path:
        if (seq := next(path[-1][1], None)) is None:
            known[path.pop()[0]] = False
        elif known.get(seq) is not False and not (cause := at(state, seq)).succeeded:
            still_open = cause.settled(state, now_us).state in OPEN
            if seq in known or not still_open or cause.offer_ended(state, now_us):
                known.update((on_the_way, True) for on_the_way, _ in path)
                return True
            path.append((seq, iter(cause.after)))
    return False
