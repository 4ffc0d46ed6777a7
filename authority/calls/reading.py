"""The calls that only read."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from leasebook.commit import presence
from leasebook.commit.jobs import LAG, Job
from leasebook.lifecycle import Now, Refused, State, globs, limits, queries, replies, values
from leasebook.lifecycle.operations import routes
from leasebook.lifecycle.state.agents import known
from leasebook.lifecycle.state.handoffs import INBOXES, OPEN, OUTBOXES, OUTSTANDING, STATES
from leasebook.lifecycle.state.places import PlaceRow
from leasebook.lifecycle.values import Duration, Path, name, optional_name
from leasebook.lifecycle.views import (
    Agent,
    Handoff,
    HandoffState,
    Lease,
    Readiness,
    Route,
    Status,
    Waiter,
)
lazy from leasebook.lifecycle.status import status as book_status
lazy from leasebook.lifecycle.status_views import BookStatus

from .plans import RECHECK_SECONDS, Pause, Plan, ask, countdown, offload, persistently
from .session import Session

DEFAULT_PAGE = 100
States = HandoffState | Iterable[HandoffState] | None


def inspect(session: Session, task: str) -> Plan[Lease | None]:
    """Show a task's lease as it is now, if it has one. This grants nothing."""
    task = name("task", task)
    return ask(lambda state, now: queries.inspect(state, now, task))


def check(session: Session, task: str, *, generation: int) -> Plan[Lease]:
    """The lease, if that generation is live now. Otherwise raises `stale_generation`."""
    task, generation = name("task", task), values.counter("generation", generation)
    return ask(lambda state, now: queries.check(state, now, task, generation), grants=True)


def leases(
    session: Session,
    *,
    status: Status | Iterable[Status] | None = None,
    owner: str | None = None,
    prefix: str | None = None,
    after: str | None = None,
    limit: int | None = None,
) -> Plan[list[Lease]]:
    """The latest lease of each task, by task name. Pass the last name as `after` for more."""
    wanted: tuple[Any, ...] = (
        values.choices("status", status, queries.STATUSES) or queries.STATUSES,
        optional_name("owner", owner),
        values.name_prefix("prefix", prefix),
        optional_name("after", after) or "",
    )
    limit = None if limit is None else values.counter("limit", limit)
    return ask(lambda state, now: list(islice(queries.leases(state, now, *wanted), limit)))


def who(session: Session, paths: Iterable[str]) -> Plan[dict[str, list[Lease]]]:
    """For each path, the leases whose scopes or reads cover it. One that ends in / is a directory.

    A path has no wildcards. A lease that was revoked counts while its holder may be at work.
    """
    given = values.several("paths", paths, limits.WHO_PATHS)
    scopes = {path: globs.literal("paths", path) for path in map(values.spelling, given)}
    return ask(
        lambda s, now: {path: queries.who(s, now, scope) for path, scope in scopes.items()}, True
    )


def _present(session: Session, state: State, now: Now, task: str | None = None) -> list[PlaceRow]:
    line = queries.line(state, now, task)
    gone = {place.seq for place in presence.silent(session.engine.beats, line, now.book_us)}
    return [place for place in line if place.seq not in gone]


def waiting(session: Session, task: str | None = None) -> Plan[list[Waiter]]:
    """Those who wait in line, for anything or for one task, in order."""
    task = optional_name("task", task)
    return ask(lambda s, now: [replies.waiter(p, now) for p in _present(session, s, now, task)])


def status(session: Session) -> Plan[BookStatus]:
    return ask(lambda state, now: book_status(state, now, _present(session, state, now)))


def head(session: Session) -> Plan[int]:
    return ask(lambda state, now: state.seq)


def agents(session: Session) -> Plan[list[Agent]]:
    """Every agent, by name, with its past and present bindings."""
    return ask(queries.agents)


def route(
    session: Session,
    agent: str,
    *,
    thread: str | None = None,
    host: str | None = None,
    profile: str = "default",
) -> Plan[Route]:
    """Preview the thread at which an agent would be reached. Writes and sends nothing."""
    agent, profile = name("agent", agent), name("profile", profile)
    wanted = optional_name("host", host), optional_name("thread", thread), profile
    bindings = yield from ask(lambda state, now: known(state, agent))
    seen = yield from offload(lambda: routes.observe(session.observer, bindings, profile))
    return (yield from ask(lambda s, now: routes.resolve(agent, known(s, agent), *wanted, seen)))


def _page(
    query: Callable[..., Iterator[Handoff]], *wanted: object, after: int, limit: int
) -> Plan[list[Handoff]]:
    after, limit = values.counter("after", after), values.counter("limit", limit, limits.PAGE, 1)
    return ask(lambda state, now: list(islice(query(state, now, *wanted, after), limit)))


def inbox(
    session: Session, agent: str, *, state: States = None, after: int = 0, limit: int = DEFAULT_PAGE
) -> Plan[list[Handoff]]:
    """What an agent still has to answer, oldest first. Pass the last `seq` as `after` for more."""
    states = values.choices("state", state, STATES) or OPEN
    return _page(queries.box, INBOXES, name("agent", agent), states, after=after, limit=limit)


def outbox(
    session: Session, agent: str, *, state: States = None, after: int = 0, limit: int = DEFAULT_PAGE
) -> Plan[list[Handoff]]:
    """What an agent has asked for and neither consumed nor cancelled, paged like the inbox."""
    states = values.choices("state", state, STATES) or OUTSTANDING
    return _page(queries.box, OUTBOXES, name("agent", agent), states, after=after, limit=limit)


def handoffs(
    session: Session,
    *,
    state: States = None,
    sender: str | None = None,
    receiver: str | None = None,
    after: int = 0,
    limit: int = DEFAULT_PAGE,
) -> Plan[list[Handoff]]:
    """All agents' handoffs that are neither consumed nor cancelled, paged like an inbox."""
    states = values.choices("state", state, STATES) or OUTSTANDING
    parties = optional_name("sender", sender), optional_name("receiver", receiver)
    return _page(queries.between, *parties, states, after=after, limit=limit)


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
    directory, look = values.directory("workspace", workspace), session.observer.readiness
    found = yield from handoff(session, id)
    report = found.result or found.progress
    pinned = (found.inputs, report.artifacts if report else ())
    return (yield from offload(lambda: Readiness(*(look(pins, directory) for pins in pinned))))


def until_past(id: str, states: tuple[str, ...], timeout: Duration | None) -> Plan[Handoff]:
    id = values.handoff("id", id)
    patience = math.inf if timeout is None else values.seconds("timeout", timeout)
    left = countdown(patience)
    while True:
        job = Job((), lambda state, now: queries.progress(state, now, id, states), LAG)
        found: Handoff | str = yield from persistently(job, left)
        if not isinstance(found, str):
            return found
        if left() <= 0:
            message = f"handoff {id[:12]} is still {found} after {patience:g} s"
            raise Refused("timed_out", message, id=id, state=found)
        yield Pause(min(left(), RECHECK_SECONDS / 5), job.seq)


def wait(session: Session, id: str, *, timeout: Duration | None = None) -> Plan[Handoff]:
    """The handoff, once it has a result or can have none. Raises `timed_out` otherwise."""
    return until_past(id, OPEN, timeout)
