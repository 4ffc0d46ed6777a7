"""Where version 1 of the rules differs. Only the audit decides by these."""

from functools import partial
from typing import Any

from leasebook.lifecycle import globs
from leasebook.lifecycle.state.handoffs import HandoffRow
from leasebook.lifecycle.state.tables import State

from .handoffs import Adopt
from .intents import Effects, Intent
from .leases import Acquire, Renew


def decide(intent: Intent[Any], state: State, now_us: int) -> Effects:
    if isinstance(intent, (Acquire, Renew)):
        # Brackets were only ever a pattern, and never the name that they spell.
        return intent.decide(state, now_us, partial(globs.overlap, as_spelled=False))
    effects = intent.decide(state, now_us)
    if isinstance(intent, Adopt):  # its key was not kept, so a report could come with any
        return tuple(row.but(key=None) if type(row) is HandoffRow else row for row in effects)
    return effects
