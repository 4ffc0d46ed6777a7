"""Trying an intent until it succeeds: after any look that its rule asks for, and a wait in line."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from leasebook.commit.engine import Engine
from leasebook.commit.jobs import Job
from leasebook.commit.presence import TRY_SECONDS
from leasebook.journal import StoreError
from leasebook.lifecycle import Refused, State, limits
from leasebook.lifecycle.operations.intents import Intent, Unobserved
from leasebook.lifecycle.operations.line import Leave, Wait
from leasebook.lifecycle.operations.precedence import Standing, place_name
from leasebook.lifecycle.state import places

from .plans import (
    WORTH_WAITING,
    Pause,
    Plan,
    Retrying,
    countdown,
    offload,
    persistently,
    until_free,
)
from .session import Session

_KEEP_BEFORE_US = 20_000_000  # a place is kept when it has no more than this left
_LISTENERS = 2  # so many at the front hear of each commit; waking all would slow a release
_GIVE_WAY_SECONDS = 0.003
_EVENTS_A_PLACE = 2  # a grant and a release
# The rest sleep for this share of the time that they expect to wait, within bounds for each place.
_SLEEP_SHARE, _LONGEST_SECONDS, _SHORTEST_SECONDS = 1 / 3, 0.01, 0.0001


class _Waiter:
    """One caller's place in line, and how long it sleeps between tries."""

    def __init__(self, engine: Engine, left: Callable[[], float]) -> None:
        self._engine, self._left, self._retrying = engine, left, Retrying()
        self._leave: Leave | None = None  # from before it may have a place
        self._last: tuple[int, float] | None = None  # how many were ahead when the line last moved

    def stay(self, refusal: Refused, tried: Job) -> Plan[None]:
        """Take or keep its place, and wait until it is time for the next try."""
        standing: Standing = refusal.standing
        own, wish, seq, ahead = standing.own, standing.wish, tried.seq, len(standing.ahead)
        if not (own and self._leave) or own.until_us - tried.now.book_us < _KEEP_BEFORE_US:
            self._leave = Leave(owner=wish.owner, place=place_name(wish))
            yield from persistently(kept := Job.of(Wait.of(wish)), self._left)
            seq += kept.seq == seq + 1  # it needn't wake for its own event
        if not self._last or ahead != self._last[0]:
            self._retrying.reset()
        first_has_waited = (tried.now.book_us - standing.first_since_us) / 1e6
        expected = ahead * self._seconds_a_place(ahead, first_has_waited)
        pause = until_free(refusal, tried, min(max(self._left(), 0), TRY_SECONDS))
        if ahead >= _LISTENERS:
            yield from self._sleep(pause.seconds, expected, seq, _EVENTS_A_PLACE * (ahead - 1))
            return
        yield from self._retrying.wait(pause._replace(seq=seq))
        if ahead:  # what has woken it is more likely the turn of the first, which needs the lock
            yield Pause(min(expected, _GIVE_WAY_SECONDS))
            self._retrying.woke()

    def _sleep(self, most_seconds: float, step: float, seq: int, events: int) -> Plan[None]:
        """Sleep in steps, until there are so many events after `seq`. Asking that takes no lock."""
        left, share = countdown(most_seconds), 1.0
        while (seconds := step * max(share, _SLEEP_SHARE)) < left():
            yield Pause(seconds)
            if (share := 1 - ((yield from offload(self._latest)) - seq) / events) <= 0:
                return
        yield Pause(max(left(), 0))

    def _latest(self) -> int:
        try:
            return self._engine.latest()[0]
        except StoreError:  # the next try meets it too
            return limits.COUNTER

    def _seconds_a_place(self, ahead: int, first_has_waited: float) -> float:
        """A share of what a step of the line has been taking, so that it is early for its turn."""
        now = time.monotonic()
        was_ahead, then = self._last or (2 * ahead, now - first_has_waited)
        if not self._last or ahead != was_ahead:
            self._last = ahead, now
        step = (now - then) / max(was_ahead - ahead, 1)
        # After a long standstill, a little more delay is worth less than an idle processor.
        return max(min(step * _SLEEP_SHARE, _LONGEST_SECONDS), step / 100, _SHORTEST_SECONDS)

    def leave(self) -> Plan[None]:
        """One try will do, since a waiter that has fallen silent is soon skipped."""
        if leave := self._leave:

            def if_there(state: State) -> list[Leave]:
                return [leave] if places.named(state, leave.place) else []

            yield Job(if_there)


def insist(
    session: Session,
    first: Intent[Any],
    left: Callable[[], float],
    attempt: Callable[[Intent[Any]], Plan[Job]],
) -> Plan[Any]:
    """The reply to the first `attempt` that succeeds while any time is `left`."""
    intent, waiter, retrying = first, None, None
    try:
        while True:
            job = yield from attempt(intent)
            if type(reply := job.replies[0]) is Unobserved:
                intent = yield from offload(partial(reply.look, session.observer))
                continue
            if not isinstance(reply, Refused):
                return reply
            if reply.code not in WORTH_WAITING or left() <= 0:
                raise reply
            if reply.standing:
                yield from (waiter := waiter or _Waiter(session.engine, left)).stay(reply, job)
                continue
            retrying = retrying or Retrying()
            yield from retrying.wait(until_free(reply, job, left()))
            intent = first if retrying.should_look_again() else intent
    except GeneratorExit, StoreError:
        raise
    except BaseException:
        if waiter:
            yield from waiter.leave()
        raise
