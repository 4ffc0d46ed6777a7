"""The directory calls of a book: who exists, and where they can be reached."""

from leasebook.lifecycle import commands, queries, routes, values
from leasebook.lifecycle.routes import Route
from leasebook.lifecycle.values import name, optional_name
from leasebook.lifecycle.views import Agent, AgentReply

from .plans import Plan, ask, commit, offload
from .session import Session


def register(session: Session, agent: str) -> Plan[AgentReply]:
    """Add an agent to the directory. Handoffs need this; leases don't."""
    return commit(commands.Register(name("agent", agent)))


def _change(
    kind: type[commands.BindingChange],
    agent: str,
    key: str,
    host: str | None,
    thread: str,
    profile: str | None = None,
) -> Plan[AgentReply]:
    who = (name("agent", agent), values.key("key", key))
    return commit(kind(*who, optional_name("host", host), name("thread", thread), profile))


def bind(
    session: Session, agent: str, *, key: str, host: str, thread: str, profile: str = "default"
) -> Plan[AgentReply]:
    """Record that an agent can be reached at an existing thread of a host."""
    return _change(commands.Bind, agent, key, name("host", host), thread, name("profile", profile))


def revoke_binding(
    session: Session, agent: str, *, key: str, thread: str, host: str | None = None
) -> Plan[AgentReply]:
    """Record that a thread no longer speaks for the agent."""
    return _change(commands.RevokeBinding, agent, key, host, thread)


def archive_binding(
    session: Session, agent: str, *, key: str, thread: str, host: str | None = None
) -> Plan[AgentReply]:
    """Record that a thread of the agent has ended."""
    return _change(commands.ArchiveBinding, agent, key, host, thread)


def agents(session: Session) -> Plan[list[Agent]]:
    """Every agent, by name, with its past and present bindings."""
    return ask(queries.agents)


def route(
    session: Session,
    agent: str,
    *,
    thread: str | None = None,
    host: str | None = None,
    profile: str = "default",
) -> Plan[Route]:
    """Preview the thread at which an agent would be reached. Writes and sends nothing."""
    from leasebook import hosts

    agent, profile = name("agent", agent), name("profile", profile)
    host, thread = optional_name("host", host), optional_name("thread", thread)
    bindings = yield from ask(lambda state, now: routes.known(state, agent))
    seen = yield from offload(lambda: hosts.observe(session, routes.usable(bindings, profile)))
    return (yield from ask(lambda s, now: routes.resolve(s, agent, host, thread, profile, seen)))
