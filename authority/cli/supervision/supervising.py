"""Runs a command for as long as a hold lasts."""

import math
import sys
import time
from collections.abc import Callable

from leasebook.holds.handles import Handle
from leasebook.journal import locate, redacted

if sys.platform == "win32":
    from .tree_windows import ProcessTree
else:
    from .tree_posix import ProcessTree

__all__ = ["ProcessTree", "supervise", "variables"]

_GRACE_SECONDS = 5.0
_TICK_SECONDS = 0.02


def supervise(
    tree: ProcessTree, held: Handle, unwanted: Callable[[], object] = lambda: False
) -> int:
    """Wait for the command. It is asked to stop once it is `unwanted` or the lease is lost.

    Raises `TimeoutError` when it has to be killed.
    """
    hold, kill_at = held._subject, math.inf

    def seconds_left() -> float:
        # Half-way between the holder's deadline and the expiry.
        return min(hold.deadline + hold.ttl / 20 - hold.keeper.now(), kill_at - time.monotonic())

    while True:
        if kill_at == math.inf and (hold.lost.is_set() or unwanted()):
            tree.terminate()
            kill_at = time.monotonic() + _GRACE_SECONDS
        tree.allow(seconds_left)
        left = seconds_left()
        if (status := tree.wait(max(0, min(left, _TICK_SECONDS)))) is not None:
            return status
        if left <= 0:
            raise TimeoutError


def variables(location: str, held: Handle, **more: object) -> dict[str, str]:
    """What the command is told."""
    # A store's own name for itself is absolute, but has no password.
    book = location if redacted(location) != location else locate(location).location
    told = {"BOOK": book, "AGENT": held.owner, "TASK": held.task}
    numbers = {"GENERATION": held.generation, "FENCE": held.fence}
    return {f"LEASEBOOK_{name}": str(value) for name, value in {**told, **numbers, **more}.items()}
