"""Each call is written once, as a generator of the steps at which it would block.

`drive` performs those steps in the caller's thread, and `leasebook.aio` awaits them.
"""

import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, NamedTuple

from leasebook.commit.jobs import BACKUP, Job
from leasebook.commit.presence import TRY_SECONDS
from leasebook.commit.threads import Flag, log
from leasebook.journal.base import is_outage
from leasebook.lifecycle import Now, Refused, State
from leasebook.lifecycle.operations import Intent
from leasebook.lifecycle.operations.precedence import WAITED_OUT
from leasebook.lifecycle.values import instant_us

from .session import Session

# A waiter looks again this often even if nothing is written, in case the clock has stepped.
RECHECK_SECONDS = 0.5
_FIRST_RETRY_SECONDS, _LONGEST_REST_SECONDS, _LOOK_AGAIN_SECONDS = 0.02, 0.05, 2.0
_TRYING_SHARE, _BURST_SECONDS = 0.1, 0.02
WORTH_WAITING = (*WAITED_OUT, "none_ready")


class Offload(NamedTuple):
    """Work that blocks, such as hashing files. The plan is sent its result."""

    work: Callable[[], Any]


class Pause(NamedTuple):
    """Wait for at most `seconds`: for an event after `seq`, or for `flag` to be set."""

    seconds: float
    seq: int | None = None
    flag: Flag | None = None

    def listen(self, session: Session, wake: Callable[[], object]) -> None:
        if self.seq is not None:
            session.notifier.subscribe(wake, self.seq, self.seconds)
        if self.flag:
            self.flag.listeners.add(wake)
            if self.flag.is_set():
                wake()

    def end(self, session: Session, wake: Callable[[], object]) -> None:
        session.notifier.unsubscribe(wake)
        if self.flag:
            self.flag.listeners.discard(wake)


type Plan[T] = Generator[Job | Offload | Pause, Any, T]


def commit[T](intent: Intent[T], despite: tuple[str, ...] = ()) -> Plan[T]:
    yield (job := Job.of(intent, despite))
    reply: T | Exception = job.error or job.replies[0]
    if isinstance(reply, Exception):
        raise reply
    return reply


def answered(job: Job) -> Plan[Any]:
    yield job
    if job.error:
        raise job.error
    return job.answer


def ask[T](question: Callable[[State, Now], T], grants: bool = False) -> Plan[T]:
    return answered(Job((), question, () if grants else BACKUP))


def offload[T](work: Callable[[], T]) -> Plan[T]:
    result: T = yield Offload(work)
    return result


def countdown(seconds: float) -> Callable[[], float]:
    """A function that tells how much of that time is left."""
    deadline = time.monotonic() + seconds
    return lambda: deadline - time.monotonic()


def persistently(job: Job, left: Callable[[], float]) -> Plan[Any]:
    """As `answered`, but an outage is waited out while any time is left."""
    yield job
    if getattr(job.error, "code", None) == "outcome_unknown":
        yield job.again()
    delay = _FIRST_RETRY_SECONDS
    while is_outage(job.error) and (seconds := left()) > 0:
        if delay == _FIRST_RETRY_SECONDS:
            log.warning("waiting for the store: %s", job.error)
        yield Pause(min(delay, seconds))
        delay = min(delay * 2, RECHECK_SECONDS)
        yield job.again()
    if job.error:
        raise job.error
    return job.answer


def each_job[T](plan: Plan[T], perform: Callable[[Job], Plan[Any]]) -> Plan[T]:
    """`plan`, with each of its jobs performed by that other plan."""
    result = None
    try:
        while True:
            step = plan.send(result)
            result = (yield from perform(step)) if isinstance(step, Job) else (yield step)
    except StopIteration as end:
        outcome: T = end.value
        return outcome


def until_free(refusal: Refused, job: Job, most_seconds: float) -> Pause:
    """The wait until what stood in the way of `job` may have gone."""
    if refusal.standing and refusal.standing.obstacles:  # a waiter may fall silent, with no event
        most_seconds = min(most_seconds, TRY_SECONDS)
    if at := refusal.facts.get("expires_at") or refusal.facts.get("ready_at"):
        due_in_us = instant_us("", at) - job.now.book_us + job.now.skew_us
        most_seconds = min(most_seconds, max(due_in_us / 1e6, 0.001))
    return Pause(min(most_seconds, RECHECK_SECONDS), job.seq)


class Retrying:
    """Paces the tries of a caller that waits, and says when files are to be looked at again."""

    def __init__(self) -> None:
        self._woke_at, self._looked_at = 0.0, time.monotonic()
        self._paid_at = 0.0  # when its tries so far will have been no more than their share

    def wait(self, pause: Pause) -> Plan[None]:
        """After a try in vain. However busy the book, such tries take a small share of the time."""
        if self._woke_at and pause.seq is not None:
            now = time.monotonic()
            due = max(self._paid_at, self._woke_at) + (now - self._woke_at) / _TRYING_SHARE
            self._paid_at = min(due, now + _BURST_SECONDS + _LONGEST_REST_SECONDS)
            if (rest := min(self._paid_at - now - _BURST_SECONDS, pause.seconds)) > 0:
                yield Pause(rest, None, pause.flag)
                pause = pause._replace(seconds=pause.seconds - rest)
        yield pause
        self.woke()

    def woke(self) -> None:
        self._woke_at = time.monotonic()

    def reset(self) -> None:
        """After a try that was not in vain."""
        self._woke_at = self._paid_at = 0.0

    def should_look_again(self) -> bool:
        if due := time.monotonic() - self._looked_at > _LOOK_AGAIN_SECONDS:
            self._looked_at = time.monotonic()
        return due


class Interrupted(BaseException):
    """Raised in a plan whose caller is being interrupted or cancelled, so that it can tidy up."""


def unwinding(plan: Plan[Any]) -> Plan[None]:
    with suppress(Interrupted):
        step = plan.throw(Interrupted())
        while True:
            step = plan.send((yield step))


def drive[T](session: Session, plan: Plan[T]) -> T:
    try:
        step = next(plan)
        while True:
            if isinstance(step, Job):
                session.engine.run((step,))
                step = next(plan)
            elif isinstance(step, Offload):
                step = plan.send(step.work())
            else:
                woken = Flag()
                try:
                    step.listen(session, woken.set)
                    woken.wait(step.seconds)
                finally:
                    step.end(session, woken.set)
                step = next(plan)
    except StopIteration as end:
        result: T = end.value
        return result
    except BaseException:
        if plan.gi_suspended:  # type: ignore[attr-defined]
            drive(session, unwinding(plan))
        raise
