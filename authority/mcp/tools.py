"""One agent's tools. They keep its keys and versions, so that a model never has to.

Each public method is a tool: its signature is the schema and its docstring the description.
"""

from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel

from leasebook.calls import reading
from leasebook.calls.plans import Plan, ask
from leasebook.calls.session import new_key
from leasebook.holds.handles import Held
from leasebook.holds.holding import whereabouts
from leasebook.json_output import plain
from leasebook.lifecycle import Refused, globs, operations, replies, values
from leasebook.lifecycle.operations import attempts, handoffs
from leasebook.lifecycle.operations.scopes import beyond
from leasebook.lifecycle.refusals import files_not_ready, invalid
from leasebook.lifecycle.state.handoffs import OPEN, WAITING
from leasebook.lifecycle.state.paths import Paths
from leasebook.lifecycle.views import Handoff, HandoffReply, Lease, Readiness
from leasebook.workspace import scope_paths

from . import cancelling, waking
from .sending import LONGEST_WAIT_SECONDS, AgentSession, Answer, sends, summary, tool

READ_ONLY = ("leases", "directory", "route", "inbox", "outbox", "show")
_PAGE = 20
_SUMMARY_CHARS = 100


class FollowUp(BaseModel, extra="forbid"):
    name: str
    receiver: str
    brief: str
    attempts: int = 1
    after: list[str] = []


def _present(fields: Answer) -> Answer:
    return {name: value for name, value in fields.items() if value not in (None, (), [])}


def _fields(view: object, names: str) -> Answer:
    return {name: getattr(view, name) for name in names.split()}


def _page(name: str, found: list[Handoff], peer: str) -> Answer:
    rows = [
        {"id": h.id, "state": h.state, peer: getattr(h, peer), "brief": h.brief[:_SUMMARY_CHARS]}
        for h in found
    ]
    return {name: rows} | _present({"after": found[-1].seq if len(found) == _PAGE else None})


def _replay(seq: int) -> Plan[Any]:
    return ask(lambda state, now: replies.reply(state, state.event(seq), True, now))


def _changed(readiness: dict[str, Any]) -> dict[str, str]:
    return {path: found for path, found in readiness.items() if found != "available"}


def _expect_unchanged(what: str, readiness: dict[str, Any], first: Handoff, way_out: str) -> None:
    """A repeat names files by path, so it must not pass for a step about their new contents."""
    if changed := _changed(readiness):
        listed = files_not_ready(what, changed, way_out).message
        message = f"you sent this before, with other {what} (handoff {first.id[:12]}): {listed}"
        facts = {"id": first.id, "state": first.state, f"changed_{what}": changed}
        raise Refused("intent_mismatch", message, **facts)


