"""Throughput beside the alternatives, in the same run and on the same disk."""

import asyncio
import statistics
import time
from functools import partial
from itertools import cycle

import leasebook

from . import peers
from .peers import KEY, OWNER, Conflict, fresh_key, task_names
from .timing import compare, interleaved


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
    compare(title, interleaved(works, stage.rounds, 0.25), each)


def one_caller(stage):
    names = ("leasebook", "sync alone", "SQLite", "Redis", "PostgreSQL", "eventsourcing")
    _race(stage, "One caller's renews", names, renewing)


def batches(stage):
    names = ("leasebook", "SQLite", "Redis")
    _race(stage, "Renews in batches of 100", names, batching, 100)


def lifecycles(stage):
    names = ("leasebook", "SQLite")
    _race(stage, "Acquire and finish ever-new tasks", names, cycling)
    _race(stage, "Whole handoffs", names, handing_off)


def stores(stage):
    for names in (("leasebook on PostgreSQL", "PostgreSQL"), ("leasebook on SQLite", "SQLite")):
        if stage.peers(names[0]):
            _race(stage, f"One caller, on {names[1]}", names, renewing)
            _race(stage, f"Batches of 100, on {names[1]}", names, batching, 100)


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
            rates[name].append(await swarm(renew, versions[name], 0.25))
    compare("64 coroutines", {n: statistics.median(r) for n, r in rates.items()})
    await book.close()
    if "Redis" in found:
        await client.aclose()


def coroutines(stage):
    asyncio.run(_coroutines(stage))
