"""Lets a client cancel a tool call: it stops waiting, and gives back whatever it took."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar

from leasebook.calls.plans import Pause, Plan, unwinding
from leasebook.commit.threads import Flag
from leasebook.errors import Error


class Cancelled(Exception):
    pass


class Call:
    """One call of a tool, which runs in a thread of its own."""

    def __init__(self) -> None:
        self.cancelled, self.finished = Flag(), Flag()
        self.undoing: list[Callable[[], object]] = []

    def interruptible[T](self, plan: Plan[T]) -> Plan[T]:
        """`plan`, ended at its next pause if this call is cancelled."""
        result = None
        try:
            while True:
                step = plan.send(result)
                if not isinstance(step, Pause):
                    result = yield step
                    continue
                result = yield step._replace(flag=self.cancelled)
                if self.cancelled.is_set():
                    yield from unwinding(plan)
                    raise Cancelled
        except StopIteration as end:
            outcome: T = end.value
            return outcome

    def undo(self) -> None:
        """For a cancellation that came just as the call succeeded."""
        self.finished.wait()
        for step in reversed(self.undoing):
            with suppress(Error):
                step()


CURRENT: ContextVar[Call] = ContextVar("call")


def current() -> Call:
    return CURRENT.get(None) or Call()
