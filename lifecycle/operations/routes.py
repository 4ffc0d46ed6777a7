"""The choice of the one thread at which an agent is reached."""

from collections.abc import Iterable

from leasebook.lifecycle.refusals import NoRoute
from leasebook.lifecycle.views import Binding, Candidate, Reachability, Route

from .intents import Observer

Sighting = tuple[str, str, Reachability]  # a host, a thread, and what the one said of the other


def named(bindings: Iterable[Binding], host: str | None, thread: str | None) -> list[Binding]:
    return [b for b in bindings if host in (None, b.host) and thread in (None, b.thread)]


def _usable(bindings: Iterable[Binding], profile: str) -> list[Binding]:
    return [b for b in bindings if b.status == "active" and b.profile == profile]


def observe(observer: Observer, bindings: Iterable[Binding], profile: str) -> tuple[Sighting, ...]:
    return tuple((b.host, b.thread, observer.reachability(b)) for b in _usable(bindings, profile))


def resolve(
    agent: str,
    bindings: tuple[Binding, ...],
    host: str | None,
    thread: str | None,
    profile: str,
    sightings: Iterable[Sighting],
) -> Route:
    seen = {sighting[:2]: sighting[2] for sighting in sightings}
    candidates = tuple(
        Candidate(b.host, b.thread, profile, b.status, seen.get((b.host, b.thread), "not_observed"))
        for b in _usable(bindings, profile)
    )
    left = [candidate for candidate in candidates if named([candidate], host, thread)]
    meant = named(bindings, host, thread)
    reason: NoRoute
    if len(left) > 1:
        reason = "ambiguous"
    elif left and left[0].reachability != "unreachable":
        return Route(agent, "resolved", left[0], candidates, "not_attempted", None)
    elif left:
        reason = "unreachable"
    elif not meant:
        reason = "no_binding" if thread is None else "not_bound"
    elif any(binding.status == "active" for binding in meant):
        reason = "cross_profile"
    else:
        reason = "revoked" if meant[-1].status == "revoked" else "archived"
    return Route(agent, reason, None, candidates, "not_attempted", reason)
