"""What signals do to `leasebook run` itself: before, while and after its command runs."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


def _named(*names: str) -> frozenset[int]:
    return frozenset(getattr(signal, name) for name in names if hasattr(signal, name))


ENDING = _named("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGBREAK")
FORWARDED = ENDING | _named("SIGALRM", "SIGUSR1", "SIGUSR2", "SIGWINCH")


class Interrupted(KeyboardInterrupt):
    """A signal has asked this process to end, and it has no command to pass that on to."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class Signals:
    """Handles signals for the length of a `with` block.

    One that asks for an end raises `Interrupted`, except within `collecting`.
    """

    def __init__(self) -> None:
        self.received: set[int] = set()
        self.ignored = {n for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN}
        self._previous: dict[int, Any] = {}
        self._collecting = self._patient = False

    def __enter__(self) -> Self:
        for number in _named("SIGCHLD"):  # if ignored, exit statuses are discarded
            self._previous[number] = signal.signal(number, signal.SIG_DFL)
        self._install(ENDING - self.ignored)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _install(self, numbers: frozenset[int]) -> None:
        for number in numbers:
            self._previous.setdefault(number, signal.signal(number, self._handle))

    def _handle(self, number: int, _: object) -> None:
        self.received.add(number)
        if self._collecting or number in self.ignored or number not in ENDING:
            return
        # Every other signal waits, so that the release that follows one is not cut short by its
        # twin: timeout(1), for one, sends two.
        self._patient = not self._patient
        if self._patient:
            raise Interrupted(number)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Only add signals to `received`. The first one afterwards doesn't raise either."""
        self._collecting = True
        if self.received:  # its exception was swallowed, as happens in a finaliser
            raise Interrupted(self.received.pop())
        self._install(FORWARDED)
        try:
            yield
        finally:
            self._collecting, self._patient = False, True


def die_of(number: int) -> int:
    """End this process by a signal. Where that can't be done, returns the status to exit with."""
    if sys.platform != "win32":
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.raise_signal(number)
    return 128 + number
