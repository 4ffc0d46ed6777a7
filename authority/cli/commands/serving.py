"""Commands that keep running."""

from leasebook.cli import options
from leasebook.cli.grammar import FORMAT, Command, Option
from leasebook.cli.invocation import Invocation
from leasebook.cli.options import number
from leasebook.cli.retrying import Patience
from leasebook.journal.base import unavailable


def _watch(call: Invocation) -> None:
    from .audit import event_lines

    call.patience = Patience(call.values.get("timeout"))
    entries = call.book.watch(**call.values)
    call.stream(event_lines(call.named_format or "json", entries), flush=True)


def _mcp(call: Invocation) -> None:
    try:
        from leasebook.mcp.server import serve
    except ImportError as missing:
        raise unavailable("the MCP server", "install leasebook with its `mcp` extra") from missing
    serve(call.book, **call.values)


COMMANDS = {
    "watch": Command(
        "Print durable events as they happen; JSON lines by default",
        _watch,
        (
            number("--since", "start after this seq (default: 0, the beginning)"),
            options.duration("--timeout", "end after this long without an event"),
        ),
    ),
    "mcp": Command(
        "Serve one agent's tools over standard input and output",
        _mcp,
        (
            Option("--agent", "NAME", "the agent that every tool acts as", True),
            options.ttl("default: 60s; leases are renewed while the server lives"),
            Option("--workspace", "DIRECTORY", "where scopes and pins start (default: here)"),
        ),
        without=(FORMAT,),
    ),
}
