"""How a hold is obtained: by acquiring, by claiming, or by resuming a key."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from .core import Core, log, new_key
from .engine import Job
from .holding import Hold, whereabouts
from .journal import StoreError
from .lifecycle import Refused, checks, commands, limits, values
from .lifecycle.commands import Command
from .lifecycle.values import Duration
from .lifecycle.views import Lease, Reply
from .plans import Plan, ask, commit, patiently, pause

_WINDOW_TASKS = 32


def _sent(core: Core, command: Command, job: Job) -> Plan[tuple[Reply, float, bool]]:
    """The reply, when its intent was first sent, and whether it had to be sent again."""
    sent_at = core.keeper.now()
    try:
        return (yield from commit(command, job)), sent_at, False
    except StoreError as error:
        if error.code != "outcome_unknown":
            raise
    return (yield from commit(command, job.again())), sent_at, True  # only we have the key


def _kept(core: Core, key: str, lease: Lease, ttl_us: int, sent_at: float) -> Hold:
    hold = Hold(core, key, lease, ttl_us, sent_at)
    core.keeper.add(hold)
    log.debug("holding generation %d of %r", lease.generation, lease.task)
    return hold


def _grant(core: Core, key: str, command: Any, job: Job) -> Plan[Hold]:
    reply, sent_at, _ = yield from _sent(core, command, job)
    lease, ttl_us = reply.lease, command.ttl_us
    if core.keeper.now() - sent_at > ttl_us / 2e6:  # most of what it may trust went on the lock
        return (yield from _renewed(core, lease.task, lease.owner, key, ttl_us, None))
    return _kept(core, key, lease, ttl_us, sent_at)


def _resumed(
    core: Core, task: str, owner: str, key: str, ttl_us: int, scopes: str | None
) -> Plan[Hold]:
    earlier = core.keeper.holds.get((task, values.key("resume", key)))
    if earlier:
        earlier.end()
    try:
        return (yield from _renewed(core, task, owner, key, ttl_us, scopes))
    except BaseException:
        if earlier:  # nothing took its place, so it goes on
            earlier.active = True
            core.keeper.add(earlier)
        raise


def _renewed(
    core: Core, task: str, owner: str, key: str, ttl_us: int, scopes: str | None
) -> Plan[Hold]:
    digest = values.key("key", key)
    while True:  # goes round again only if an earlier hold renews in between
        row = yield from ask(lambda state, now: state.lease(task), grants=True)
        command = commands.Renew(task, owner, digest, row.version if row else 0, ttl_us, scopes)
        try:
            reply, sent_at, resent = yield from _sent(core, command, Job((command,)))
        except Refused as refusal:
            if refusal.code not in ("version_mismatch", "intent_mismatch"):
                raise
        else:
            if reply.held and (resent or reply.outcome == "applied"):
                return _kept(core, key, reply.lease, ttl_us, sent_at)


def take(
    core: Core,
    task: str,
    owner: str,
    ttl: Duration,
    wait: Duration,
    scopes: Iterable[str],
    resume: str | None,
) -> Plan[Hold]:
    key = new_key()
    command = checks.acquire(task, owner, key, ttl, scopes, None, whereabouts())
    ttl_us, patience = command.ttl_us, values.seconds("wait", wait)
    if resume is not None:
        wanted = command.scopes or None
        return (yield from _resumed(core, command.task, command.owner, resume, ttl_us, wanted))
    return (yield from patiently(command, patience, lambda c, job: _grant(core, key, c, job)))


class Drain:
    """Claims from a long list a few tasks at a time, forgetting those that are finished."""

    def __init__(
        self, core: Core, tasks: Iterable[str], owner: str, ttl: Duration, wait: Duration
    ) -> None:
        names = checks.task_list(tasks, limits.COUNTER - 1)
        steps = range(0, len(names), _WINDOW_TASKS)
        self._windows = deque(names[at : at + _WINDOW_TASKS] for at in steps)
        self._core, self._owner, self._ttl = core, values.name("owner", owner), ttl
        self._patience = values.seconds("wait", wait)

    def next(self) -> Plan[Hold | None]:
        """A held task, or None once all are done."""
        deadline = time.monotonic() + self._patience
        at, blocked = 0, None
        while self._windows:
            if at == len(self._windows) and blocked:
                yield from pause(*blocked, deadline)
                at, blocked = 0, None
            key = new_key()
            command = checks.claim(self._windows[at], self._owner, key, self._ttl, whereabouts())
            job = Job((command,))
            try:
                return (yield from _grant(self._core, key, command, job))
            except Refused as refusal:
                if refusal.code == "all_done":
                    del self._windows[at]
                elif refusal.code in ("none_free", "grants_held"):
                    at, blocked = at + 1, blocked or (refusal, job)
                else:
                    raise
        return None
