"""Holding many leases, and waiting for one."""

import statistics
import time
from contextlib import ExitStack, suppress

import leasebook

from .peers import fresh_key
from .timing import compare_times, in_own_process, peak_megabytes, table
from .workers import worker


def _hold_many(location, count, seconds):
    with leasebook.open(location, create=True) as book, ExitStack() as stack:
        holds = [stack.enter_context(book.hold(f"t{n}", owner="o", ttl=10)) for n in range(count)]
        before, cpu = book.stats(), time.process_time()
        time.sleep(seconds)
        after, cpu = book.stats(), time.process_time() - cpu
        live = len(book.leases(status="active"))
        lost = sum(held.lost.is_set() for held in holds)
    renews, commits = (f"{after[name] - before[name]:,}" for name in ("events", "commits"))
    return [
        lost,
        f"{live:,}",
        renews,
        commits,
        f"{cpu / seconds:.1%}",
        f"{peak_megabytes():.0f} MB",
    ]


def holds(stage):
    row = in_own_process(_hold_many, stage.path(), 10_000, 60)
    headings = ["lost", "live at the end", "renews", "commits", "of a core", "memory"]
    table("10,000 holds with a ttl of 10 s, for a minute", headings, [row])


def wait_for_each(pipe, location):
    """Waits for each task that is sent, and answers when it got it; after `None`, waits in vain."""
    with leasebook.open(location) as book:
        for task in iter(pipe.recv, None):
            book.acquire(task, owner="waiter", key=fresh_key(), wait=30)
            pipe.send(time.monotonic())
        cpu = time.process_time()
        with suppress(leasebook.Refused):
            book.acquire("taken", owner="waiter", key=fresh_key(), wait=5)
        pipe.send((time.process_time() - cpu) / 5)


def release_to_grant(book, waiter, pause):
    task = fresh_key()
    book.acquire(task, owner="holder", key="k")
    waiter.send(task)
    time.sleep(pause)
    released_at = time.monotonic()
    book.release(task, owner="holder", key="k")
    return waiter.recv() - released_at


def _watch(pipe, location):
    """Answers each event with the time, and after the last one, with its share of a core."""
    with leasebook.open(location) as book:
        pipe.send(None)
        for entry in book.watch(book.head):
            pipe.send(time.monotonic())
            if entry.task == "last":
                break
        cpu = time.process_time()
        list(book.watch(book.head, timeout=3))
        pipe.send((time.process_time() - cpu) / 3)


def watchers(stage):
    for name, location in stage.locations().items():
        with leasebook.open(location, create=True) as book, worker(_watch, location) as pipe:
            delays = [pipe.recv()]
            for task in (*map(str, range(40)), "last"):
                time.sleep(0.02)
                book.acquire(task, owner="o", key="k")
                delays.append(-time.monotonic() + pipe.recv())
            title = f"From a commit to a `watch`, on {name} (idle: {pipe.recv():.2%} of a core)"
        compare_times(title, statistics.median(delays[1:]))
