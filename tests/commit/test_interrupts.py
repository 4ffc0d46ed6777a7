"""Exceptions and calls that come from signal handlers, at any instruction."""

import asyncio
import gc
import os
import signal
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from itertools import count

import pytest

import leasebook
from bench.servers import until
from leasebook import LeaseLost, aio, replay
from leasebook.journal import locate

from ..support import A, B, posix, python


@contextmanager
def at_instruction(number, action):
    """Runs `action` before that instruction of the product. Gives a list that shows if it did."""
    left, ran = count(number, -1), []

    def trace(frame, event, _):
        if ran or "leasebook" not in frame.f_globals.get("__name__", ""):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and not next(left):
            ran.append(True)
            action()
        return trace

    sys._getframe().f_trace_opcodes = True  # some versions look for this before they trace any
    sys.settrace(trace)
    try:
        yield ran
    finally:
        sys.settrace(None)


def interrupt():
    raise KeyboardInterrupt


def sweep(action, work, step):
    """Runs `work` again and again, with `action` further into it each time."""
    for number in count(0, step):
        work(-1 - number)  # or it would spend its instructions on opening the store again
        error = None
        with at_instruction(number, action) as ran:
            try:
                work(number)
            except KeyboardInterrupt as raised:
                error = raised  # kept, with all the frames that it refers to
        if not ran:
            assert number > 300
            return
        yield number, error


def in_a_thread(call):
    found = []
    (thread := threading.Thread(target=lambda: found.append(call()), daemon=True)).start()
    thread.join(30)
    return found[0]


STEPS = {"files": 11, "sqlite": 17, "postgres": 61}


def test_a_book_works_after_an_exception_at_any_instruction(location, store):
    with leasebook.open(location, timeout=2) as book, leasebook.open(location, timeout=2) as other:
        for number, _ in sweep(interrupt, lambda n: book.acquire(str(n), **A), STEPS[store]):
            other.head  # noqa: B018 - it would be locked out
            assert in_a_thread(lambda n=number: book.acquire(str(n), **A)).held
        assert book.head == len(book.leases())
    assert replay.verify(location).ok


def test_an_interrupt_fails_no_other_threads_call(live):
    stop, outcomes = threading.Event(), set()

    def bystander():
        for number in count():
            try:
                outcomes.add(live.acquire(f"other {number}", **B).outcome)
            except leasebook.StoreError as error:
                outcomes.add(error.code)
            if stop.is_set():
                return

    (thread := threading.Thread(target=bystander)).start()
    for number in range(0, 1500, 5):
        with at_instruction(number, interrupt), suppress(KeyboardInterrupt):
            live.acquire(str(number), **A)
    stop.set()
    thread.join()
    assert outcomes == {"applied"}


def test_no_renewal_outlives_its_block(live):
    handles = []

    def work(number):
        with live.hold(str(number), owner="a", ttl=600) as held:
            handles.append(held)

    errors = [error for _, error in sweep(interrupt, work, 19)]
    until(lambda: not live.leases(status="active"), "the leases to be released")
    assert len(live.leases(status="released")) > len(errors) * 1.3
    assert live.stats()["holds"] == 0


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_no_renewal_outlives_its_async_block(directory):
    async def work(number):
        async with book.hold(str(number), owner="a", ttl=600) as held:
            kept.append(held)

    async def opened():
        return await aio.open(directory)

    kept = []
    with closing(asyncio.new_event_loop()) as loop:
        book = loop.run_until_complete(opened())

        async def caught(number):
            try:
                await work(number)
            except KeyboardInterrupt as error:
                kept.append(error)

        def run(number):
            task = loop.create_task(caught(number))
            while not task.done():  # one that lands in a callback stops the loop
                with suppress(KeyboardInterrupt):
                    loop.run_until_complete(task)

        for _ in sweep(interrupt, run, 23):
            pass
        with leasebook.open(directory) as other:
            until(lambda: not other.leases(status="active"), "the leases to be released")
        loop.run_until_complete(book.close())
    kept.clear()
    gc.collect()


def test_a_handle_that_is_dropped_is_released(live):
    held = live.hold("t", owner="a", ttl=600).__enter__()
    assert hasattr(held, "__exit__")  # looking is not a block
    gc.collect()
    time.sleep(0.15)
    held.check()
    del held
    until(lambda: live.inspect("t").status == "released", "the release")


