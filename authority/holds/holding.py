"""One held lease: when it counts as lost, and how it ends.

A hold has no lock, since a signal handler may end it while its own thread is doing so. An intent
that ends the lease gets its version under the store's turn, so it never races a renewal.
"""

import math
import os
import socket
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Literal

from attrs import evolve

from leasebook.calls import reading
from leasebook.calls.plans import Offload, Plan, each_job, persistently
from leasebook.calls.sending import send
from leasebook.calls.session import Session
from leasebook.commit.jobs import Job
from leasebook.commit.threads import Flag, log
from leasebook.errors import Error
from leasebook.journal.base import StoreError, is_outage
from leasebook.lifecycle import Now, Refused, State, limits, rules, values
from leasebook.lifecycle.operations import lease_refusals
from leasebook.lifecycle.operations.handoffs import Request
from leasebook.lifecycle.operations.intents import Intent
from leasebook.lifecycle.operations.leases import Extend, Release, Renew, Transfer
from leasebook.lifecycle.state.handoffs import WAITING
from leasebook.lifecycle.state.leases import LEASES, LeaseRow, given_up
from leasebook.lifecycle.values import Duration
from leasebook.lifecycle.views import Handoff, Lease, Reply
from leasebook.replay.fold import Seed

from .keeper import Keeper

# A holder gives up this far into its ttl, which leaves it the rest in which to stop.
TRUSTED_SHARE = 0.9
_RESUMED = "another hold has resumed its key"
_ENDED = "its holder ended it or passed it on"


class LeaseLost(Error):
    """The lease is no longer held, so the work under it must stop."""

    code: Literal["lease_lost"]

    def __init__(self, task: str, generation: int, reason: str) -> None:
        super().__init__(
            "lease_lost", f"generation {generation} of {task!r} is no longer held: {reason}"
        )
        self.args = self.task, self.generation, self.reason = task, generation, reason

    def __str__(self) -> str:
        return self.message


def whereabouts(cause: BaseException | str | None = None) -> str:
    note = f"host {socket.gethostname()}, pid {os.getpid()}"
    if cause is not None:
        note += f", {cause}" if isinstance(cause, str) else f", {type(cause).__name__}: {cause}"
    return note.encode(errors="backslashreplace").decode()[: limits.NOTE_CHARS]


class Anchor(weakref.ref[Any]):
    """Tells the keeper, without running any Python, that something which had a hold has gone."""

    hold: Hold | None = None  # if an exception came before it was set


