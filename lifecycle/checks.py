"""From the arguments of a lease call to its command. Bad values stop here."""

from . import globs, limits, values
from .commands import Acquire, Claim, Release, Renew, Reopen, Revoke, Transfer
from .refusals import invalid
from .values import counter, duration_us, flag, name, optional_counter


def acquire(
    task: object,
    owner: object,
    key: object,
    ttl: object,
    scopes: object,
    expected_version: object,
    note: object,
) -> Acquire:
    return Acquire(
        name("task", task),
        name("owner", owner),
        values.key("key", key),
        optional_counter("expected_version", expected_version),
        duration_us("ttl", ttl),
        globs.checked(scopes),
        values.note("note", note),
    )


def task_list(tasks: object, most: int = limits.CLAIM_TASKS) -> tuple[str, ...]:
    listed = values.several("tasks", tasks, most)
    # A set has another order in each process, and a retry must have the same content.
    names = [name("tasks", task) for task in listed]
    return tuple(sorted(names) if isinstance(tasks, (set, frozenset)) else dict.fromkeys(names))


def claim(tasks: object, owner: object, key: object, ttl: object, note: object) -> Claim:
    if not (names := task_list(tasks)):
        raise invalid("tasks", "must name at least one task")
    return Claim(
        name("owner", owner),
        values.key("key", key),
        values.digest("".join(f"{len(task)}:{task}" for task in names)),
        duration_us("ttl", ttl),
        values.note("note", note),
        names,
    )


def renew(
    task: object, owner: object, key: object, expected_version: object, ttl: object, scopes: object
) -> Renew:
    return Renew(
        name("task", task),
        name("owner", owner),
        values.key("key", key),
        optional_counter("expected_version", expected_version),
        None if ttl is None else duration_us("ttl", ttl),
        None if scopes is None else globs.checked(scopes),
    )


def transfer(
    task: object,
    owner: object,
    key: object,
    new_owner: object,
    new_key: object,
    expected_version: object,
    ttl: object,
) -> Transfer:
    return Transfer(
        name("task", task),
        name("owner", owner),
        values.key("key", key),
        optional_counter("expected_version", expected_version),
        None if ttl is None else duration_us("ttl", ttl),
        name("new_owner", new_owner),
        values.key("new_key", new_key),
    )


def release(
    task: object, owner: object, key: object, expected_version: object, done: object, note: object
) -> Release:
    return Release(
        name("task", task),
        name("owner", owner),
        values.key("key", key),
        optional_counter("expected_version", expected_version),
        flag("done", done),
        values.note("note", note),
    )


def override(
    kind: type[Revoke | Reopen],
    task: object,
    by: object,
    key: object,
    generation: object,
    reason: object,
    force: object = False,
) -> Revoke | Reopen:
    return kind(
        name("task", task),
        name("by", by),
        values.key("key", key),
        counter("generation", generation),
        values.reason(reason),
        flag("force", force),
    )
