"""Performs the steps of plans for an event loop, as `plans.drive` does for a thread."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Concatenate

from .core import Core
from .engine import Job
from .holding import Hold
from .journal.base import StoreError, outcome_unknown, unavailable
from .plans import Offload, P, Pause, Plan, T


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def from_thread(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
        loop.call_soon_threadsafe(callback)


class Driver:
    """Awaits the steps of plans. Jobs that gather during one commit share the next."""

    def __init__(self, core: Core) -> None:
        self.core, self.loop = core, asyncio.get_running_loop()
        self._committer = ThreadPoolExecutor(1, "leasebook-commit")
        self._workers = ThreadPoolExecutor(64, "leasebook-work")
        self._queued: list[tuple[Job, asyncio.Future[None]]] = []
        self._busy = self._closed = False
        self._unfinished: set[asyncio.Future[Any]] = set()

    async def drive(self, plan: Plan[T], stop: "asyncio.Future[None] | None" = None) -> T:
        """`stop` ends the plan at its next pause, which is never in the middle of a commit."""
        result: Any = None
        while True:
            try:
                step = plan.send(result)
            except StopIteration as end:
                outcome: T = end.value
                return outcome
            if self._closed:
                raise unavailable(self.core.engine.store.location, "this Book was closed")
            if isinstance(step, Job):
                future = self.loop.create_future()
                self._queued.append((step, future))
                if not self._busy:
                    self._busy = True
                    self.loop.call_soon(self._dispatch)
                result = await future
            elif isinstance(step, Offload):
                result = await self.offload(step.work)
            else:
                await self._pause(step, stop)
                result = None

    def _dispatch(self) -> None:
        batch = [(job, future) for job, future in self._queued if not future.cancelled()]
        self._queued, self._busy = [], bool(batch)
        if batch and self._closed:
            self._settle(batch, unavailable(self.core.engine.store.location, "it was closed"))
        elif batch:
            self._committer.submit(self._commit, batch)

    def _commit(self, batch: "list[tuple[Job, asyncio.Future[None]]]") -> None:
        failure = None
        try:
            self.core.engine.run([job for job, _ in batch])
        except Exception as error:
            failure = outcome_unknown(self.core.engine.store.location, repr(error))
        from_thread(self.loop, partial(self._settle, batch, failure))

    def _settle(
        self, batch: "list[tuple[Job, asyncio.Future[None]]]", failure: StoreError | None
    ) -> None:
        for job, future in batch:
            if not job.done:
                job.error = failure
            _resolve(future)
        self.loop.call_soon(self._dispatch)  # after those just woken have queued their next jobs

    async def _pause(self, step: Pause, stop: "asyncio.Future[None] | None") -> None:
        woken = self.loop.create_future()
        wake = partial(from_thread, self.loop, partial(_resolve, woken))
        self.core.bell.subscribe(wake, step.seq)
        try:
            either = [woken, stop] if stop else [woken]
            await asyncio.wait(either, timeout=step.seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.core.bell.unsubscribe(wake)
        if stop and stop.done():
            raise asyncio.CancelledError

    def offload(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return self.loop.run_in_executor(None if self._closed else self._workers, work)

    def regardless(self, work: "asyncio.Future[T]") -> "asyncio.Future[T]":
        """Let `work` finish even if its waiter is cancelled. Closing waits for it."""
        self._unfinished.add(work)
        work.add_done_callback(self._unfinished.discard)
        work.add_done_callback(lambda done: done.cancelled() or done.exception())
        return asyncio.shield(work)

    async def take(self, plan: Plan[Any]) -> Any:
        """Drive a plan that yields a `Hold`. If cancelled, release whatever it is granted."""
        stop = self.loop.create_future()
        taking = self.loop.create_task(self.drive(plan, stop))
        try:
            return await self.regardless(taking)
        except asyncio.CancelledError as cancelled:
            stop.set_result(None)
            await self.regardless(self.loop.create_task(self._undo(taking, cancelled)))
            raise

    async def _undo(self, taking: "asyncio.Task[Hold | None]", cancelled: BaseException) -> None:
        await asyncio.wait([taking])
        if not taking.cancelled() and not taking.exception() and (hold := taking.result()):
            await self.offload(partial(hold.leave, cancelled))

    async def close(self) -> None:
        if self._closed:
            return
        if self._unfinished:
            await asyncio.wait(self._unfinished, timeout=self.core.engine.timeout)
        self._closed = True
        closing = self.loop.run_in_executor(self._committer, self.core.close)
        self._committer.shutdown(wait=False)
        self._workers.shutdown(wait=False)
        await asyncio.shield(closing)


def awaitable(
    call: Callable[Concatenate[Any, P], Plan[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @wraps(call)
    async def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        driver: Driver = self._driver
        return await driver.drive(call(self._subject, *args, **kwargs))

    return method
