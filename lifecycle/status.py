"""A book at a glance. It reads what is live and the newest of each trouble, never the history."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from heapq import nlargest
from itertools import chain, islice
from operator import attrgetter
from typing import get_args

from . import replies
from .operations import scopes
from .state import agents, handoffs, queues, troubles
from .state.handoffs import FOLLOWERS, INBOXES, OPEN, Blocked, HandoffRow
from .state.leases import ADOPTED_BY, HELD, LEASES, UNRELEASED, LeaseRow
from .state.places import PlaceRow
from .state.tables import Now, State
from .state.troubles import ATTEMPTED_US, COUNTS, FILED, OFFERS, Kind
from .status_views import BookStatus, Line, Queue, Trouble
from .values import moment
from .views import Handoff, Lease, Waiter

NEWEST = 10
# A renewed lease is filed up to three ttls after its expiry, so more are read than are shown.
_LAPSES_COMPARED = 1000
# An idle worker takes a request well within the first, and a busy one its next within the second.
_READY_US, _QUIET_US = 1_000_000, 10_000_000


def _leases(state: State, filed: Iterable[tuple[int, str]]) -> Iterator[LeaseRow]:
    return filter(None, (state[LEASES][task] for _, task in filed))


def _lapsed(state: State, now: Now, recent: list[LeaseRow]) -> Trouble[Lease]:
    """`recent` has those that the index still counts, whether they are live or not."""
    count = (state[COUNTS]["lapsed"] or 0) - sum(row.live(now.book_us) for row in recent)
    older = (key for key in UNRELEASED.backwards(state, "active") if key[0] <= now.book_us)
    by_expiry = attrgetter("expires_us", "task")
    expired = (row for row in recent if row.status_at(now.book_us) == "expired")
    newest = nlargest(NEWEST, expired, key=by_expiry)
    for row in _leases(state, islice(older, _LAPSES_COMPARED)):
        if len(newest) == NEWEST and row.filed_us <= newest[-1].expires_us:
            break
        newest = sorted([*newest, row], key=by_expiry, reverse=True)[:NEWEST]
    return Trouble(count, tuple(replies.lease(state, row, now) for row in newest))


def _obstacle(state: State, now_us: int, place: PlaceRow) -> LeaseRow | None:
    """A lease that keeps a waiter from its tasks, or else from its paths."""
    taken = [row for task in place.tasks if (row := state[LEASES][task]) and row.taken(now_us)]
    if len(taken) == len(place.tasks):
        return taken[0]
    searches = HELD.searches(state, place.paths, now_us)
    return next((row for row, _ in scopes.holders(state, searches, now_us)), None)


def _lines(state: State, now: Now, places: list[PlaceRow]) -> tuple[Line, ...]:
    behind: dict[Lease | None, list[Waiter]] = defaultdict(list)
    for place in places:
        row = _obstacle(state, now.book_us, place)
        holder = replies.lease(state, row, now) if row else None
        behind[holder].append(replies.waiter(place, now))
    lines = (Line(lease, tuple(waiters)) for lease, waiters in behind.items())
    return tuple(sorted(lines, key=lambda line: -len(line.waiters)))


class _Handoffs:
    """The open handoffs, by receiver, and those that are in trouble."""

    def __init__(self, state: State, now: Now, held: list[LeaseRow]) -> None:
        self._state, self._now = state, now
        self._blocked: Blocked = {}
        self._agents = agents.names(state)
        self._open: dict[str, list[HandoffRow]] = defaultdict(list)
        self._counts = Counter[Kind | None]({k: state[COUNTS][k] or 0 for k in get_args(Kind)})
        # Those that were looked at, each with the kind of trouble that it really is, if any.
        self._seen: dict[int, Kind | None] = {}
        # A backlog is mostly these, and their rows need not be read.
        self._ready = {agent: list(queues.unconditional(state, agent)) for agent in self._agents}
        self._seen.update(dict.fromkeys(chain(*self._ready.values())))
        left = [seq for seq in self._roots(held) if seq not in self._seen]
        for seq in self._seen if self._counts["blocked"] else ():
            left += FOLLOWERS.walk(state, str(seq))
        while left:
            if (seq := left.pop()) not in self._seen and self._is_open(handoffs.at(state, seq)):
                left += FOLLOWERS.walk(state, str(seq))

    def _roots(self, held: list[LeaseRow]) -> Iterator[int]:
        """Every open handoff is one of these, or follows one that is open."""
        state, now_us = self._state, self._now.book_us
        yield from FILED.walk(state, "unadoptable", now_us)
        for lease in held if self._counts["unadoptable"] else ():
            yield from OFFERS.walk(state, troubles.offer(lease.task, lease.generation))
        for agent in self._agents:
            yield from queues.unoffered(state, agent, now_us)
            yield from ADOPTED_BY.walk(state, agent, now_us)
            for stored in ("adopted", "deferred"):
                yield from INBOXES.walk(state, f"{stored}\0{agent}", now_us)

    def _is_open(self, row: HandoffRow) -> bool:
        found = row.state_at(self._state, self._now.book_us, self._blocked)
        kind = None if found in OPEN else "blocked" if found == "blocked" else row.trouble
        self._seen[row.seq] = kind
        self._counts[row.trouble] -= 1
        self._counts[kind] += 1
        if found in OPEN:
            self._open[row.receiver].append(row.settled(self._state, self._now.book_us))
        return found in OPEN

    def _view(self, row: HandoffRow) -> Handoff:
        return replies.handoff(self._state, row, self._now, None, self._blocked)

    def _newest(self, count: int, seqs: Iterable[int]) -> Trouble[Handoff]:
        rows = (handoffs.at(self._state, seq) for seq in nlargest(NEWEST, set(seqs)))
        return Trouble(count, tuple(map(self._view, rows)))

    def trouble(self, kind: Kind) -> Trouble[Handoff]:
        if not (count := self._counts[kind]):
            return Trouble(0, ())
        state, seen = self._state, self._seen
        walks = [FILED.backwards(state, kind)]
        if kind == "abandoned":
            walks += (INBOXES.backwards(state, f"adopted\0{agent}") for agent in self._agents)
        unseen = (islice((seq for seq in walk if seq not in seen), NEWEST) for walk in walks)
        return self._newest(count, chain((seq for seq in seen if seen[seq] == kind), *unseen))

    def cause(self, blocked: Handoff) -> Handoff | None:
        """One that it follows, however far back, that failed and is still outstanding."""
        state, now_us = self._state, self._now.book_us
        row = handoffs.at(state, blocked.seq)
        while row.state_at(state, now_us, self._blocked) == "blocked":
            row = next(
                earlier
                for earlier in (handoffs.at(state, seq) for seq in row.after)
                if not earlier.succeeded
                and earlier.state_at(state, now_us, self._blocked) not in OPEN
            )
        return self._view(row) if row.state in handoffs.OUTSTANDING else None

    def _ready_since_us(self, seq: int) -> int:
        row = handoffs.at(self._state, seq).settled(self._state, self._now.book_us)
        return row.ready_us or int(self._state.event(seq).now_us)

    def queues(self) -> tuple[tuple[Queue, ...], Trouble[Handoff]]:
        """Each receiver's queue, and the ready requests of those that nobody serves."""
        state, (now_us, skew_us) = self._state, self._now
        found, unserved = [], []
        for agent in self._agents:
            if not ((rows := self._open[agent]) or self._ready[agent]):
                continue
            states = Counter(row.state for row in rows)
            requested = (row for row in rows if row.state == "requested")
            due = [row.seq for row in requested if row.ready_us <= now_us and not row.unmet]
            ready = self._ready[agent] + due
            since_us = self._ready_since_us(min(ready)) if ready else None
            idle = not states["adopted"] and (state[ATTEMPTED_US][agent] or 0) <= now_us - _QUIET_US
            if stalled := bool(idle and since_us and since_us <= now_us - _READY_US):
                unserved += ready
            depths = len(ready), states["adopted"], states["requested"] - len(due)
            since = moment(since_us - skew_us) if since_us else None
            found.append(Queue(agent, *depths, states["deferred"], since, stalled))
        return tuple(found), self._newest(len(unserved), unserved)


