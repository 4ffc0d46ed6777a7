"""Performs the steps of plans for an event loop, as `plans.drive` does for a thread."""

import asyncio
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from leasebook.commit.jobs import Job
from leasebook.commit.threads import Background
from leasebook.journal.base import outcome_unknown

from .plans import Offload, Pause, Plan, unwinding
from .session import Session

_UNSETTLED_SECONDS = 0.1


def from_thread(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
        loop.call_soon_threadsafe(callback)


class Driver:
    """Awaits the steps of plans. Jobs that gather during one commit share the next.

    It starts no task, so cancelling every task stops nothing but the callers.
    """

    def __init__(self, session: Session) -> None:
        self.session, self.loop = session, asyncio.get_running_loop()
        self._committer = Background("commit", self._commit)
        self._workers = ThreadPoolExecutor(64, "leasebook-work")
        self._queued: deque[tuple[Job, asyncio.Future[None]]] = deque()
        self._finished: deque[asyncio.Future[None]] = deque()
        self._dispatching = False

    async def drive[T](self, plan: Plan[T]) -> T:
        result: Any = None
        while True:
            try:
                step = plan.send(result)
            except StopIteration as end:
                outcome: T = end.value
                return outcome
            result = None
            try:
                if isinstance(step, Job):
                    await self._queue(step)
                elif isinstance(step, Offload):
                    result = await self.offload(step.work)
                else:
                    await self._pause(step)
            except asyncio.CancelledError:
                await self.drive(unwinding(plan))
                raise

    def _queue(self, job: Job) -> asyncio.Future[None]:
        future = self.loop.create_future()
        self._queued.append((job, future))
        if not self._dispatching:
            self._committer.start()
            self.loop.call_soon(self._committer.wake)  # after the others that are ready
            self._dispatching = True
        return future

    def _commit(self) -> float | None:
        self._dispatching = False
        batch = [self._queued.popleft() for _ in range(len(self._queued))]
        jobs = [job for job, future in batch if not future.cancelled()]
        try:
            self.session.engine.run(jobs)
        except Exception as error:
            for job in jobs:
                job.error = outcome_unknown(self.session.engine.store.location, repr(error))
        self._finished.extend(future for _, future in batch)
        if not self._finished or self.loop.is_closed():
            return None
        from_thread(self.loop, self._settle)
        return _UNSETTLED_SECONDS  # a signal may cut that short

    def _settle(self) -> None:
        while self._finished:
            if not self._finished[0].done():
                self._finished[0].set_result(None)
            self._finished.popleft()

    async def _pause(self, step: Pause) -> None:
        # Cancelling is a wake-up that can be repeated, and has no Python for a signal to land in.
        woken = self.loop.create_future()
        wake = partial(from_thread, self.loop, woken.cancel)
        timer = self.loop.call_later(step.seconds, woken.cancel)
        try:
            step.listen(self.session, wake)
            await asyncio.wait([woken])
        finally:
            timer.cancel()
            step.end(self.session, wake)

    async def offload[T](self, work: Callable[[], T]) -> T:
        return await in_thread(work, self._workers.submit)

    async def close(self) -> None:
        await in_thread(self._close)

    def _close(self) -> None:
        self.session.close()
        self._workers.shutdown(wait=False)


async def in_thread[T](
    work: Callable[[], T], start: Callable[[Callable[[], None]], object] = lambda run: run()
) -> T:
    """Await `work`, which finishes even if its waiter is cancelled.

    `start` is called on a bare thread, because a signal could jam an executor's locks.
    """
    loop = asyncio.get_running_loop()
    finished, outcome = loop.create_future(), Future[T]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        from_thread(loop, finished.cancel)

    def launch() -> None:
        try:
            start(run)
        except RuntimeError:  # the executor has been shut down
            run()

    start_new_thread(launch, ())
    await asyncio.wait([finished])
    return outcome.result()
