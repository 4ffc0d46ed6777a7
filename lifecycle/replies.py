"""From rows and events to what callers see."""

from datetime import datetime
from typing import Any, cast

from attrs import evolve

from .making import maker
from .operations import lease_refusals
from .operations.agents import OnAgent
from .operations.attempts import Receive, Report
from .operations.handoffs import Move, Request, delivery_of
from .operations.leases import Acquire, Claim, OnTask, Override, Release
from .refusals import Refused
from .state import handoffs
from .state.agents import known
from .state.events import Event
from .state.handoffs import HandoffRow
from .state.leases import LEASES, LeaseRow, given_up
from .state.paths import NO_PATHS
from .state.places import PlaceRow
from .state.tables import Now, State
from .values import loaded, moment
from .views import (
    Agent,
    AgentReply,
    Attempt,
    Handoff,
    HandoffReply,
    Lease,
    Outcome,
    Receipt,
    Reply,
    Result,
    Waiter,
)

_Lease, _Handoff, _Result = maker(Lease), maker(Handoff), maker(Result)
_Attempt = maker(Attempt)
_Receipt, _Reply, _HandoffReply = maker(Receipt), maker(Reply), maker(HandoffReply)


def _wall_us(book_us: int, set_under_skew_us: int, now_us: int, skew_us: int) -> int:
    """A book time on the wall clock: as it was set, unless the clock stepped back before it."""
    as_set = book_us - set_under_skew_us
    return as_set if book_us <= now_us and as_set <= now_us - skew_us else book_us - skew_us


def lease(state: State, row: LeaseRow, now: Now) -> Lease:
    now_us, skew_us = now
    expires_us, status = row.expires_us, row.status
    if (expires_us <= now_us and status == "active") or row.again_us:
        status = row.status_at(now_us)
    at_us = (
        expires_us - skew_us if row.skew_us == skew_us else _wall_us(expires_us, row.skew_us, *now)
    )
    scopes, reads = row.paths(state) if row.scopes_seq else NO_PATHS
    return _Lease(
        row.task, row.owner, row.generation, row.fence, row.version, status, scopes, moment(at_us),
        reads, moment(row.again_us - skew_us) if row.again_us > now_us else None,
    )  # fmt: skip


def waiter(row: PlaceRow, now: Now) -> Waiter:
    return Waiter(row.seq, row.owner, row.tasks, *row.paths, moment(row.since_us - now.skew_us))


def _said(intent: Any) -> str | None:
    return getattr(intent, "reason", None) or getattr(intent, "note", None)


def _result(state: State, seq: int) -> Result | None:
    if not seq:
        return None
    event = state.event(seq)
    sent, at = event.intent, moment(event.now_us - event.skew_us)
    if type(sent) is not Report:  # the last attempt ended without one
        return _Result(seq, at, _said(sent) or "", None, (), None, True)
    return _Result(
        seq, at, sent.text, loaded(sent.data), sent.pins or (), sent.revision, sent.failed
    )


def _attempt(state: State, skew_us: int, past: tuple[Any, ...]) -> Attempt:
    number, started_us, ended_us, ending, seq = past
    detail = None
    if seq and (ending != "succeeded" or skew_us):  # its times go by the clock that saw it end
        event = state.event(seq)
        detail, skew_us = None if ending == "succeeded" else _said(event.intent), event.skew_us
    ended_at = moment(ended_us - skew_us) if ending else None
    return _Attempt(number, moment(started_us - skew_us), ended_at, ending, detail)


def _time_of(state: State, seq: int) -> datetime:
    """A snapshot has that of a handoff's request and result, where it lacks the events."""
    try:
        event = state.event(seq)
    except Refused as gone:
        return cast(datetime, gone.at)
    return moment(event.now_us - event.skew_us)


def _archived(state: State, row: HandoffRow, skew_us: int) -> Handoff:
    """The outcome of one that was consumed or cancelled."""
    requested_at, result = _time_of(state, row.seq), None
    if seq := row.result_seq:
        result = Result(seq, _time_of(state, seq), "", None, (), None, row.failed)
    last = row.attempt, row.started_us, row.ended_us, row.ending
    pasts = (*row.earlier, last) if row.attempt else ()
    return Handoff(
        id=row.id, seq=row.seq, state=row.state, sender=row.sender, receiver=row.receiver,
        requested_at=requested_at, brief="", data=None, inputs=(), revision=None, task=row.task,
        generation=row.generation, offer_ended=False,
        deadline=None if row.deadline_us is None else moment(row.deadline_us - skew_us),
        parent=None, thread=None, delivery="attempted" if row.delivery_seq else "not_attempted",
        reason=None, progress=None, result=result, priority=row.priority, ready_at=None, after=(),
        attempts=tuple(_attempt(state, skew_us, (*past[:4], 0)) for past in pasts),
        attempts_left=0, archived=True,
    )  # fmt: skip


