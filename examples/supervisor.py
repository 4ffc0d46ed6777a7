"""An asyncio supervisor that hands tasks, with their leases, to peers.

python examples/supervisor.py BOOK
"""

import asyncio
import secrets
import sys

import leasebook

WORK = {"chapter-1": "editor", "chapter-2": "translator", "chapter-3": "editor"}


async def peer(book, name):
    async for event in book.watch():
        if (event.kind, event.receiver) != ("request", name):
            continue
        if (await book.handoff(event.handoff)).state != "requested":
            continue  # from before a restart
        key = secrets.token_hex()
        await book.adopt(event.handoff, agent=name, key=key, ttl=30)
        async with book.hold(event.task, owner=name, resume=key) as held:
            await asyncio.sleep(0.1)  # the work, which is cancelled if the lease is lost
            text = f"{name} did it at generation {held.generation}"
            await book.report(event.handoff, agent=name, key=key, text=text)


async def delegate(book, task, receiver):
    async with book.hold(task, owner="supervisor") as held:
        key = f"{task}/{held.generation}"
        handoff = await held.offer(receiver=receiver, key=key, brief=f"Finish {task}", deadline=60)
    if (await book.wait(handoff.id)).result:
        reply = await book.consume(handoff.id, agent="supervisor", key=key)
        print(f"{task}: {reply.handoff.result.text}")


async def main(location):
    async with leasebook.aio.open(location, create=True) as book, asyncio.TaskGroup() as group:
        for agent in {"supervisor", *WORK.values()}:
            await book.register(agent)
        peers = [group.create_task(peer(book, name)) for name in set(WORK.values())]
        await asyncio.gather(*(delegate(book, *assignment) for assignment in WORK.items()))
        for task in peers:
            task.cancel()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
