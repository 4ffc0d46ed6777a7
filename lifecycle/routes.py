"""The directory of agents, and the choice of the one thread at which an agent is reached."""

from collections.abc import Iterable
from typing import NamedTuple

from .commands import Bind, BindingChange, RevokeBinding, Sighting
from .refusals import Refused
from .state import Binding, Decision, State


class Candidate(NamedTuple):
    host: str
    thread: str
    profile: str
    status: str
    reachability: str


class Route(NamedTuple):
    """A preview of where an agent would be reached. It grants and sends nothing."""

    agent: str
    status: str  # "resolved", or the reason why not
    selected: Candidate | None
    candidates: tuple[Candidate, ...]
    delivery: str = "not_attempted"

    @property
    def resolved(self) -> bool:
        return self.selected is not None

    @property
    def reason(self) -> str | None:
        return None if self.resolved else self.status

    def require(self) -> Candidate:
        """The selected thread, or a refusal whose code is the reason."""
        if self.selected:
            return self.selected
        raise Refused(
            self.status,
            f"no route to {self.agent!r}: {_WHY_NOT[self.status]}",
            agent=self.agent,
            candidates=self.candidates,
            delivery=self.delivery,
        )


_WHY_NOT = {
    "ambiguous": "it is bound to several threads; name the one you mean",
    "no_binding": "it is bound to no thread; bind one first",
    "not_bound": "that thread is not one of its own",
    "revoked": "the binding was revoked",
    "archived": "the binding was archived",
    "cross_profile": "the binding belongs to another profile",
    "unreachable": "the host can't reach the thread",
}


def known(state: State, agent: str) -> tuple[Binding, ...]:
    bindings = state.bindings(agent)
    if bindings is None:
        raise Refused(
            "unknown_agent", f"no agent {agent!r} is registered in this book", agent=agent
        )
    return bindings


def _named(bindings: Iterable[Binding], host: str | None, thread: str | None) -> list[Binding]:
    return [b for b in bindings if host in (None, b.host) and thread in (None, b.thread)]


def usable(bindings: Iterable[Binding], profile: str) -> list[Binding]:
    return [b for b in bindings if b.status == "active" and b.profile == profile]


def resolve(
    state: State,
    agent: str,
    host: str | None,
    thread: str | None,
    profile: str,
    sightings: Iterable[Sighting],
) -> Route:
    bindings = known(state, agent)
    seen = {(sighting.host, sighting.thread): sighting.reachability for sighting in sightings}
    candidates = tuple(
        Candidate(*binding, seen.get(binding[:2], "not_observed"))
        for binding in usable(bindings, profile)
    )
    named = _named(bindings, host, thread)
    left = [candidate for candidate in candidates if candidate[:4] in named]
    if len(left) > 1:
        status = "ambiguous"
    elif left:
        status = "unreachable" if left[0].reachability == "unreachable" else "resolved"
    elif not named:
        status = "no_binding" if thread is None else "not_bound"
    elif any(binding.status == "active" for binding in named):
        status = "cross_profile"
    else:
        status = named[-1].status
    return Route(agent, status, left[0] if status == "resolved" else None, candidates)


def _binding_after(state: State, intent: BindingChange) -> Binding:
    if isinstance(intent, Bind):
        return Binding(intent.host or "", intent.thread, intent.profile or "", "active")
    found = _named(known(state, intent.agent), intent.host, intent.thread)
    if len(found) != 1:
        problem = (
            "is bound to it on several hosts; name the host" if found else "is not bound to it"
        )
        raise Refused(
            "ambiguous" if found else "not_bound",
            f"thread {intent.thread!r}: {intent.agent!r} {problem}",
            agent=intent.agent,
            thread=intent.thread,
        )
    return found[0]._replace(status="revoked" if isinstance(intent, RevokeBinding) else "archived")


def change_binding(state: State, intent: BindingChange, now_us: int) -> Decision:
    bindings = known(state, intent.agent)
    binding = _binding_after(state, intent)
    owner = state.rows[f"T{binding.host}\0{binding.thread}"]
    if binding.status == "active" and owner not in (None, intent.agent):
        raise Refused(
            "thread_taken",
            f"thread {intent.thread!r} belongs to {owner!r}; revoke or archive that binding first",
            agent=owner,
            thread=intent.thread,
        )
    return binding not in bindings, None, ()


def store_binding(state: State, intent: BindingChange) -> None:
    binding = _binding_after(state, intent)
    others = (b for b in known(state, intent.agent) if b[:2] != binding[:2])
    state.rows["A" + intent.agent] = (*others, binding)
    thread = f"T{binding.host}\0{binding.thread}"
    if state.rows[thread] in (None, intent.agent):
        state.rows[thread] = intent.agent if binding.status == "active" else None
