"""What `drain` and `serve` share: they give out one hold after another, at the caller's pace."""

from abc import ABC, abstractmethod

from leasebook.calls.plans import RECHECK_SECONDS, Pause, Plan
from leasebook.calls.session import Session, new_key
from leasebook.commit.threads import Flag
from leasebook.lifecycle import values

from .holding import Hold


class Feed(ABC):
    def __init__(self, session: Session, ttl_us: int, time_limit: values.Duration | None) -> None:
        self._session, self._ttl_us = session, ttl_us
        self._time_limit = values.time_limit(time_limit)
        self._held: set[Hold] = set()
        self._last: Hold | None = None
        self._changed = Flag()

    def new_hold(self) -> Hold:
        return Hold(self._session, self._ttl_us, new_key(), self._time_limit)

    def next(self, hold: Hold) -> Plan[bool]:
        """Get `hold` a lease, once the last one was entered or has ended. False at the end."""
        self._changed.clear()
        while self._last and self._last.active and not self._last.entered:
            yield Pause(RECHECK_SECONDS, flag=self._changed)
            self._changed.clear()
        return (yield from self._take(hold))

    @abstractmethod
    def _take(self, hold: Hold) -> Plan[bool]: ...

    @abstractmethod
    def _notice(self, hold: Hold) -> None:
        """A hold that it gave out has been entered, or has ended. Any thread may call this."""

    def _give_out(self, hold: Hold) -> None:
        hold.on_change, self._last = self._notice, hold
        hold.enter_by = hold.keeper.now() + hold.ttl
        self._held.add(hold)
        if not hold.active:
            self._notice(hold)
