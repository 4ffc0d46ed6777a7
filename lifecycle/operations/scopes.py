"""Finds the leases whose scopes may overlap a new one, without looking at all the others.

A scope is filed at its anchor, the directory before its first wildcard, and under each directory
above that. Only scopes on the same line from the root can share a path.
"""

from collections.abc import Callable, Iterator
from itertools import chain, compress, islice, tee
from operator import itemgetter

from leasebook.lifecycle import globs, limits
from leasebook.lifecycle.refusals import invalid
from leasebook.lifecycle.state.leases import LEASES, SCOPES_AT, SCOPES_UNDER
from leasebook.lifecycle.state.tables import State

from . import lease_refusals

Overlap = Callable[[str, str], str | None]


def _neighbours(
    state: State, scope: str, now_us: int, sifted: bool = False
) -> Iterator[tuple[int, str, str]]:
    directories = globs.directories(scope)
    for directory in directories:
        yield from SCOPES_AT.walk(state, directory, now_us)
    below = SCOPES_UNDER.walk(state, directories[-1], now_us)
    if sifted and (sieve := globs.sieve(scope)):
        below, again = tee(below)
        below = compress(below, map(sieve, map(str.casefold, map(itemgetter(2), again))))
    yield from below


def expect_free(state: State, task: str, scopes: str, now_us: int, overlap: Overlap) -> None:
    own = state[LEASES][task]
    # What a live lease has already is not judged again, since it may be older than these rules.
    kept = set(map(globs.parse, own.scopes(state))) if own and own.live(now_us) else ()
    wanted = [scope for scope in globs.split(scopes) if globs.parse(scope) not in kept]
    # One scope costs no more than the live ones number, so the first is never refused.
    pairs = chain.from_iterable(_neighbours(state, scope, now_us) for scope in wanted[1:])
    if next(islice(pairs, limits.SCOPE_COMPARISONS, None), None):
        raise invalid(
            "scopes",
            f"would need more than {limits.SCOPE_COMPARISONS:,} comparisons with live scopes; "
            "use fewer wildcards, or put a directory before them",
        )
    for scope in wanted:
        for _, other_task, theirs in _neighbours(state, scope, now_us, sifted=True):
            if other_task != task and (path := overlap(scope, theirs)):
                other = state[LEASES][other_task]
                if other and other.taken(now_us):
                    raise lease_refusals.write_scope_conflict(
                        state, task, scope, other, theirs, path
                    )
