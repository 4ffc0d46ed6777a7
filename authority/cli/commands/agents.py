"""Commands on the directory of agents."""

from leasebook.cli.grammar import Command
from leasebook.cli.invocation import Invocation
from leasebook.cli.options import HOST, PROFILE, STEP_KEY, THREAD, operand
from leasebook.json_output import plain

_AGENT = operand("AGENT", "the agent's name")
_BINDING = (_AGENT, STEP_KEY, THREAD._replace(required=True, help="the thread's id at its host"))


def _list(call: Invocation) -> None:
    agents = call.book.agents()
    if call.format == "json":
        call.show({"agents": agents})
        return
    rows = [
        {"agent": agent.name} | (plain(binding) if binding else {})
        for agent in agents
        for binding in agent.bindings or [None]
    ]
    call.table("agents", "agent host thread profile status", rows)


def _route(call: Invocation) -> None:
    route = call.book.route(**call.values)
    route.require()
    call.show(route)


COMMANDS = {
    "agent register": Command(
        "Add an agent to the directory",
        lambda call: call.show(call.book.register(**call.values)),
        (_AGENT,),
    ),
    "agent list": Command("List agents and their bindings", _list),
    "agent bind": Command(
        "Record a thread at which an agent can be reached",
        lambda call: call.show(call.book.bind(**call.values)),
        (
            *_BINDING,
            HOST._replace(required=True),
            PROFILE._replace(help="the profile that it belongs to (default: default)"),
        ),
    ),
    "agent revoke": Command(
        "Record that a thread no longer speaks for an agent",
        lambda call: call.show(call.book.revoke_binding(**call.values)),
        (*_BINDING, HOST),
    ),
    "agent archive": Command(
        "Record that an agent's thread has ended",
        lambda call: call.show(call.book.archive_binding(**call.values)),
        (*_BINDING, HOST),
    ),
    "agent route": Command(
        "Preview where an agent would be reached; sends nothing",
        _route,
        (_AGENT, THREAD, HOST, PROFILE),
    ),
}
