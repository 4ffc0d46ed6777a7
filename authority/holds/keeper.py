"""Keeps all of a process's holds on one book alive, with two threads.

One renews, in shared commits, and releases what nobody wants any more. The other never touches the
store, so that it can signal a loss on time while the first one hangs.
"""

import atexit
import math
import os
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from operator import attrgetter
from typing import Any

from leasebook.commit.engine import Behind, Engine
from leasebook.commit.jobs import Job
from leasebook.commit.threads import Background, log
from leasebook.journal.base import Stale, is_outage
from leasebook.lifecycle import Now, State, limits
from leasebook.lifecycle.state.leases import given_up
from leasebook.replay.fold import Seed

Hold = Any  # of `holding`, which needs this module

_TICK_SECONDS = 0.05  # how soon a jump of the wall clock, or a dropped handle, is noticed
_RETRY_SECONDS = 0.05
_CLOCK_SLACK_SECONDS = 0.02


class _Schedule:
    """Calls `duty` with every hold when the first of them is due. It returns when the next is."""

    def __init__(
        self,
        name: str,
        keeper: Keeper,
        duty: Callable[[list[Hold]], float],
        each_tick: Callable[[], bool] = lambda: False,
    ) -> None:
        self._keeper, self._duty, self._each_tick = keeper, duty, each_tick
        self._arrivals: deque[float] = deque()
        self._next, self._idle = math.inf, True
        self.background = Background(name, self._step)

    def add(self, at: float, now: float) -> None:
        self._arrivals.append(at)
        if self._idle or at - now < _TICK_SECONDS:
            self.background.wake()

    def _step(self) -> float | None:
        keeper, self._idle = self._keeper, True
        if not (self._each_tick() or self._arrivals or keeper.holds):
            return None
        self._idle = False
        while self._arrivals:
            self._next = min(self._next, self._arrivals.popleft())
        if self._next <= keeper.now():
            self._next = self._duty(list(keeper.holds.values()))
        return min(self._next - keeper.now(), _TICK_SECONDS)


