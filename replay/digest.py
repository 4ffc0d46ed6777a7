"""What the report shows, gathered in one pass and in bounded memory: the latest of each thing."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from leasebook.lifecycle import Event, State, handoffs, queries, sets
from leasebook.lifecycle.state import Now

from .tenures import Tenure, ends_every_lease, span

TASKS = 60
TENURES = 30
ROWS = 50


class Takeover(NamedTuple):
    wall_us: int
    task: str
    previous: str
    owner: str
    generation: int
    vacant_us: int


class Stuck(NamedTuple):
    what: str
    who: str
    why: str


class Digest:
    def __init__(self, wanted: Callable[[Event], bool]) -> None:
        self._wanted = wanted
        self.counts: Counter[str] = Counter()
        self.timelines: dict[str, deque[Tenure]] = {}  # least recently active first
        self.takeovers: deque[Takeover] = deque(maxlen=ROWS)
        self.arrows: dict[int, None] = {}  # by the seq of their requests, in the same order

    def observe(self, state: State, event: Event) -> None:
        lease, wanted = event.lease, self._wanted(event)
        if wanted:
            self.counts[event.command.kind] += 1
            for row in event.handoffs:
                _touch(self.arrows, row.seq, None, ROWS)
        if lease is None:
            if ends_every_lease(event):
                for tenures in self.timelines.values():
                    tenures[-1].restored(event)
        elif event.changed:
            # A tenure that is shown is followed to its end, whatever the filters say.
            tenures = self.timelines.get(lease.task) or deque(maxlen=TENURES)
            if tenures:
                tenures[-1].follow(event, lease)
            if not wanted:
                return
            before = state.lease(lease.task)
            granted = before is None or before.generation != lease.generation
            if not tenures or tenures[-1].generation != lease.generation:
                tenures.append(Tenure.of(event, lease))
                if not granted:
                    tenures[-1].follow(event, lease)
            _touch(self.timelines, lease.task, tenures, TASKS)
            if granted and before and before.status_at(event.now_us) in ("expired", "revoked"):
                self.counts["takeover"] += 1
                who = (lease.task, before.owner, lease.owner, lease.generation)
                vacant_us = event.now_us - before.expires_us
                self.takeovers.append(Takeover(event.now_us - event.skew_us, *who, vacant_us))


def _touch(recent: dict[Any, Any], key: object, value: object, most: int) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > most:
        del recent[next(iter(recent))]


_WHY_STUCK = {
    "expired": "passed its deadline, and was not cancelled",
    "abandoned": "was adopted, and its lease ended without a report",
    "reported": "has a result that was not consumed",
    "requested": "was not answered",
    "deferred": "was deferred",
}


def stuck(
    state: State, task: str | None, owner: str | None, handoff: str | None
) -> Iterator[Stuck]:
    """What was waiting for somebody at the last event."""
    now = Now(state.now_us, state.skew_us)
    for lease in () if handoff else queries.leases(state, now, ("expired", "revoked"), owner):
        if task in (None, lease.task):
            ago = span(max(now.book_us - now.skew_us - lease.expires_at_us, 0))
            why = f"expired {ago} earlier" if lease.status == "expired" else "was revoked"
            yield Stuck(f"task {lease.task}", lease.owner, f"{why}, and nobody has taken over")
    for agent in queries.agents(state, now):
        for filed in ("adopted", *_WHY_STUCK):
            for seq in sets.walk(state.rows, f"Bo{filed}\0{agent.name}"):
                row = state.handoff(seq)
                why_stuck = _WHY_STUCK.get(handoffs.state_at(state, row, now.book_us))
                ours = owner in (None, row.sender, row.receiver) and task in (None, row.task)
                if why_stuck and ours and row.id.startswith(handoff or ""):
                    yield Stuck(
                        f"handoff {row.id[:12]}", f"{row.sender} → {row.receiver}", why_stuck
                    )
