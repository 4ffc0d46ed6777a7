"""Runs Git."""

import os
import subprocess


def start(*words: str, directory: str | None = None) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["git", *words],
        cwd=directory,
        env=os.environ | {"GIT_NO_LAZY_FETCH": "1"},  # a question must not wait for a network
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def output(process: subprocess.Popen[bytes]) -> str:
    """What it printed, without the last line break. Raises `OSError` if it failed."""
    said, complaint = process.communicate()
    if process.returncode:
        raise OSError(f"git failed: {complaint.decode(errors='replace').strip()}")
    return os.fsdecode(said).removesuffix("\n")


def ask(*words: str, directory: str | None = None) -> str | None:
    """The output, or None if Git says no or is not installed."""
    try:
        return output(start(*words, directory=directory))
    except OSError:
        return None
