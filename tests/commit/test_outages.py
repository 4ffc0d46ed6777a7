"""Whatever waits or loops rides out an outage, within its own deadline."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import leasebook
from bench.servers import Postgres, Proxy
from leasebook import LeaseLost, aio
from leasebook.journal import locate

from ..support import A, B, trouble


def test_waiters_and_workers_get_through_a_server_restart(postgres, caplog):
    def drain():
        for held in book.drain(map(str, range(30)), owner="w"):
            with held:
                time.sleep(0.02)
                held.check()
                held.finish()
        return len(book.leases(status="done", owner="w"))

    def hold():
        with book.hold("u", owner="b", wait=60) as held:
            return held.generation

    async def awaited():
        async with aio.open(location) as other:
            opened.append(True)
            async with other.hold("v", owner="b", wait=60) as held:
                return held.generation

    opened = []
    with (
        Postgres() as server,
        leasebook.open(location := f"{server.url}?book=b", create=True) as book,
        ThreadPoolExecutor(6) as pool,
    ):
        book.register("a")
        book.register("b")
        id = book.request(sender="a", receiver="b", key="k", brief="Do").handoff.id
        book.submit([leasebook.Acquire(task, **A) for task in "tuv"])
        waiters = [
            pool.submit(asyncio.run, awaited()),
            pool.submit(lambda: book.acquire("t", **B, wait=60).lease.generation),
            pool.submit(hold),
            pool.submit(lambda: book.wait(id, timeout=60).state),
            pool.submit(lambda: next(e.kind for e in book.watch() if e.kind == "decline")),
        ]
        while not opened:
            time.sleep(0.01)
        waiters.append(pool.submit(drain))
        time.sleep(0.1)
        server.stop()
        time.sleep(0.7)
        server.start()
        book.submit([leasebook.Release(task, **A) for task in "tuv"])
        book.decline(id, agent="b", key="k", reason="no")
        assert [waiter.result(60) for waiter in waiters] == [2, 2, 2, "declined", "decline", 30]
    assert any(record.levelno == logging.WARNING for record in caplog.records)


def test_a_finish_of_unknown_outcome_is_sent_again(postgres, place):
    with Proxy(postgres.port) as proxy:
        location = place("postgres").replace(f":{postgres.port}/", f":{proxy.port}/")
        with leasebook.open(location, create=True) as book, book.hold("t", owner="a") as held:
            proxy.cut_reply_to = b"the note"
            reply = held.finish(note="the note")
        assert (reply.outcome, reply.lease.status, proxy.cuts) == ("applied", "done", 1)


def test_an_outage_that_outlasts_the_deadline_is_what_is_raised(directory):
    with leasebook.open(directory, timeout=0.05) as book, closing(locate(directory).open()) as hog:
        with pytest.raises(LeaseLost), book.hold("t", owner="a", ttl=1) as held:
            hog.begin()
            held.finish()
        for wait in (
            lambda: book.acquire("u", **A, wait=0.2),
            lambda: next(book.watch(timeout=0.2)),
            lambda: next(book.drain(["u"], owner="a", wait=0.2)),
            lambda: book.wait("0" * 64, timeout=0.2),
        ):
            with trouble("book_busy"):
                wait()


def test_closing_a_book_ends_its_waiters(live):
    live.acquire("t", **A)
    with ThreadPoolExecutor(1) as pool, trouble("store_unavailable"):
        waiter = pool.submit(live.acquire, "t", **B, wait=600)
        time.sleep(0.05)
        live.close()
        waiter.result(30)


def test_an_open_book_goes_on_with_one_that_was_restored_in_its_place(location, store, place):
    with leasebook.open(location) as book:
        leasebook.copy(location, backup := place(store))
        lost = book.acquire("t", **A).lease
        events = book.watch(timeout=30)
        next(events)
        leasebook.restore(backup, replace=location, workers_stopped=True)
        assert book.acquire("t", **B).lease.generation > lost.generation
        with pytest.raises(leasebook.Refused, match="restore"):
            next(events)
