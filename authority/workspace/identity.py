"""The agent that works in a worktree, as `leasebook setup` stored it."""

import json
import os
from typing import NamedTuple
lazy from pathlib import Path

from leasebook.lifecycle import values
from leasebook.lifecycle.refusals import invalid

from . import repositories
lazy from .files import replace

IN_GIT_DIR, IN_PLAIN_DIRECTORY = "leasebook-agent", ".leasebook-agent"


class Identity(NamedTuple):
    agent: str
    hosts: list[str]  # for which it was set up


def file_of(directory: str) -> str:
    """Where it is stored for a directory: in no place that another worktree shares."""
    here = os.path.realpath(directory)
    if repository := repositories.current(here):
        return os.path.join(repository.git_dir, IN_GIT_DIR)
    places = [os.path.join(above, IN_PLAIN_DIRECTORY) for above in repositories.upward(here)]
    return next(filter(os.path.exists, places), places[0])


def read(file: str) -> Identity | None:
    try:
        with open(file, "rb") as stored:
            return Identity(**json.load(stored))
    except FileNotFoundError, NotADirectoryError:
        return None
    except (ValueError, TypeError) as error:
        problem = f"can't be read from {file} ({error}); delete that, and run `leasebook setup`"
        raise invalid("agent", problem) from None


def write(file: str, identity: Identity) -> None:
    replace(Path(file), json.dumps(identity._asdict()).encode() + b"\n", 0o644)


def caller(named: str | None, directory: str = ".") -> str | None:
    """The name that was given, else $LEASEBOOK_AGENT, else the one stored for this worktree."""
    if named is None and not (named := os.environ.get("LEASEBOOK_AGENT") or None):
        named = stored.agent if (stored := read(file_of(directory))) else None
    return None if named is None else values.name("agent", named)
