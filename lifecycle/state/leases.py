"""The tables of leases, of their scopes, and of the keys that have been used."""

from attrs import define, field
from msgpack import packb, unpackb

from leasebook.lifecycle import globs
from leasebook.lifecycle.views import Status

from . import queues, troubles
from .indexes import Entry, Index, refile
from .paths import NO_PATHS, PathIndex, Paths
from .rows import Row, row
from .tables import State, Table

# A renewed lease is filed for this many ttls more, so that few renewals touch an index.
_FILED_AHEAD_TTLS = 3
# Renewals are most of a journal, so the seqs of this many share one row of the index.
_RENEWALS_TOGETHER = 32


@row(
    1,
    "task owner key generation fence version status expires_us skew_us ttl_us scopes_seq "
    "handoff_seq again_us",
)
@define(weakref_slot=False)
class LeaseRow(Row):
    task: str
    owner: str
    key: str
    generation: int
    fence: int
    version: int
    status: Status  # never `expired`, which follows from the time
    expires_us: int
    skew_us: int  # the skew under which `expires_us` was set
    ttl_us: int
    scopes_seq: int  # the event that set its scopes and reads, or 0
    handoff_seq: int  # the handoff that it came with and is in step with, or 0
    again_us: int = 0  # if it is done: until when, or 0 for ever
    granted_us: int = field(default=0, eq=False)
    filed_us: int = field(default=0, eq=False)  # until when the indexes count it
    renewals: tuple[int, ...] = field(default=(), eq=False)  # the last ones, until they are filed

    def live(self, now_us: int) -> bool:
        return self.status == "active" and now_us < self.expires_us

    @property
    def unreleased(self) -> bool:
        return self.status in ("active", "revoked")

    def taken(self, now_us: int) -> bool:
        """A revoked holder may still be working, so its task and scopes are not free yet."""
        return now_us < self.expires_us and self.unreleased

    def held_by(self, owner: str, key: str, now_us: int) -> bool:
        return self.key == key and self.owner == owner and self.live(now_us)

    def finished(self, now_us: int) -> bool:
        return self.status == "done" and not 0 < self.again_us <= now_us

    def status_at(self, now_us: int) -> Status:
        if self.status == "done":
            return "done" if self.finished(now_us) else "released"
        return "expired" if self.status == "active" and now_us >= self.expires_us else self.status

    def is_given_up_by(self, after: LeaseRow, now_us: int) -> bool:
        """Whether `after` shows that the holder itself ended this lease in time."""
        return self.live(now_us) and (after.generation != self.generation or not after.unreleased)

    def place(self, seq: int, now_us: int, skew_us: int) -> None:
        if self.expires_us < 0:
            self.expires_us, self.skew_us = now_us + ~self.expires_us, skew_us
        if self.scopes_seq < 0:
            self.scopes_seq = seq

    def store(self, state: State) -> None:
        leases = state[LEASES]
        before, leases[self.task] = leases[self.task], self
        if self.fence < 0:
            self.fence = state.fence + 1
        if granted := self.fence > state.fence:
            state.fence = self.fence
        self.granted_us = before.granted_us if before and not granted else state.now_us
        if not state.indexed:
            return
        self.filed_us, self.renewals = self.expires_us, ()
        if before and not granted and self.status == "active":
            renewed = self.version > before.version  # or else it was given more paths
            self.renewals = (*before.renewals, state.seq) if renewed else before.renewals
            if renewed and not self.version % _RENEWALS_TOGETHER:
                self._file_renewals(state)
                self.renewals = ()
            if self.handoff_seq:
                queues.put_off(state, self.task, self.owner, self.handoff_seq, self.expires_us)
            self.filed_us += _FILED_AHEAD_TTLS * self.ttl_us
            still_filed = self.expires_us <= before.filed_us <= self.filed_us
            if still_filed and self.scopes_seq == before.scopes_seq:
                self.filed_us = before.filed_us
                return
        elif before and before.renewals:
            before._file_renewals(state)
        if granted:
            state[EXECUTIONS][f"{self.task}\0{self.key}"] = self.fence, False
        if before and before.is_given_up_by(self, state.now_us):
            state[EXECUTIONS][f"{self.task}\0{before.key}"] = before.fence, True
        refile(state, before._entries(state) if before else (), self._entries(state))
        more = (self.status == "active") - (before is not None and before.status == "active")
        if more and not self.task.startswith(queues.OWN_TASK):
            troubles.count(state, "lapsed", more)

    def _file_renewals(self, state: State) -> None:
        key = _renewals_key(self.task, self.owner, self.key, self.version - 1)
        state[RENEWALS][key] = self.version, packb(self.renewals)

    def _entries(self, state: State) -> list[Entry]:
        if not self.unreleased:
            return []
        until_us = self.filed_us
        entries: list[Entry] = []
        if not self.task.startswith(queues.OWN_TASK):
            entries.append((UNRELEASED, self.status, (until_us, self.task), until_us))
        if self.handoff_seq:
            entries.append((ADOPTED_BY, self.owner, self.handoff_seq, until_us))
        if self.scopes_seq:
            entries += HELD.entries(self.paths(state), (until_us, self.task), until_us)
        return entries

    def paths(self, state: State) -> Paths:
        return (self.scopes_seq and state[PATHS][str(self.scopes_seq)]) or NO_PATHS