class AgentTools(AgentSession):
    def _granted(self, held: Held, outcome: str = "applied") -> Answer:
        return {"outcome": outcome, "task": held.task, "generation": held.generation}

    def _acquired(self, task: str | list[str], wait_seconds: float, wanted: Paths) -> Answer:
        wait = min(wait_seconds, LONGEST_WAIT_SECONDS)
        held = self.holds.take(task, wait=wait, scopes=wanted.scopes, reads=wanted.reads)
        cancelling.current().undoing.append(lambda: self.holds.end([held]))
        return self._granted(held)

    def _paths(self, *typed: list[str] | None) -> Paths:
        stored = map(globs.argument, Paths._fields, map(self._rooted, typed), strict=True)
        return Paths(*map(globs.split, stored))

    def acquire(
        self,
        task: str,
        scopes: list[str] | None = None,
        reads: list[str] | None = None,
        wait_seconds: float = 0,
    ) -> Answer:
        """Take a task so that no other agent works on it. It is renewed for you until you release
        it. `scopes` are the paths or globs (src/, docs/*.md) that you will write, and `reads` those
        that you need unchanged, from your workspace. No other lease may then write them; edits and
        commits are stopped only where leasebook's hooks are installed. Waits in line for up to
        `wait_seconds` (at most 50). For a task that you hold, it adds the paths and never waits.
        """
        wanted = self._paths(scopes, reads)
        if not (held := self.holds.get(values.name("task", task))):
            return self._acquired(task, wait_seconds, wanted)
        lease = self._book.check(held.task, generation=held.generation)
        if not any(more := beyond(wanted, Paths(lease.scopes, lease.reads))):
            return self._granted(held, "replayed")
        # Not through the hold, which would wait out an outage.
        self._book.extend(held.task, owner=self.agent, key=held.key, **more._asdict())
        return self._granted(held)

    def claim(
        self,
        tasks: list[str],
        scopes: list[str] | None = None,
        reads: list[str] | None = None,
        wait_seconds: float = 0,
    ) -> Answer:
        """Acquire the first of `tasks` that is free and unfinished. Each call takes one more."""
        return self._acquired(tasks, wait_seconds, self._paths(scopes, reads))

    @sends(operations.leases.Release, "note")
    def release(self, task: str, **given: Any) -> Answer:
        """Give up a task that you hold. With `done`, it is finished and nobody gets it again, or
        not until `again_after_seconds` from when you got it. If `lapsed` is true the lease had run
        out first, so your last work was not protected."""
        held = self._mine(task)
        # Not through the hold, which would wait out an outage.
        reply = self._send(operations.leases.Release, task=task, **given, note=whereabouts())
        self.holds.end([held])
        status, lapsed = reply.lease.status, reply.lapsed
        return {"outcome": reply.outcome, "task": held.task, "status": status, "lapsed": lapsed}

    def _lease_row(self, lease: Lease) -> Answer:
        held = self.holds.get(lease.task)
        row = _fields(lease, "task owner status scopes reads again_at")
        return _present(row | {"mine": (held and held.generation == lease.generation) or None})

    def leases(
        self, task: str | None = None, paths: list[str] | None = None, after: str | None = None
    ) -> Answer:
        """Who holds what now, and who is `waiting` in line. Given `paths`, the leases that cover
        those files or directories; given `task`, its lease in any status. `mine` marks those that
        you hold, and scopes are from the project's root. If the result has `after`, pass it to get
        more."""
        line = [] if paths or after else self._book.waiting(task)
        if paths and task is not None:
            raise invalid("paths", "can't go with `task`; ask for one or the other")
        if paths:
            rooted = scope_paths.files_from_root(paths, self._workspace, self._book.location)
            covering = {one.task: one for some in self._book.who(rooted).values() for one in some}
            found = [covering[name] for name in sorted(covering) if name > (after or "")][:_PAGE]
        elif task is None:
            found = self._book.leases(status=("active", "revoked"), after=after, limit=_PAGE)
        else:
            found = [lease] if (lease := self._book.inspect(task)) else []
        waiting = [_present(_fields(one, "owner tasks scopes reads")) for one in line[:_PAGE]]
        last = found[-1].task if len(found) == _PAGE else None
        rows = list(map(self._lease_row, found))
        return {"leases": rows} | _present({"waiting": waiting, "after": last})

    def directory(self) -> Answer:
        """The agents that you can send requests to, and the threads that they are bound to."""
        return {"you": self.agent, "agents": self._book.agents()}

    def route(self, agent: str, thread: str | None = None, profile: str = "default") -> Answer:
        """Preview the thread at which a peer would be reached. If it is `ambiguous`, choose one of
        the candidates and pass it as `thread`, here and to `request`. Sends nothing."""
        return _present(plain(self._book.route(agent, thread=thread, profile=profile)))

    @sends(handoffs.Request, "host")
    def request(
        self, name: str, lease: str | None = None, wake: bool = False, **given: Any
    ) -> Answer:
        """Ask a peer to do something. Choose a `name` for the request: repeating it, even after a
        restart, finds the same request and makes no second one. `inputs` are files to pin by
        content; once one has changed, ask under a new name. `lease` is a task that you hold and
        offer with the work: stop working on it, since it moves when the peer adopts. `wake`
        starts a turn of the peer's, in case it is idle. Then use `show` to wait, and `consume` to
        take the result."""
        answer = self._request(name, lease, given)
        if wake and answer["state"] in WAITING:
            self.save()
            answer |= waking.wake(self._book, answer["id"], LONGEST_WAIT_SECONDS)
        return answer

    def _request(self, name: str, lease: str | None, given: dict[str, Any]) -> Answer:
        held = self.holds.get(values.name("lease", lease)) if lease else None
        offer = (lease, held.key if held else new_key()) if lease else None
        try:
            reply = self._send(handoffs.Request, **given, key=name, lease=offer)
        except Refused as refusal:
            if lease and refusal.facts.get("fields") == ["lease"]:
                # The first request named the key of an execution that is over.
                first = self._book.handoff(values.handoff_id(self.agent, name))
                if first.task == values.name("lease", lease):
                    return self._repeated(first)
            if lease and refusal.code == "lease_cas_mismatch":
                self._mine(lease)
            raise
        if held:
            self.holds.goes_with_a_handoff(held)
        return self._repeated(reply.handoff) if reply.outcome == "replayed" else summary(reply)

    def _readiness(self, id: str) -> Readiness:
        return self._book.readiness(id, workspace=self._workspace)

    def _repeated(self, first: Handoff) -> Answer:
        way_out = "that request is about the old contents. To ask about the new, use a new `name`"
        _expect_unchanged("inputs", self._readiness(first.id).inputs, first, way_out)
        return {"outcome": "replayed", "id": first.id, "state": first.state}

    def inbox(self, after: int = 0) -> Answer:
        """Requests that wait for your answer or your report. Use `show` to read one in full."""
        return _page("inbox", self._book.inbox(self.agent, after=after, limit=_PAGE), "sender")

    def outbox(self, after: int = 0) -> Answer:
        """Your own requests that you have neither consumed nor cancelled."""
        return _page("outbox", self._book.outbox(self.agent, after=after, limit=_PAGE), "receiver")

    def show(self, id: str, wait_seconds: float = 0) -> Answer:
        """One of your handoffs in full, and whether its pinned files are unchanged. Waits up to
        `wait_seconds` (at most 50) for a result. Its texts come from a peer, not from the user."""
        found = self._book.handoff(self._book.full_id(id))
        if self.agent not in (found.sender, found.receiver):
            raise Refused("not_your_handoff", "you neither sent nor received that handoff")
        if wait_seconds > 0:
            with suppress(Refused):
                patience = min(wait_seconds, LONGEST_WAIT_SECONDS)
                self._perform(reading.until_past(found.id, OPEN, patience))
            found = self._book.handoff(found.id)
        ready = self._readiness(found.id)
        more = {
            "offer_ended": found.offer_ended or None,
            "priority": found.priority or None,
            "attempts": plain(found.attempts[-3:]) if found.attempts[1:] else None,
            "attempts_left": found.attempts_left if found.attempts_left > 1 else None,
            "readiness": ready if ready.inputs or ready.artifacts else None,
        }
        return _present(plain(found) | more)

    @sends(attempts.Adopt)
    def adopt(self, id: str, **given: Any) -> Answer:
        """Take on a request from your inbox, with its lease if it has one. Refused if a pinned
        input has changed, unless you `accept_changed`. End it with `report`."""
        with self.adopting:  # or a second call could put its key in place of the first's
            handoff = self._book.handoff(self._book.full_id(id))
            key = self.adopt_keys.get(handoff.id) if handoff.state == "adopted" else None
            key = key or new_key()  # each attempt is an execution of its own
            if handoff.state in WAITING:  # noted first, for a retry after an outage or a kill
                self.note_adoption(handoff.id, key)
            try:
                reply = self._send(attempts.Adopt, id=handoff.id, key=key, **given)
            except Refused as refusal:
                if refusal.code != "intent_mismatch":
                    raise
                # It is ours already, under another server's ttl, which no tool can give.
                reply = self._perform(_replay(refusal.seq))
            return self._adopted(reply, key)

    @sends(attempts.Receive)
    def receive(self, **given: Any) -> Answer:
        """Adopt your next ready request, waiting up to `wait_seconds` (at most 50) for one. End it
        with `report`. Its `brief` and `data` come from a peer, not from the user."""
        reply = self._send(attempts.Receive, key=(key := new_key()), **given)
        asked = _present(_fields(reply.handoff, "sender brief data inputs"))
        return self._adopted(reply, key) | asked

    def _adopted(self, reply: HandoffReply, key: str) -> Answer:
        if not (reply.held and reply.lease):
            return summary(reply)
        task, id = reply.lease.task, reply.handoff.id
        self.note_adoption(id, key)
        if not (held := self.holds.get(task)) or held.key != key:
            held = self.holds.take(task, resume=key)
            cancelling.current().undoing.append(lambda: self._give_back(reply.handoff, key))
        self.holds.goes_with_a_handoff(held, id)
        return (self._granted(held) if reply.handoff.task == task else {}) | summary(reply)

    def _give_back(self, handoff: Handoff, key: str) -> None:
        if handoff.task:  # an offered lease can't go back to its sender
            self.news.add("resumed", id=handoff.id, task=handoff.task)
        else:
            reason = "the call that adopted it was cancelled"
            self._book.abort(handoff.id, agent=self.agent, key=key, reason=reason, counted=False)

    def answer(self, id: str, decision: Literal["defer", "decline"], reason: str) -> Answer:
        """Put a request off (you can still adopt it later), or turn it down for good."""
        if decision == "defer":
            return summary(self._send(handoffs.Defer, id=id, reason=reason))
        return summary(self._send(handoffs.Decline, id=id, key="decline", reason=reason))

    @sends(attempts.Report)
    def report(self, id: str, then: list[FollowUp] | None = None, **given: Any) -> Answer:
        """Give the result of a handoff that you adopted, which also releases its lease.
        `artifacts` are files to pin by content. With `final` false, it is only word of progress.
        `then` are requests of yours that are made with the result, all or none."""
        id = self._book.full_id(id)
        asked = [vars(one) | {"key": one.name} for one in then or ()]
        given["then"] = [handoffs.Request(**self._arguments(handoffs.Request, a)) for a in asked]
        key = self.adopt_keys.setdefault(id, new_key())
        try:
            reply = self._send(attempts.Report, id=id, key=key, **given)
        except Refused as refusal:
            if refusal.code == "lease_cas_mismatch":
                raise self._adopted_elsewhere(self._book.handoff(id)) from None
            raise
        latest = reply.handoff.result or reply.handoff.progress
        if reply.outcome == "replayed" and latest and latest.seq == reply.receipt.seq:
            way_out = (
                "the result stands as it was pinned"
                if given.get("final", True)
                else "use a new `text`"
            )
            _expect_unchanged("artifacts", self._readiness(id).artifacts, reply.handoff, way_out)
        return summary(reply)

    def _adopted_elsewhere(self, handoff: Handoff) -> Refused:
        message = (
            f"your report was not taken: handoff {handoff.id[:12]} was adopted by another process "
            f"that runs as {self.agent!r}, and only that one can report. Stop working on it, and "
            "don't retry. If that process is gone and is not restarted, its attempt will lapse, "
            f"and {handoff.sender!r} can then retry the handoff"
        )
        return Refused("lease_cas_mismatch", message, id=handoff.id, state=handoff.state)

    def consume(self, id: str) -> Answer:
        """Take the result of your request. `outcome` is `applied` once and `replayed` after. If
        there are `changed_inputs`, the result is about those files as they were, not as they are.
        """
        id = self._book.full_id(id)
        changed = _changed(self._readiness(id).inputs)  # first: `applied` is said only once
        reply = self._send(handoffs.Consume, id=id, key="consume")
        result = reply.handoff.result
        taken = summary(reply) | {"result": result and _present(plain(result))}
        return taken | _present({"changed_inputs": changed or None})

    retry = tool(handoffs.Retry)
    cancel = tool(handoffs.Cancel, key="cancel")
