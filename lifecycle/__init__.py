"""The rules of leases and handoffs. No I/O and no clock: time is an argument."""

from .refusals import Refused
from .rules import decide, evolve
from .state import RULES_VERSION, Event, State

__all__ = ["RULES_VERSION", "Event", "Refused", "State", "decide", "evolve"]
