"""Following a sender's handoffs until each has ended."""

import math
import time
from collections import deque
from collections.abc import Iterable
from itertools import islice

from leasebook.commit.jobs import LAG, Job
from leasebook.lifecycle import Now, Refused, State, limits, replies, values
from leasebook.lifecycle.refusals import invalid
from leasebook.lifecycle.state import handoffs
from leasebook.lifecycle.state.agents import known
from leasebook.lifecycle.state.handoffs import OPEN, OUTBOXES, OUTSTANDING, STATES, HandoffRow
from leasebook.lifecycle.views import Handoff

from .plans import RECHECK_SECONDS, Pause, Plan, Retrying, countdown, persistently
from .session import Session

_VIEWS = 100  # made at a time, since each may be large


class Results:
    """Events say which handoffs to look at. Time ends some without one, so all get a round too.

    Each turn does a bounded share of the work, so that it holds up no writer.
    """

    def __init__(
        self,
        session: Session,
        agent: str,
        ids: Iterable[str] | None,
        timeout: values.Duration | None,
    ) -> None:
        self._session, self._agent = session, values.name("agent", agent)
        self._ids = None if ids is None else deque(values.handoffs("ids", ids, limits.COUNTER - 1))
        self._patience = math.inf if timeout is None else values.seconds("timeout", timeout)
        self._left, self._restores = countdown(self._patience), session.engine.restores
        self._seq: int | None = None  # the last event that it has read
        self._unlisted = self._whole_outbox()
        self._pending: set[int] = set()
        self._given: set[int] = set()
        self._revivable: dict[int, str] = {}  # given out in a state that a retry can undo
        self._unchecked: deque[int] = deque()
        self._checked, self._round_at = 0, time.monotonic() + RECHECK_SECONDS / 5

    def _whole_outbox(self) -> dict[str, int]:
        """By state, the seq after which it is yet to be listed."""
        return dict.fromkeys(OUTSTANDING if self._ids is None else (), 0)

    def _list(self, state: State) -> None:
        known(state, self._agent)
        if self._ids:
            for _ in range(min(len(self._ids), limits.PAGE)):
                row = handoffs.find(state, self._ids[0])
                if row.sender != self._agent:
                    message = f"the sender of handoff {row.id[:12]} is not {self._agent!r}"
                    raise Refused("not_your_handoff", message, id=row.id, agent=self._agent)
                self._follow(row.seq)
                self._ids.popleft()
        for filed, after in list(self._unlisted.items()):
            walk = OUTBOXES.walk(state, f"{filed}\0{self._agent}", after=after)
            for seq in (page := list(islice(walk, limits.PAGE))):
                self._follow(seq)
                self._unlisted[filed] = seq
            if len(page) < limits.PAGE:
                del self._unlisted[filed]

    def _follow(self, seq: int) -> None:
        if seq not in self._given:
            self._unchecked.append(seq)
            self._pending.add(seq)

    def _read_events(self, state: State, after: int) -> None:
        for event in self._session.engine.events(after, state.seq):
            for row in event.rows:
                if type(row) is not HandoffRow:
                    continue
                if row.seq in self._pending or row.seq in self._revivable:
                    self._unchecked.append(row.seq)
                elif self._ids is None and row.sender == self._agent and row.state in OUTSTANDING:
                    self._follow(row.seq)  # it is new, or has moved while the outbox was listed
                if event.intent.kind == "retry":  # it may have unblocked some
                    self._unchecked += self._revivable
            self._seq = event.seq

    def _look(self, state: State, now: Now) -> list[tuple[int, Handoff | None]]:
        """Those that have changed: with their view if they have ended, else without."""
        if self._restores != self._session.engine.restores:
            raise invalid("ids", "are of a history that a restore has replaced")
        self._seq = state.seq if self._seq is None else self._seq
        try:
            self._read_events(state, self._seq)
        except Refused:  # they have been archived, so everything is looked at again
            if self._ids is None:  # some may have joined the outbox and left it meanwhile
                left = dict.fromkeys(set(STATES).difference(OUTSTANDING), self._seq)
                self._unlisted = left | self._unlisted | self._whole_outbox()
            self._seq = state.seq
            self._unchecked += (*self._pending, *self._revivable)
        self._list(state)
        changed: dict[int, Handoff | None] = {}
        blocked: handoffs.Blocked = {}
        self._checked = 0
        for seq in islice(self._unchecked, limits.PAGE):
            self._checked += 1
            row = handoffs.at(state, seq)
            found = row.state_at(state, now.book_us, blocked)
            standing = f"{found} {row.attempt}"
            if found in OPEN:
                if seq in self._revivable:
                    changed[seq] = None
            elif seq in self._pending or (
                found in OUTSTANDING and self._revivable.get(seq, standing) != standing
            ):
                changed[seq] = replies.handoff(state, row, now, None, blocked)
                if len(changed) >= _VIEWS:
                    break
        return list(changed.items())

    def more(self) -> Plan[list[Handoff]]:
        """The next that have ended; none once all have."""
        retrying = Retrying()
        while True:
            started, job = time.monotonic(), Job((), self._look, LAG)
            if not self._unchecked and started >= self._round_at:
                self._unchecked += self._pending
                # About a twentieth of the time, however many there are.
                self._round_at = started + max(RECHECK_SECONDS / 5, len(self._pending) / 10_000)
            changed = yield from persistently(job, self._left)
            for _ in range(self._checked):
                self._unchecked.popleft()
            if ended := [view for seq, view in changed if self._noted(seq, view) and view]:
                return sorted(ended, key=lambda view: view.result.seq if view.result else math.inf)
            if self._unchecked or self._ids or self._unlisted or self._seq != job.seq:
                continue
            if not self._pending:
                return []
            if self._left() <= 0:
                count = len(self._pending)
                message = f"{count:,} handoffs have not ended after {self._patience:g} s"
                raise Refused("timed_out", message, pending=count)
            seconds = min(self._left(), max(self._round_at - time.monotonic(), 0))
            yield from retrying.wait(Pause(seconds, job.seq))

    def _noted(self, seq: int, view: Handoff | None) -> bool:
        self._revivable.pop(seq, None)
        if view is None:
            self._pending.add(seq)
            return False
        self._given.add(seq)
        self._pending.discard(seq)
        if view.state in ("abandoned", "blocked") or (view.result and view.result.failed):
            self._revivable[seq] = (
                f"{view.state} {view.attempts[-1].number if view.attempts else 0}"
            )
        return True
