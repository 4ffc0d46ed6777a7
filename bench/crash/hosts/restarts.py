"""PostgreSQL is restarted under everything that waits or loops, in threads and in asyncio."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import leasebook

from ...servers import until
from ..client import answer_of
from ..records import Violation, expect
from .stage import LONG_TTL, resources

_PATIENCE = 300
_RENEWED_TTL = 3
_LAST = "the-last-event"
_HOLD = {"owner": "waiter", "ttl": LONG_TTL}


class _Outage:
    """What the waiters of one restart are given, and what they report."""

    def __init__(self, stage, lead):
        self.stage, self.ready = stage, threading.Semaphore(0)
        self.down, self.over = threading.Event(), threading.Event()
        self.blockers = {}
        for task in ("acquire", "hold", "async-acquire", "async-hold"):
            stage.send(lead, intent := stage.grant("lead", task), "a call failed")
            self.blockers[task] = intent[1]["key"]
        lead.register("lead")
        lead.register("peer")
        self.id = lead.request(sender="lead", receiver="peer", key="k", brief="b").handoff.id
        self.tasks = [f"drained-{number}" for number in range(200)]
        self.finishes = []

    def finished(self, held, reply):
        self.stage.seen.append((("release", {"key": held.key}), answer_of("release", reply)))
        self.finishes.append(held.task)

    def pace(self):
        """So that the list lasts until the server stops."""
        return 0 if self.down.is_set() else 0.02

    def renewed(self, held, version):
        """Whether a hold has been renewed since the outage. `version` is a list, to note one in."""
        if self.over.is_set() and not version:
            version.append(held.lease.version)
        return held.lost.is_set() or (version and held.lease.version > version[0])

    def expect_every_event(self, events):
        seqs = [event.seq for event in events]
        expect(seqs == list(range(1, len(seqs) + 1)), "watch skipped or repeated events:", seqs)


class _InThreads:
    def acquire(book, outage):
        outage.ready.release()
        expect(book.acquire("acquire", key="k", wait=_PATIENCE, **_HOLD).held, "not granted")

    def hold(book, outage):
        outage.ready.release()
        with book.hold("hold", wait=_PATIENCE, **_HOLD) as held:
            outage.finished(held, held.finish())

    def wait(book, outage):
        outage.ready.release()
        expect(book.wait(outage.id, timeout=_PATIENCE).result, "wait gave no result")

    def watch(book, outage):
        outage.ready.release()
        outage.expect_every_event(takewhile(lambda event: event.task != _LAST, book.watch()))

    def drain(book, outage):
        outage.ready.release()
        for held in book.drain(outage.tasks, **_HOLD):
            with held:
                time.sleep(outage.pace())
                outage.finished(held, held.finish())

    def finish(book, outage):
        with book.hold("finish", **_HOLD) as held:
            outage.ready.release()
            outage.down.wait()
            outage.finished(held, held.finish())

    def leave(book, outage):
        with book.hold("leave", **_HOLD):
            outage.ready.release()
            outage.down.wait()

    def renew(book, outage):
        with book.hold("renew", owner="waiter", ttl=_RENEWED_TTL) as held:
            outage.ready.release()
            version = []
            while not outage.renewed(held, version):
                time.sleep(0.02)


async def _when(truth):
    while not truth():
        await asyncio.sleep(0.02)


class _InAsyncio:
    async def acquire(book, outage):
        outage.ready.release()
        reply = await book.acquire("async-acquire", key="k", wait=_PATIENCE, **_HOLD)
        expect(reply.held, "not granted")

    async def hold(book, outage):
        outage.ready.release()
        async with book.hold("async-hold", wait=_PATIENCE, **_HOLD) as held:
            outage.finished(held, await held.finish())

    async def wait(book, outage):
        outage.ready.release()
        expect((await book.wait(outage.id, timeout=_PATIENCE)).result, "wait gave no result")

    async def watch(book, outage):
        outage.ready.release()
        events = []
        async for event in book.watch():
            if event.task == _LAST:
                break
            events.append(event)
        outage.expect_every_event(events)

    async def drain(book, outage):
        outage.ready.release()
        async for held in book.drain(outage.tasks, **_HOLD):
            async with held:
                await asyncio.sleep(outage.pace())
                outage.finished(held, await held.finish())

    async def finish(book, outage):
        async with book.hold("async-finish", **_HOLD) as held:
            outage.ready.release()
            await _when(outage.down.is_set)
            outage.finished(held, await held.finish())

    async def leave(book, outage):
        async with book.hold("async-leave", **_HOLD):
            outage.ready.release()
            await _when(outage.down.is_set)

    async def renew(book, outage):
        async with book.hold("async-renew", owner="waiter", ttl=_RENEWED_TTL) as held:
            outage.ready.release()
            version = []
            await _when(lambda: outage.renewed(held, version))


_WAITERS = ("acquire", "hold", "wait", "watch", "drain", "finish", "leave", "renew")


async def _all_in_asyncio(location, outage):
    async with leasebook.aio.open(location) as book:
        waiters = [getattr(_InAsyncio, name)(book, outage) for name in _WAITERS]
        return await asyncio.gather(*waiters, return_exceptions=True)


def _restart(stage, outage):
    """Returns how long the server was away."""
    rng, server = stage.rng, stage.server
    time.sleep(rng.uniform(0.1, _RENEWED_TTL / 3))
    how = rng.choice((signal.SIGINT, signal.SIGQUIT, signal.SIGKILL))
    stage.begin(f"restarting PostgreSQL with {how.name}")
    stopped_at = time.monotonic()
    server.kill() if how == signal.SIGKILL else server.stop(how)
    outage.down.set()
    time.sleep(rng.uniform(0.05, 0.4))
    server.start()
    outage.over.set()
    stage.counts["server restarts"] += 1
    return time.monotonic() - stopped_at


def _trial(stage):
    stage.new_book()
    with stage.open() as lead:
        outage = _Outage(stage, lead)
    with stage.open() as book, ThreadPoolExecutor(len(_WAITERS) + 1) as pool:
        threads = [pool.submit(getattr(_InThreads, name), book, outage) for name in _WAITERS]
        coroutines = pool.submit(asyncio.run, _all_in_asyncio(stage.location, outage))
        for _ in _WAITERS * 2:
            outage.ready.acquire()
        until(lambda: outage.finishes, "the first finish")
        seconds = _restart(stage, outage)
        with stage.open() as lead:
            for task, key in outage.blockers.items():
                lead.release(task, owner="lead", key=key)
            lead.adopt(outage.id, agent="peer", key="k")
            lead.report(outage.id, agent="peer", key="k", text="done")
            lead.acquire(_LAST, owner="lead", key="k")
        errors = [thread.exception() for thread in threads] + coroutines.result()
    names = [*_WAITERS, *(f"async {name}" for name in _WAITERS)]
    failed = {name: error for name, error in zip(names, errors, strict=True) if error}
    for name in ("renew", "async renew"):
        if seconds > _RENEWED_TTL / 3 and isinstance(failed.get(name), leasebook.LeaseLost):
            stage.counts["holds rightly lost to a long outage"] += 1
            del failed[name]
    if failed:
        found = "".join(f"\n  {name}: {error!r}" for name, error in failed.items())
        raise Violation(f"a restart ended a waiter: {found}") from next(iter(failed.values()))
    expected = [*outage.tasks, "hold", "async-hold", "finish", "async-finish"]
    expect(sorted(outage.finishes) == sorted(expected), "a task was not finished exactly once")
    left = {task for task, status in stage.statuses().items() if status == "active"}
    expect(left <= {"acquire", "async-acquire", _LAST}, "a lease outlived its block:", left)
    stage.counts["waiters that rode it out"] += len(names)
    stage.judge()


def run(stage, restarts):
    before = None
    for _ in range(restarts):
        _trial(stage)
        before = before or resources()
    stage.expect_no_more_than(before)
