"""The `leasebook` command."""

import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
lazy import signal

lazy from .supervision.signals import die_of


@contextmanager
def _importing() -> Iterator[None]:
    """What is imported stays to the end, and to search it for garbage costs a tenth of a run."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _flush() -> None:
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:  # or Python would report it once more on the way out
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(arguments: list[str] | None = None) -> int:
    """Run a command, by default this process's own, and return its exit status."""
    try:
        try:
            for stream in (sys.stdout, sys.stderr):
                if isinstance(stream, io.TextIOWrapper):
                    stream.reconfigure(encoding="utf-8", errors="backslashreplace")
            with _importing() if arguments is None else nullcontext():
                from .dispatching import dispatch
            return dispatch(sys.argv[1:] if arguments is None else arguments)
        finally:
            _flush()
    except KeyboardInterrupt:
        return die_of(signal.SIGINT)  # a status of 130 would let a calling script go on
