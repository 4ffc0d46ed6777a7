"""The calls of a book, for asyncio. None of them blocks the loop.

async with leasebook.aio.open("tasks.book") as book:
    async with book.hold("deploy", owner="me") as held: ...
"""

import asyncio
import math
import time
import weakref
from _thread import start_new_thread
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Self

from .calls import delivery, reading, sending
from .calls.awaiting import Driver, from_thread, in_thread
from .calls.collecting import Results
from .calls.methods import awaitable
from .calls.plans import Plan
from .calls.session import Options, Progress, Session
from .calls.watching import Cursor
from .commit.engine import Clock
from .holds import holding, serving, taking
from .holds.draining import Drain
from .holds.feeding import Feed
from .holds.handles import Handle, JobFacts, block_exit
from .holds.holding import Hold, LeaseLost
from .hosts import Host
from .journal.addresses import Location
from .journal.base import LOCK_TIMEOUT_SECONDS
from .lifecycle import limits, operations
from .lifecycle.status_views import BookStatus
from .lifecycle.values import Duration, Path
from .lifecycle.views import Handoff
from .replay.audit.entries import Entry

__all__ = ["Book", "Held", "Job", "open"]


class _Awaiting(Handle):
    check = awaitable(holding.check)
    extend = awaitable(holding.extend)

    def __init__(
        self, driver: Driver, hold: Hold, taking: Callable[[], Plan[None]] | None = None
    ) -> None:
        super().__init__(hold, taking)
        self._driver = driver
        self._loss = loss = _Loss()
        self.lost = loss.event
        # The hold must not lead back to this handle, or it could never see the handle go.
        hold.lost.listeners.add(partial(from_thread, driver.loop, loss.signal))

    async def _or_abandon(self, plan: Plan[Any], cause: BaseException | None = None) -> Any:
        hold = self._subject
        try:
            if isinstance(cause, GeneratorExit):  # a coroutine that is being closed can't wait
                return hold.abandon(cause)
            return await self._driver.drive(plan)
        except BaseException as error:
            try:
                hold.abandon(cause or error)
            except BaseException:  # another signal; they reach no thread but the main one
                start_new_thread(hold.abandon, (cause or error,))
                raise
            if not isinstance(error, (GeneratorExit, LeaseLost)):
                await self._driver.drive(hold.released())
            raise

    async def __aenter__(self) -> Self:
        await self._or_abandon(self._entering())
        self._loss.body = weakref.ref(body) if (body := asyncio.current_task()) else lambda: None
        return self

    @block_exit
    def __aexit__(
        self, kind: object, error: BaseException | None, trace: object
    ) -> Coroutine[Any, Any, None]:
        hold = self._subject
        try:
            error = self._loss.block_ended(error)
            # In no variable, since a traceback would keep that from going.
            return hold.anchor("block", self._or_abandon(hold.leave(error), error))
        except BaseException as trouble:
            start_new_thread(hold.abandon, (error or trouble,))
            raise


class _Loss:
    """Turns the loss of a lease into the cancellation of the task that is in its block."""

    def __init__(self) -> None:
        self.event = asyncio.Event()
        self.body: Callable[[], Any] = lambda: None
        self._cancelled = False

    def signal(self) -> None:
        self.event.set()
        if (body := self.body()) and not self._cancelled:
            self._cancelled = body.cancel()

    def block_ended(self, error: BaseException | None) -> BaseException | None:
        """The error, unless it is just that cancellation."""
        body, self.body = self.body(), lambda: None
        ours = body is not None and self._cancelled and body.uncancel() == 0
        return None if ours and isinstance(error, asyncio.CancelledError) else error


class Held(_Awaiting):
    """A lease that is being renewed. Losing it cancels the body of its `async with` block."""

    finish = awaitable(holding.finish)
    release = awaitable(holding.release)
    transfer = awaitable(holding.transfer)
    offer = awaitable(holding.offer)


class Job(JobFacts, _Awaiting):
    """One attempt at a request. Losing it cancels the body of its `async with` block."""

    report = awaitable(serving.report)
    progress = awaitable(serving.progress)
    abort = awaitable(serving.abort)


class _Feeding[H: _Awaiting]:
    def __init__(self, kind: type[H], driver: Driver, make: Callable[[], Feed]) -> None:
        self._kind, self._driver, self._make = kind, driver, make
        self._feed: Feed | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> H:
        self._feed = feed = self._feed or await self._driver.offload(self._make)
        handle = self._kind(self._driver, hold := feed.new_hold())
        if not await handle._or_abandon(feed.next(hold)):
            raise StopAsyncIteration
        return handle


