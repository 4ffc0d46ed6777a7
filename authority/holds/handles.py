"""The handles on a held lease and on a job."""

import threading
import weakref
from _thread import start_new_thread
from collections.abc import Callable, Iterator
from functools import partial
from types import TracebackType
from typing import Any, Self, cast

from leasebook.calls.methods import blocking
from leasebook.calls.plans import Plan, drive
from leasebook.lifecycle.views import Handoff, Lease

from . import holding, serving
from .feeding import Feed
from .holding import Hold, LeaseLost


class _BlockExit:
    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, handle: Handle | None, kind: type) -> Callable[..., Any]:
        if handle is None:
            return self._method
        bound = partial(self._method, handle)
        handle._exit = weakref.ref(bound)
        return bound


def block_exit[F: Callable[..., Any]](method: F) -> F:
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
        return self._subject.lease.owner

    @property
    def generation(self) -> int:
        """The task's fencing token."""
        return self._subject.lease.generation

    @property
    def fence(self) -> int:
        """The book's fencing token."""
        return self._subject.lease.fence

    @property
    def lease(self) -> Lease:
        """As of the last renewal or extension."""
        return self._subject.view()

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


class JobFacts(Handle):
    """What the blocking and the asynchronous job have in common."""

    @property
    def handoff(self) -> Handoff:
        """The request, as it was when this attempt began."""
        found: Handoff = self._subject.granted.handoff
        return found

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1."""
        return self.handoff.attempts[-1].number

    def __repr__(self) -> str:
        return f"<job: attempt {self.attempt} at handoff {self.handoff.id[:12]}>"


class _Blocking(Handle):
    check = blocking(holding.check)
    extend = blocking(holding.extend)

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


class Held(_Blocking):
    """A lease that is being renewed in the background. Leaving its `with` block releases it."""

    finish = blocking(holding.finish)
    release = blocking(holding.release)
    transfer = blocking(holding.transfer)
    offer = blocking(holding.offer)


class Job(JobFacts, _Blocking):
    """One attempt at a request. Leaving its `with` block without a report ends the attempt."""

    report = blocking(serving.report)
    progress = blocking(serving.progress)
    abort = blocking(serving.abort)


def each[H: _Blocking](kind: type[H], feed: Feed) -> Iterator[H]:
    """Not a generator, which an exception would end."""

    def following() -> H | None:
        handle = kind(hold := feed.new_hold())
        return handle if handle._or_abandon(feed.next(hold)) else None

    return iter(following, None)
