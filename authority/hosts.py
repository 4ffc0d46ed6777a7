"""The programs in which agents' threads live."""

from contextlib import AbstractContextManager
from typing import Protocol
lazy from importlib.metadata import entry_points

ENTRY_POINTS = "leasebook.hosts"


class Host(Protocol):
    """An adapter to one such program."""

    def reachable(self, thread: str) -> bool:
        """Whether the thread exists and could be woken. Raise if that can't be found out."""

    def wake(self, thread: str, message: str) -> AbstractContextManager[object]:
        """Entering hands `message` to that existing thread, or raises.

        Leaving waits for whatever the thread needs from this process in order to go on.
        """


def installed(name: str) -> Host | None:
    for entry_point in entry_points(group=ENTRY_POINTS, name=name):
        host: Host = entry_point.load()()
        return host
    return None
