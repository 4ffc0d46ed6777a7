"""Every feature through every interface and store, in a small book and in a crowded one."""

import asyncio
import json
import os
import subprocess
import time
from contextlib import AsyncExitStack
from functools import partial
from statistics import median

import leasebook
from leasebook import Acquire

from .peers import PROGRAM, fresh_key
from .timing import compare_times, duration, table, typical

INTERFACES = ("Python", "asyncio", "command line", "MCP")
# Live leases, how many of them have a scope, and requests.
SMALL, CROWDED = (20, 0, 20), (100_000, 10_000, 10_000)


async def requests(location, count, finish=False, deadline=None, clock=time.time):
    """Sends so many from `a` to `c`."""
    async with leasebook.aio.open(location, clock=clock) as book:

        async def send():
            reply = await book.request(
                sender="a", receiver="c", key=fresh_key(), brief="Do", deadline=deadline
            )
            return reply.handoff.id

        async def finished(id):
            await book.cancel(id, agent="a", key="k", reason="not needed")

        for start in range(0, count, 100):
            ids = await asyncio.gather(*(send() for _ in range(min(100, count - start))))
            if finish:
                await asyncio.gather(*map(finished, ids))


def filled(location, leases, scopes, requested, ttl=86_400, clock=time.time):
    with leasebook.open(location, create=True, clock=clock) as book:
        for agent in "abc":
            book.register(agent)
        intents = [
            Acquire(
                f"live-{n}",
                owner="o",
                key="k",
                ttl=ttl,
                scopes=[f"src/p{n % 97}/m{n}.py"] * (n < scopes),
            )
            for n in range(leases)
        ]
        for start in range(0, leases, 1000):
            book.submit(intents[start : start + 1000])
    asyncio.run(requests(location, requested, clock=clock))
    return location


def open_inbox(location):
    with leasebook.open(location) as book:
        book.inbox("c")


def inboxes(stage):
    books = []
    for finished in (0, 100_000):
        location = filled(stage.path(), 0, 0, 10)
        asyncio.run(requests(location, finished, finish=True))
        books.append(location)

    row = []
    for location in books:
        with leasebook.open(location) as book:
            row.append((typical(lambda: book.inbox("c")), typical(partial(open_inbox, location))))
    rows = [
        [name, *map(duration, times)]
        for name, *times in zip(("open book", "with opening"), *row, strict=True)
    ]
    table("An inbox of 10", ["", "nothing finished", "100,000 finished"], rows)


class _Python:
    """Each interface offers `await call(op, **arguments)`, and hides keys if it has to."""

    def __init__(self, book):
        self.book = book

    async def call(self, op, *operands, **arguments):
        reply = getattr(self.book, op)(*operands, **arguments)
        return await reply if asyncio.iscoroutine(reply) else reply

    async def cycle(self, task, scopes=()):
        await self.call("acquire", task, owner="a", key=task, scopes=scopes)
        await self.call("release", task, owner="a", key=task)

    async def claim(self, tasks):
        await self.call("claim", tasks, owner="a", key=fresh_key())

    async def inspect(self, task):
        await self.call("inspect", task)

    async def listing(self):
        await self.call("leases", status="active", limit=20)

    async def inbox(self):
        await self.call("inbox", "c", limit=20)

    async def handoff(self, key):
        await self.call("request", sender="a", receiver="b", key=key, brief="Do")
        id = leasebook.handoff_id("a", key)
        await self.call("adopt", id, agent="b", key=key)
        await self.call("report", id, agent="b", key=key, text="Done")
        await self.call("consume", id, agent="a", key=key)


class _CommandLine(_Python):
    async def call(self, op, *operands, **arguments):
        handoff = op in ("request", "adopt", "report", "consume", "inbox")
        words = ["handoff"] * handoff + [op.replace("leases", "list")]
        words += operands[0] if op == "claim" else operands
        words += [f"--scope={scope}" for scope in arguments.pop("scopes", ())]
        words += [f"--{name}={value}" for name, value in arguments.items()]
        subprocess.run([PROGRAM, *words, "--book", self.book], check=True, capture_output=True)


