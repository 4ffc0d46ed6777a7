"""A queue: its rate beside others, how soon an idle worker starts, and what a backlog costs."""

import statistics
import time
from contextlib import ExitStack
from functools import partial

import leasebook

from . import queue_peers
from .peers import Conflict, fresh_key
from .queue_peers import requests
from .timing import (
    PROCESSES,
    compare,
    compare_times,
    in_own_process,
    peak_megabytes,
    timed,
    typical,
)
from .workers import turns, worker

_JOBS, _WORKERS = 2000, 4


def _worker(pipe, kind, where):
    peer = kind(where)
    for _ in turns(pipe):
        pipe.send(peer.work())


def _all_done(pipes):
    for pipe in pipes:
        pipe.send(True)
    if sum(pipe.recv() for pipe in pipes) != _JOBS:
        raise Conflict("a job was missed, or done twice")


def jobs(stage):
    url = (server := stage.postgres()) and server.url
    places = {
        "leasebook": (queue_peers.Leasebook, stage.path()),
        "huey": (queue_peers.Huey, stage.has("huey") and stage.path()),
        "SKIP LOCKED": (queue_peers.SkipLocked, url),
        "on PostgreSQL": (queue_peers.Leasebook, url and f"{url}?book=jobs"),
        "procrastinate": (queue_peers.Procrastinate, stage.has("procrastinate") and url),
    }
    peers = {name: kind(where) for name, (kind, where) in places.items() if where}
    enqueueing, working = ({name: [] for name in peers} for _ in range(2))
    with ExitStack() as stack:
        crews = {
            name: [stack.enter_context(worker(_worker, *places[name])) for _ in range(_WORKERS)]
            for name in peers
        }
        for pipe in (pipe for crew in crews.values() for pipe in crew):
            pipe.recv()
        for _ in range(min(stage.rounds, 3)):
            for name, peer in peers.items():
                getattr(peer, "catch_up", tuple)()
                enqueueing[name].append(_JOBS / timed(partial(peer.enqueue, _JOBS)))
                working[name].append(_JOBS / timed(partial(_all_done, crews[name])))
    for title, rates, names in (
        ("Jobs, on 4 workers", working, ("leasebook", "huey", "SKIP LOCKED")),
        ("The same, on PostgreSQL", working, ("on PostgreSQL", "procrastinate")),
        ("Enqueueing, with `submit`", enqueueing, ("leasebook", "huey")),
    ):
        if names[0] in peers:
            compare(
                title, {name: statistics.median(rates[name]) for name in names if name in peers}
            )


def _idler(location, started):
    with leasebook.open(location) as book:
        jobs = book.serve("workers")
        started.put("ready")
        for job in jobs:
            started_at = time.monotonic()
            with job:
                job.report()
            started.put(started_at)


def idle_workers(stage):
    for count in (1, 100):
        book, started = queue_peers.Leasebook(stage.path()).book, PROCESSES.SimpleQueue()
        idlers = [
            PROCESSES.Process(target=_idler, args=(book.location, started)) for _ in range(count)
        ]
        for idler in idlers:
            idler.start()
        for _ in idlers:
            started.get()
        delays, head = [], book.head
        for _ in range(21):
            time.sleep(0.1)
            sent_at = time.monotonic()
            book.submit(requests(1))
            delays.append(started.get() - sent_at)
        events = (book.head - head) / len(delays)
        for idler in idlers:
            idler.kill()
        title = f"From a request to its start, {count} idle ({events:g} events a job)"
        compare_times(title, statistics.median(delays))


def _receiving(location):
    """The time of a receive, and the memory of its process."""
    with leasebook.open(location) as book:
        return typical(lambda: book.receive("workers", key=fresh_key()), 300), peak_megabytes()


def _behind(location, count, **terms):
    peer = queue_peers.Leasebook(location)
    if terms.pop("blocked", False):
        (failed,) = peer.book.submit(requests(1))
        peer.book.cancel(failed.handoff.id, agent="lead", key="k", reason="no need")
        terms["after"] = [failed.handoff.id]
    for start in range(0, count, 5000):
        peer.book.submit(requests(min(count - start, 5000), **terms))
    peer.enqueue(300)
    peer.book.close()
    return location


def backlog(stage):
    count = 1_000_000 if stage.huge else 20_000
    kinds = {"waiting": {}, "delayed": {"delay": 86_400}, "blocked": {"blocked": True}}
    for name, terms in kinds.items():
        books = [_behind(stage.path(), size, **terms) for size in (count, 100)]
        (many, megabytes), (few, fewer) = (in_own_process(_receiving, book) for book in books)
        title = f"`receive` behind {count:,} {name} ({megabytes:.0f} MB)"
        compare_times(title, many, f"100 ({fewer:.0f} MB)", few)
