"""What callers see: leases, handoffs and replies. No view holds a key or its digest."""

from datetime import datetime
from typing import Any, NamedTuple, cast

from . import commands as c
from . import handoffs, lease_refusals, routes
from .state import Binding, Event, HandoffRow, LeaseRow, Now, State, made
from .values import loaded, moment

_ON_A_LEASE = (c.Renew, c.Acquire, c.Release, c.Transfer, c.Claim, c.Override)


class Lease(NamedTuple):
    task: str
    owner: str
    generation: int
    fence: int
    version: int
    status: str  # active, expired, released, revoked or done
    expires_at_us: int
    scopes: tuple[str, ...]

    @property
    def expires_at(self) -> datetime:
        return moment(self.expires_at_us)


class Result(NamedTuple):
    """A report: the final one, or the latest on progress."""

    seq: int
    at: datetime
    text: str
    data: Any
    artifacts: tuple[c.Pin, ...]
    revision: str | None
    failed: bool


class Handoff(NamedTuple):
    id: str
    seq: int
    state: str
    sender: str
    receiver: str
    requested_at: datetime
    brief: str
    data: Any
    inputs: tuple[c.Pin, ...]
    revision: str | None
    task: str | None
    generation: int | None
    offer_ended: bool  # the offered lease is gone, so this can no longer be adopted
    deadline: datetime | None
    parent: str | None
    thread: str | None
    delivery: str  # not_attempted, attempted, delivered or failed
    reason: str | None
    progress: Result | None
    result: Result | None


class Agent(NamedTuple):
    name: str
    bindings: tuple[Binding, ...]


class Receipt(NamedTuple):
    """What was committed. It is history, never a right."""

    seq: int
    at_us: int
    lease: Lease | None
    handoff: Handoff | None

    @property
    def at(self) -> datetime:
        return moment(self.at_us)


class Reply(NamedTuple):
    outcome: str  # applied, replayed or no_change
    receipt: Receipt
    lease: Lease  # now; None only when releasing version 0 of a task that has no lease
    held: bool
    lapsed: bool = False  # for a release: the lease had expired by then


class HandoffReply(NamedTuple):
    outcome: str
    receipt: Receipt
    handoff: Handoff
    lease: Lease | None
    held: bool


class AgentReply(NamedTuple):
    outcome: str
    receipt: Receipt
    agent: Agent


def _wall_us(book_us: int, set_under_skew_us: int, now_us: int, skew_us: int) -> int:
    """A book time on the wall clock: as it was set, unless the clock stepped back before it."""
    as_set = book_us - set_under_skew_us
    return as_set if book_us <= now_us and as_set <= now_us - skew_us else book_us - skew_us


def lease(state: State, row: LeaseRow, now: Now) -> Lease:
    task, owner, _, generation, fence, version, status, expires_us, skew_us, _, scoped, _ = row
    if expires_us <= now[0] and status == "active":
        status = "expired"
    wall_us = expires_us - skew_us if skew_us == now[1] else _wall_us(expires_us, skew_us, *now)
    scopes = state.scopes(row) if scoped else ()
    return made(Lease, (task, owner, generation, fence, version, status, wall_us, scopes))


def _result(state: State, seq: int) -> Result | None:
    if not seq:
        return None
    event = state.event(seq)
    sent = cast(c.Report, event.command)
    at = moment(event.now_us - event.skew_us)
    return Result(
        seq, at, sent.text, loaded(sent.data), sent.pins or (), sent.revision, sent.failed
    )


def _as_stored(state: State, row: HandoffRow, now: Now) -> Handoff:
    event = state.event(row.seq)
    sent = cast(c.Request, event.command)
    deadline = reason = None
    delivery = "not_attempted"
    if row.deadline_us is not None:
        deadline = moment(_wall_us(row.deadline_us, event.skew_us, *now))
    if row.reason_seq:
        reason = cast(c.Answer, state.event(row.reason_seq).command).reason
    if row.delivery_seq:
        delivery = cast(c.Deliver, state.event(row.delivery_seq).command).delivery
    return Handoff(
        row.id, row.seq, row.state, row.sender, row.receiver, moment(event.now_us - event.skew_us),
        sent.brief, loaded(sent.data), sent.pins or (), sent.revision, row.task, row.generation,
        False, deadline, sent.parent, sent.thread, delivery, reason,
        _result(state, row.progress_seq), _result(state, row.result_seq),
    )  # fmt: skip


def handoff(state: State, row: HandoffRow, now: Now, stored: Handoff | None = None) -> Handoff:
    view = stored or _as_stored(state, row, now)
    if (found := handoffs.state_at(state, row, now.book_us)) != row.state:
        return view._replace(state=found)
    if handoffs.offer_ended(state, row, now.book_us):
        return view._replace(offer_ended=True)
    return view


def _receipt(state: State, event: Event, about_handoff: bool = False) -> Receipt:
    then = Now(event.now_us, event.skew_us)
    return Receipt(
        event.seq,
        event.now_us - event.skew_us,
        event.lease and lease(state, event.lease, then),
        _as_stored(state, event.handoffs[0], then) if about_handoff else None,
    )


def _holds(row: LeaseRow | None, owner: str, key: str, now: Now) -> bool:
    return row is not None and row.key == key and row.owner == owner and row.live(now.book_us)


def _lapsed(state: State, release: Event) -> bool:
    row = release.lease
    return bool(row and row.expires_us <= release.now_us and not state.given_up(row.task, row.key))


def _caller_holds(row: LeaseRow | None, intent: c.Request | c.Move, now: Now) -> bool:
    if isinstance(intent, c.Request):
        return bool(intent.lease and _holds(row, intent.sender, intent.lease[1], now))
    return _holds(row, intent.agent, intent.key, now)


def reply(
    state: State, event: Event, replayed: bool, now: Now
) -> Reply | HandoffReply | AgentReply | Receipt:
    """The answer to the caller whose intent `event` holds. Raises if an acquire came too late."""
    intent = event.command
    outcome = "replayed" if replayed else "applied" if event.changed else "no_change"
    if isinstance(intent, _ON_A_LEASE):
        committed = event.lease
        row = state.rows["L" + (committed or cast("c.Release", intent)).task]
        view = row and lease(state, row, now)
        if row is committed and not replayed:
            receipt = made(Receipt, (event.seq, event.now_us - event.skew_us, view, None))
        else:
            receipt = _receipt(state, event)
        held = not isinstance(intent, c.Override) and _holds(row, intent.owner, intent.key, now)
        if replayed and not held and isinstance(intent, (c.Acquire, c.Claim)):
            raise lease_refusals.key_reuse(row.task, receipt)
        lapsed = type(intent) is c.Release and _lapsed(state, event)
        return made(Reply, (outcome, receipt, view, held, lapsed))
    if isinstance(intent, (c.Request, c.Move)):
        receipt = _receipt(state, event, about_handoff=True)
        current = state.handoff(event.handoffs[0].seq)
        unchanged = current is event.handoffs[0] and not replayed
        row = handoffs.lease_of(state, current)
        return HandoffReply(
            outcome,
            receipt,
            handoff(state, current, now, receipt.handoff if unchanged else None),
            row and lease(state, row, now),
            _caller_holds(row, intent, now),
        )
    if isinstance(intent, (c.Register, c.BindingChange)):
        agent = Agent(intent.agent, routes.known(state, intent.agent))
        return AgentReply(outcome, _receipt(state, event), agent)
    return _receipt(state, event)
