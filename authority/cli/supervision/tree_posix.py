"""A command and all that it starts, kept by a guard process so that none outlives its lease.

On Linux the command stays in this process's group, so terminals and shells treat it as they would
without `run`, and the guard finds its processes by descent. Elsewhere only a process group can
tell them, so the command gets one of its own, and is lent the terminal.
"""

import os
import signal
import sys
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Pipe
from typing import IO

from . import guard
from .group_signals import GroupSignals, pending_signals, start_blocked
from .signals import ENDING, FORWARDED, Signals

# A service manager signals a group's processes one by one, and this one first.
_SETTLE_SECONDS = 0.05


def _can_follow_descent() -> bool:
    """Also makes this process adopt the tree if its guard should die."""
    with suppress(OSError):
        return (
            os.readlink("/proc/self") == str(os.getpid())  # it may be another namespace's
            and pending_signals(os.getpid()) is not None
            and guard.prctl(guard.PR_SET_CHILD_SUBREAPER, 1)
        )
    return False


def _inherited_environment() -> dict[bytes, bytes]:
    """Without the LC_CTYPE that Python sets for itself when it starts in the C locale."""
    environment = {name: value for name, value in os.environb.items() if name}
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        original = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        if b"LC_CTYPE" in original:
            environment[b"LC_CTYPE"] = original[b"LC_CTYPE"]
        else:
            environment.pop(b"LC_CTYPE", None)
    return environment


def _inherited_descriptors() -> list[int]:
    """Those that this process was given. What it opens itself is closed on exec."""
    numbers = set(range(3, 256))  # some systems list only the first three
    for listing in ("/proc/self/fd", "/dev/fd"):
        with suppress(OSError):
            numbers.update(map(int, os.listdir(listing)))
    found = []
    for number in numbers:
        with suppress(OSError):
            found += [number] if os.get_inheritable(number) else []
    return found


def _pass_terminal(holder: int, to: int) -> bool:
    """Make another group the foreground one, if `holder` is that now."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    try:
        with suppress(OSError):
            if os.tcgetpgrp(0) == holder:
                os.tcsetpgrp(0, to)
                return True
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class ProcessTree:
    """A command that is ready to start, which the first `allow` lets it do.

    With `streams` for its input and output it is detached: it gets no signal but from `terminate`,
    has no terminal, and can be run from any thread.
    """

    def __init__(
        self,
        command: list[str],
        variables: dict[str, str],
        signals: Signals,
        streams: tuple[IO[bytes], IO[bytes]] | None = None,
    ) -> None:
        self._signals, self._pid, self._streams = signals, 0, streams
        self._shares_group = _can_follow_descent()
        self._limit = 0.0
        added = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        launch = guard.Launch(
            [os.fsencode(word) for word in command],
            _inherited_environment() | added,
            # Python ignores these two before any code can see how they were set.
            set(map(int, signals.ignored - {signal.SIGPIPE, signal.SIGXFSZ})),
            set(map(int, signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED))),
            self._shares_group,
            bool(streams),
        )
        with ExitStack() as undo:
            self._start_guard(launch, undo)
            # Signals from before this point are forwarded, and merge with any that the command's
            # process has pending, since it blocks them until it starts.
            if not streams and self._shares_group:
                self._group_signals = undo.enter_context(closing(GroupSignals()))
            elif not streams:
                _pass_terminal(os.getpgrp(), self._pid)
                undo.callback(_pass_terminal, self._pid, os.getpgrp())
            self._undo = undo.pop_all()
        if not streams:
            self._forward(set(signals.received))

    def _start_guard(self, launch: guard.Launch, undo: ExitStack) -> None:
        # A shell that has exec'd this process leaves it children, as for `> >(tee log)`.
        among_them = self._shares_group and not self._streams
        others = guard.processes_by_parent()[os.getpid()] if among_them else []
        stdin, stdout = self._streams or (None, None)
        self._spared = {process.pid for process in others}
        self._connection, theirs = Pipe()
        with theirs:
            self._guard = start_blocked(
                [sys.executable, "-I", "-S", guard.__file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *_inherited_descriptors()],
                stdin=stdin,
                stdout=stdout,
            )
        undo.callback(self._end_guard)
        self._send(*launch)
        self._pid = self._receive()[1]

    def _end_guard(self) -> None:
        self._send("end", None)
        self._guard.send_signal(signal.SIGCONT)
        if self._guard.wait() and self._pid:  # it was killed, so its work is left to do
            if self._shares_group:
                session = self._pid if self._streams else os.getsid(0)
                guard.Descendants(self._pid, session, self._spared).kill()
            else:
                guard.Group(self._pid).kill()
        self._connection.close()

    def _send(self, *message: object) -> None:
        with suppress(ConnectionError):  # the next read tells why it has gone
            self._connection.send(message)

    def _receive(self) -> tuple[str, int]:
        try:
            message: tuple[str, int] = self._connection.recv()
        except EOFError, ConnectionError:
            raise ChildProcessError("the process that guards it has died") from None
        return message

    def _forward(self, numbers: set[int], had: Collection[int] = ()) -> None:
        for number in numbers:
            self._signals.received.discard(number)
            if number not in had:
                self._send("tree" if number in ENDING else "command", int(number))

    def _forward_received(self) -> None:
        """Pass on the signals that the command didn't get for itself."""
        received, had = set(self._signals.received), set()
        if self._shares_group:
            if received:
                time.sleep(_SETTLE_SECONDS)
            for_group = self._group_signals.take(received)
            with suppress(ProcessLookupError):
                had = for_group if os.getpgid(self._pid) == os.getpgrp() else set()
        self._forward(received, had)

    def _stop_with_command(self) -> None:
        """Ctrl-Z has reached only the command's group, and the shell is waiting for this one."""
        if _pass_terminal(self._pid, os.getpgrp()):
            os.killpg(0, signal.SIGTSTP)
            _pass_terminal(os.getpgrp(), self._pid)
            self._send("tree", int(signal.SIGCONT))

    def allow(self, seconds: Callable[[], float]) -> None:
        """Unless this is called again, the tree is killed after so long."""
        # The clocks are read first, so that being stopped here can't make the limit late.
        monotonic, wall, left = time.monotonic(), time.time(), seconds()
        if abs(monotonic + left - self._limit) > 0.005:
            self._limit = monotonic + left
            self._send("limit", (self._limit, wall + left))

    def wait(self, seconds: float) -> int | None:
        """The command's status, if it ends within so long. A negative one is a signal.

        Raises `TimeoutError` if its time ran out, and another `OSError` if it could not be run.
        """
        if not self._connection.poll(seconds):
            if not self._streams:
                self._forward_received()
            return None
        match self._receive():
            case "exited", status:
                return status
            case "failed", number:
                raise OSError(number, os.strerror(number))
            case "expired", _:
                raise TimeoutError
            case "stopped", _ if not self._shares_group:
                self._stop_with_command()
        return None

    def terminate(self) -> None:
        """Ask every process to end."""
        self._send("tree", int(signal.SIGTERM))

    def close(self) -> None:
        """Kill every process that is left, and wait until they have gone."""
        self._undo.close()
