"""Finds the leases whose scopes may overlap a new one, without looking at all the others.

A scope is filed at its anchor, the directory before its first wildcard, and under each directory
above that. Only scopes on the same line from the root can share a path.
"""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from zlib import crc32

from . import globs, limits, sets
from .refusals import invalid
from .state import LeaseRow, Rows, State


def _directories(scope: str) -> list[str]:
    anchor = globs.parse(scope).anchor
    return ["/".join(anchor[:depth]) for depth in range(len(anchor) + 1)]


def file(state: State, lease: LeaseRow, change: Callable[[Rows, str, int, object], None]) -> None:
    """Apply `sets.add` or `sets.remove` to each place where the lease's scopes are filed."""
    for scope in state.scopes(lease):
        member, bucket = (lease.task, scope), crc32((lease.task + scope).encode()) & 255
        *above, anchor = _directories(scope)
        change(state.rows, "S" + anchor, bucket, member)
        for directory in above:
            change(state.rows, "U" + directory, bucket, member)


def _neighbours(state: State, scope: str) -> Iterator[tuple[str, str]]:
    directories = _directories(scope)
    for directory in directories:
        yield from sets.walk(state.rows, "S" + directory)
    yield from sets.walk(state.rows, "U" + directories[-1])


def conflict(
    state: State,
    task: str,
    scopes: str,
    now_us: int,
    overlap: Callable[[str, str], str | None] = globs.overlap,
) -> tuple[str, LeaseRow, str, str] | None:
    """The first of `scopes` that is taken, with its holder, the holder's scope and a path."""
    own = state.lease(task)
    # What a live lease has already is not judged again, since it may be older than these rules.
    kept = set(map(globs.parse, state.scopes(own))) if own and own.live(now_us) else ()
    wanted = [scope for scope in globs.split(scopes) if globs.parse(scope) not in kept]
    # One scope costs no more than the live ones number, so the first is never refused.
    pairs = chain.from_iterable(_neighbours(state, scope) for scope in wanted[1:])
    if next(islice(pairs, limits.SCOPE_COMPARISONS, None), None):
        raise invalid(
            "scopes",
            f"would need more than {limits.SCOPE_COMPARISONS:,} comparisons with live scopes; "
            "use fewer wildcards, or put a directory before them",
        )
    for scope in wanted:
        for other_task, other_scope in _neighbours(state, scope):
            if other_task != task and (path := overlap(scope, other_scope)):
                other = state.lease(other_task)
                if other and other.taken(now_us):
                    return scope, other, other_scope, path
    return None
