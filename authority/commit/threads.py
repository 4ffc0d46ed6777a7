"""Threads and events that an exception in a caller can't jam.

A signal handler may raise, or call back in, between any two instructions of the main thread. That
can leave the locks inside `threading.Event` and `Thread.start` taken. So callers here only do what
is one step in C: set a field, append to a queue, start a bare thread.
"""

import logging
import threading
from _thread import start_new_thread
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

log = logging.getLogger("leasebook")
log.addHandler(logging.NullHandler())

_LINGER_SECONDS = 1.0
_RETRY_SECONDS = 0.05


class Flag(threading.Event):
    """An event with no lock in it."""

    def __init__(self) -> None:
        self._set = False
        self.listeners: set[Callable[[], object]] = set()

    def is_set(self) -> bool:
        return self._set

    def clear(self) -> None:
        self._set = False

    def set(self) -> None:
        self._set = True
        for listener in list(self.listeners):
            listener()

    def wait(self, timeout: float | None = None) -> bool:
        woken: SimpleQueue[bool] = SimpleQueue()
        self.listeners.add(listener := partial(woken.put, True))
        try:
            return self._set or woken.get(timeout=timeout and max(timeout, 0))
        except Empty:
            return self._set
        finally:
            self.listeners.discard(listener)


class Background:
    """A thread that exists only while it is needed.

    It calls `step` when woken. That returns how soon to be called again, or None for no need.
    """

    def __init__(self, name: str, step: Callable[[], float | None]) -> None:
        self._name, self._step = f"leasebook-{name}", step
        self._calls: SimpleQueue[None] = SimpleQueue()
        self._running = threading.Lock()
        self._needed = False

    def start(self) -> None:
        """See that `step` is called within a second, even if a `wake` gets lost."""
        self._needed = True
        if not self._running.locked():
            with suppress(RuntimeError):  # the interpreter is shutting down
                start_new_thread(self._launch, ())

    def wake(self) -> None:
        self._calls.put(None)
        self.start()

    def _launch(self) -> None:
        if self._running.acquire(False):
            try:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            except RuntimeError:
                self._running.release()

    def _serve(self) -> None:
        delay = None
        while True:
            with suppress(Empty):
                self._calls.get(timeout=_LINGER_SECONDS if delay is None else max(delay, 0))
                self._needed = True
                while not self._calls.empty():
                    self._calls.get()
            if delay is None and not self._needed:
                self._running.release()
                if not (self._needed and self._running.acquire(False)):
                    return
            self._needed = False
            try:
                delay = self._step()
            except Exception:  # this thread must outlive any one failure
                log.exception("%s failed", self._name)
                delay = _RETRY_SECONDS
