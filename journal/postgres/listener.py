"""Hears of a book's commits through LISTEN, for as long as someone is waiting for one.

A session that listens and is not read holds up the server's queue of notifications. So a thread
reads it all the time, and ends it soon after the last wait.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from leasebook.journal.base import StoreError

from .schema import LISTENERS_LOCK
from .wire import Wire

_UNHEARD_SECONDS = 0.25  # the listening session can fail, so a waiter also asks this often
_LINGER_SECONDS = 1.0


class Listener:
    """A `Connection`. Only its own thread uses libpq, so closing it needs no lock."""

    def __init__(self, new_wire: Callable[[], Wire], book: int) -> None:
        self._new_wire, self._book = new_wire, book
        self._wire: Wire | None = None
        self._thread: threading.Thread | None = None
        self._heard = threading.Event()
        self._needed_until = 0.0
        self._closed = False

    def wait(self) -> None:
        """Return when there may be a new commit."""
        self._needed_until = math.inf
        if not self._closed and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, name="leasebook-listen", daemon=True)
            self._thread.start()
        self._heard.wait(_UNHEARD_SECONDS)
        self._heard.clear()
        self._needed_until = time.monotonic() + _LINGER_SECONDS

    def sever(self) -> None:
        self._closed = True
        if wire := self._wire:
            wire.sever()

    disconnect = sever

    def _run(self) -> None:
        self._wire = wire = self._new_wire()
        try:
            with suppress(StoreError):  # the waiter's next look meets the trouble, if it lasts
                if not self._closed:
                    self._listen(wire)
        finally:
            wire.disconnect()

    def _listen(self, wire: Wire) -> None:
        wire.connect()
        wire.run(
            (f"LISTEN leasebook_{self._book:d}",),  # a channel can't be a parameter
            ("SELECT pg_advisory_lock_shared($1, $2)", LISTENERS_LOCK, self._book),
        )
        self._heard.set()  # a commit may have come before the LISTEN
        while time.monotonic() < self._needed_until:
            if wire.await_notice(_LINGER_SECONDS / 4):
                self._heard.set()
