"""The lease calls of a book."""

from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

from leasebook.commit.engine import Job
from leasebook.lifecycle import Refused, checks, commands, limits, queries, values
from leasebook.lifecycle.limits import DEFAULT_TTL_SECONDS
from leasebook.lifecycle.refusals import invalid
from leasebook.lifecycle.values import Duration
from leasebook.lifecycle.views import Lease, Reply

from .plans import Plan, answered, ask, commit, patiently
from .session import Session

if TYPE_CHECKING:
    from leasebook.lifecycle.intents import Intent


def acquire(
    session: Session,
    task: str,
    *,
    owner: str,
    key: str,
    ttl: Duration = DEFAULT_TTL_SECONDS,
    scopes: Iterable[str] = (),
    expected_version: int | None = None,
    wait: Duration = 0,
    note: str | None = None,
) -> Plan[Reply]:
    """Take a task for one execution, named by `key`, waiting up to `wait` for it to be free."""
    command = checks.acquire(task, owner, key, ttl, scopes, expected_version, note)
    if type(wait) is int and not wait:
        return commit(command)
    return patiently(command, values.seconds("wait", wait))


def claim(
    session: Session,
    tasks: Iterable[str],
    *,
    owner: str,
    key: str,
    ttl: Duration = DEFAULT_TTL_SECONDS,
    wait: Duration = 0,
    note: str | None = None,
) -> Plan[Reply]:
    """Acquire the first of `tasks` that is free and unfinished."""
    return patiently(checks.claim(tasks, owner, key, ttl, note), values.seconds("wait", wait))


def renew(
    session: Session,
    task: str,
    *,
    owner: str,
    key: str,
    expected_version: int | None = None,
    ttl: Duration | None = None,
    scopes: Iterable[str] | None = None,
) -> Plan[Reply]:
    """Start the ttl again. `key` is the one that acquired the lease; None keeps what it has.

    Without `expected_version` the current one is sent, so each call is a new intent.
    """
    return commit(checks.renew(task, owner, key, expected_version, ttl, scopes))


def transfer(
    session: Session,
    task: str,
    *,
    owner: str,
    key: str,
    new_owner: str,
    new_key: str,
    expected_version: int | None = None,
    ttl: Duration | None = None,
) -> Plan[Reply]:
    """Give a live lease, with its scopes, to another execution as the next generation."""
    return commit(checks.transfer(task, owner, key, new_owner, new_key, expected_version, ttl))


def release(
    session: Session,
    task: str,
    *,
    owner: str,
    key: str,
    expected_version: int | None = None,
    done: bool = False,
    note: str | None = None,
) -> Plan[Reply]:
    """End a lease. With `done`, the task is finished and nobody gets it again."""
    return commit(checks.release(task, owner, key, expected_version, done, note))


def revoke(
    session: Session,
    task: str,
    *,
    by: str,
    key: str,
    generation: int,
    reason: str,
    force: bool = False,
) -> Plan[Reply]:
    """End someone's generation. Without `force`, the task stays taken until released or lapsed."""
    return commit(checks.override(commands.Revoke, task, by, key, generation, reason, force))


def reopen(
    session: Session, task: str, *, by: str, key: str, generation: int, reason: str
) -> Plan[Reply]:
    """Let a finished task be acquired again."""
    return commit(checks.override(commands.Reopen, task, by, key, generation, reason))


def submit(session: Session, intents: "Iterable[Intent]") -> Plan[list[Reply | Refused]]:
    """Decide intents in order and commit them together. Refusals are returned, not raised."""
    checked: list[commands.Command] = []
    refused: list[tuple[int, Refused]] = []
    for at, intent in enumerate(values.several("intents", intents, limits.BATCH_INTENTS)):
        try:
            if not hasattr(intent, "checked"):
                raise invalid("intents", f"has a {type(intent).__name__}, which is not an intent")
            checked.append(intent.checked())
        except Refused as refusal:
            refused.append((at, refusal))
    job = Job(checked)
    yield from answered(job)
    for at, problem in refused:
        job.replies.insert(at, problem)
    return job.replies


def inspect(session: Session, task: str) -> Plan[Lease | None]:
    """The task's lease as it is now. Writes nothing and grants nothing."""
    task = values.name("task", task)
    return ask(lambda state, now: queries.inspect(state, now, task))


def check(session: Session, task: str, *, generation: int) -> Plan[Lease]:
    """The lease, if that generation is live now. Otherwise raises `stale_generation`."""
    task, generation = values.name("task", task), values.counter("generation", generation)
    return ask(lambda state, now: queries.check(state, now, task, generation), grants=True)


def leases(
    session: Session,
    *,
    status: str | Iterable[str] | None = None,
    owner: str | None = None,
    prefix: str | None = None,
    after: str | None = None,
    limit: int | None = None,
) -> Plan[list[Lease]]:
    """The latest lease of each task, by task name. Pass the last name as `after` for more."""
    wanted: tuple[Any, ...] = (
        values.choices("status", status, queries.STATUSES) or queries.STATUSES,
        values.optional_name("owner", owner),
        values.name_prefix("prefix", prefix),
        values.optional_name("after", after) or "",
    )
    limit = values.optional_counter("limit", limit)
    return ask(lambda state, now: list(islice(queries.leases(state, now, *wanted), limit)))


def head(session: Session) -> Plan[int]:
    """The seq of the last committed event; 0 in a new book."""
    return ask(lambda state, now: state.seq)
