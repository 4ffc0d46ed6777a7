"""One held lease: when it counts as lost, and how it ends."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import handoff_calls
from .core import Core, log
from .engine import Job
from .journal import StoreError
from .lifecycle import Refused, State, checks, commands, handoffs, lease_refusals, limits, values
from .lifecycle.commands import Command
from .lifecycle.state import LeaseRow, Now
from .lifecycle.values import Duration
from .lifecycle.views import Handoff, Lease, Reply
from .plans import Plan, ask, offload

# A holder gives up this far into its ttl, which leaves it the rest in which to stop.
TRUSTED_SHARE = 0.9
_RESUMED = "another hold has resumed its key"


class LeaseLost(Exception):
    """The lease is no longer held, so the work under it must stop."""

    code = "lease_lost"

    def __init__(self, task: str, generation: int, reason: str) -> None:
        super().__init__(task, generation, reason)
        self.task, self.generation, self.reason = task, generation, reason

    def __str__(self) -> str:
        return f"generation {self.generation} of {self.task!r} is no longer held: {self.reason}"


def whereabouts(error: BaseException | None = None) -> str:
    note = f"host {socket.gethostname()}, pid {os.getpid()}"
    if error:
        note += f", {type(error).__name__}: {error}"
    return note.encode(errors="backslashreplace").decode()[: limits.NOTE_CHARS]


class Hold:
    def __init__(self, core: Core, key: str, lease: Lease, ttl_us: int, sent_at: float) -> None:
        self.core, self.key, self.lease = core, key, lease
        self.task, self.key_digest = lease.task, values.key("key", key)
        self.keeper, self.ttl = core.keeper, ttl_us / 1e6
        self.lost = threading.Event()
        self.on_loss: list[Callable[[], object]] = []
        self.lock = threading.Lock()  # held around every intent, so that none races a renewal
        self.sent_at: float | None = None  # of a renewal whose outcome is not known yet
        self.active = True
        self._pid = os.getpid()
        self._left = False
        self._reason = "its holder ended it or passed it on"
        self._extend(sent_at)

    def _extend(self, sent_at: float) -> None:
        self.due = sent_at + self.ttl / 3
        self.deadline = sent_at + self.ttl * TRUSTED_SHARE

    def error(self) -> LeaseLost:
        return LeaseLost(self.task, self.lease.generation, self._reason)

    def end(self) -> None:
        self.active = False
        self.keeper.remove(self)

    def lose(self, reason: str) -> None:
        if self.active:
            self._reason, self.active = reason, False
            self.lost.set()
            self.keeper.remove(self)
            self.core.engine.counts["holds_lost"] += 1
            for callback in self.on_loss:
                callback()
            log.warning("%s", self.error())

    def in_time(self, now: float) -> bool:
        if now >= self.deadline:
            self.lose("it could not be renewed in time")
        return self.active

    def renewal(self, now: float) -> commands.Renew:
        if self.sent_at is None:
            self.sent_at = now
        lease = self.lease
        return commands.Renew(self.task, lease.owner, self.key_digest, lease.version, None, None)

    def renewed(self, now: float, reply: Reply | Refused, given_up: bool, first_try: bool) -> None:
        if given_up:
            self.end()
        elif isinstance(reply, Refused):
            self.lose(_RESUMED if reply.code == "intent_mismatch" else reply.message)
        elif not reply.held:
            self.lose(f"it is {reply.lease.status}, at generation {reply.lease.generation}")
        elif (
            first_try and reply.outcome == "replayed"
        ) or reply.lease.version > self.lease.version + 1:
            self.lose(_RESUMED)
        else:
            self.lease = reply.lease
            if self.sent_at is not None and self.in_time(now):
                self._extend(self.sent_at)
        self.sent_at = None

    def expect_held(self) -> None:
        if os.getpid() != self._pid:
            raise LeaseLost(self.task, self.lease.generation, "it stays with the parent process")
        if not self.in_time(self.keeper.now()):
            raise self.error()

    def _send(self, intent: Callable[[int], Command]) -> tuple[Reply | Refused, bool]:
        """Send an intent that ends the lease. Also tells whether its holder has now given it up."""
        job = Job(
            [intent(self.lease.version)],
            lambda state, now: state.given_up(self.task, self.key_digest),
        )
        self.core.engine.call(job)
        return job.replies[0], job.answer

    def releasing(self, done: bool, note: str | None) -> Callable[[int], Command]:
        return lambda version: checks.release(
            self.task, self.lease.owner, self.key, version, done, note
        )

    def give_up(self, intent: Callable[[int], Command]) -> Reply:
        self.expect_held()
        with self.lock:
            if self.sent_at is not None:  # the version is not known until that renewal is settled
                self.keeper.renew([self])
            self.expect_held()
            reply, given_up = self._send(intent)
            if not isinstance(reply, Refused) and reply.outcome != "no_change":
                self.end()
                self.lease = reply.receipt.lease or self.lease
                if given_up or self.lease.status == "done":
                    self._left = True  # in time, whatever was signalled while it was committed
                    return reply
                self.active = True
                self.lose("it had lapsed or been revoked")
            elif given_up:
                self.end()
            elif isinstance(reply, Refused) and reply.code == "idempotency_key_reuse":
                raise reply
            else:
                self.lose(reply.message if isinstance(reply, Refused) else "it was released late")
            raise self.error()

    def leave(self, error: BaseException | None) -> None:
        """Release, if that is still to do. Raises `LeaseLost` if the lease was lost."""
        if self._left or os.getpid() != self._pid:
            return
        self._left = True
        release = self.releasing(False, whereabouts(error))
        was_lost = not self.in_time(self.keeper.now()) and self.lost.is_set()
        try:
            if was_lost:
                # If nobody has taken over, this frees the task sooner. The version guards the rest.
                with self.lock:
                    self._send(release)
            elif self.active:
                with suppress(LeaseLost):
                    self.give_up(release)
        except StoreError as trouble:
            self.end()
            log.warning("could not release %r, which will lapse: %s", self.task, trouble)
            if error is None and not self.lost.is_set():
                raise
        interrupted = error is not None and not isinstance(error, Exception)
        if self.lost.is_set() and not interrupted and not isinstance(error, LeaseLost):
            raise self.error() from error


def check(hold: Hold) -> Plan[None]:
    """Read the book, and raise `LeaseLost` unless this lease is still held."""

    def standing(state: State, now: Now) -> tuple[LeaseRow | None, bool, int]:
        return state.lease(hold.task), state.given_up(hold.task, hold.key_digest), now.book_us

    hold.expect_held()
    row, given_up, now_us = yield from ask(standing, grants=True)
    in_flight = hold.sent_at is not None
    if given_up:
        hold.end()
    elif row is None or row.generation != hold.lease.generation or not row.live(now_us):
        stale = lease_refusals.stale_generation(hold.task, hold.lease.generation, row, now_us)
        hold.lose(stale.message)
    elif row.version > hold.lease.version + in_flight:
        hold.lose(_RESUMED)
    hold.expect_held()


def finish(hold: Hold, *, note: str | None = None) -> Plan[Reply]:
    """Release the lease and mark the task done."""
    return offload(lambda: hold.give_up(hold.releasing(True, note or whereabouts())))


def release(hold: Hold, *, note: str | None = None) -> Plan[Reply]:
    """Release the lease before the block ends."""
    return offload(lambda: hold.give_up(hold.releasing(False, note or whereabouts())))


def transfer(
    hold: Hold, *, new_owner: str, new_key: str, ttl: Duration | None = None
) -> Plan[Reply]:
    """Pass the lease to another execution."""
    holder = (hold.task, hold.lease.owner, hold.key)
    return offload(
        lambda: hold.give_up(lambda v: checks.transfer(*holder, new_owner, new_key, v, ttl))
    )


def offer(
    hold: Hold,
    /,
    *,
    receiver: str,
    key: str,
    brief: str,
    timeout: Duration | None = None,
    **more: Any,
) -> Plan[Handoff]:
    """Request a handoff with this lease, and wait until it is adopted or can no longer be.

    Takes the other arguments of `request` too.
    """
    hold.expect_held()
    sender, lease = hold.lease.owner, (hold.task, hold.key)
    sent = yield from handoff_calls.request(
        hold.core, sender=sender, receiver=receiver, key=key, brief=brief, lease=lease, **more
    )
    handoff = yield from handoff_calls.until_past(sent.handoff.id, handoffs.WAITING, timeout)
    with suppress(LeaseLost):
        yield from check(hold)
    if hold.lost.is_set():
        raise hold.error()
    return handoff
