"""Sending intents: one by one, or as a batch."""

from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from leasebook.commit.jobs import Job
from leasebook.lifecycle import Refused, limits, values
from leasebook.lifecycle.operations.intents import Intent, Observer, Unobserved
from leasebook.lifecycle.refusals import invalid

from .plans import (
    WORTH_WAITING,
    Plan,
    Retrying,
    answered,
    commit,
    countdown,
    offload,
    persistently,
    until_free,
)
from .session import Session

R = TypeVar("R")


def send(session: Session, intent: Intent[R]) -> Plan[R]:
    if intent.refusal:
        raise intent.refusal
    if intent.observes:
        intent = intent.prepared(session.observer)
    return (
        _insisting(session.observer, intent) if intent.observes or intent.wait else commit(intent)
    )


def _insisting(observer: Observer, first: Intent[Any]) -> Plan[Any]:
    """Commit, after any look that the rule asks for, and any wait that the intent allows."""
    intent, left, retrying = first, countdown(first.wait), None
    while True:
        job = Job((intent,))
        job.subject = intent.confined_to()
        yield from persistently(job, left) if first.wait else answered(job)
        if type(reply := job.replies[0]) is Unobserved:
            intent = yield from offload(partial(reply.look, observer))
        elif not isinstance(reply, Refused):
            return reply
        elif reply.code not in WORTH_WAITING or left() <= 0:
            raise reply
        else:
            retrying = retrying or Retrying()
            yield from retrying.wait(until_free(reply, job, left()))
            intent = first if retrying.should_look_again() else intent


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


def submit(session: Session, intents: Iterable[Intent[R]]) -> Plan[list[R | Refused]]:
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
