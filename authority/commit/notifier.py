"""Wakes waiters when the book has changed. One thread watches the store for all of them."""

import time
from collections.abc import Callable

from leasebook.journal import StoreError

from .engine import Engine
from .threads import Background

# The pause between looks is short while the book is changing, and grows while it is not.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.002, 0.027


class Notifier:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiters: dict[Callable[[], object], tuple[int, float]] = {}
        self._background = Background("notifier", self._look)
        self._latest, self._pause = 0, _SHORTEST_SECONDS

    def subscribe(self, wake: Callable[[], object], after: int, seconds: float) -> None:
        """Call `wake` at an event after that one, at trouble with the store, or after `seconds`."""
        self._waiters[wake] = after, time.monotonic() + seconds
        self._background.wake()
        if self._latest > after:
            wake()

    def unsubscribe(self, wake: Callable[[], object]) -> None:
        self._waiters.pop(wake, None)

    def close(self) -> None:
        """Its waiters hear of that from the engine."""

    def _look(self) -> float | None:
        try:
            latest, journal = self._engine.latest()
        except StoreError:
            latest, journal = 0, None
        changed, self._latest, now = latest != self._latest, latest, time.monotonic()
        self._pause = _SHORTEST_SECONDS if changed else min(self._pause * 2, _LONGEST_SECONDS)
        for wake, (after, until) in self._waiters.copy().items():
            if latest != after or journal is None or now > until:
                self.unsubscribe(wake)
                wake()
        if journal is None or not self._waiters:
            return None
        journal.pause(self._pause)
        return 0
