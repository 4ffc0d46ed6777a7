"""The programs in which agents' threads live."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from .calls.session import Session, log
from .lifecycle.commands import Sighting
from .lifecycle.state import Binding

ENTRY_POINTS = "leasebook.hosts"


class Host(Protocol):
    def reachable(self, thread: str) -> bool:
        """Whether the thread exists and could be woken. Raise if that can't be found out."""

    def wake(self, thread: str, message: str) -> AbstractContextManager[object]:
        """Entering hands `message` to that existing thread, or raises.

        Leaving waits for whatever the thread needs from this process in order to go on.
        """


def adapter(session: Session, name: str) -> Host | None:
    if session.hosts is not None:
        return session.hosts.get(name)
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINTS, name=name):
        host: Host = entry_point.load()()
        return host
    return None


def _reachability(session: Session, binding: Binding) -> str:
    try:
        if host := adapter(session, binding.host):
            return "reachable" if host.reachable(binding.thread) else "unreachable"
    except Exception:  # an adapter that fails has seen nothing
        log.warning("host %r could not be asked about a thread", binding.host, exc_info=True)
    return "not_observed"


def observe(session: Session, bindings: Iterable[Binding]) -> tuple[Sighting, ...]:
    return tuple(Sighting(b.host, b.thread, _reachability(session, b)) for b in bindings)
