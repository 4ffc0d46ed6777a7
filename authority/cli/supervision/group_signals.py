"""Tells a signal for this whole process group from one for this process alone, on Linux.

The two look the same to their receiver. So an idle process is kept in the group with every signal
blocked: what is pending there was sent to the group. It is `cat`, so that signals sent by name, as
with `pkill -f leasebook`, pass it by.
"""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_MEMORY_SECONDS = 1.0


def start_blocked(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a process with every signal blocked from its first instruction."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        return subprocess.Popen(command, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def pending_signals(pid: int) -> set[int] | None:
    """The signals that wait for a process, or None if the system doesn't say."""
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"ShdPnd:"):
                bits = int(line.split()[1], 16)
                return {bit + 1 for bit in range(bits.bit_length()) if bits >> bit & 1}
    return None


def _start_idle() -> subprocess.Popen[bytes]:
    cat = shutil.which("cat") or shutil.which("cat", path=os.defpath)
    command = [cat] if cat else [sys.executable, "-I", "-S", "-c", "open(0).read()"]
    nowhere = subprocess.DEVNULL
    return start_blocked(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)


class GroupSignals:
    """The signals that this process's group has lately been sent."""

    def __init__(self) -> None:
        self._idle = _start_idle()
        self._seen_at: dict[int, float] = {}

    def take(self, received: set[int]) -> set[int]:
        """Which of the signals just received went to the group. Call it often, even with none."""
        now = time.monotonic()
        if pending_signals(self._idle.pid) or self._idle.poll() is not None:
            # Nothing clears another process's pending signals, so a new one takes over.
            with suppress(OSError):  # at the limit on processes; the next call tries again
                fresh = _start_idle()
                self._seen_at |= dict.fromkeys(pending_signals(self._idle.pid) or (), now)
                self.close()
                self._idle = fresh
        return {n for n in received if now - self._seen_at.pop(n, -math.inf) < _MEMORY_SECONDS}

    def close(self) -> None:
        with self._idle:
            self._idle.kill()
