"""Waking the receiver's thread. Delivered, adopted and holding the lease are separate facts."""

from contextlib import ExitStack
from typing import Any, cast

from leasebook.lifecycle import Refused, State, handoffs, limits, values, views
from leasebook.lifecycle.commands import Deliver, Request
from leasebook.lifecycle.routes import Candidate
from leasebook.lifecycle.state import Now
from leasebook.lifecycle.views import HandoffReply

from .agent_calls import route
from .plans import Plan, ask, commit, drive, offload
from .session import Session, log, new_key


def _standing(state: State, now: Now, id: str) -> HandoffReply | Request:
    row = handoffs.find(state, id)
    if event := handoffs.delivered(state, row):
        return cast(HandoffReply, views.reply(state, event, True, now))
    handoffs.expect_state(state, row, "deliver", handoffs.WAITING, now.book_us)
    return handoffs.request_of(state, row)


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
    from leasebook.hosts import adapter

    def record(delivery: str, detail: str | None = None) -> HandoffReply:
        step = (sent.id, sent.sender, values.key("key", new_key()))
        reply: HandoffReply = drive(session, commit(Deliver(*step, *target[:2], delivery, detail)))
        return reply

    facts: dict[str, Any] = {"id": sent.id, "host": target.host, "thread": target.thread}
    if (host := adapter(session, target.host)) is None:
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
    return cast(HandoffReply, reply)._replace(outcome="applied")
