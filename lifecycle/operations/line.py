"""The operations on places in line. `wait=` sends them, and a grant ends its own place."""

from collections.abc import Iterable

from leasebook.lifecycle import globs, values
from leasebook.lifecycle.state import places
from leasebook.lifecycle.state.leases import LEASES
from leasebook.lifecycle.state.places import PlaceRow, PlaceStatus
from leasebook.lifecycle.state.rows import OWN, later
from leasebook.lifecycle.state.tables import State
from leasebook.lifecycle.views import Receipt

from . import lease_refusals as no
from .intents import Checked, Effects, Intent, Unchanged, arg, derived, operation
from .precedence import Wish, place_name


@operation()
class InLine(Intent[Receipt]):
    """None has an identity, because repeating one changes no order and grants nothing."""

    public = False
    owner: str = arg(values.name, "who waits")


@operation("wait", 14, "owner key tasks_digest scopes reads note")
class Wait(InLine):
    """Take a place, or keep it. One that had lapsed or been skipped is as early as it was."""

    tasks: Checked[Iterable[str], tuple[str, ...]] = arg(
        values.claimed, "any one will do", kw_only=False
    )
    key: str = arg(values.key, "of the execution that waits")
    tasks_digest: str = derived(lambda self: values.list_digest(self.tasks), called="tasks")
    scopes: Checked[Iterable[str], str] = arg(globs.argument, "that it wants", default=())
    reads: Checked[Iterable[str], str] = arg(globs.argument, "that it wants", default=())
    note: str | None = arg(values.note, "a remark for the audit", default=None)

    @classmethod
    def of(cls, wish: Wish) -> Wait:
        fields = {name: getattr(wish, name) for name in cls.arguments}
        return object.__new__(cls).but(**fields)

    def decide(self, state: State, now_us: int) -> Effects:
        leases, name = state[LEASES], place_name(self)
        tasks = tuple(t for t in self.tasks if not ((had := leases[t]) and had.finished(now_us)))
        if not tasks:
            raise no.all_done(len(self.tasks))
        was = places.named(state, name)
        seq, since_us = (was.seq, was.since_us) if was else (OWN, OWN)
        wish = self.owner, tasks, self.scopes, self.reads
        return (PlaceRow(seq, name, *wish, "waiting", since_us, later(places.TTL_US), OWN),)


@operation()
class EndsPlace(InLine):
    place: str = arg(values.name, "its name")

    def _ended(self, state: State, status: PlaceStatus) -> Effects:
        found = places.named(state, self.place)
        return (found.but(status=status),) if found and found.status != status else Unchanged()


@operation("leave", 15, "owner place")
class Leave(EndsPlace):
    """A waiter gives up."""

    def decide(self, state: State, now_us: int) -> Effects:
        return self._ended(state, "left")


@operation("skip", 16, "owner place")
class Skip(EndsPlace):
    """A waiter that is in another's way has given no sign of life."""

    def decide(self, state: State, now_us: int) -> Effects:
        return self._ended(state, "skipped")