@row(2, "seq scopes reads")
@define
class ScopesRow(Row):
    """Apart from the lease, so that a renewal needn't store them again."""

    seq: int
    scopes: str
    reads: str = ""

    def place(self, seq: int, now_us: int, skew_us: int) -> None:
        self.seq = seq

    def store(self, state: State) -> None:
        state[PATHS][str(self.seq)] = Paths(globs.split(self.scopes), globs.split(self.reads))


LEASES: Table[LeaseRow] = Table.of("leases", LeaseRow)  # by task
PATHS: Table[Paths] = Table("scopes", tuple, Paths._make)  # by the seq of the event that set them
# By task and key: that generation's fence, and whether its holder gave it up in time.
EXECUTIONS: Table[tuple[int, bool]] = Table("executions")
# By execution and range of versions: the last version reached, and the seqs of renewals up to it.
# Those are packed, since they are seldom read, and as numbers would take seven times the memory.
RENEWALS: Table[tuple[int, bytes]] = Table("versions")

UNRELEASED: Index[tuple[int, str]] = Index("unreleased")  # for each status, tasks by time
ADOPTED_BY: Index[int] = Index("adopted")  # for each owner, the handoffs in step with its leases
HELD = PathIndex("held")  # the time, the task and a scope


def _renewals_key(task: str, owner: str, key: str, from_version: int) -> str:
    return f"{task}\0{owner}\0{key}{from_version // _RENEWALS_TOGETHER}"


def renewal(state: State, task: str, owner: str, key: str, from_version: int) -> int | None:
    """The seq of the event in which that execution renewed that version."""
    if (lease := state[LEASES][task]) is None or from_version >= lease.version:
        return None
    reached, seqs = lease.version, lease.renewals
    if from_version < reached - len(seqs) or (lease.owner, lease.key) != (owner, key):
        filed = state[RENEWALS][_renewals_key(task, owner, key, from_version)]
        reached, seqs = (filed[0], unpackb(filed[1])) if filed else (0, ())
    return seqs[from_version - reached] if 0 < reached - from_version <= len(seqs) else None


def execution(state: State, task: str, key: str) -> tuple[int, bool] | None:
    return state[EXECUTIONS][f"{task}\0{key}"]


def given_up(state: State, task: str, key: str) -> bool:
    """Whether that execution ended by its holder's own act, while it was live."""
    found = execution(state, task, key)
    return found is not None and found[1]
