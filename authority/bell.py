"""Wakes waiters when the book has changed. One thread watches the store for all of them."""

import threading
import time
from collections.abc import Callable

from .engine import Engine
from .journal import StoreError

_LINGER_SECONDS = 1.0
# The pause between looks is short while the book is changing, and grows while it is not.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.002, 0.027


class Bell:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._waiters: dict[Callable[[], object], int] = {}
        self._watching = False
        self._latest = 0

    def subscribe(self, wake: Callable[[], object], after: int) -> None:
        """Call `wake` once, when there is an event after that one or the store has trouble."""
        with self._lock:
            if self._latest > after:
                wake()
                return
            self._waiters[wake] = after
            if not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, name="leasebook-bell", daemon=True).start()

    def unsubscribe(self, wake: Callable[[], object]) -> None:
        with self._lock:
            self._waiters.pop(wake, None)

    def _watch(self) -> None:
        needed_at, pause = time.monotonic(), _SHORTEST_SECONDS
        while True:
            try:
                latest, journal = self._engine.latest()
            except StoreError:
                latest, journal = 0, None
            pause = _SHORTEST_SECONDS if latest > self._latest else min(pause * 2, _LONGEST_SECONDS)
            with self._lock:
                self._latest = latest
                if self._waiters:
                    needed_at = time.monotonic()
                    for wake, after in list(self._waiters.items()):
                        if latest > after or journal is None:
                            del self._waiters[wake]
                            wake()
                if journal is None or time.monotonic() - needed_at > _LINGER_SECONDS:
                    self._watching = False
                    return
            journal.pause(pause)
