import asyncio
from contextlib import closing
from itertools import count

import pytest

import leasebook
from leasebook import LeaseLost, aio
from leasebook.journal import locate

from ..support import A, B, in_a_loop, refused, trouble


def test_it_has_every_call():
    assert {n for n in dir(leasebook.Book) if n[0] != "_"} == {
        n for n in dir(aio.Book) if n[0] != "_"
    }
    assert {n for n in dir(leasebook.Held) if n[0] != "_"} - {"lost"} == {
        n for n in dir(aio.Held) if n[0] != "_"
    }


@in_a_loop
async def test_coroutines_share_commits(location):
    book = await aio.open(location)
    replies = await asyncio.gather(
        *(book.acquire(str(n % 50), owner="o", key=str(n)) for n in range(64)),
        return_exceptions=True,
    )
    assert [getattr(reply, "code", "won") for reply in replies] == ["won"] * 50 + [
        "lease_held"
    ] * 14
    assert (await book.head, book.stats()["commits"]) == (50, 1)
    await book.close()
    with trouble("store_unavailable"):
        await book.inspect("0")


@in_a_loop
async def test_the_loop_runs_while_the_store_hangs_and_a_cancelled_call_leaves_it_sound(directory):
    async with aio.open(directory) as book:
        with closing(locate(directory).open()) as hog:
            hog.begin()
            for task in ("in flight", "still queued"):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(book.acquire(task, **A), 0.05)
        assert (await book.acquire("in flight", **A)).outcome == "replayed"
        assert await book.inspect("still queued") is None
    assert leasebook.replay.verify(directory).ok


@in_a_loop
async def test_a_hold_cancelled_at_any_moment_leaves_no_lease(directory):
    async def holder(task):
        async with book.hold(task, owner="a", wait=60):
            if int(task) % 2:
                await asyncio.sleep(60)

    async with aio.open(directory) as book:
        await book.acquire("0", **B)
        for number in count():
            # How soon a grant comes depends on the load, so go on until enough were reached.
            if number >= 120 and len(await book.leases(status="released")) > 10:
                break
            task = asyncio.create_task(holder(str(number)))
            for _ in range(number * 2 + 1):
                await asyncio.sleep(0)
            for _ in range(1 + number % 3):
                task.cancel()
                await asyncio.sleep(0)
            await asyncio.wait([task])
    with leasebook.open(directory) as after:
        assert [lease.owner for lease in after.leases(status="active")] == ["b"]
        assert len(after.leases(status="released")) > 10


@in_a_loop
async def test_losing_the_lease_cancels_the_body(directory):
    async with aio.open(directory) as book:
        with pytest.raises(LeaseLost):
            async with book.hold("t", owner="a", ttl=2) as held:
                await book.revoke("t", by="op", key="k", generation=1, reason="r")
                await asyncio.sleep(600)
        assert held.lost.is_set()
        assert asyncio.current_task().cancelling() == 0
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05), book.hold("u", owner="a"):
                await asyncio.sleep(600)
        assert (await book.inspect("u")).status == "released"


@in_a_loop
async def test_waiting_draining_and_watching(location):
    async def worker(name):
        async for held in book.drain(tasks, owner=name):
            async with held:
                await held.check()
                await held.finish()

    async def finished():
        done = []
        async for event in book.watch():
            done += [event.task] * (event.status == "done")
            if len(done) == len(tasks):
                return done

    tasks = [f"t{number:02}" for number in range(40)]
    async with aio.open(location) as book:
        await book.acquire("t05", **B, ttl=0.3)
        done, *_ = await asyncio.gather(finished(), *map(worker, "xyz"))
        assert sorted(done) == tasks
        with refused("all_done"):
            await book.claim(tasks, **A, wait=60)