def status(state: State, now: Now, places: list[PlaceRow]) -> BookStatus:
    """`places` are those whose waiters are alive, which the state alone doesn't tell."""
    now_us, skew_us = now
    filed = (UNRELEASED.walk(state, stored, now_us) for stored in ("active", "revoked"))
    recent = list(_leases(state, chain(*filed)))
    held = sorted((row for row in recent if row.taken(now_us)), key=lambda row: row.task)
    work = _Handoffs(state, now, held)
    depths, unserved = work.queues()
    blocked, grants_us = work.trouble("blocked"), state.grants_from_us
    return BookStatus(
        seq=state.seq,
        at=moment(now_us - skew_us),
        backup=bool(state.seal),
        grants_held_until=moment(grants_us - skew_us) if grants_us > now_us else None,
        holders=tuple(replies.lease(state, row, now) for row in held),
        lines=_lines(state, now, places),
        queues=depths,
        lapsed=_lapsed(state, now, recent),
        unserved=unserved,
        unadoptable=work.trouble("unadoptable"),
        abandoned=work.trouble("abandoned"),
        failed=work.trouble("failed"),
        declined=work.trouble("declined"),
        blocked=blocked,
        blocked_by={found.id: cause for found in blocked.newest if (cause := work.cause(found))},
    )
