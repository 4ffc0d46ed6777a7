"""The programs that get interrupted, written as a user would. Each takes a `Trial`."""

import asyncio

import leasebook

from ..client import send


def call(trial):
    trial.answered(trial.intent, send(trial.book, trial.intent))


def open_and_close(trial):
    with leasebook.open(trial.location) as book:
        trial.opened = book
        trial.answered(trial.intent, send(book, trial.intent))


def hold(trial):
    with trial.book.hold(trial.task_to_hold(), owner="holder", ttl=trial.ttl) as held:
        trial.entered(held)
        held.check()


def finish(trial):
    with trial.book.hold(trial.task_to_hold(), owner="holder", ttl=trial.ttl) as held:
        trial.entered(held)
        trial.finished(held, held.finish())


def finish_one(trial, held):
    with held:
        trial.entered(held)
        trial.finished(held, held.finish())


def drain(trial):
    for held in trial.book.drain(trial.tasks_to_drain(), owner="holder", ttl=trial.ttl):
        finish_one(trial, held)


def drain_to_a_pool(trial):
    for held in trial.book.drain(trial.tasks_to_drain(), owner="holder", ttl=trial.ttl):
        trial.in_the_pool(finish_one, held)


async def async_call(trial):
    op, arguments = intent = trial.new_intent()
    trial.replied(intent, await getattr(trial.book, op)(**arguments))


async def async_hold(trial):
    async with trial.book.hold(trial.task_to_hold(), owner="holder", ttl=trial.ttl) as held:
        trial.entered(held)
        await asyncio.sleep(0)


async def async_finish(trial):
    async with trial.book.hold(trial.task_to_hold(), owner="holder", ttl=trial.ttl) as held:
        trial.entered(held)
        trial.finished(held, await held.finish())


async def async_drain(trial):
    async for held in trial.book.drain(trial.tasks_to_drain(), owner="holder", ttl=trial.ttl):
        async with held:
            trial.entered(held)
            trial.finished(held, await held.finish())
