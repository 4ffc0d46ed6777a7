"""From rows and events to what callers see."""

from typing import Any

from attrs import evolve

from .making import maker
from .operations import lease_refusals
from .operations.agents import OnAgent
from .operations.handoffs import Move, Request, delivery_of
from .operations.leases import Acquire, Claim, OnTask, Override, Release
from .state import handoffs
from .state.agents import known
from .state.events import Event
from .state.handoffs import HandoffRow
from .state.leases import LEASES, LeaseRow, given_up
from .state.tables import Now, State
from .values import loaded, moment
from .views import Agent, AgentReply, Handoff, HandoffReply, Lease, Outcome, Receipt, Reply, Result

_Lease, _Handoff, _Result = maker(Lease), maker(Handoff), maker(Result)
_Receipt, _Reply, _HandoffReply = maker(Receipt), maker(Reply), maker(HandoffReply)


def _wall_us(book_us: int, set_under_skew_us: int, now_us: int, skew_us: int) -> int:
    """A book time on the wall clock: as it was set, unless the clock stepped back before it."""
    as_set = book_us - set_under_skew_us
    return as_set if book_us <= now_us and as_set <= now_us - skew_us else book_us - skew_us


def lease(state: State, row: LeaseRow, now: Now) -> Lease:
    now_us, skew_us = now
    expires_us, status = row.expires_us, row.status
    if expires_us <= now_us and status == "active":
        status = "expired"
    at_us = (
        expires_us - skew_us if row.skew_us == skew_us else _wall_us(expires_us, row.skew_us, *now)
    )
    scopes = row.scopes(state) if row.scopes_seq else ()
    return _Lease(
        row.task, row.owner, row.generation, row.fence, row.version, status, scopes, moment(at_us)
    )


def _result(state: State, seq: int) -> Result | None:
    if not seq:
        return None
    event = state.event(seq)
    sent, at = event.intent, moment(event.now_us - event.skew_us)
    return _Result(
        seq, at, sent.text, loaded(sent.data), sent.pins or (), sent.revision, sent.failed
    )


def _as_stored(state: State, row: HandoffRow, now: Now) -> Handoff:
    event = state.event(row.seq)
    sent: Request = event.intent
    deadline = None if row.deadline_us is None else _wall_us(row.deadline_us, event.skew_us, *now)
    reason = state.event(row.reason_seq).intent.reason if row.reason_seq else None
    return _Handoff(
        row.id, row.seq, row.state, row.sender, row.receiver, moment(event.now_us - event.skew_us),
        sent.brief, loaded(sent.data), sent.pins or (), sent.revision, row.task, row.generation,
        False, None if deadline is None else moment(deadline), sent.parent, sent.thread,
        delivery_of(state, row), reason,
        _result(state, row.progress_seq), _result(state, row.result_seq),
    )  # fmt: skip


def handoff(state: State, row: HandoffRow, now: Now, stored: Handoff | None = None) -> Handoff:
    view = stored or _as_stored(state, row, now)
    if (found := row.state_at(state, now.book_us)) != row.state:
        return evolve(view, state=found)
    return evolve(view, offer_ended=True) if row.offer_ended(state, now.book_us) else view


def _receipt(state: State, event: Event, about: HandoffRow | None = None) -> Receipt:
    then, row = Now(event.now_us, event.skew_us), event.lease
    return _Receipt(
        event.seq,
        moment(event.now_us - event.skew_us),
        lease(state, row, then) if row else None,
        _as_stored(state, about, then) if about else None,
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


def _handoff_reply(state: State, event: Event, outcome: Outcome, now: Now) -> HandoffReply:
    intent, committed = event.intent, event.handoffs[0]
    receipt, current = _receipt(state, event, committed), handoffs.at(state, committed.seq)
    same = current is committed and outcome != "replayed"
    view = handoff(state, current, now, receipt.handoff if same else None)
    if (row := current.lease(state)) is None:
        return _HandoffReply(outcome, receipt, view, None, False)
    owner, key = (
        (intent.sender, intent.lease[1]) if intent.kind == "request" else (intent.agent, intent.key)
    )
    return _HandoffReply(
        outcome, receipt, view, lease(state, row, now), row.held_by(owner, key, now[0])
    )


def reply(state: State, event: Event, replayed: bool, now: Now) -> Any:
    """The answer to the caller whose intent `event` holds. Raises if an acquire came too late."""
    intent = event.intent
    outcome: Outcome = "replayed" if replayed else "applied" if event.changed else "no_change"
    if isinstance(intent, (OnTask, Claim)):
        return _lease_reply(state, event, outcome, now)
    if isinstance(intent, (Request, Move)):
        return _handoff_reply(state, event, outcome, now)
    if isinstance(intent, OnAgent):
        agent = Agent(intent.agent, known(state, intent.agent))
        return AgentReply(outcome, _receipt(state, event), agent)
    return _receipt(state, event)
