"""Lets a command that was told to wait start during an outage of its store."""

import time
from collections.abc import Callable

from leasebook.calls.plans import countdown
from leasebook.commit.threads import log
from leasebook.journal import StoreError

# Until a store has answered once, an outage looks just like a mistyped address. So a command
# with no deadline of its own doesn't wait for ever.
UNTIMED_SECONDS = 60
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0


class Patience:
    """A command's time to wait, counted from now. None is a command with no deadline."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = UNTIMED_SECONDS if seconds is None else seconds
        self._left, self._retried = countdown(self._seconds), False

    def left(self) -> float:
        """What an outage has left of that time."""
        return max(self._left(), 0) if self._retried else self._seconds

    def retry[T](self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, which must write nothing, until the store answers or time is up."""
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                return attempt()
            except StoreError as error:
                left = self._left()
                if error.code not in ("store_unavailable", "book_busy") or left <= 0:
                    raise
                if not self._retried:
                    log.warning("%s; trying again for up to %g s", error.message, round(left, 1))
            self._retried = True
            time.sleep(min(pause, left))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
