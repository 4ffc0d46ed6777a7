"""Sets one worktree up for its agent, or undoes that.

The name is stored in the worktree's own Git directory. The hooks are shared by all worktrees, so
they hold no name, and stay until the last worktree that needs them is undone.
"""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from leasebook.book import Book
from leasebook.journal.base import unavailable
from leasebook.lifecycle import values
from leasebook.lifecycle.refusals import invalid
from leasebook.workspace import finding, identity, repositories
from leasebook.workspace.identity import Identity

from . import git_hook, host_settings
from .edits import Edits
lazy from .codex_trust import trust

_SERVERS = {"claude": host_settings.claude_server, "codex": host_settings.codex_server}
_HOOKS = {"claude": host_settings.claude_hooks, "codex": host_settings.codex_hooks}
_EXCLUDED = b"# added by `leasebook setup`\n/%s\n"


class Done(NamedTuple):
    changed: list[str]
    notes: list[str]


class _Worktree:
    def __init__(self) -> None:
        self.file = identity.file_of(".")
        self.stored = identity.read(self.file)
        self.common: Path | None = None
        if not (repository := repositories.current(here := os.path.realpath("."))):
            self.top = Path(finding.scope_root(here, "") or here)
            self.file = str(self.top / identity.IN_PLAIN_DIRECTORY)
        elif repository.common_dir and (top := repositories.current_work_tree(repository)):
            self.top, self.common = Path(top), Path(repository.common_dir)
        else:
            raise invalid("host", f"can't be set up in {here}, which is in no Git work tree")
        # Both hosts read a repository's hooks from its main worktree.
        self.main = self.common.parent if self.common and self.common.name == ".git" else self.top

    def is_outside(self, path: Path) -> bool:
        """Whether it is outside this repository, where others may use it too."""
        ours = filter(None, (self.top, self.main, self.common))
        return not any(map(path.resolve().is_relative_to, ours))

    def hosts_elsewhere(self) -> set[str]:
        """Those for which the repository's other worktrees are set up."""
        directories = [self.common, *self.common.glob("worktrees/*")] if self.common else []
        files = {str(directory / identity.IN_GIT_DIR) for directory in directories} - {self.file}
        return {host for other in map(identity.read, files) if other for host in other.hosts}

    def exclude(self, edits: Edits, names: list[str], present: bool) -> None:
        """Keep files that hold this machine's paths out of `git add -A`."""
        if self.common:
            path = self.common / "info/exclude"
            content = edits.read(path)
            for entry in (_EXCLUDED % name.encode() for name in names):
                if not present:
                    content = content.replace(entry, b"")
                elif entry not in content:
                    content += b"\n" * (content[-1:] not in (b"", b"\n")) + entry
            if content != edits.read(path):
                edits.write(path, content)


def install(host: str, agent: str | None, book: Book) -> Done:
    here, edits = _Worktree(), Edits(book.location)
    stored = here.stored
    if agent is None and not stored:
        raise invalid("agent", "is missing: give --agent with a name for whoever works here")
    agent = stored.agent if stored and agent is None else values.name("agent", agent)
    if stored and stored.agent != agent and (others := set(stored.hosts) - {host, "git"}):
        raise invalid(
            "agent",
            f"is {agent!r}, but this worktree is set up as {stored.agent!r} for {min(others)}, and "
            "a commit here can be only one agent's. Give each agent its own `git worktree`",
        )
    if here.common:
        git_hook.install(edits, here.top, here.is_outside)
    elif host == "git":
        raise invalid("host", f"is git, but {here.top} is in no Git repository")
    if host != "git":
        if not (find_spec("mcp") and find_spec("tomlkit")):
            raise unavailable("the MCP server", "install leasebook with its `mcp` extra")
        _SERVERS[host](edits, here.top, True)
        _HOOKS[host](edits, here.main, True)
        here.exclude(edits, host_settings.FILES[host], True)
    book.register(agent)
    changed = edits.apply()
    hosts = sorted({host, *(stored.hosts if stored else ())})
    identity.write(here.file, Identity(agent, hosts))
    notes = [f"{here.top} is the worktree of {agent!r}.", *dict.fromkeys(edits.notes)]
    if host == "codex":
        line = edits.hook_line(source := host_settings.codex_file(here.main), host)
        notes.append(trust(here.top, source, {line, f"{line} || exit 2"}))
    if os.environ.get("LEASEBOOK") and not edits.book_option:
        notes.append("The book is $LEASEBOOK, so set that wherever Git and the agent run.")
    return Done(changed, notes)


def remove(host: str) -> Done:
    here, edits = _Worktree(), Edits()
    left = [other for other in here.stored.hosts if other != host] if here.stored else []
    elsewhere = here.hosts_elsewhere()
    if host != "git":
        _SERVERS[host](edits, here.top, False)
        if host not in elsewhere:
            _HOOKS[host](edits, here.main, False)
            here.exclude(edits, host_settings.FILES[host], False)
    if here.common and not (left or elsewhere):
        git_hook.remove(edits, here.top, here.is_outside)
    elif here.common:
        edits.notes.append("The hooks that another host or worktree is set up for stay.")
    changed = edits.apply()
    if here.stored and left:
        identity.write(here.file, here.stored._replace(hosts=left))
    elif here.stored:
        os.unlink(here.file)
        changed.append(here.file)
    return Done(changed, edits.notes)
