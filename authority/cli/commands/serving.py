"""The command that serves an agent."""

from leasebook.cli.invocation import Invocation
from leasebook.cli.options import FORMAT, Commands, Option, duration
from leasebook.journal.base import unavailable

COMMANDS = Commands()


@COMMANDS.add(
    "mcp",
    Option("--agent", "NAME", "the agent that every tool acts as", True),
    duration("--ttl", "how long leases last; they are renewed while it lives (default: 60s)"),
    Option("--workspace", "DIRECTORY", "where scopes and pins start (default: here)"),
    without=FORMAT,
)
def _mcp(call: Invocation) -> None:
    """Serve one agent's tools over standard input and output."""
    try:
        from leasebook.mcp.server import serve
    except ImportError as missing:
        raise unavailable("the MCP server", "install leasebook with its `mcp` extra") from missing
    serve(call.book, **call.values)
