"""Sending intents: one by one, or as a batch."""

from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any

from leasebook.commit.jobs import Job
from leasebook.lifecycle import Refused, limits, values
from leasebook.lifecycle.operations.intents import Intent, Observer, Unobserved
from leasebook.lifecycle.refusals import invalid

from .insisting import insist
from .plans import Plan, answered, commit, countdown, offload, persistently
from .session import Session


def send[R](session: Session, intent: Intent[R]) -> Plan[R]:
    if intent.refusal:
        raise intent.refusal
    if intent.observes:
        intent = intent.prepared(session.observer)
    if not (intent.observes or intent.wait):
        return commit(intent)
    left = countdown(intent.wait)

    def attempt(one: Intent[R]) -> Plan[Job]:
        job = Job.of(one)
        yield from persistently(job, left) if one.wait else answered(job)
        return job

    return insist(session, intent, left, attempt)


def _accepted(observer: Observer, intent: object) -> Intent[Any] | Refused:
    if not (isinstance(intent, Intent) and intent.public):
        return invalid("intents", f"has a {type(intent).__name__}, which is not an intent")
    if intent.refusal:
        return intent.refusal
    if intent.wait:
        return invalid("wait", "can't be given in a batch, which is decided all at once")
    return intent.prepared(observer) if intent.observes else intent


def _observed(observer: Observer, intents: list[Any], replies: list[Any]) -> list[Any]:
    for at, wanted in enumerate(replies):
        try:
            intents[at] = wanted.look(observer) if type(wanted) is Unobserved else intents[at]
        except Refused as refusal:
            intents[at] = refusal
    return intents


def submit[R](session: Session, intents: Iterable[Intent[R]]) -> Plan[list[R | Refused]]:
    """Decide intents in order and commit them together. Refusals are returned, not raised."""
    observer = session.observer
    batch: list[Any] = [
        _accepted(observer, one) for one in values.several("intents", intents, limits.BATCH_INTENTS)
    ]
    while True:
        job = Job(sound := [one for one in batch if type(one) is not Refused])
        job.whole = any(map(attrgetter("observes"), sound))
        yield from answered(job)
        replies = job.replies
        if len(sound) < len(batch):
            given = iter(replies)
            replies = [one if type(one) is Refused else next(given) for one in batch]
        if not (job.whole and Unobserved in map(type, replies)):
            return replies
        batch = yield from offload(partial(_observed, observer, batch, replies))
