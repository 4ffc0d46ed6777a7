"""The handoff rules: one table of moves, and what each move does to the lease."""

from typing import cast

from . import lease_refusals, leases, routes
from .commands import Adopt, Answer, Cancel, Consume, Deliver, Move, Report, Request
from .refusals import Refused, Unobserved, invalid
from .state import Decision, Event, HandoffRow, LeaseRow, State, made

WAITING = ("requested", "deferred")
OPEN = (*WAITING, "adopted")
STATES = (*OPEN, "reported", "consumed", "declined", "cancelled", "expired", "abandoned")

# move: (who makes it, from which states, to which). Time makes the other two: an open handoff is
# `expired` from its deadline, and an adopted one `abandoned` once its lease lapses or is revoked.
MOVES = {
    "adopt": ("receiver", WAITING, "adopted"),
    "defer": ("receiver", WAITING, "deferred"),
    "decline": ("receiver", WAITING, "declined"),
    "report": ("receiver", ("adopted",), "reported"),
    "consume": ("sender", ("reported",), "consumed"),
    "cancel": ("sender", (*OPEN, "expired"), "cancelled"),
}


def find(state: State, id: str) -> HandoffRow:
    if (seq := state.rows["I" + id]) is None:
        raise Refused("unknown_handoff", f"this book has no handoff {id}", id=id)
    return state.handoff(seq)


def request_of(state: State, handoff: HandoffRow) -> Request:
    return cast(Request, state.event(handoff.seq).command)


def lease_of(state: State, handoff: HandoffRow) -> LeaseRow | None:
    return state.lease(handoff.task) if handoff.task else None


def state_at(state: State, handoff: HandoffRow, now_us: int) -> str:
    if handoff.state not in OPEN:
        return handoff.state
    deadline_us = now_us + 1 if handoff.deadline_us is None else handoff.deadline_us
    lease = lease_of(state, handoff) if handoff.in_step else None
    if lease and lease.expires_us <= now_us and lease.expires_us < deadline_us:
        return "abandoned"
    return "expired" if deadline_us <= now_us else handoff.state


def offered(state: State, handoff: HandoffRow, now_us: int) -> LeaseRow | None:
    """The lease that goes with the work, while the generation that was offered is live."""
    lease = lease_of(state, handoff)
    return (
        lease if lease and lease.generation == handoff.generation and lease.live(now_us) else None
    )


def offer_ended(state: State, handoff: HandoffRow, now_us: int) -> bool:
    return bool(handoff.task) and handoff.state in WAITING and not offered(state, handoff, now_us)


def delivered(state: State, handoff: HandoffRow) -> Event | None:
    event = state.event(handoff.delivery_seq) if handoff.delivery_seq else None
    return event if event and cast(Deliver, event.command).delivery == "delivered" else None


def request(state: State, intent: Request, now_us: int) -> Decision:
    routes.known(state, intent.sender)
    bindings = routes.known(state, intent.receiver)
    if intent.parent:
        _expect_party(find(state, intent.parent), "receiver", intent.sender)
    task = generation = None
    if intent.lease:
        task, key = intent.lease
        generation = leases.held(state.lease(task), task, intent.sender, key, now_us).generation
    deadline_us = None
    if intent.deadline_after_us is not None:
        deadline_us = now_us + intent.deadline_after_us
    elif intent.deadline_at_us is not None:
        deadline_us = intent.deadline_at_us + state.skew_us
        if deadline_us <= now_us:
            raise invalid("deadline", "has already passed")
    # A peer with no present binding is one that polls its inbox, and needs no route.
    routed = intent.thread or intent.host or any(b.status == "active" for b in bindings)
    if intent.pins is None and (routed or intent.inputs):
        raise Unobserved(tuple(routes.usable(bindings, intent.profile)))
    if routed:
        where = (intent.receiver, intent.host, intent.thread, intent.profile)
        routes.resolve(state, *where, intent.sightings).require()
    parties = (intent.id, intent.sender, intent.receiver)
    row = HandoffRow(state.seq + 1, *parties, "requested", deadline_us, task, generation)
    return True, None, (row,)


