"""The handle on a held lease."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self

from . import holding
from .core import Core
from .holding import Hold
from .lifecycle.views import Lease
from .plans import Plan, blocking, drive
from .taking import Drain


class Handle:
    """What the blocking and the asynchronous handle have in common."""

    def __init__(self, hold: Hold) -> None:
        self._subject, self._core = hold, hold.core
        self.task, self.owner, self.key = hold.task, hold.lease.owner, hold.key
        self.generation, self.fence = hold.lease.generation, hold.lease.fence

    @property
    def lease(self) -> Lease:
        """As of the last renewal."""
        return self._subject.lease

    def __repr__(self) -> str:
        return f"<held: generation {self.generation} of {self.task!r}>"


class Held(Handle):
    """A lease that is being renewed in the background. Leaving its `with` block releases it."""

    check = blocking(holding.check)
    finish = blocking(holding.finish)
    release = blocking(holding.release)
    transfer = blocking(holding.transfer)
    offer = blocking(holding.offer)

    @property
    def lost(self) -> threading.Event:
        """Set, before the lease can expire, once it is lost."""
        return self._subject.lost

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._subject.leave(error)


@contextmanager
def holding_one(core: Core, plan: Plan[Hold]) -> Iterator[Held]:
    with Held(drive(core, plan)) as held:
        yield held


def holding_each(core: Core, drain: Drain) -> Iterator[Held]:
    while hold := drive(core, drain.next()):
        with Held(hold) as held:  # in case the caller's loop has no `with` of its own
            yield held