class Book:
    """An open book, for the coroutines of one event loop."""

    def __init__(self, session: Session) -> None:
        self._subject, self._driver = session, Driver(session)
        self.location = session.engine.store.location

    acquire = awaitable(operations.leases.Acquire)
    claim = awaitable(operations.leases.Claim)
    renew = awaitable(operations.leases.Renew)
    extend = awaitable(operations.leases.Extend)
    transfer = awaitable(operations.leases.Transfer)
    release = awaitable(operations.leases.Release)
    revoke = awaitable(operations.leases.Revoke)
    reopen = awaitable(operations.leases.Reopen)

    register = awaitable(operations.agents.Register)
    bind = awaitable(operations.agents.Bind)
    revoke_binding = awaitable(operations.agents.RevokeBinding)
    archive_binding = awaitable(operations.agents.ArchiveBinding)

    request = awaitable(operations.handoffs.Request)
    adopt = awaitable(operations.attempts.Adopt)
    receive = awaitable(operations.attempts.Receive)
    defer = awaitable(operations.handoffs.Defer)
    decline = awaitable(operations.handoffs.Decline)
    report = awaitable(operations.attempts.Report)
    abort = awaitable(operations.attempts.Abort)
    retry = awaitable(operations.handoffs.Retry)
    consume = awaitable(operations.handoffs.Consume)
    cancel = awaitable(operations.handoffs.Cancel)

    submit = awaitable(sending.submit)
    deliver = awaitable(delivery.deliver)

    inspect = awaitable(reading.inspect)
    check = awaitable(reading.check)
    leases = awaitable(reading.leases)
    who = awaitable(reading.who)
    waiting = awaitable(reading.waiting)
    agents = awaitable(reading.agents)
    route = awaitable(reading.route)
    inbox = awaitable(reading.inbox)
    outbox = awaitable(reading.outbox)
    handoffs = awaitable(reading.handoffs)
    handoff = awaitable(reading.handoff)
    full_id = awaitable(reading.full_id)
    readiness = awaitable(reading.readiness)
    wait = awaitable(reading.wait)

    @property
    def head(self) -> Coroutine[Any, Any, int]:
        """Await it for the seq of the last committed event."""
        return self._driver.drive(reading.head(self._subject))

    async def status(self) -> BookStatus:
        """As `leasebook.Book.status`."""
        return await self._driver.drive(reading.status(self._subject))

    def hold(
        self,
        task: str | Iterable[str],
        *,
        owner: str,
        ttl: Duration = limits.DEFAULT_HOLD_SECONDS,
        wait: Duration = 0,
        scopes: Iterable[str] = (),
        reads: Iterable[str] = (),
        resume: str | None = None,
        time_limit: Duration | None = None,
    ) -> AbstractAsyncContextManager[Held]:
        """Hold a task, or any one of a list, for an `async with` block."""
        wish = {"owner": owner, "ttl": ttl, "wait": wait, "scopes": scopes, "reads": reads}
        return Held(self._driver, *taking.take(self._subject, task, resume, time_limit, **wish))

    def drain(
        self,
        tasks: Iterable[str],
        *,
        owner: str,
        ttl: Duration = limits.DEFAULT_HOLD_SECONDS,
        wait: Duration = math.inf,
        attempts: int = limits.DEFAULT_DRAIN_ATTEMPTS,
        time_limit: Duration | None = None,
    ) -> AsyncIterator[Held]:
        """Claim one task after another until all are done. Use each in an `async with` block."""
        make = partial(Drain, self._subject, tasks, owner, ttl, wait, attempts, time_limit)
        return _Feeding(Held, self._driver, make)

    def serve(
        self,
        agent: str,
        *,
        ttl: Duration = limits.DEFAULT_HOLD_SECONDS,
        idle: Duration | None = None,
        time_limit: Duration | None = None,
        workspace: Path = ".",
    ) -> AsyncIterator[Job]:
        """Register an agent, and take its requests in turn. Use each in an `async with` block.

        It ends after `idle` seconds without work. A job is lost once it has run for `time_limit`.
        """
        make = partial(serving.Server, self._subject, agent, ttl, idle, time_limit, workspace)
        return _Feeding(Job, self._driver, make)

    async def results(
        self, agent: str, ids: Iterable[str] | None = None, *, timeout: Duration | None = None
    ) -> AsyncIterator[Handoff]:
        """A sender's handoffs, as each ends: these, or else its outbox with all that joins it.

        Raises `timed_out` if some have not ended after `timeout`.
        """
        results = await self._driver.offload(partial(Results, self._subject, agent, ids, timeout))
        while page := await self._driver.drive(results.more()):
            for handoff in page:
                yield handoff

    async def watch(
        self, since: int = 0, *, timeout: Duration | None = None
    ) -> AsyncIterator[Entry]:
        """The durable events after `since`, in order. Ends after `timeout` without a new one."""
        cursor = Cursor(self._subject, since, timeout)
        while page := await self._driver.drive(cursor.more()):
            for entry in page:
                yield entry

    def stats(self) -> dict[str, int]:
        """Counters of what this handle has done, for metrics. Touches no store."""
        return self._subject.stats()

    async def close(self) -> None:
        """Close the store. Holds that are still in their blocks are lost."""
        await self._driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


class _Opening:
    def __init__(self, connecting: Callable[[], Session]) -> None:
        self._connecting = connecting

    def __await__(self) -> Generator[Any, None, Book]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Book:
        self._book = Book(await in_thread(self._connecting))
        return self._book

    async def __aexit__(self, *error: object) -> None:
        await self._book.close()


def open(
    location: Location,
    create: bool = False,
    clock: Clock = time.time,
    *,
    hosts: Mapping[str, Host] | None = None,
    timeout: Duration = LOCK_TIMEOUT_SECONDS,
    shared: bool = False,
    max_file_bytes: int = limits.FILE_BYTES,
    readonly: bool = False,
    progress: Progress | None = None,
) -> _Opening:
    """As `leasebook.open`. Await it, or use it with `async with`."""
    options = Options(location, clock, hosts, timeout, shared, max_file_bytes, readonly)
    return _Opening(partial(options.connect, create, progress))
