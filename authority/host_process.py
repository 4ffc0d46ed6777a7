"""A host's program as a child process that speaks lines of JSON."""

import json
import os
import queue
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

_SHUTDOWN_SECONDS = 5
# These describe whoever is delivering. A thread that inherited them would act as the sender.
_OF_THE_SENDER = (
    *(f"LEASEBOOK_{name}" for name in ("AGENT", "TASK", "GENERATION", "FENCE")),
    *("LEASEBOOK_HANDOFF", "LEASEBOOK_ATTEMPT", "CODEX_THREAD_ID"),
    *("CLAUDECODE", "CLAUDE_PROJECT_DIR", "CLAUDE_CODE_SESSION_ID"),
)


class HostProcess:
    def __init__(self, command: Sequence[str], directory: str | None = None) -> None:
        self._name = os.path.basename(command[0])
        self._incoming: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._process = subprocess.Popen(
            [shutil.which(command[0]) or command[0], *command[1:]],
            cwd=directory,
            env={name: text for name, text in os.environ.items() if name not in _OF_THE_SENDER},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        threading.Thread(target=self._read, name="leasebook-host", daemon=True).start()

    def _read(self) -> None:
        with self._output as lines:
            for line in lines:
                self._incoming.put(line)
        self._incoming.put(b"")

    def send(self, message: Message) -> None:
        self._input.write(json.dumps(message).encode() + b"\n")
        self._input.flush()

    def messages(self, seconds: float, what: str) -> Iterator[Message]:
        """What it says. Raises `OSError` once it has ended, or after that long."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                line = self._incoming.get(timeout=deadline - time.monotonic())
            except queue.Empty, ValueError:  # the second is a deadline that has passed
                raise TimeoutError(f"{self._name} did not finish {what} in {seconds:g} s") from None
            if not line:
                self._incoming.put(line)
                raise BrokenPipeError(f"{self._name} ended during {what}")
            yield json.loads(line)

    def close(self) -> None:
        for ask in (self._input.close, self._process.terminate, self._process.kill):
            with suppress(OSError):
                ask()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SHUTDOWN_SECONDS)
                return