class Hold:
    """It exists from before the lease is asked for, so that an interrupted grant can be undone."""

    # From the grant on, as of the last renewal:
    granted: Any  # the reply to `grant`
    lease: Lease
    seed: Seed

    def __init__(self, session: Session, ttl_us: int, key: str, time_limit: float) -> None:
        self.session, self.keeper, self.ttl = session, session.service(Keeper), ttl_us / 1e6
        self.task, self._time_limit = "", time_limit
        self.use_key(key)
        self.grant: Intent[Any] | None = None  # once it may be in the book
        self.successor: Hold | None = None  # one in this process that is resuming its key
        self.lost = Flag()
        self.on_change: Callable[[Hold], object] = lambda hold: None
        self.sent_at: float | None = None  # of a renewal whose outcome is not known yet
        self.due = self.deadline = self.enter_by = self.ends_at = math.inf
        self.pending_release = self.finished = False
        self._note = ""
        self._widest: Lease | None = None
        self._anchors: dict[str, Anchor] = {}
        # In each of these the first entry counts, which settles a race without a lock.
        self._endings: list[str] = []
        self._entries: list[bool] = []
        self._left = False

    def use_key(self, key: str) -> None:
        self.key, self.key_digest = key, values.key("key", key)

    @property
    def active(self) -> bool:
        return not self._endings

    @property
    def entered(self) -> bool:
        return self._entries[:1] == [True]

    def begin(self, job: Job, sent_at: float) -> None:
        self.trust(sent_at)
        self.seed, self.lease = job.seed, job.replies[0].lease
        self.note_paths(self.lease)
        self.task, self.ends_at = self.lease.task, sent_at + self._time_limit
        self.keeper.add(self)

    def trust(self, sent_at: float) -> None:
        self.due = sent_at + self.ttl / 3
        self.deadline = sent_at + self.ttl * TRUSTED_SHARE

    def note_paths(self, lease: Lease) -> None:
        """A hold only gains paths. A renewal from a seed knows none, and an older one fewer."""
        known = self._widest
        if len(lease.scopes + lease.reads) > (len(known.scopes + known.reads) if known else 0):
            self._widest = lease

    def view(self) -> Lease:
        lease, widest = self.lease, self._widest
        if not widest or widest is lease or lease.status != "active":
            return lease
        return evolve(lease, scopes=widest.scopes, reads=widest.reads)

    def anchor[T](self, role: str, subject: T) -> T:
        """Abandon this hold when `subject` goes, in place of whatever had that role."""
        anchor = Anchor(subject, self.keeper.dropped.append)
        anchor.hold = self
        self._anchors[role] = anchor
        return subject

    def enter(self) -> None:
        self._entries.append(True)
        self.enter_by = math.inf
        self.expect_entered(math.inf)
        self.on_change(self)
        self.expect_held()

    def expect_entered(self, now: float) -> None:
        if now >= self.enter_by:
            self._entries.append(False)
            if not self.entered:
                self.lose("no `with` block entered it in time")
                self.abandon("no block entered it")

    def error(self) -> LeaseLost:
        return LeaseLost(self.task, self.lease.generation, self._endings[0])

    def end(self) -> None:
        self.lose(_ENDED)

    def lose(self, reason: str) -> None:
        """Each step can be repeated, in case an exception came between them."""
        if reason == _RESUMED and self.successor and self.successor.active:
            reason = _ENDED
        self._endings.append(reason)
        self.keeper.remove(self)
        if self._endings[0] != _ENDED:
            known = self.lost.is_set()
            self.lost.set()
            if not known:
                self.session.engine.counts["holds_lost"] += 1
                log.warning("%s", self.error())
        self.on_change(self)

    def in_time(self, now: float) -> bool:
        if now >= self.deadline:
            self.lose("it could not be renewed in time")
        elif now >= self.ends_at:
            self.lose(f"its time limit of {self._time_limit:g} s has passed")
        return self.active

    def time_left(self) -> float:
        return self.deadline - self.keeper.now() if self.active else 0

    def expect_held(self) -> None:
        if os.getpid() != self.keeper.pid:
            raise LeaseLost(self.task, self.lease.generation, "it stays with the parent process")
        if not (self.active and self.in_time(self.keeper.now())):
            raise self.error()

    def _renewal_from(self, version: int) -> Renew:
        return Renew(self.task, owner=self.lease.owner, key=self.key, expected_version=version)

    def renewal(self, now: float) -> Renew:
        if self.sent_at is None:
            self.sent_at = now
        return self._renewal_from(self.lease.version)

    def renewed(self, reply: Reply | Refused, seed: Seed, ended: bool, first_try: bool) -> None:
        if ended:
            self.end()
        elif isinstance(reply, Refused):
            self.lose(_RESUMED if reply.code == "intent_mismatch" else reply.message)
        elif not reply.held:
            self.lose(f"it is {reply.lease.status}, at generation {reply.lease.generation}")
        elif (
            first_try and reply.outcome == "replayed"
        ) or reply.lease.version > self.lease.version + 1:
            self.lose(_RESUMED)
        elif self.active:
            self.note_paths(reply.lease)
            self.lease, self.seed = reply.lease, seed
            if self.sent_at is not None and self.in_time(self.keeper.now()):
                self.trust(self.sent_at)
        self.sent_at = None

    def version_in(self, state: State) -> int:
        """The version that this hold has brought the lease to, though it may not have heard yet."""
        row, version = state[LEASES][self.task], self.lease.version
        if not row or row.version == version:
            return version
        stored = rules.first_sent(state, renewal := self._renewal_from(version))
        return version + bool(stored and stored.intent == renewal)

    def persistently(self, job: Job) -> Plan[Any]:
        """Wait out an outage for as long as the lease can be trusted."""
        try:
            return (yield from persistently(job, self.time_left))
        except StoreError as trouble:
            if not is_outage(trouble):
                raise
            self.lose(f"the store could not be reached in time ({trouble})")
            raise self.error() from trouble

    def give_up(self, intent: Release | Transfer) -> Plan[Reply]:
        if intent.refusal:
            raise intent.refusal
        self.expect_held()
        job = Job(
            lambda state: [intent.but(expected_version=self.version_in(state))],
            lambda state, now: given_up(state, self.task, self.key_digest),
        )
        job.subject = self.task
        ended = yield from self.persistently(job)
        reply: Reply | Refused = job.replies[0]
        if not isinstance(reply, Refused) and reply.outcome != "no_change":
            self.finished = isinstance(intent, Release) and intent.done
            if ended or self.finished:
                self.end()
                self.lease = reply.receipt.lease or self.lease
                self._settled()  # in time, whatever was signalled while it was committed
                return reply
            self.lose("it had lapsed or been revoked")
        elif ended:
            self.end()
        elif isinstance(reply, Refused) and reply.code == "idempotency_key_reuse":
            raise reply
        else:
            self.lose(reply.message if isinstance(reply, Refused) else "it was released late")
        raise self.error()

    def release(
        self, note: str, done: bool = False, again_after: Duration | None = None
    ) -> Plan[Any]:
        ours: dict[str, Any] = {"owner": self.lease.owner, "key": self.key, "note": note}
        return self.give_up(Release(self.task, **ours, done=done, again_after=again_after))

    def _settled(self) -> None:
        self._left = True
        self._anchors.clear()

    def leave_to_lapse(self) -> None:
        """Stop renewing, and release nothing, not even when this process ends."""
        self.end()
        self._settled()

    def abandon(self, cause: BaseException | str | None) -> None:
        """Stop renewing, and have the keeper release the lease. It takes no time and can't fail."""
        if self._left or os.getpid() != self.keeper.pid:
            return
        passed_on = self._endings[:1] == [_ENDED] and self.successor
        self.end()
        if (self.task or self.grant) and not passed_on:
            self._note = self._note or whereabouts(cause)
            self.pending_release = True
            self.keeper.release_soon(self)
        self._settled()

    def last_release(self, state: State) -> list[Intent[Any]]:
        """What frees the task, unless the lease has ended or gone on to another hold."""
        grant = None if self.task or not self.grant else rules.first_sent(state, self.grant)
        row = state[LEASES][grant.lease.task if grant and grant.lease else self.task]
        if not (row and row.unreleased and row.key == self.key_digest):
            return []
        if self.task and row.version != self.version_in(state):
            return []
        return [self._freeing(state, row)]

    def _freeing(self, state: State, row: LeaseRow) -> Intent[Any]:
        release = Release(row.task, owner=row.owner, key=self.key, note=self._note)
        return release.but(expected_version=row.version)

    def released(self) -> Plan[None]:
        """After `abandon`: try once to have it released by the time that the caller goes on."""
        if self.pending_release and os.getpid() == self.keeper.pid:
            yield (job := Job(self.last_release))
            if not job.error:
                self.pending_release = False
            elif self.session.engine.closed:
                yield Offload(self.keeper.release_unwanted)

    def leave(self, error: BaseException | None) -> Plan[None]:
        """The end of a block: release, and raise `LeaseLost` if the lease was lost."""
        if os.getpid() != self.keeper.pid or (self._left and not self.pending_release):
            return
        interrupted = error is not None and not isinstance(error, Exception)
        try:
            if self.active and not interrupted:
                yield from self.release(whereabouts(error))
                return
        except LeaseLost:
            pass
        except StoreError:
            if error is None:
                raise
        self.abandon(error)
        yield from self.released()
        if self.lost.is_set() and not interrupted and not isinstance(error, LeaseLost):
            raise self.error() from error