class Keeper:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.pid = engine, os.getpid()
        self.holds: dict[tuple[str, str], Hold] = {}
        self.dropped: deque[Any] = deque()  # anchors whose subjects have gone
        self._unwanted: set[Hold] = set()
        self._renewer = _Schedule("renew", self, self._renew, self.release_unwanted)
        self._guard = _Schedule("guard", self, self._check_deadlines)
        self._clocks = math.inf, 0.0  # the wall clock less the monotonic one, and its jumps
        self._failing = False
        _KEEPERS.add(self)

    def now(self) -> float:
        """Monotonic time, plus every forward jump of the wall clock.

        A suspend stops the monotonic clock while leases go on lapsing; a wall clock can go back.
        """
        gap, lead = self._clocks
        before = time.monotonic()
        wall = self.engine.clock()
        after = time.monotonic()
        # The gap between the clocks lies between these two, however long the reading took.
        least, most = wall - after, wall - before
        if least > gap + _CLOCK_SLACK_SECONDS:
            self._clocks = most, (lead := lead + least - gap)
        elif most < gap - _CLOCK_SLACK_SECONDS:
            self._clocks = most, lead
        return after + lead

    def add(self, hold: Hold) -> None:
        now = self.now()
        self.holds[hold.task, hold.key_digest] = hold
        self._guard.add(min(hold.deadline, hold.ends_at), now)
        self._renewer.add(hold.due, now)

    def remove(self, hold: Hold) -> None:
        if self.holds.get(key := (hold.task, hold.key_digest)) is hold:
            self.holds.pop(key, None)

    def release_soon(self, hold: Hold) -> None:
        self._unwanted.add(hold)
        self._renewer.background.wake()

    def flush(self) -> None:
        """Release now what no block has, since there may be no later."""
        for hold in list(self.holds.values()):
            hold.expect_entered(math.inf)
        self.release_unwanted()

    def close(self) -> None:
        self.flush()
        for hold in list(self.holds.values()):
            hold.lose("its Book was closed")

    def _check_deadlines(self, holds: list[Hold]) -> float:
        now = self.now()
        ends = (min(hold.deadline, hold.ends_at) for hold in holds if hold.in_time(now))
        return float(min(ends, default=math.inf))

    def release_unwanted(self) -> bool:
        """Returns whether some are left to try again."""
        with suppress(IndexError):
            while self.dropped:
                if hold := self.dropped.popleft().hold:
                    hold.abandon("its block or its handle had gone")
        holds = [hold for hold in list(self._unwanted) if hold.pending_release]
        if holds:
            job = Job(lambda state: [one for hold in holds for one in hold.last_release(state)])
            done = self._committed(job, f"release {len(holds)} leases, which will lapse", holds)
            for hold in holds:
                if done or self.now() > hold.deadline or not is_outage(job.error):
                    hold.pending_release = False
        self._unwanted.difference_update([h for h in list(self._unwanted) if not h.pending_release])
        return bool(self._unwanted)

    def _committed(self, job: Job, what: str, holds: list[Hold]) -> bool:
        self.engine.run([job])
        # An index may be being rebuilt, or a block have ended after its Book was closed.
        if (behind := isinstance(job.error, Behind)) or (job.error and self.engine.closed):
            with closing(self.engine.twin(_oldest_seed(holds) if behind else None)) as engine:
                engine.run([job.again()])
        if behind and isinstance(job.error, Stale):  # what followed the seed has been archived
            job.urgent = False
            self.engine.run([job.again()])
        if job.error and not self._failing:
            log.warning("could not %s: %s", what, job.error)
        self._failing = bool(job.error)
        return not job.error

    def _renew(self, holds: list[Hold]) -> float:
        now = self.now()
        for hold in holds:
            hold.expect_entered(now)
        # Those that are half-way to due come along, so that holds gather into few commits.
        ripe = [hold for hold in holds if hold.due - hold.ttl / 6 <= now]
        for start in range(0, len(ripe), limits.PAGE):
            self._renew_together(ripe[start : start + limits.PAGE])
        soonest = min((min(h.due, h.enter_by) for h in holds if h.active), default=math.inf)
        retry = min([_RETRY_SECONDS, *(hold.ttl / 10 for hold in holds)])
        return soonest if soonest > now else self.now() + retry

    def _renew_together(self, holds: list[Hold]) -> None:
        now = self.now()
        if not (batch := [hold for hold in holds if hold.in_time(now)]):
            return

        def ended(state: State, _: Now) -> list[bool]:
            return [
                not getattr(reply, "held", False) and given_up(state, hold.task, hold.key_digest)
                for hold, reply in zip(batch, job.replies, strict=True)
            ]

        first_tries = [hold.sent_at is None for hold in batch]
        job = Job([hold.renewal(now) for hold in batch], ended)
        job.urgent = job.seeding = True
        job.subject = None if batch[1:] else batch[0].task
        if self._committed(job, f"renew {len(batch)} leases", batch):
            for at, hold in enumerate(batch):
                hold.renewed(job.replies[at], job.seed, job.answer[at], first_tries[at])


def _oldest_seed(holds: list[Hold]) -> Seed:
    """The other holds' leases were written after it, so a fold from there meets them."""
    oldest: Seed = min((hold.seed for hold in holds), key=attrgetter("position"))
    ours = (hold for hold in holds if hold.seed.position == oldest.position)
    return oldest._replace(leases={hold.task: hold.seed.leases[hold.task] for hold in ours})


_KEEPERS: weakref.WeakSet[Keeper] = weakref.WeakSet()


@atexit.register
def _flush_all() -> None:
    for keeper in list(_KEEPERS):
        if keeper.pid == os.getpid():
            keeper.flush()
