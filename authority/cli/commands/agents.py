"""Commands on the directory of agents."""

from leasebook import ArchiveBinding, Bind, Register, Request, RevokeBinding
from leasebook.cli.deriving import Operations, borrowed
from leasebook.cli.invocation import Invocation
from leasebook.json_output import plain

COMMANDS = Operations()
COMMANDS.send(Register, "agent register")
COMMANDS.send(Bind, "agent bind")
COMMANDS.send(RevokeBinding, "agent revoke")
COMMANDS.send(ArchiveBinding, "agent archive")


@COMMANDS.add("agent list")
def _list(call: Invocation) -> None:
    """List agents and their bindings."""
    agents = call.reader.agents()
    rows = [
        {"agent": agent.name} | (plain(binding) if binding else {})
        for agent in agents
        for binding in agent.bindings or [None]
    ]
    if call.format == "json":
        call.show({"agents": agents})
    else:
        call.write(*call.rows("agent host thread profile status", rows))


@COMMANDS.add(
    "agent route", *borrowed(Register, "agent"), *borrowed(Request, "thread host profile")
)
def _route(call: Invocation) -> None:
    """Preview where an agent would be reached; sends nothing."""
    route = call.reader.route(**call.values)
    route.require()
    call.show(route)
