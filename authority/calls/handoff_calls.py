"""The handoff calls of a book.

An intent that depends on files or hosts is first sent without looking at them. Only if it is new
and otherwise acceptable do the rules ask for the look, so a duplicate never depends on one.
"""

import math
import os
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from leasebook.commit.engine import Job
from leasebook.lifecycle import Refused, commands, handoffs, limits, queries, values
from leasebook.lifecycle.limits import DEFAULT_TTL_SECONDS
from leasebook.lifecycle.refusals import Unobserved, invalid
from leasebook.lifecycle.values import Duration, flag, name, optional_name
from leasebook.lifecycle.views import Handoff, HandoffReply

from .plans import RECHECK_SECONDS, Pause, Plan, ask, commit, countdown, offload, persistently
from .session import Session

Path = str | os.PathLike[str]
DEFAULT_PAGE = 100
_OUTBOX = tuple(state for state in handoffs.STATES if state not in ("consumed", "cancelled"))


class Readiness(NamedTuple):
    """By path: available, changed, unavailable, too_large or outside_workspace."""

    inputs: dict[str, str]
    artifacts: dict[str, str]


def _observing(command: commands.Command, look: Callable[[Any], None]) -> Plan[HandoffReply]:
    try:
        reply: HandoffReply = yield from commit(command)
    except Unobserved as wanted:
        yield from offload(partial(look, wanted.subjects))
        return (yield from _observing(command, look))
    return reply


def _step(id: str, agent: str, key: str) -> tuple[str, str, str]:
    return values.handoff("id", id), name("agent", agent), values.key("key", key)


def _files(field: str, listed: Iterable[Path], workspace: Path) -> tuple[str, ...]:
    if type(listed) is tuple and not listed:
        return ()
    from leasebook.workspace import pins as files

    return files.relative(field, listed, files.root(workspace))


def _offered(lease: object) -> tuple[str, str] | None:
    if lease is None:
        return None
    if not isinstance(lease, (tuple, list)) or len(lease) != 2:
        raise invalid("lease", "must be a pair: the task, and the key that holds it")
    return name("lease", lease[0]), values.key("lease", lease[1])


def request(
    session: Session,
    *,
    sender: str,
    receiver: str,
    key: str,
    brief: str,
    data: Any = None,
    inputs: Iterable[Path] = (),
    workspace: Path = ".",
    revision: str | None = None,
    lease: tuple[str, str] | None = None,
    deadline: Duration | datetime | None = None,
    parent: str | None = None,
    thread: str | None = None,
    host: str | None = None,
    profile: str = "default",
) -> Plan[HandoffReply]:
    """Ask a registered peer to do something. The same sender and key are the same request."""
    after_us = at_us = None
    if isinstance(deadline, datetime):
        at_us = values.instant_us("deadline", deadline)
    elif deadline is not None:
        after_us = values.duration_us("deadline", deadline, limits.DEADLINE_SECONDS)
    command = commands.Request(
        values.handoff_id(sender, key),
        name("sender", sender),
        values.key("key", key),
        name("receiver", receiver),
        values.prose("brief", brief),
        values.data("data", data),
        _files("inputs", inputs, workspace),
        optional_name("revision", revision),
        _offered(lease),
        after_us,
        at_us,
        None if parent is None else values.handoff("parent", parent),
        optional_name("host", host),
        optional_name("thread", thread),
        name("profile", profile),
    )
    if command.sender == command.receiver:
        raise invalid("receiver", "must be a peer, not the sender itself")

    def look(bindings: Any) -> None:
        from leasebook import hosts
        from leasebook.workspace import pins as files

        root = files.root(workspace)
        command.pins = files.pin("inputs", root, command.inputs, session.max_file_bytes)
        command.sightings = hosts.observe(session, bindings)

    return _observing(command, look)


def adopt(
    session: Session,
    id: str,
    *,
    agent: str,
    key: str,
    ttl: Duration = DEFAULT_TTL_SECONDS,
    workspace: Path = ".",
    accept_changed: bool = False,
) -> Plan[HandoffReply]:
    """Take the work. An offered lease moves in the same event, and `key` then holds it."""
    command = commands.Adopt(
        *_step(id, agent, key),
        values.duration_us("ttl", ttl),
        flag("accept_changed", accept_changed),
    )

    def look(pins: Any) -> None:
        from leasebook.workspace import pins as files

        found = files.readiness(files.root(workspace), pins, session.max_file_bytes)
        command.readiness = tuple(found.values())

    return _observing(command, look)


