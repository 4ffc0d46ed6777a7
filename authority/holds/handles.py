"""The handle on a held lease."""

import threading
import weakref
from _thread import start_new_thread
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar, cast

from leasebook.calls.methods import blocking
from leasebook.calls.plans import Plan, drive
from leasebook.lifecycle.views import Lease

from . import holding
from .draining import Drain
from .holding import Hold, LeaseLost

F = TypeVar("F", bound=Callable[..., Any])


class _BlockExit:
    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, handle: "Handle | None", kind: type) -> Callable[..., Any]:
        if handle is None:
            return self._method
        bound = partial(self._method, handle)
        handle._exit = weakref.ref(bound)
        return bound


def block_exit(method: F) -> F:
    """Lets a handle see its `with` block end, even if an exception keeps `method` from running.

    The statement keeps the bound method for exactly as long as the block lasts.
    """
    return cast(F, _BlockExit(method))


class Handle:
    """What the blocking and the asynchronous handle have in common."""

    def __init__(self, hold: Hold, taking: Callable[[], Plan[None]] | None = None) -> None:
        self._subject, self._session, self._taking = hold, hold.session, taking
        self._exit: Callable[[], object] = lambda: None
        hold.anchor("handle", self)

    @property
    def task(self) -> str:
        """The task's name."""
        return self._subject.task

    @property
    def key(self) -> str:
        """The key of this execution."""
        return self._subject.key

    @property
    def owner(self) -> str:
        """Who holds it."""
        return self.lease.owner

    @property
    def generation(self) -> int:
        """The task's fencing token."""
        return self.lease.generation

    @property
    def fence(self) -> int:
        """The book's fencing token."""
        return self.lease.fence

    @property
    def lease(self) -> Lease:
        """As of the last renewal."""
        return self._subject.lease

    def _entering(self) -> Plan[None]:
        if self._exit():
            self._subject.anchor("block", self._exit())
        taking, self._taking = self._taking, None
        if taking:
            yield from taking()
        self._subject.enter()

    def __repr__(self) -> str:
        if not self.task:
            return "<held: not entered yet>"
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

    def _or_abandon(self, plan: Plan[Any], cause: BaseException | None = None) -> Any:
        hold = self._subject
        try:
            return drive(self._session, plan)
        except BaseException as error:
            try:
                hold.abandon(cause or error)
            except BaseException:  # another signal; they reach no thread but the main one
                start_new_thread(hold.abandon, (cause or error,))
                raise
            if not isinstance(error, LeaseLost):  # whose release has just been tried
                drive(self._session, hold.released())
            raise

    def __enter__(self) -> Self:
        self._or_abandon(self._entering())
        return self

    @block_exit
    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._or_abandon(self._subject.leave(error), error)


def next_held(drain: Drain) -> Held | None:
    held = Held(hold := drain.new_hold())
    return held if held._or_abandon(drain.next(hold)) else None
