"""Waking the receiver's thread. Delivered, adopted and holding the lease are separate facts."""

from contextlib import ExitStack
from typing import Any, cast

from attrs import evolve

from leasebook.commit.threads import log
from leasebook.lifecycle import Now, Refused, State, limits, replies, values
from leasebook.lifecycle.operations.handoffs import Deliver, Request, delivery_of, expect_state
from leasebook.lifecycle.state import handoffs
from leasebook.lifecycle.views import Candidate, Delivery, HandoffReply

from .plans import Plan, ask, commit, drive, offload
from .reading import route
from .session import Session, new_key


def _standing(state: State, now: Now, id: str) -> HandoffReply | Request:
    row = handoffs.find(state, id)
    if delivery_of(state, row) == "delivered":
        return cast(HandoffReply, replies.reply(state, state.event(row.delivery_seq), True, now))
    expect_state(state, row, "deliver", handoffs.WAITING, now.book_us)
    return cast(Request, state.event(row.seq).intent)


def deliver(
    session: Session,
    id: str,
    *,
    thread: str | None = None,
    host: str | None = None,
    profile: str | None = None,
) -> Plan[HandoffReply]:
    """Tell the receiver's thread about a request. After one success, this sends nothing more."""
    id = values.handoff("id", id)
    sent = yield from ask(lambda state, now: _standing(state, now, id), grants=True)
    if not isinstance(sent, Request):
        return sent
    if thread is None:
        thread, host = sent.thread, sent.host if host is None else host
    profile = sent.profile if profile is None else profile
    found = yield from route(session, sent.receiver, thread=thread, host=host, profile=profile)
    target = found.require()
    return (yield from offload(lambda: _wake(session, sent, target)))


def _wake(session: Session, sent: Request, target: Candidate) -> HandoffReply:
    def record(delivery: Delivery, detail: str | None = None) -> HandoffReply:
        step = Deliver(
            sent.id, agent=sent.sender, key=new_key(), host=target.host, thread=target.thread,
            delivery=delivery, detail=detail,
        )  # fmt: skip
        return drive(session, commit(step))

    facts: dict[str, Any] = {"id": sent.id, "host": target.host, "thread": target.thread}
    if (host := session.observer.adapter(target.host)) is None:
        raise Refused("no_adapter", f"no adapter is installed for host {target.host!r}", **facts)
    if (attempt := record("attempted")).outcome != "applied":
        return attempt  # someone else has just delivered it
    # Nothing that a user wrote is in the message: the receiver reads the brief as data.
    message = (
        f"A peer has sent you leasebook handoff {sent.id}. Read it with the leasebook tools, then "
        "adopt, defer or decline it, and report the result of what you adopt."
    )
    turn = ExitStack()
    try:
        turn.enter_context(host.wake(target.thread, message))
    except Exception as error:
        detail = ascii(error)[: limits.NOTE_CHARS]
        record("failed", detail)
        problem = f"thread {target.thread!r} was not woken: {error}"
        raise Refused("delivery_failed", problem, **facts) from error
    try:
        record("delivered")
    finally:
        try:
            turn.close()
        except Exception:
            log.warning(
                "handoff %s was delivered, but its turn ended badly", sent.id, exc_info=True
            )
    reply = drive(session, ask(lambda state, now: _standing(state, now, sent.id)))
    return evolve(cast(HandoffReply, reply), outcome="applied")