def report(
    session: Session,
    id: str,
    *,
    agent: str,
    key: str,
    text: str,
    data: Any = None,
    artifacts: Iterable[Path] = (),
    workspace: Path = ".",
    revision: str | None = None,
    failed: bool = False,
    final: bool = True,
) -> Plan[HandoffReply]:
    """Give the result, which releases a lease that came with the work; or else progress.

    `key` is the one that adopted it.
    """
    command = commands.Report(
        *_step(id, agent, key),
        values.text("text", text),
        values.data("data", data),
        _files("artifacts", artifacts, workspace),
        optional_name("revision", revision),
        flag("failed", failed),
        flag("final", final),
    )

    def look(_: Any) -> None:
        from leasebook.workspace import pins as files

        root = files.root(workspace)
        command.pins = files.pin("artifacts", root, command.artifacts, session.max_file_bytes)

    return _observing(command, look)


def defer(session: Session, id: str, *, agent: str, key: str, reason: str) -> Plan[HandoffReply]:
    """Say "not now". The handoff can still be adopted."""
    return commit(commands.Defer(*_step(id, agent, key), values.reason(reason)))


def decline(session: Session, id: str, *, agent: str, key: str, reason: str) -> Plan[HandoffReply]:
    """Say "no". An offered lease stays with the sender."""
    return commit(commands.Decline(*_step(id, agent, key), values.reason(reason)))


def cancel(session: Session, id: str, *, agent: str, key: str, reason: str) -> Plan[HandoffReply]:
    """Withdraw a request. A lease that the receiver adopted with it is revoked."""
    return commit(commands.Cancel(*_step(id, agent, key), values.reason(reason)))


def consume(session: Session, id: str, *, agent: str, key: str) -> Plan[HandoffReply]:
    """Take the result. Only one key ever does."""
    return commit(commands.Consume(*_step(id, agent, key), None))


def _box(
    side: str, agent: str, states: tuple[str, ...], after: int, limit: int
) -> Plan[list[Handoff]]:
    agent, after = name("agent", agent), values.counter("after", after)
    limit = values.counter("limit", limit, limits.PAGE, 1)
    return ask(lambda s, now: list(islice(queries.box(s, now, side, agent, states, after), limit)))


def inbox(
    session: Session,
    agent: str,
    *,
    state: str | Iterable[str] | None = None,
    after: int = 0,
    limit: int = DEFAULT_PAGE,
) -> Plan[list[Handoff]]:
    """What an agent still has to answer, oldest first. Pass the last `seq` as `after` for more."""
    states = values.choices("state", state, handoffs.STATES) or handoffs.OPEN
    return _box("i", agent, states, after, limit)


def outbox(
    session: Session,
    agent: str,
    *,
    state: str | Iterable[str] | None = None,
    after: int = 0,
    limit: int = DEFAULT_PAGE,
) -> Plan[list[Handoff]]:
    """What an agent has asked for and neither consumed nor cancelled, paged like the inbox."""
    return _box(
        "o", agent, values.choices("state", state, handoffs.STATES) or _OUTBOX, after, limit
    )


def handoff(session: Session, id: str) -> Plan[Handoff]:
    """One handoff as it is now."""
    id = values.handoff("id", id)
    return ask(lambda state, now: queries.handoff(state, now, id))


def full_id(session: Session, prefix: str) -> Plan[str]:
    """The id of the one handoff that begins with `prefix`."""
    prefix = name("id", prefix).lower()
    return ask(lambda state, now: queries.full_id(state, now, prefix))


def readiness(session: Session, id: str, *, workspace: Path = ".") -> Plan[Readiness]:
    """Whether each input and artifact in `workspace` still has the bytes that were pinned."""
    from leasebook.workspace import pins as files

    root = files.root(workspace)
    found = yield from handoff(session, id)
    report = found.result or found.progress
    pinned = (found.inputs, report.artifacts if report else ())
    limit = session.max_file_bytes
    return (
        yield from offload(lambda: Readiness(*(files.readiness(root, p, limit) for p in pinned)))
    )


def until_past(id: str, states: tuple[str, ...], timeout: Duration | None) -> Plan[Handoff]:
    id = values.handoff("id", id)
    patience = math.inf if timeout is None else values.seconds("timeout", timeout)
    left = countdown(patience)
    while True:
        job = Job(question=lambda state, now: queries.progress(state, now, id, states))
        found: Handoff | str = yield from persistently(job, left)
        if not isinstance(found, str):
            return found
        if left() <= 0:
            message = f"handoff {id[:12]} is still {found} after {patience:g} s"
            raise Refused("timed_out", message, id=id, state=found)
        yield Pause(min(left(), RECHECK_SECONDS / 5), job.seq)


def wait(session: Session, id: str, *, timeout: Duration | None = None) -> Plan[Handoff]:
    """The handoff, once it has a result or can have none. Raises `timed_out` otherwise."""
    return until_past(id, handoffs.OPEN, timeout)
