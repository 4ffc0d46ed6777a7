"""The operations on handoffs: one table of moves, and what each move does to the lease.

An intent that depends on files or hosts is first sent without looking at them. Only if it is new
and otherwise acceptable does its rule ask for the look, so a duplicate never depends on one.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, Self

from leasebook.lifecycle import limits, values
from leasebook.lifecycle.refusals import Refused, files_not_ready, invalid
from leasebook.lifecycle.state.agents import known
from leasebook.lifecycle.state.handoffs import OPEN, WAITING, HandoffRow, find
from leasebook.lifecycle.state.leases import LEASES
from leasebook.lifecycle.state.rows import OWN
from leasebook.lifecycle.state.tables import State
from leasebook.lifecycle.values import Duration, Path, flag, name
from leasebook.lifecycle.views import Availability, Delivery, HandoffReply, HandoffState, Pin

from . import lease_refusals, leases, routes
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

# move: who makes it, from which states, to which. Time makes the other two: an open handoff is
# `expired` from its deadline, and an adopted one `abandoned` once its lease lapses or is revoked.
MOVES: dict[str, tuple[str, tuple[HandoffState, ...], HandoffState]] = {
    "adopt": ("receiver", WAITING, "adopted"),
    "defer": ("receiver", WAITING, "deferred"),
    "decline": ("receiver", WAITING, "declined"),
    "report": ("receiver", ("adopted",), "reported"),
    "consume": ("sender", ("reported",), "consumed"),
    "cancel": ("sender", (*OPEN, "expired"), "cancelled"),
}

_DATA = "any JSON value"
_FILES = "files of the workspace, to pin by their SHA-256"
_WORKSPACE = "the directory that has the pinned files"
_REVISION = "the revision that this is about, such as a commit"


@operation(
    "request",
    20,
    "id sender key receiver brief data inputs revision lease deadline_us parent host thread "
    "profile pins sightings",
)
class Request(Intent[HandoffReply]):
    """Ask a registered peer to do something. The same sender and key are the same request."""

    observes = True
    sender: str = arg(name, "who is asking")
    receiver: str = arg(name, "who is asked")
    key: str = arg(values.key, "a stable name for this request; the same one finds it again")
    brief: str = arg(values.prose, "what to do")
    data: Checked[Any, str | None] = arg(values.data, _DATA, default=None, content=values.same_data)
    inputs: Checked[Iterable[Path], tuple[str, ...]] = arg(values.paths, _FILES, default=())
    workspace: Checked[Path, str] = arg(values.directory, _WORKSPACE, default=".")
    revision: str | None = arg(name, _REVISION, default=None)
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
        if self.sender == self.receiver:
            raise invalid("receiver", "must be a peer, not the sender itself")
        known(state, self.sender)
        bindings = known(state, self.receiver)
        if self.parent:
            _expect_party(find(state, self.parent), "receiver", self.sender)
        task = generation = None
        if self.lease:
            task, key = self.lease
            generation = leases.held(state[LEASES][task], task, self.sender, key, now_us).generation
        deadline_us = self.deadline_us
        if deadline_us is not None and deadline_us >= 0:  # a time on the wall clock
            deadline_us += state.skew_us
            if deadline_us <= now_us:
                raise invalid("deadline", "has already passed")
        # A peer with no present binding is one that polls its inbox, and needs no route.
        routed = self.thread or self.host or any(b.status == "active" for b in bindings)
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
        return (HandoffRow(OWN, *parties, "requested", deadline_us, task, generation),)


@operation()
class Move(Intent[HandoffReply]):
    """A step of an existing handoff."""

    id: str = arg(values.handoff, "the handoff's id", kw_only=False)
    agent: str = arg(name, "who is doing this")
    key: str = arg(values.key, "names this one step; send the same key again to retry it safely")

    def identity(self) -> str:
        return f"{self.tag}\0{self.id}{self.agent}\0{self.key}"

    def _moved(self, state: State, now_us: int, **changes: Any) -> HandoffRow:
        """A copy of the handoff in the state that this move leads to."""
        role, allowed, target = MOVES[self.kind]
        known(state, self.agent)
        handoff = find(state, self.id)
        _expect_party(handoff, role, self.agent)
        expect_state(state, handoff, self.kind, allowed, now_us)
        return handoff.but(state=target, **changes)


@operation("adopt", 21, "id agent key ttl_us accept_changed readiness")
class Adopt(Move):
    """Take the work. An offered lease moves in the same event, and `key` then holds it."""

    applies_once = observes = True
    key: str = arg(values.key, "a new, random key; reports need it, and so does the lease")
    ttl_us: Checked[Duration, int] = arg(
        values.duration_us, leases.TTL, default=limits.DEFAULT_TTL_SECONDS, alias="ttl"
    )
    workspace: Checked[Path, str] = arg(values.directory, _WORKSPACE, default=".")
    accept_changed: bool = arg(
        flag, "adopt even if an input is not as it was pinned", default=False
    )
    readiness: tuple[Availability, ...] | None = derived()

    def decide(self, state: State, now_us: int) -> Effects:
        handoff = self._moved(state, now_us, reason_seq=0, key=self.key)
        lease = handoff.offered(state, now_us)
        if handoff.task and not lease:
            raise lease_refusals.lease_not_active(handoff.task, handoff.lease(state), now_us)
        if pins := state.event(handoff.seq).intent.pins:
            if self.readiness is None:
                raise Unobserved(
                    lambda o: self.but(readiness=tuple(o.readiness(pins, self.workspace).values()))
                )
            found = dict(zip((pin.path for pin in pins), self.readiness, strict=True))
            if not self.accept_changed and set(self.readiness) != {"available"}:
                raise files_not_ready("inputs", found, "restore them, or adopt with accept_changed")
        if not lease:
            return (handoff,)
        lease = leases.passed_on(state, lease, self.agent, self.key, self.ttl_us)
        lease.handoff_seq, handoff.generation, handoff.in_step = handoff.seq, lease.generation, True
        return leases.replacing(state, lease, now_us, handoff)


@operation("report", 24, "id agent key text data artifacts revision failed final pins")
class Report(Move):
    """Give the result, or word of progress. A result releases a lease that came with the work.

    An adoption is one execution, named by its key. Every report, progress too, takes that adopt
    key, and any other is refused. Sending the same report twice is safe.
    """

    observes = True
    key: str = arg(values.key, "the key that adopted this handoff; not a fresh one")
    text: str = arg(values.text, "what came of it")
    data: Checked[Any, str | None] = arg(values.data, _DATA, default=None, content=values.same_data)
    artifacts: Checked[Iterable[Path], tuple[str, ...]] = arg(values.paths, _FILES, default=())
    workspace: Checked[Path, str] = arg(values.directory, _WORKSPACE, default=".")
    revision: str | None = arg(name, _REVISION, default=None)
    failed: bool = arg(flag, "the work did not succeed", default=False)
    final: bool = arg(flag, "this is the result, and not just progress", default=True)
    pins: tuple[Pin, ...] | None = derived()

    def identity(self) -> str:
        if self.final:
            return Move.identity(self)
        # All progress is sent with the adopt key, so only its content tells one from another.
        content = self.text, values.same_data(self.data), self.artifacts, self.revision, self.failed
        return Move.identity(self) + values.digest(ascii(content))

    def prepared(self, observer: Observer) -> Self:
        if not self.artifacts:
            return self
        return self.but(artifacts=observer.paths(self.artifacts, self.workspace))

    def decide(self, state: State, now_us: int) -> Effects:
        handoff = self._moved(state, now_us)
        if handoff.key not in (None, self.key):
            raise Refused(
                "lease_cas_mismatch",
                f"handoff {handoff.id[:12]} was adopted with another key. An adoption is one "
                "execution: send every report, progress too, with the key that adopted it",
                id=handoff.id,
                mismatch=["key"],
            )
        if self.pins is None and self.artifacts:
            raise Unobserved(
                lambda o: self.but(pins=o.pins("artifacts", self.artifacts, self.workspace))
            )
        if not self.final:
            return (handoff.but(state="adopted", progress_seq=OWN),)
        lease = handoff.lease(state) if handoff.in_step else None
        handoff.result_seq, handoff.in_step = OWN, False
        return (leases.ended(lease, "released"), handoff) if lease else (handoff,)


@operation()
class Answer(Move):
    reason: str = arg(values.reason, "why, for the record")

    def decide(self, state: State, now_us: int) -> Effects:
        handoff = self._moved(state, now_us, reason_seq=OWN)
        lease = handoff.lease(state) if handoff.in_step else None
        handoff.in_step = False
        return (leases.revoked(lease), handoff) if lease else (handoff,)


@operation("defer", 22, "id agent key reason")
class Defer(Answer):
    """Put a request off. It can still be adopted."""


@operation("decline", 23, "id agent key reason")
class Decline(Answer):
    """Turn a request down. An offered lease stays with the sender."""


@operation("cancel", 26, "id agent key reason")
class Cancel(Answer):
    """Withdraw a request. A lease that the receiver adopted with it is revoked."""


@operation("consume", 25, "id agent key")
class Consume(Move):
    """Take the result. Only one key ever does."""

    applies_once = True

    def decide(self, state: State, now_us: int) -> Effects:
        return (self._moved(state, now_us),)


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