def test_cancelling_every_task_leaves_no_lease(directory):
    async def holder(book, task):
        async with book.hold(task, owner="a", ttl=600, wait=60):
            try:
                await asyncio.sleep(60)
            finally:
                await asyncio.sleep(0.01)

    async def supervisor(number):
        async with aio.open(directory) as book:
            tasks.extend(asyncio.create_task(holder(book, f"{number}.{n}")) for n in range(5))
            await asyncio.sleep(60)

    async def main(number):
        tasks.append(asyncio.create_task(supervisor(number)))
        await asyncio.sleep(number / 2000)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.wait(tasks)

    for number in range(40):
        tasks = []
        asyncio.run(main(number))
    with leasebook.open(directory) as book:
        until(lambda: not book.leases(status="active"), "the leases to be released")
        assert book.leases(status="released")


@pytest.mark.parametrize("handle", ["the same", "another"])
def test_a_handler_can_call_the_book_at_any_instruction_of_a_commit(location, store, handle):
    with leasebook.open(location, timeout=5) as book, leasebook.open(location, timeout=5) as other:
        inner = book if handle == "the same" else other
        replies, numbers = [], count()

        def handler():
            replies.append(inner.acquire(f"inner {next(numbers)}", **B))

        def work(number):
            replies.append(book.acquire(f"outer {number}", **A))

        for _ in sweep(handler, work, STEPS[store] * 2):
            pass
        assert {reply.outcome for reply in replies} == {"applied"}
        assert sorted(reply.receipt.seq for reply in replies) == list(range(1, book.head + 1))
    assert replay.verify(location).ok


def test_a_handler_can_commit_while_a_segment_is_being_made(tmp_path):
    from leasebook.calls.session import Session
    from leasebook.commit.engine import Engine
    from leasebook.journal.files.store import FileStore

    (store := FileStore(str(tmp_path), segment_bytes=100)).create(bytes(16))
    numbers = count()
    with leasebook.Book(Session(Engine(store, time.time, 5))) as book:
        calls = sweep(
            lambda: book.acquire(f"inner {next(numbers)}", **B),
            lambda number: book.acquire(f"outer {number}", **A),
            97,
        )
        rounds = len(list(calls))
    verdict = replay.verify(tmp_path)
    assert (verdict.ok, verdict.seq) == (True, 3 * rounds + 2)


@posix
def test_releasing_a_hold_on_sigterm_works_in_mid_commit(location):
    code = """
        import os, signal
        book = leasebook.open(sys.argv[1])
        with book.hold("t", owner="a", ttl=600) as held:
            signal.signal(signal.SIGTERM, lambda *_: held.release() and os._exit(7))
            print()
            while True:
                book.acquire(os.urandom(8).hex(), owner="o", key="k")
    """
    with python(code, location) as holder:
        holder.stdout.readline()
        time.sleep(0.05)
        holder.terminate()
        assert holder.wait(60) == 7
    with leasebook.open(location) as book:
        assert book.inspect("t").status == "released"


@posix
def test_a_handlers_timeout_is_not_taken_for_an_outage(live, directory):
    def alarm(*_):
        raise TimeoutError("the caller's own")

    before = signal.signal(signal.SIGALRM, alarm)
    try:
        with closing(locate(directory).open()) as hog, pytest.raises(TimeoutError, match="own"):
            hog.begin()
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            live.acquire("t", **A, wait=20)
    finally:
        signal.signal(signal.SIGALRM, before)


def test_a_block_that_ends_after_its_book_was_closed_still_releases(directory, live):
    book = leasebook.open(directory)
    with pytest.raises(LeaseLost), book.hold("t", owner="a"):
        book.close()
        assert live.inspect("t").status == "active"
    assert live.inspect("t").status == "released"


@posix
def test_interrupts_leak_no_descriptors(live):
    live.acquire("first", **A)
    before = len(os.listdir("/dev/fd"))
    for number in range(0, 6000, 29):  # after each, the next call has to open the store again
        with at_instruction(number, interrupt), suppress(KeyboardInterrupt):
            live.acquire(str(number), **A)
    live.acquire("last", **A)
    assert len(os.listdir("/dev/fd")) <= before + 1
