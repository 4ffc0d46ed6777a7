"""The rules of leases and handoffs. No I/O and no clock: time is an argument."""

from .refusals import Refused
from .rules import decide
from .state.events import Event, evolve
from .state.tables import RULES_VERSION, Now, State

__all__ = ["RULES_VERSION", "Event", "Now", "Refused", "State", "decide", "evolve"]
