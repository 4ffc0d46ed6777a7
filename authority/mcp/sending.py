"""Sends operations as one agent, and makes a tool of an operation's declaration."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Any

from leasebook.book import Book
from leasebook.calls.plans import Plan, drive
from leasebook.calls.sending import send
from leasebook.calls.session import new_key
from leasebook.holds.handles import Held
from leasebook.json_output import plain
from leasebook.lifecycle import Refused, globs, values
from leasebook.lifecycle.operations.intents import REQUIRED, Argument, Intent
from leasebook.lifecycle.operations.leases import ByHolder
from leasebook.lifecycle.views import HandoffReply
from leasebook.workspace import scope_paths

from . import cancelling
from .state import AgentState

Answer = dict[str, Any]
Tool = Callable[..., Answer]
Operation = type[Intent[Any]]

# The arguments that a tool fills in, so that no model can act as another agent.
_IDENTITY = ("agent", "owner", "sender", "by")
_FILLED = (*_IDENTITY, "key", "expected_version", "ttl", "workspace")
# The checks of arguments whose type in Python has no counterpart in JSON.
_DURATIONS = (
    values.seconds,
    values.duration_us,
    values.deadline_us,
    values.backoff_us,
    values.delay_us,
    values.period_us,
)
_LISTS = (values.paths, values.claimed, values.handoffs, globs.argument)
LONGEST_WAIT_SECONDS = 50  # clients commonly give a tool a minute


def summary(reply: Any) -> Answer:
    """A reply without its receipt. Of a handoff, only the id and the state."""
    if isinstance(reply, HandoffReply):
        return {"outcome": reply.outcome, "id": reply.handoff.id, "state": reply.handoff.state}
    return {name: value for name, value in plain(reply).items() if name != "receipt"}


def _declared(kind: Operation) -> dict[str, Argument]:
    return {argument.name: argument for argument in kind.arguments.values() if argument.name}


class AgentSession(AgentState):
    """Acts as one agent, from one directory."""

    def __init__(self, book: Book, agent: str, ttl: float = 60, workspace: str = ".") -> None:
        self._workspace = workspace
        super().__init__(book, agent, values.duration_us("ttl", ttl) / 1e6)

    def _mine(self, task: str) -> Held:
        if held := self.holds.get(values.name("task", task)):
            return held
        raise Refused("lease_not_active", f"you don't hold {task!r}; acquire it first", task=task)

    def _perform[T](self, plan: Plan[T]) -> T:
        return drive(self._book._session, cancelling.current().interruptible(plan))

    def _send(self, kind: Operation, **given: Any) -> Any:
        return self._perform(send(self._book._session, kind(**self._arguments(kind, given))))

    def _arguments(self, kind: Operation, given: dict[str, Any]) -> dict[str, Any]:
        """Without a `key`, it is that of the agent's hold if one is needed, or else a new one."""
        key = self._mine(given["task"]).key if issubclass(kind, ByHolder) else new_key()
        filled = dict.fromkeys(_IDENTITY, self.agent) | {"key": key, "ttl": self._ttl}
        given, sent = filled | {"workspace": self._workspace} | given, {}
        for name, argument in _declared(kind).items():
            value: Any = given.get(name, given.get(f"{name}_seconds"))
            if argument.check is values.handoff and value:
                value = self._book.full_id(value)
            elif argument.check is values.handoffs and value:
                value = list(map(self._book.full_id, value))
            elif argument.check is globs.argument and value:
                value = self._rooted(value)
            elif argument.check is values.seconds and value:
                value = min(value, LONGEST_WAIT_SECONDS)
            if value is not None:
                sent[name] = value
        return sent

    def _rooted(self, scopes: list[str] | None) -> list[str]:
        return scope_paths.from_root(scopes or (), self._workspace, self._book.location)


def _parameter(name: str, argument: Argument) -> Parameter:
    kind, default = argument.given, argument.default
    if argument.check in _DURATIONS:
        name, kind = f"{name}_seconds", float | None if default is None else float
    elif argument.check in _LISTS:
        kind, default = (list[str], default) if default is REQUIRED else (list[str] | None, None)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def sends(kind: Operation, *without: str) -> Callable[[Tool], Tool]:
    """Gives a tool an operation's arguments, as `**given`. Those that it names itself prevail."""

    def decorate(method: Tool) -> Tool:
        own = [p for p in signature(method).parameters.values() if p.kind != p.VAR_KEYWORD]
        taken = {*_FILLED, *without, *(parameter.name for parameter in own)}
        derived = [_parameter(*item) for item in _declared(kind).items() if item[0] not in taken]
        vars(method)["__signature__"] = Signature(own + derived)
        return method

    return decorate


def tool(kind: Operation, **fixed: Any) -> Tool:
    """The tool that only sends an operation. A `fixed` key makes a repeated call a replay."""

    @sends(kind, *fixed)
    def method(self: AgentSession, **given: Any) -> Answer:
        return summary(self._send(kind, **given, **fixed))

    asked = (item for item in _declared(kind).items() if item[0] not in (*_FILLED, *fixed))
    helps = (f"`{_parameter(name, argument).name}`: {argument.help}." for name, argument in asked)
    method.__doc__ = " ".join([str(kind.__doc__), *helps])
    return method