class _Mcp:
    def __init__(self, clients):
        self.clients = clients

    async def call(self, agent, tool, **arguments):
        result = await self.clients[agent].call_tool(tool, arguments)
        if result.is_error:
            raise RuntimeError(json.dumps(result.structured_content))
        return result.structured_content

    async def cycle(self, task, scopes=()):
        await self.call("a", "acquire", task=task, scopes=list(scopes))
        await self.call("a", "release", task=task)

    async def claim(self, tasks):
        await self.call("b", "claim", tasks=tasks)

    async def inspect(self, task):
        await self.call("a", "leases", task=task)

    async def listing(self):
        await self.call("a", "leases")

    async def inbox(self):
        await self.call("c", "inbox")

    async def handoff(self, key):
        id = (await self.call("a", "request", name=key, receiver="b", brief="Do"))["id"]
        await self.call("b", "adopt", id=id)
        await self.call("b", "report", id=id, text="Done")
        await self.call("a", "consume", id=id)


FEATURES = {
    "acquire + release": lambda at: at.cycle(fresh_key()),
    "the same, 512-character names": lambda at: at.cycle(fresh_key().ljust(512, "語")),
    "the same, a file scope": lambda at: at.cycle(fresh_key(), ["src/p5/new.py"]),
    "the same, scope `**/*.md`": lambda at: at.cycle(fresh_key(), ["**/*.md"]),
    "inspect": lambda at: at.inspect("live-7"),
    "list 20": lambda at: at.listing(),
    "inbox of 20": lambda at: at.inbox(),
    "whole handoff": lambda at: at.handoff(fresh_key()),
    "claim, past 20 held": lambda at: at.claim([*(f"live-{n}" for n in range(20)), fresh_key()]),
}


async def connected(stack, name, location):
    if name == "command line":
        return _CommandLine(location)
    if name == "asyncio":
        return _Python(await stack.enter_async_context(leasebook.aio.open(location)))
    if name == "Python":
        return _Python(stack.enter_context(leasebook.open(location)))
    from mcp import Client, StdioServerParameters

    clients = {}
    for agent in "abc":
        # The client passes on little of the environment by default, and not `PYTHONPATH`.
        server = StdioServerParameters(
            command=PROGRAM, args=["mcp", "--agent", agent, "--book", location], env={**os.environ}
        )
        clients[agent] = await stack.enter_async_context(Client(server))
    return _Mcp(clients)


async def typical_async(work, times, seconds, at_least=3):
    """The median time of up to so many awaited calls."""
    samples = []
    while len(samples) < at_least or (len(samples) < times and sum(samples) < seconds):
        started = time.perf_counter()
        await work()
        samples.append(time.perf_counter() - started)
    return median(samples)


async def _column(name, location):
    async with AsyncExitStack() as stack:
        interface = await connected(stack, name, location)
        return [await typical_async(partial(f, interface), 50, 0.3) for f in FEATURES.values()]


def features(stage):
    for store in stage.locations():
        books = [filled(stage.locations()[store], *size) for size in (SMALL, CROWDED)]
        columns = [[asyncio.run(_column(name, book)) for book in books] for name in INTERFACES]
        rows = [
            [
                feature,
                *(f"{small[at] * 1e3:.2f} / {large[at] * 1e3:.2f}" for small, large in columns),
            ]
            for at, feature in enumerate(FEATURES)
        ]
        table(f"Milliseconds on {store}: small book / crowded book", ["", *INTERFACES], rows)


def wildcard(stage):
    with leasebook.open(filled(stage.path(), 10_000, 10_000, 0)) as book:

        def cycle():
            book.acquire("t", owner="o", key=(key := fresh_key()), scopes=["**/*.md"])
            book.release("t", owner="o", key=key)

        compare_times("Scope `**/*.md` against 10,000 live ones", typical(cycle))
