"""Options that several commands have."""

from . import converters
from .grammar import Option


def operand(name: str, help: str, required: bool = True) -> Option:
    return Option(name, None, help, required)


def key(help: str, required: bool = True) -> Option:
    return Option("--idempotency-key", "KEY", help, required, alias="--key", parameter="key")


def duration(flag: str, help: str) -> Option:
    return Option(flag, "DURATION", help, convert=converters.duration)


def number(flag: str, help: str, required: bool = False) -> Option:
    return Option(flag, "N", help, required, converters.number)


def ttl(default: str) -> Option:
    return duration("--ttl", f"how long the lease lasts: 90, 90s, 10m, 2h; at most 24h ({default})")


TASK = operand("TASK", "the task's name")
OWNER = Option("--owner", "OWNER", "who holds the lease", True)
WAIT = duration("--wait", "keep trying for this long while it is taken (default: don't)")
SCOPE = Option(
    "--scope",
    "GLOB",
    "a path or glob, from the current directory, that only this lease may write",
    repeats=True,
    parameter="scopes",
)
REASON = Option("--reason", "TEXT", "why, for the record", True)
THREAD = Option("--thread", "THREAD", "which of the agent's threads, if it has several")
HOST = Option("--host", "HOST", "the program that the thread lives in")
PROFILE = Option("--profile", "PROFILE", "use only bindings of this profile (default: default)")
SHARED = Option("--shared", None, "open the new book to its group, not just to you")
STEP_KEY = key("names this one step; send the same key again to retry it safely")
