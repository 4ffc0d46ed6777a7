"""Keeps all of a process's holds on one book alive, with two threads.

One renews, in shared commits. The other never touches the store, so that it can signal a loss on
time while the first one hangs.
"""

import math
import threading
import time
from typing import TYPE_CHECKING

from .core import log
from .engine import Engine, Job
from .journal import StoreError
from .lifecycle import State, limits
from .lifecycle.state import Now

if TYPE_CHECKING:
    from .holding import Hold

_TICK_SECONDS = 0.05  # how soon a jump of the wall clock is noticed
_RETRY_SECONDS = 0.05
_LINGER_SECONDS = 1.0


class Keeper:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.holds: dict[tuple[str, str], Hold] = {}
        self._changed = threading.Condition()
        self._running: set[str] = set()
        self._next = {"renew": math.inf, "guard": math.inf}
        self._lead, self._gap = 0.0, math.inf
        self._clock_lock = threading.Lock()

    def now(self) -> float:
        """Monotonic time, plus every forward jump of the wall clock.

        A suspend stops the monotonic clock while leases go on lapsing; a wall clock can go back.
        """
        with self._clock_lock:
            before = time.monotonic()
            wall = self.engine.clock()
            after = time.monotonic()
            # The gap between the clocks lies between these two, however long the reading took.
            least, most = wall - after, wall - before
            if least > self._gap + 0.02:
                self._lead += least - self._gap
            self._gap = most if abs(most - self._gap) > 0.02 else self._gap
            return after + self._lead

    def add(self, hold: "Hold") -> None:
        with self._changed:
            self.holds[hold.task, hold.key_digest] = hold
            for duty, at in (("renew", hold.due), ("guard", hold.deadline)):
                if duty not in self._running:
                    self._running.add(duty)
                    name = f"leasebook-{duty}"
                    threading.Thread(
                        target=self._serve, args=[duty], name=name, daemon=True
                    ).start()
                if at < self._next[duty]:
                    self._next[duty] = at
                    self._changed.notify_all()

    def remove(self, hold: "Hold") -> None:
        with self._changed:
            if self.holds.get((hold.task, hold.key_digest)) is hold:
                del self.holds[hold.task, hold.key_digest]

    def close(self) -> None:
        for hold in list(self.holds.values()):
            hold.lose("its Book was closed")

    def _serve(self, duty: str) -> None:
        while holds := self._when_due(duty):
            try:
                at = self._renew(holds) if duty == "renew" else self._guard(holds)
            except Exception:  # this thread must outlive any one failure
                log.exception("could not %s holds", duty)
                at = self.now() + _RETRY_SECONDS
            with self._changed:
                self._next[duty] = min(self._next[duty], at)

    def _when_due(self, duty: str) -> "list[Hold]":
        needed_at = time.monotonic()
        with self._changed:
            while self.holds or time.monotonic() - needed_at < _LINGER_SECONDS:
                left = self._next[duty] - self.now()
                if self.holds:
                    needed_at = time.monotonic()
                if left <= 0:
                    self._next[duty] = math.inf
                    if self.holds:
                        return list(self.holds.values())
                else:
                    self._changed.wait(min(left, _TICK_SECONDS))
            self._running.remove(duty)
            return []

    def _guard(self, holds: "list[Hold]") -> float:
        now = self.now()
        return min((hold.deadline for hold in holds if hold.in_time(now)), default=math.inf)

    def _renew(self, holds: "list[Hold]") -> float:
        now = self.now()
        # Those that are half-way to due come along, so that holds gather into few commits.
        ripe = [hold for hold in holds if hold.due - hold.ttl / 6 <= now]
        for start in range(0, len(ripe), limits.PAGE):
            self._renew_together(ripe[start : start + limits.PAGE])
        soonest = min((hold.due for hold in holds if hold.active), default=math.inf)
        retry = min(_RETRY_SECONDS, *(hold.ttl / 10 for hold in holds))
        return soonest if soonest > now else self.now() + retry

    def _renew_together(self, holds: "list[Hold]") -> None:
        # A hold whose lock is taken is being released or transferred.
        locked = [hold for hold in holds if hold.lock.acquire(False)]
        try:
            self.renew(locked)
        except StoreError as error:
            log.warning("could not renew %d leases: %s", len(locked), error)
        finally:
            for hold in locked:
                hold.lock.release()

    def renew(self, holds: "list[Hold]") -> None:
        """Renew in one commit. The caller has the lock of each."""
        now = self.now()
        if not (batch := [hold for hold in holds if hold.in_time(now)]):
            return

        def given_up(state: State, _: Now) -> list[bool]:
            return [
                not getattr(reply, "held", False) and state.given_up(hold.task, hold.key_digest)
                for hold, reply in zip(batch, job.replies, strict=True)
            ]

        first_tries = [hold.sent_at is None for hold in batch]
        job = Job([hold.renewal(now) for hold in batch], given_up)
        self.engine.call(job)
        now = self.now()
        for at, hold in enumerate(batch):
            hold.renewed(now, job.replies[at], job.answer[at], first_tries[at])
