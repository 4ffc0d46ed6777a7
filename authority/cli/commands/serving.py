"""The commands for coding agents: their server, their hooks, and the installing of both."""

from leasebook.cli.invocation import Invocation
from leasebook.cli.options import FORMAT, Commands, Option, duration, operand
from leasebook.journal.base import unavailable
from leasebook.lifecycle.refusals import invalid
lazy from leasebook.hooks.running import run
lazy from leasebook.replay.text import visible
lazy from leasebook.setup import worktrees
lazy from leasebook.workspace.identity import caller

COMMANDS = Commands()

_HOSTS = ("git", "claude", "codex")
_HOST = operand("HOST", "git, claude or codex")._replace(choices=_HOSTS)
_BY_DEFAULT = "(default: $LEASEBOOK_AGENT, else the name that setup stored for this worktree)"


def _host(call: Invocation) -> str:
    if (host := str(call.values["host"])) not in _HOSTS:
        raise invalid("host", f"must be git, claude or codex, not {host!r}")
    return host


@COMMANDS.add(
    "mcp",
    Option("--agent", "NAME", f"the agent that every tool acts as {_BY_DEFAULT}"),
    duration("--ttl", "how long leases last; they are renewed while it lives (default: 60s)"),
    Option("--workspace", "DIRECTORY", "where scopes and pins start (default: here)"),
    without=FORMAT,
)
def _mcp(call: Invocation) -> None:
    """Serve one agent's tools over standard input and output."""
    if not (agent := caller(call.values.get("agent"), call.values.get("workspace", "."))):
        raise invalid(
            "agent", "is missing: give --agent, or run `leasebook setup` in this worktree"
        )
    try:
        from leasebook.mcp.server import serve
    except ImportError as missing:
        raise unavailable("the MCP server", "install leasebook with its `mcp` extra") from missing
    serve(call.book, **call.values | {"agent": agent})


@COMMANDS.add(
    "hook", _HOST, Option("--agent", "NAME", f"who is writing {_BY_DEFAULT}"), without=FORMAT
)
def _hook(call: Invocation) -> int:
    """Refuse a commit or an edit that touches another owner's scopes or reads.

    Git, Claude Code and Codex run this, once setup has installed it. It refuses with status 1 for
    Git, and 2 for the others, as it does when the book can't be read.
    """
    return run(_host(call), call.values.get("agent"), call.location, lambda: call.reader)


@COMMANDS.add(
    "setup",
    _HOST,
    Option("--agent", "NAME", "the agent that works in this worktree"),
    Option("--remove", None, "take out what setup put in"),
)
def _setup(call: Invocation) -> None:
    """Install the commit hook, and for claude or codex their server and edit hook too.

    It keeps what is there, and can be repeated. Run it in each agent's own worktree.
    """
    if call.values.get("remove"):
        done = worktrees.remove(_host(call))
    else:
        done = worktrees.install(_host(call), call.values.get("agent"), call.book)
    if call.format == "json":
        call.show(done._asdict())
    else:
        changed = [f"changed {path}" for path in done.changed] or ["no file had to change"]
        call.write(*map(visible, changed + done.notes))