def adopt(state: State, intent: Adopt, now_us: int) -> Decision:
    handoff = _moved(state, intent, now_us)
    lease = offered(state, handoff, now_us)
    if handoff.task and not lease:
        raise lease_refusals.lease_not_active(handoff.task, lease_of(state, handoff), now_us)
    if pins := request_of(state, handoff).pins:
        if intent.readiness is None:
            raise Unobserved(pins)
        found = dict(zip((pin.path for pin in pins), intent.readiness, strict=True))
        if not intent.accept_changed and set(intent.readiness) != {"available"}:
            raise files_not_ready("inputs", found, "restore them, or adopt with accept_changed")
    if lease:
        lease = leases.passed_on(state, lease, intent.agent, intent.key, intent.ttl_us, now_us)
        lease = lease._replace(handoff_seq=handoff.seq)
        handoff = handoff._replace(generation=lease.generation, in_step=True)
    return True, lease, (handoff._replace(reason_seq=0, key=intent.key),)


def report(state: State, intent: Report, now_us: int) -> Decision:
    handoff = _moved(state, intent, now_us)
    if handoff.key not in (None, intent.key):
        raise Refused(
            "lease_cas_mismatch",
            f"handoff {handoff.id[:12]} was adopted with another key. An adoption is one "
            "execution: send every report, progress too, with the key that adopted it",
            id=handoff.id,
            mismatch=["key"],
        )
    if intent.pins is None and intent.artifacts:
        raise Unobserved
    if not intent.final:
        return True, None, (handoff._replace(state="adopted", progress_seq=state.seq + 1),)
    lease = lease_of(state, handoff) if handoff.in_step else None
    handoff = handoff._replace(result_seq=state.seq + 1, in_step=False)
    return True, lease and leases.ended(lease, "released"), (handoff,)


def answer(state: State, intent: Answer, now_us: int) -> Decision:
    """Defer, decline, cancel or consume."""
    handoff = _moved(state, intent, now_us)
    if isinstance(intent, Consume):
        return True, None, (handoff,)
    lease = lease_of(state, handoff) if handoff.in_step else None
    handoff = handoff._replace(reason_seq=state.seq + 1, in_step=False)
    if lease and isinstance(intent, Cancel):
        return True, leases.revoked(state, lease, now_us), (handoff,)
    return True, None, (handoff,)


def deliver(state: State, intent: Deliver, now_us: int) -> Decision:
    handoff = find(state, intent.id)
    if delivered(state, handoff):
        return False, None, (handoff,)
    if intent.delivery == "attempted":
        expect_state(state, handoff, "deliver", WAITING, now_us)
    return True, None, (handoff._replace(delivery_seq=state.seq + 1),)


def parted(state: State, lease: LeaseRow, now_us: int, given_up: bool) -> HandoffRow:
    """The handoff that `lease` came with, now that the receiver's generation ends."""
    handoff = state.handoff(lease.handoff_seq)
    found = state_at(state, handoff, now_us)
    if found == "adopted" and not given_up:
        found = "abandoned"
    return handoff._replace(state=found, in_step=False)


def files_not_ready(what: str, readiness: dict[str, str], way_out: str) -> Refused:
    wrong = [f"{path!r} is {found}" for path, found in readiness.items() if found != "available"]
    more = f", and {len(wrong) - 5} more" if len(wrong) > 5 else ""
    message = f"{', '.join(wrong[:5])}{more}; {way_out}"
    return Refused(f"{what}_not_ready", message, readiness=readiness)


def expect_state(
    state: State, handoff: HandoffRow, move: str, allowed: tuple[str, ...], now_us: int
) -> None:
    if (found := state_at(state, handoff, now_us)) not in allowed:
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


def _moved(state: State, intent: Move, now_us: int) -> HandoffRow:
    role, allowed, target = MOVES[intent.kind]
    routes.known(state, intent.agent)
    handoff = find(state, intent.id)
    _expect_party(handoff, role, intent.agent)
    expect_state(state, handoff, intent.kind, allowed, now_us)
    return made(HandoffRow, (*handoff[:4], target, *handoff[5:]))
