"""Throughput beside the alternatives, in the same run and on the same disk."""

import asyncio
import statistics
import time
from functools import partial
from itertools import cycle

import leasebook

from . import peers
from .peers import KEY, OWNER, Conflict, fresh_key, task_names
from .timing import PROCESSES, compare, interleaved


def acquired(peer, count):
    versions = dict.fromkeys(task_names(count), 1)
    for task in versions:
        peer.acquire(task)
    return versions


def renewing(peer, count=100):
    versions = acquired(peer, count)
    tasks = cycle(versions)

    def work():
        task = next(tasks)
        version = versions[task]
        versions[task] = peer.renew(task, version)
        if versions[task] != version + 1:
            raise Conflict(task)

    return work


def batching(peer):
    versions = acquired(peer, 100)

    def work():
        renewed = peer.renew_many(versions)
        if sum(renewed) != sum(versions.values()) + 100:
            raise Conflict
        versions.update(zip(list(versions), renewed, strict=True))

    return work


def cycling(peer):
    def work():
        task, key = fresh_key(), fresh_key()
        peer.finish(task, key, peer.acquire(task, key))

    return work


def handing_off(peer):
    return lambda: peer.handoff(fresh_key())


def _race(stage, title, names, make_work, each=1):
    works = {name: make_work(kind(where)) for name, (kind, where) in stage.peers(*names).items()}
    compare(title, *interleaved(works, stage.rounds, 0.4), each)


def one_caller(stage):
    names = ("leasebook", "sync alone", "SQLite", "Redis", "PostgreSQL", "eventsourcing")
    _race(stage, "One caller, durable renews", names, renewing)


def batches(stage):
    names = ("leasebook", "SQLite", "Redis", "PostgreSQL")
    _race(stage, "Renews in batches of 100", names, batching, 100)


def lifecycles(stage):
    names = ("leasebook", "SQLite")
    _race(stage, "Acquire and finish ever-new tasks", names, cycling)
    _race(stage, "Whole handoffs", names, handing_off)


def _worker(kind, where, start, results, seconds):
    work = renewing(kind(where), 10)
    start.wait()
    done, deadline = 0, time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        work()
        done += 1
    results.put(done / seconds)
    start.wait()


def _crowd(title, crowds, rounds):
    rates, shares = {name: [] for name in crowds}, {name: [] for name in crowds}
    for _ in range(rounds):
        for name, members in crowds.items():
            start, results = PROCESSES.Barrier(len(members)), PROCESSES.Queue()
            workers = []
            for kind, where in members:
                kind(where)  # makes the tables, which is not safe to race in every peer
                workers.append(
                    PROCESSES.Process(target=_worker, args=(kind, where, start, results, 2))
                )
                workers[-1].start()
            found = [results.get(timeout=120) for _ in workers]
            for worker in workers:
                worker.join()
            rates[name].append(sum(found))
            shares[name].append(min(found) / max(found))
    fairness = {name: f"{statistics.median(found):.2f}" for name, found in shares.items()}
    medians = {name: statistics.median(found) for name, found in rates.items()}
    compare(title, medians, more={"slowest ÷ fastest": fairness})


def processes(stage):
    found = stage.peers("leasebook", "SQLite", "Redis", "PostgreSQL")
    _crowd("8 processes, durable renews", {name: [peer] * 8 for name, peer in found.items()}, 3)


def stores(stage):
    ours, theirs = "leasebook on PostgreSQL", "PostgreSQL"
    for names in ((ours, theirs), ("leasebook on SQLite", "SQLite")):
        if stage.peers(names[0]):
            _race(stage, f"{names[0]}: one caller", names, renewing)
            more = ["PostgreSQL, pipelined"] * (theirs in names)
            _race(stage, f"{names[0]}: batches of 100", (*names, *more), batching, 100)
    if found := stage.peers(ours, theirs):
        crowds = {
            "8 books": [stage.peers(ours)[ours] for _ in range(8)],
            "1 book": [found[ours]] * 8,
            theirs: [found[theirs]] * 8,
        }
        _crowd(f"{ours}: 8 processes", crowds, 3)


async def renew_async(book, task, version):
    return (await book.renew(task, owner=OWNER, key=KEY, expected_version=version)).lease.version


async def swarm(renew, versions, seconds):
    async def keep_renewing(task):
        while time.perf_counter() < deadline:
            versions[task] = await renew(task, versions[task])

    before, started = sum(versions.values()), time.perf_counter()
    deadline = started + seconds
    await asyncio.gather(*map(keep_renewing, versions))
    return (sum(versions.values()) - before) / (time.perf_counter() - started)


async def _coroutines(stage):
    found = stage.peers("leasebook", "Redis")
    versions = {name: acquired(kind(where), 64) for name, (kind, where) in found.items()}
    book = await leasebook.aio.open(found["leasebook"][1])
    renews = {"leasebook": partial(renew_async, book)}
    if "Redis" in found:
        import redis.asyncio

        client = redis.asyncio.Redis(host="127.0.0.1", port=found["Redis"][1])
        sha = await client.script_load(peers.RENEW_LUA)
        renews["Redis"] = lambda *lease: client.evalsha(*peers.redis_call(sha, *lease))
    rates = {name: [] for name in renews}
    for _ in range(stage.rounds):
        for name, renew in renews.items():
            rates[name].append(await swarm(renew, versions[name], 0.4))
    compare("64 coroutines, durable renews", {n: statistics.median(r) for n, r in rates.items()})
    await book.close()
    if "Redis" in found:
        await client.aclose()


def coroutines(stage):
    asyncio.run(_coroutines(stage))