def _as_stored(state: State, row: HandoffRow, now: Now, at_hand: Event | None = None) -> Handoff:
    try:
        return _whole(state, row, now, at_hand)
    except Refused:  # any of its events may be the first that is found to have gone
        return _archived(state, row, now.skew_us)


def _whole(state: State, row: HandoffRow, now: Now, at_hand: Event | None) -> Handoff:
    event = at_hand if at_hand and at_hand.seq == row.seq else state.event(row.seq)
    skew_us = now.skew_us
    sent: Request = event.intent
    deadline = None if row.deadline_us is None else _wall_us(row.deadline_us, event.skew_us, *now)
    reason = state.event(row.reason_seq).intent.reason if row.reason_seq else None
    attempts: tuple[Attempt, ...] = ()
    if row.attempt:
        last = row.attempt, row.started_us, row.ended_us, row.ending, row.ending_seq
        attempts = tuple([_attempt(state, skew_us, past) for past in (*row.earlier, last)])
    return _Handoff(
        row.id, row.seq, row.state, row.sender, row.receiver, moment(event.now_us - event.skew_us),
        sent.brief, loaded(sent.data), sent.pins or (), sent.revision, row.task, row.generation,
        False, None if deadline is None else moment(deadline), sent.parent, sent.thread,
        delivery_of(state, row), reason,
        _result(state, row.progress_seq), _result(state, row.result_seq),
        row.priority, moment(row.ready_us - skew_us) if row.ready_us else None, sent.after,
        attempts, row.retries + (row.state != "adopted") if row.state in handoffs.OPEN else 0,
        False,
    )  # fmt: skip


def handoff(
    state: State,
    row: HandoffRow,
    now: Now,
    stored: Handoff | None = None,
    known: handoffs.Blocked | None = None,
) -> Handoff:
    settled = row.settled(state, now.book_us)
    view = stored if stored and settled is row else _as_stored(state, settled, now)
    if not (row.task or row.after):
        return view
    found, ended = settled.state_at(state, now.book_us, known), row.offer_ended(state, now.book_us)
    return evolve(view, state=found, offer_ended=ended) if ended or found != view.state else view


def _receipt(state: State, event: Event, about: HandoffRow | None = None) -> Receipt:
    then, row = Now(event.now_us, event.skew_us), event.lease
    return _Receipt(
        event.seq,
        moment(event.now_us - event.skew_us),
        lease(state, row, then) if row else None,
        _as_stored(state, about, then, event) if about else None,
    )


def _lease_reply(state: State, event: Event, outcome: Outcome, now: Now) -> Reply:
    intent, committed = event.intent, event.lease
    row: Any = state[LEASES][(committed or intent).task]
    view = row and lease(state, row, now)
    held = lapsed = False
    if row is committed and outcome != "replayed":
        receipt = _Receipt(event.seq, moment(event.now_us - event.skew_us), view, None)
    else:
        receipt = _receipt(state, event)
    if row and view.status == "active" and not isinstance(intent, Override):
        held = row.key == intent.key and row.owner == intent.owner
    if not held and outcome == "replayed" and isinstance(intent, (Acquire, Claim)):
        raise lease_refusals.key_reuse(row.task, receipt)
    if type(intent) is Release and committed and committed.expires_us <= event.now_us:
        lapsed = not given_up(state, committed.task, committed.key)
    return _Reply(outcome, receipt, view, held, lapsed)


def _handoff_reply(
    state: State, event: Event, outcome: Outcome, now: Now, blocked: handoffs.Blocked | None
) -> HandoffReply:
    intent, committed = event.intent, event.handoffs[0]
    receipt, current = _receipt(state, event, committed), handoffs.at(state, committed.seq)
    same = current is committed and outcome != "replayed"
    view = handoff(state, current, now, receipt.handoff if same else None, blocked)
    if type(intent) is not Request:
        row, owner, key = current.lease(state), intent.agent, intent.key
    elif intent.lease:
        row, owner, key = state[LEASES][intent.lease[0]], intent.sender, intent.lease[1]
    else:
        row = None
    if row is None:
        return _HandoffReply(outcome, receipt, view, None, False)
    leased = receipt.lease if same and row is event.lease else lease(state, row, now)
    return _HandoffReply(outcome, receipt, view, leased, row.held_by(owner, key, now[0]))


def reply(
    state: State, event: Event, replayed: bool, now: Now, blocked: handoffs.Blocked | None = None
) -> Any:
    """The answer to the caller whose intent `event` holds. Raises if an acquire came too late."""
    intent = event.intent
    outcome: Outcome = "replayed" if replayed else "applied" if event.changed else "no_change"
    if isinstance(intent, (OnTask, Claim)):
        return _lease_reply(state, event, outcome, now)
    if isinstance(intent, (Request, Move, Receive)):
        return _handoff_reply(state, event, outcome, now, blocked)
    if isinstance(intent, OnAgent):
        agent = Agent(intent.agent, known(state, intent.agent))
        return AgentReply(outcome, _receipt(state, event), agent)
    return _receipt(state, event)
