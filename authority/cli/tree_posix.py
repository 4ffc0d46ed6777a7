"""A command and all that it starts, as a process group that can't outlive this process."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGWINCH")


class ProcessTree:
    def __init__(self, command: list[str], environment: dict[str, str], seconds: float) -> None:
        script = os.path.join(os.path.dirname(__file__), "guard.py")
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            # The guard comes first, so there is no moment at which the command is unguarded.
            self._guard = subprocess.Popen(
                [sys.executable, "-I", "-S", script],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                process_group=0,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._limit = 0.0
        self._command: subprocess.Popen[bytes] | None = None
        self._handlers = {}
        try:
            self.allow(seconds)
            self._give_terminal(os.getpgrp(), self._guard.pid)
            self._command = subprocess.Popen(
                command, env=environment, process_group=self._guard.pid
            )
            for number in (getattr(signal, name) for name in _FORWARDED):
                self._handlers[number] = signal.signal(number, lambda n, _: self._signal(n))
        except BaseException:
            self.end()
            raise

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, number)

    def _give_terminal(self, holder: int, to: int) -> bool:
        """A group in the background could not read from the terminal."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        try:
            with suppress(OSError):
                if os.tcgetpgrp(0) == holder:
                    os.tcsetpgrp(0, to)
                    return True
            return False
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def allow(self, seconds: float) -> None:
        """Unless this is called again, the group is killed after so long."""
        limit = time.monotonic() + seconds
        if abs(limit - self._limit) > 0.005 and self._guard.stdin:
            self._limit = limit
            with suppress(BrokenPipeError):
                self._guard.stdin.write(f"{limit:31.4f} {time.time() + seconds:31.4f}\n".encode())

    def poll(self) -> int | None:
        if self._command is None:
            return None
        pid, status = os.waitpid(self._command.pid, os.WNOHANG | os.WUNTRACED)
        if pid and not os.WIFSTOPPED(status):
            self._command.returncode = code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        if pid and self._give_terminal(self._guard.pid, os.getpgrp()):
            os.kill(os.getpid(), signal.SIGTSTP)  # pass Ctrl-Z on, so the shell gets its prompt
            self._give_terminal(os.getpgrp(), self._guard.pid)
            self._signal(signal.SIGCONT)
        return None

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def end(self) -> None:
        self._give_terminal(self._guard.pid, os.getpgrp())
        self._signal(signal.SIGKILL)
        if self._command:
            self._command.wait()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._guard.communicate()
