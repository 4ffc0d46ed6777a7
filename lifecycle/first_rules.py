"""Where version 1 of the rules differs. Only the audit decides by these."""

from collections.abc import Callable
from functools import partial
from typing import Any

from . import globs, handoffs, leases, scopes
from .commands import Acquire, Adopt, Command, Renew
from .state import Decision, State

# Brackets were only ever a pattern, and never the name that they spell.
_conflict = partial(scopes.conflict, overlap=partial(globs.overlap, as_spelled=False))


def _adopt(state: State, intent: Adopt, now_us: int) -> Decision:
    """The key was not kept, so a report could come with any."""
    changed, lease, (handoff,) = handoffs.adopt(state, intent, now_us)
    return changed, lease, (handoff._replace(key=None),)


RULES: dict[type[Command], Callable[[State, Any, int], Decision]] = {
    Acquire: partial(leases.acquire, conflict=_conflict),
    Renew: partial(leases.renew, conflict=_conflict),
    Adopt: _adopt,
}