def check(hold: Hold) -> Plan[None]:
    """Read the book, and raise `LeaseLost` unless this lease is still held."""

    def ending(state: State, now: Now) -> str | None:
        row, generation = state[LEASES][hold.task], hold.lease.generation
        if given_up(state, hold.task, hold.key_digest):
            return _ENDED
        if row is None or row.generation != generation or not row.live(now.book_us):
            return lease_refusals.stale_generation(hold.task, generation, row, now.book_us).message
        return _RESUMED if row.version > hold.version_in(state) else None

    hold.expect_held()
    if reason := (yield from hold.persistently(Job(question=ending))):
        hold.lose(reason)
    hold.expect_held()


def extend(hold: Hold, *, scopes: Iterable[str] = (), reads: Iterable[str] = ()) -> Plan[Reply]:
    """Add scopes or reads without letting go. It never waits, and a refusal changes nothing."""
    intent = Extend(hold.task, owner=hold.lease.owner, key=hold.key, scopes=scopes, reads=reads)
    hold.expect_held()
    try:
        reply: Reply = yield from each_job(send(hold.session, intent), hold.persistently)
    except Refused as refusal:
        if refusal.code in ("lease_not_active", "lease_cas_mismatch"):
            yield from check(hold)
        raise
    if not reply.held:
        yield from check(hold)
    hold.note_paths(reply.lease)
    return reply


def finish(
    hold: Hold, *, note: str | None = None, again_after: Duration | None = None
) -> Plan[Reply]:
    """Release the lease and mark the task done: for ever, or until `again_after` from its grant."""
    return hold.release(note or whereabouts(), True, again_after)


def release(hold: Hold, *, note: str | None = None) -> Plan[Reply]:
    """Release the lease before the block ends."""
    return hold.release(note or whereabouts())


def transfer(
    hold: Hold, *, new_owner: str, new_key: str, ttl: Duration | None = None
) -> Plan[Reply]:
    """Pass the lease to another execution."""
    owner, key = hold.lease.owner, hold.key
    return hold.give_up(
        Transfer(hold.task, owner=owner, key=key, new_owner=new_owner, new_key=new_key, ttl=ttl)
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
    request = Request(sender=sender, receiver=receiver, key=key, brief=brief, lease=lease, **more)
    sent = yield from each_job(send(hold.session, request), hold.persistently)
    handoff = yield from reading.until_past(sent.handoff.id, WAITING, timeout)
    with suppress(LeaseLost):
        yield from check(hold)
    if hold.lost.is_set():
        raise hold.error()
    return handoff
