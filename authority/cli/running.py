"""Commands that keep running."""

from leasebook.journal.base import unavailable

from . import options
from .grammar import FORMAT, Command, Option
from .invocation import Invocation
from .options import number


def _watch(call: Invocation) -> None:
    from .audit import entry_json

    call.stream(map(entry_json, call.book.watch(**call.values)), flush=True)


def _mcp(call: Invocation) -> None:
    try:
        from leasebook.mcp_server import serve
    except ImportError as missing:
        raise unavailable("the MCP server", "install leasebook with its `mcp` extra") from missing
    serve(call.book, **call.values)


COMMANDS = {
    "watch": Command(
        "Print durable events as they happen, as JSON lines",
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
            Option("--workspace", "DIRECTORY", "where pinned files are (default: here)"),
        ),
        without=(FORMAT,),
    ),
}
