"""What a fold over the journal knows.

All but a few numbers is rows of a key-value table, so that it can live on disk and be read on
demand. The first letter of a key tells its kind:

    L task            LeaseRow                 H seq          HandoffRow
    K task, key       how that execution ended I id           seq of its request
    C seq             the scopes set there     A agent        its Bindings
    O                 set: unreleased leases   T host, thread the agent that it is bound to
    S, U anchor       sets: scopes at, under   B side, state, agent   set: handoffs
    lower case        an intent's identity -> seq of its event

Book time is the wall clock plus a skew that grows whenever the clock steps back, so it never falls.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from attrs import define

from .commands import Command

# Raise it with any change to what is decided, and keep the older rules in `first_rules`.
RULES_VERSION = 2

# A smaller step back is waited out, and needs no event.
CLOCK_JITTER_US = 100_000


# made(Kind, values) is Kind(*values) at half the cost, for the tuples that every commit makes.
made = tuple.__new__


class LeaseRow(NamedTuple):
    task: str
    owner: str
    key: str
    generation: int
    fence: int
    version: int
    status: str  # active, revoked, released or done; expiry follows from the time
    expires_us: int
    skew_us: int  # the skew under which `expires_us` was set
    ttl_us: int
    scopes_seq: int  # the event that set its scopes, or 0
    handoff_seq: int  # the handoff that it came with and is in step with, or 0

    def live(self, now_us: int) -> bool:
        return self.status == "active" and now_us < self.expires_us

    def taken(self, now_us: int) -> bool:
        """A revoked holder may still be working, so its task and scopes are not free yet."""
        return now_us < self.expires_us and self.status in ("active", "revoked")

    @property
    def unreleased(self) -> bool:
        return self.status in ("active", "revoked")

    def status_at(self, now_us: int) -> str:
        return "expired" if self.status == "active" and now_us >= self.expires_us else self.status


class HandoffRow(NamedTuple):
    seq: int  # its request; large values stay in the events that these numbers point to
    id: str
    sender: str
    receiver: str
    state: str
    deadline_us: int | None
    task: str | None
    generation: int | None  # the one offered, and after adoption the receiver's
    in_step: bool = False  # with the lease
    reason_seq: int = 0
    progress_seq: int = 0
    result_seq: int = 0
    delivery_seq: int = 0
    key: str | None = None  # the adoption's; None too if version 1 of the rules made it


class Binding(NamedTuple):
    host: str
    thread: str
    profile: str
    status: str  # active, revoked or archived


class Now(NamedTuple):
    book_us: int
    skew_us: int


# Whether anything changed, the lease afterwards, and the handoffs afterwards.
Decision = tuple[bool, LeaseRow | None, tuple[HandoffRow, ...]]


@define(weakref_slot=False)
class Event:
    seq: int
    rules: int
    now_us: int
    skew_us: int
    command: Command
    changed: bool
    lease: LeaseRow | None
    handoffs: tuple[HandoffRow, ...]


class Rows(dict[str, Any]):
    """A table held wholly in memory. A missing row and a deleted one both read as None."""

    def __missing__(self, key: str) -> Any:
        return None

    def scan(self, prefix: str, after: str = "") -> Iterator[tuple[str, Any]]:
        """The rows whose keys begin with `prefix` and sort after `after`, in order."""
        keys = sorted(key for key in self if key.startswith(prefix) and key > after)
        return ((key, self[key]) for key in keys if self[key] is not None)


def revived(key: str, value: Any) -> Any:
    """Give a row that was stored as plain tuples its type again."""
    if value is None:
        return None
    if key[0] == "L":
        return LeaseRow._make(value)
    if key[0] == "H":
        return HandoffRow._make(value)
    return tuple(map(Binding._make, value)) if key[0] == "A" else value


class State:
    TOTALS = (
        *("seq", "rules", "now_us", "skew_us"),
        *("fence", "floor", "grants_from_us", "seal", "moved_to"),
    )
    __slots__ = ("event", "remembers", "rows", *TOTALS)

    def __init__(self, rows: Rows, event: Callable[[int], Event], remembers: bool = True) -> None:
        self.rows = rows
        self.event = event
        self.remembers = remembers  # receipts and used keys, which only deciding needs
        self.seq = self.now_us = self.skew_us = self.fence = self.floor = self.grants_from_us = 0
        self.rules = RULES_VERSION  # that decided the last event
        self.seal: str | None = None
        self.moved_to: str | None = None

    def totals(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.TOTALS)

    def restore(self, totals: tuple[Any, ...]) -> None:
        for name, value in zip(self.TOTALS, totals, strict=True):
            setattr(self, name, value)

    def now(self, wall_us: int) -> Now:
        behind_us = self.now_us - wall_us - self.skew_us
        if behind_us <= 0:
            return made(Now, (wall_us + self.skew_us, self.skew_us))
        return Now(self.now_us, self.skew_us + (behind_us if behind_us > CLOCK_JITTER_US else 0))

    def lease(self, task: str) -> LeaseRow | None:
        row: LeaseRow | None = self.rows["L" + task]
        return row

    def scopes(self, lease: LeaseRow) -> tuple[str, ...]:
        scopes: tuple[str, ...] = self.rows[f"C{lease.scopes_seq}"] if lease.scopes_seq else ()
        return scopes

    def key_used(self, task: str, key: str) -> bool:
        return self.rows[f"K{task}\0{key}"] is not None

    def given_up(self, task: str, key: str) -> bool:
        """Whether that execution ended by its holder's own act, while it was live."""
        return self.rows[f"K{task}\0{key}"] is True

    def handoff(self, seq: int) -> HandoffRow:
        row: HandoffRow = self.rows[f"H{seq}"]
        return row

    def bindings(self, agent: str) -> tuple[Binding, ...] | None:
        bindings: tuple[Binding, ...] | None = self.rows["A" + agent]
        return bindings
