"""The operations on handoffs: one table of moves, and what each move does to the lease.

An intent that depends on files or hosts is first sent without looking at them. Only if it is new
and otherwise acceptable does its rule ask for the look, so a duplicate never depends on one.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, Self

from leasebook.lifecycle import values
from leasebook.lifecycle.refusals import Refused, invalid
from leasebook.lifecycle.state.agents import known
from leasebook.lifecycle.state.handoffs import OPEN, WAITING, HandoffRow, find
from leasebook.lifecycle.state.leases import LEASES
from leasebook.lifecycle.state.rows import OWN, later
from leasebook.lifecycle.state.tables import State
from leasebook.lifecycle.values import Duration, Path, flag, name
from leasebook.lifecycle.views import Delivery, HandoffReply, HandoffState, Pin

from . import leases, routes
from .agents import HOST
from .intents import (
    Checked,
    Effects,
    Intent,
    Observer,
    Unchanged,
    Unobserved,
    arg,
    derived,
    operation,
)

# move: who makes it, from which states, to which. No move makes the others: an open handoff is
# `expired` from its deadline, `abandoned` once its offer or its last attempt's lease has ended, and
# `blocked` while one that it follows has ended without success. Any other attempt that ends without
# a report leads back to `requested`.
MOVES: dict[str, tuple[str, tuple[HandoffState, ...], HandoffState]] = {
    "adopt": ("receiver", WAITING, "adopted"),
    "defer": ("receiver", WAITING, "deferred"),
    "decline": ("receiver", WAITING, "declined"),
    "report": ("receiver", ("adopted",), "reported"),
    "abort": ("receiver", ("adopted",), "reported"),
    "retry": ("sender", ("reported", "abandoned"), "requested"),
    "consume": ("sender", ("reported",), "consumed"),
    "cancel": ("sender", (*OPEN, "expired", "declined", "abandoned", "blocked"), "cancelled"),
}

DATA = "any JSON value"
FILES = "files of the workspace, to pin by their SHA-256"
WORKSPACE = "the directory that has the pinned files"
REVISION = "the revision that this is about, such as a commit"


@operation(
    "request",
    20,
    "id sender key receiver brief data inputs revision lease deadline_us parent host thread "
    "profile pins sightings attempts backoff_us priority delay_us after finish",
)
class Request(Intent[HandoffReply]):
    """Ask a registered agent to do something. The same sender and key are the same request."""

    observes = True
    sender: str = arg(name, "who is asking")
    receiver: str = arg(name, "who is asked")
    key: str = arg(values.key, "a stable name for this request; the same one finds it again")
    brief: str = arg(values.prose, "what to do")
    data: Checked[Any, str | None] = arg(values.data, DATA, default=None, content=values.same_data)
    inputs: Checked[Iterable[Path], tuple[str, ...]] = arg(values.paths, FILES, default=())
    workspace: Checked[Path, str] = arg(values.directory, WORKSPACE, default=".")
    revision: str | None = arg(name, REVISION, default=None)
    lease: tuple[str, str] | None = arg(
        values.offer,
        "a task that the sender holds and offers with the work, with the key that holds it",
        default=None,
    )
    deadline_us: Checked[Duration | datetime | None, int | None] = arg(
        values.deadline_us, "a duration, or a time with its zone", default=None, alias="deadline"
    )
    parent: str | None = arg(
        values.handoff, "a handoff that the sender received, of which this is part", default=None
    )
    thread: str | None = arg(name, "which of the agent's threads, if it has several", default=None)
    host: str | None = arg(name, HOST, default=None)
    profile: str = arg(name, "use only bindings of this profile", default="default")
    attempts: int = arg(values.attempts, "how often it may be tried", default=1)
    backoff_us: Checked[Duration, int] = arg(
        values.backoff_us, "the wait before a second try, which doubles", default=1, alias="backoff"
    )
    priority: int = arg(values.priority, "`receive` takes the highest first", default=0)
    delay_us: Checked[Duration | None, int | None] = arg(
        values.delay_us, "it is not ready for this long", default=None, alias="delay"
    )
    after: Checked[Iterable[str], tuple[str, ...]] = arg(
        values.handoffs, "handoffs that must succeed before it is ready", default=()
    )
    finish: bool = arg(flag, "a successful report finishes the offered task", default=False)
    id: str = derived(lambda sender, key: values.handoff_id(sender, key))
    pins: tuple[Pin, ...] | None = derived()
    sightings: tuple[routes.Sighting, ...] | None = derived()

    def identity(self) -> str:
        return f"{self.tag}\0{self.id}"

    def prepared(self, observer: Observer) -> Self:
        if not self.inputs:
            return self
        return self.but(inputs=observer.paths(self.inputs, self.workspace))

    def decide(self, state: State, now_us: int) -> Effects:
        if self.lease and (self.attempts > 1 or self.delay_us or self.after):
            raise invalid("lease", "can be offered only for one attempt, with no delay or `after`")
        if self.finish and not self.lease:
            raise invalid("finish", "needs a `lease`, whose task it finishes")
        known(state, self.sender)
        bindings = known(state, self.receiver)
        if self.parent:
            _expect_party(find(state, self.parent), "receiver", self.sender)
        task = generation = None
        if self.lease:
            task, key = self.lease
            leases.expect_ordinary("lease", task)
            generation = leases.held(state[LEASES][task], task, self.sender, key, now_us).generation
        deadline_us = self.deadline_us
        if deadline_us is not None and deadline_us >= 0:  # a time on the wall clock
            deadline_us += state.skew_us
            if deadline_us <= now_us:
                raise invalid("deadline", "has already passed")
        # A peer with no present binding is one that polls its inbox, and needs no route.
        routed = (
            self.thread or self.host or (bindings and any(b.status == "active" for b in bindings))
        )
        if self.pins is None and (routed or self.inputs):
            raise Unobserved(
                lambda observer: self.but(
                    pins=observer.pins("inputs", self.inputs, self.workspace),
                    sightings=routes.observe(observer, bindings, self.profile),
                )
            )
        if routed:
            wanted = self.host, self.thread, self.profile
            routes.resolve(self.receiver, bindings, *wanted, self.sightings or ()).require()
        parties = self.id, self.sender, self.receiver
        row = HandoffRow(OWN, *parties, "requested", deadline_us, task, generation)
        row.priority, row.ready_us = self.priority, later(self.delay_us) if self.delay_us else 0
        row.pinned = bool(self.inputs)
        if self.attempts > 1:
            row.retries, row.backoff_us = self.attempts - 1, self.backoff_us
        if self.after:
            earlier = (find(state, id) for id in self.after)
            row.after = tuple(sorted(other.seq for other in earlier if not other.succeeded))
        return (row,)


@operation()
class Move(Intent[HandoffReply]):
    """A step of an existing handoff."""

    id: str = arg(values.handoff, "the handoff's id", kw_only=False)
    agent: str = arg(name, "who is doing this")
    key: str = arg(values.key, "names this one step; send the same key again to retry it safely")

    def identity(self) -> str:
        return f"{self.tag}\0{self.id}{self.agent}\0{self.key}"

    def _movable(self, state: State, now_us: int) -> HandoffRow:
        """The handoff as it stands now, if this move is allowed."""
        role, allowed, _ = MOVES[self.kind]
        known(state, self.agent)
        handoff = find(state, self.id)
        _expect_party(handoff, role, self.agent)
        expect_state(state, handoff, self.kind, allowed, now_us)
        return handoff.settled(state, now_us)


@operation()
class Answer(Move):
    reason: str = arg(values.reason, "why, for the record")

    def decide(self, state: State, now_us: int) -> Effects:
        return (self._movable(state, now_us).but(state=MOVES[self.kind][2], reason_seq=OWN),)


@operation("defer", 22, "id agent key reason")
class Defer(Answer):
    """Put a request off. It can still be adopted."""


@operation("decline", 23, "id agent key reason")
class Decline(Answer):
    """Turn a request down. An offered lease stays with the sender."""


@operation("cancel", 26, "id agent key reason")
class Cancel(Answer):
    """Withdraw a request. A lease that the receiver has with it is revoked."""

    def decide(self, state: State, now_us: int) -> Effects:
        handoff = self._movable(state, now_us).ended("cancelled", "cancelled").but(reason_seq=OWN)
        lease = handoff.lease(state) if find(state, self.id).in_step else None
        return (leases.revoked(lease), handoff) if lease else (handoff,)


@operation("retry", 19, "id agent key attempts")
class Retry(Move):
    """Ask again for work that failed or was abandoned, unless its result was consumed."""

    attempts: int = arg(values.attempts, "how many more tries it gets", default=1)

    def decide(self, state: State, now_us: int) -> Effects:
        handoff = self._movable(state, now_us)
        if handoff.succeeded:
            message = f"handoff {self.id[:12]} succeeded; only one that failed can be retried"
            raise Refused("wrong_state", message, id=self.id, state=handoff.state)
        if handoff.task:
            raise invalid("id", "names a request that offered a lease; make a new request instead")
        if handoff.deadline_us is not None and handoff.deadline_us <= now_us:
            raise invalid("id", "names a request whose deadline has passed; make a new one instead")
        lease = handoff.lease(state)  # a revoked worker may still be at it
        ready_us = lease.expires_us if lease and lease.taken(now_us) else 0
        backoff_us = state.event(handoff.seq).intent.backoff_us
        return (
            handoff.but(
                state="requested", failed=False, result_seq=0, progress_seq=0,
                ready_us=ready_us, retries=self.attempts - 1, backoff_us=backoff_us,
            ),
        )  # fmt: skip


@operation("consume", 25, "id agent key")
class Consume(Move):
    """Take the result. Only one key ever does."""

    applies_once = True

    def decide(self, state: State, now_us: int) -> Effects:
        return (self._movable(state, now_us).but(state="consumed"),)


@operation("deliver", 27, "id agent key host thread delivery detail")
class Deliver(Move):
    """Record the start or the end of one try to wake the receiver's thread."""

    public = False
    host: str = arg(name, HOST)
    thread: str = arg(name, "the thread that is woken")
    delivery: Delivery = arg(name, "attempted, delivered or failed")
    detail: str | None = arg(values.note, "what went wrong", default=None)

    def decide(self, state: State, now_us: int) -> Effects:
        handoff = find(state, self.id)
        if delivery_of(state, handoff) == "delivered":
            return Unchanged([handoff])
        if self.delivery == "attempted":
            expect_state(state, handoff, "deliver", WAITING, now_us)
        return (handoff.but(delivery_seq=OWN),)


def delivery_of(state: State, handoff: HandoffRow) -> Delivery:
    seq = handoff.delivery_seq
    return state.event(seq).intent.delivery if seq else "not_attempted"


def expect_state(
    state: State, handoff: HandoffRow, move: str, allowed: tuple[str, ...], now_us: int
) -> None:
    if (found := handoff.state_at(state, now_us)) not in allowed:
        raise Refused(
            "wrong_state",
            f"handoff {handoff.id[:12]} is {found}; {move} needs it to be {' or '.join(allowed)}",
            id=handoff.id,
            state=found,
        )


def _expect_party(handoff: HandoffRow, role: str, agent: str) -> None:
    if (party := getattr(handoff, role)) != agent:
        raise Refused(
            "not_your_handoff",
            f"the {role} of handoff {handoff.id[:12]} is {party!r}, not {agent!r}",
            id=handoff.id,
            agent=agent,
        )
