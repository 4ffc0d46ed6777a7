"""A command and all that it starts, as a job object that can't outlive this process."""

import sys

if sys.platform == "win32":
    import ctypes
    import os
    import subprocess
    from collections.abc import Callable
    from contextlib import suppress
    from ctypes import wintypes
    from typing import IO

    from .signals import Signals

    _SUSPENDED = 0x4
    _EXTENDED_LIMITS = 9
    _KILL_ON_CLOSE = 0x2000
    # JOBOBJECT_EXTENDED_LIMIT_INFORMATION as 32-bit words, and the place of LimitFlags in it.
    _LIMIT_WORDS, _FLAGS_WORD = (36 if sys.maxsize > 2**32 else 28), 4

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = wintypes.HANDLE

    def _checked(result: int) -> int:
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    class ProcessTree:
        """A running command. The console sends it Ctrl-C, unless it has `streams` of its own."""

        def __init__(
            self,
            command: list[str],
            variables: dict[str, str],
            signals: Signals,
            streams: tuple[IO[bytes], IO[bytes]] | None = None,
        ) -> None:
            stdin, stdout = streams or (None, None)
            flags = _SUSPENDED | (subprocess.CREATE_NEW_PROCESS_GROUP if streams else 0)
            environment = os.environ | variables
            self._job = wintypes.HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
            limits = (wintypes.DWORD * _LIMIT_WORDS)()
            limits[_FLAGS_WORD] = _KILL_ON_CLOSE
            size = ctypes.sizeof(limits)
            _checked(_kernel.SetInformationJobObject(self._job, _EXTENDED_LIMITS, limits, size))
            # Suspended, so that it starts nothing before it is in the job.
            self._command = subprocess.Popen(
                command, env=environment, creationflags=flags, stdin=stdin, stdout=stdout
            )
            process = wintypes.HANDLE(int(self._command._handle))  # type: ignore[attr-defined]
            try:
                _checked(_kernel.AssignProcessToJobObject(self._job, process))
                ctypes.WinDLL("ntdll").NtResumeProcess(process)
            except BaseException:
                self._command.kill()
                raise

        def allow(self, seconds: Callable[[], float]) -> None:
            """Nothing watches the time here but the caller."""

        def wait(self, seconds: float) -> int | None:
            """The command's status, if it ends within so long."""
            with suppress(subprocess.TimeoutExpired):
                return self._command.wait(seconds)
            return None

        def terminate(self) -> None:
            """End every process."""
            _kernel.TerminateJobObject(self._job, 1)

        def close(self) -> None:
            """End every process that is left, and wait for the command."""
            self.terminate()
            self._command.wait()
            _kernel.CloseHandle(self._job)
