"""Wakes waiters when the book has changed. One thread watches the store for all of them."""

import time
from collections.abc import Callable

from leasebook.journal import StoreError
from leasebook.journal.local.watching import FileWatch

from .engine import Engine
from .threads import Background

# A store that can't tell of commits is polled: often while the book is changing, and then less.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.002, 0.027
_WATCHED_SECONDS = 0.1  # a write through another machine or an older release goes unheard
_GATHERING_SECONDS = 0.001  # in a busy book, each look is at least this long after the last
_LINGER_SECONDS = 0.5


class Notifier:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiters: dict[Callable[[], object], tuple[int, float]] = {}
        self._background = Background("notifier", self._step)
        self._latest, self._pause = 0, _SHORTEST_SECONDS
        self._watch: FileWatch | None = None
        self._woke_at = self._needed_at = 0.0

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
        if self._watch:
            self._background.wake()

    def _step(self) -> float | None:
        if self._waiters:
            self._look()
            self._needed_at = time.monotonic()
            return 0
        # Closing a watch takes many milliseconds, so it is kept for the next wait.
        lingering = self._needed_at + _LINGER_SECONDS - time.monotonic()
        if self._watch and lingering > 0 and not self._engine.closed:
            return lingering
        watch, self._watch = self._watch, None
        if watch:
            watch.close()
        return None

    def _look(self) -> None:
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
        if changed and now - self._woke_at < _GATHERING_SECONDS:
            time.sleep(_GATHERING_SECONDS)
        self._woke_at = now if changed else self._woke_at
        if journal and self._waiters:
            if not self._watch and (path := self._engine.store.changing_file):
                self._watch = FileWatch(path)
            if not (self._watch and self._watch.wait(_WATCHED_SECONDS)):
                journal.pause(self._pause)
