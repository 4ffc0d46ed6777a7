"""Which copy of a book is the authority.

A move seals the source as `moving`, copies it, seals it as `moved` and only then activates the
destination. Until `moved` no destination can be active, so the move may still be sent elsewhere.
"""

from .commands import Activate, Seal
from .refusals import Refused
from .state import Decision, State


def _sealed(state: State) -> Refused:
    where = "is a backup" if state.seal == "backup" else f"has moved to {state.moved_to}"
    return Refused("not_the_authority", f"this book {where}", moved_to=state.moved_to)


def seal(state: State, intent: Seal, now_us: int) -> Decision:
    if intent.cause == "moving" and state.seal not in (None, "moving"):
        raise _sealed(state)
    if intent.cause == "moved" and (state.seal, state.moved_to) != ("moving", intent.destination):
        raise _sealed(state)
    return True, None, ()


def activate(state: State, intent: Activate, now_us: int) -> Decision:
    if intent.cause == "move":
        return state.seal == "moving", None, ()
    if state.seal == "moved" or (state.seal and intent.cause == "workers_stopped"):
        raise _sealed(state)
    return True, None, ()
