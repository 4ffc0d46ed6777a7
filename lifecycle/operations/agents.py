"""The operations on the directory of agents."""

from typing import ClassVar

from leasebook.lifecycle import values
from leasebook.lifecycle.refusals import Refused
from leasebook.lifecycle.state.agents import AgentRow, BindingRow, known
from leasebook.lifecycle.state.tables import State
from leasebook.lifecycle.values import name
from leasebook.lifecycle.views import AgentReply, BindingStatus

from . import routes
from .intents import Effects, Intent, Unchanged, arg, operation

HOST = "the program that the thread lives in"


@operation()
class OnAgent(Intent[AgentReply]):
    agent: str = arg(name, "the agent's name", kw_only=False)


@operation("register", 10, "agent")
class Register(OnAgent):
    """Add an agent to the directory. Handoffs need this; leases don't."""

    def identity(self) -> str:
        return f"{self.tag}\0{self.agent}"

    def decide(self, state: State, now_us: int) -> Effects:
        return (AgentRow(self.agent),)


@operation()
class BindingChange(OnAgent):
    key: str = arg(values.key, "names this one step; send the same key again to retry it safely")
    thread: str = arg(name, "the thread's id at its host")

    def identity(self) -> str:
        return f"{self.tag}\0{self.agent}\0{self.key}"

    def _unless_so(self, state: State, row: BindingRow) -> Effects:
        return Unchanged() if row.binding in known(state, self.agent) else (row,)


@operation("bind", 11, "agent key host thread profile")
class Bind(BindingChange):
    """Record a thread at which an agent can be reached."""

    host: str = arg(name, HOST)
    profile: str = arg(name, "the profile that it belongs to", default="default")

    def decide(self, state: State, now_us: int) -> Effects:
        row = BindingRow(self.agent, self.host, self.thread, self.profile, "active")
        effects = self._unless_so(state, row)
        if (owner := row.owner(state)) not in (None, self.agent):
            raise Refused(
                "thread_taken",
                f"thread {self.thread!r} belongs to {owner!r}; revoke or archive its binding first",
                agent=owner,
                thread=self.thread,
            )
        return effects


@operation()
class Unbind(BindingChange):
    status: ClassVar[BindingStatus]
    host: str | None = arg(name, f"{HOST}, if several have such a thread", default=None)

    def decide(self, state: State, now_us: int) -> Effects:
        found = routes.named(known(state, self.agent), self.host, self.thread)
        if len(found) != 1:
            problem = (
                "is bound to it on several hosts; name the host" if found else "is not bound to it"
            )
            raise Refused(
                "ambiguous" if found else "not_bound",
                f"thread {self.thread!r}: {self.agent!r} {problem}",
                agent=self.agent,
                thread=self.thread,
            )
        row = BindingRow(self.agent, found[0].host, self.thread, found[0].profile, self.status)
        return self._unless_so(state, row)


@operation("revoke_binding", 12, "agent key host thread")
class RevokeBinding(Unbind):
    """Record that a thread no longer speaks for an agent."""

    status = "revoked"


@operation("archive_binding", 13, "agent key host thread")
class ArchiveBinding(Unbind):
    """Record that an agent's thread has ended."""

    status = "archived"
