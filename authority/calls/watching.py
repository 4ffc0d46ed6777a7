"""Following a live book."""

import math

from leasebook.commit.jobs import BACKUP, Job
from leasebook.lifecycle import Event, Now, State, values
from leasebook.lifecycle.refusals import invalid
lazy from leasebook.replay.audit.entries import Entry, entry

from .plans import RECHECK_SECONDS, Pause, Plan, countdown, persistently
from .session import Session


class Cursor:
    def __init__(self, session: Session, since: int, timeout: values.Duration | None) -> None:
        self._session, self._seq = session, values.counter("since", since)
        self._patience = math.inf if timeout is None else values.seconds("timeout", timeout)
        self._restores = session.engine.restores

    def _next_events(self, state: State, now: Now) -> list[Event]:
        if self._restores != self._session.engine.restores:
            raise invalid("since", f"is {self._seq}, in a history that a restore has replaced")
        if self._seq > state.seq:
            raise invalid("since", f"is {self._seq}, but this book ends at event {state.seq}")
        return self._session.engine.events(self._seq, state.seq)

    def more(self) -> Plan[list[Entry]]:
        """The next events; none once the time-out has passed without any."""
        left = countdown(self._patience)
        while True:
            job = Job(question=self._next_events, despite=BACKUP)
            events = yield from persistently(job, left)
            if events or left() <= 0:
                self._seq += len(events)
                return list(map(entry, events))
            yield Pause(min(left(), RECHECK_SECONDS), job.seq)
