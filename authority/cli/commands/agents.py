"""Commands on the directory of agents."""

from leasebook.cli.deriving import Operations, borrowed
from leasebook.cli.invocation import Invocation
from leasebook.json_output import plain
from leasebook.lifecycle.operations import agents, handoffs

_WHICH_THREAD = borrowed(handoffs.Request, "thread host profile")

COMMANDS = Operations()
COMMANDS.send(agents.Register, "agent register")
COMMANDS.send(agents.Bind, "agent bind")
COMMANDS.send(agents.RevokeBinding, "agent revoke")
COMMANDS.send(agents.ArchiveBinding, "agent archive")


@COMMANDS.add("agent list")
def _list(call: Invocation) -> None:
    """List agents and their bindings."""
    found = call.reader.agents()
    rows = [
        {"agent": agent.name} | (plain(binding) if binding else {})
        for agent in found
        for binding in agent.bindings or [None]
    ]
    if call.format == "json":
        call.show({"agents": found})
    else:
        call.write(*call.rows("agent host thread profile status", rows))


@COMMANDS.add("agent route", *borrowed(agents.Register, "agent"), *_WHICH_THREAD)
def _route(call: Invocation) -> None:
    """Preview where an agent would be reached; sends nothing."""
    route = call.reader.route(**call.values)
    route.require()
    call.show(route)
