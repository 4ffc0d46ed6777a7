"""Each call is written once, as a generator of the steps at which it would block.

`drive` performs those steps in the caller's thread, and `leasebook.aio` awaits them.
"""

import threading
import time
from collections.abc import Callable, Generator
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from .core import Core
from .engine import BACKUP, Job
from .lifecycle import Refused, State
from .lifecycle.commands import Command
from .lifecycle.state import Now
from .lifecycle.values import instant_us

T = TypeVar("T")
P = ParamSpec("P")

# A waiter looks again this often even if nothing is written, in case the clock has stepped.
RECHECK_SECONDS = 0.5
_WORTH_WAITING = ("lease_held", "write_scope_conflict", "none_free", "grants_held")


class Offload(NamedTuple):
    """Work that blocks, such as hashing files. The plan is sent its result."""

    work: Callable[[], Any]


class Pause(NamedTuple):
    """Wait for an event after `seq`, for at most `seconds`."""

    seq: int
    seconds: float


Plan = Generator[Job | Offload | Pause, Any, T]


def commit(command: Command, job: Job | None = None) -> Plan[Any]:
    job = job or Job((command,))
    yield job
    if isinstance(reply := job.error or job.replies[0], Exception):
        raise reply
    return reply


def answered(job: Job) -> Plan[Any]:
    yield job
    if job.error:
        raise job.error
    return job.answer


def ask(question: Callable[[State, Now], T], grants: bool = False) -> Plan[T]:
    return answered(Job(question=question, despite=() if grants else BACKUP))


def offload(work: Callable[[], T]) -> Plan[T]:
    result: T = yield Offload(work)
    return result


def pause(refusal: Refused, job: Job, deadline: float) -> Plan[None]:
    """Wait until what stood in the way of `job` may have gone, or give up with its refusal."""
    left = deadline - time.monotonic()
    if refusal.code not in _WORTH_WAITING or left <= 0:
        raise refusal
    lapses_in_us = instant_us("expires_at", refusal.expires_at) - job.now.book_us + job.now.skew_us
    yield Pause(job.seq, min(left, max(lapses_in_us / 1e6, 0.001), RECHECK_SECONDS))


def patiently(
    command: Command, wait: float, send: Callable[[Command, Job], Plan[T]] = commit
) -> Plan[T]:
    """Commit, trying again for `wait` seconds while someone else is in the way."""
    deadline = time.monotonic() + wait
    while True:
        job = Job((command,))
        try:
            return (yield from send(command, job))
        except Refused as refusal:
            yield from pause(refusal, job, deadline)


def drive(core: Core, plan: Plan[T]) -> T:
    try:
        step = next(plan)
        while True:
            if isinstance(step, Job):
                core.engine.run((step,))
                step = next(plan)
            elif isinstance(step, Offload):
                step = plan.send(step.work())
            else:
                woken = threading.Event()
                core.bell.subscribe(woken.set, step.seq)
                try:
                    woken.wait(step.seconds)
                finally:
                    core.bell.unsubscribe(woken.set)
                step = next(plan)
    except StopIteration as end:
        result: T = end.value
        return result


def blocking(call: Callable[Concatenate[Any, P], Plan[T]]) -> Callable[Concatenate[Any, P], T]:
    """A method that drives `call` on its object's `_subject`."""

    @wraps(call)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return drive(self._core, call(self._subject, *args, **kwargs))

    return method
