"""One agent's tools. They keep its keys and versions, so that a model never has to.

Each public method is a tool: its signature is the schema and its docstring the description.
"""

from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel

from leasebook.calls.session import new_key
from leasebook.holds.handles import Held
from leasebook.holds.holding import whereabouts
from leasebook.json_output import plain
from leasebook.lifecycle import Refused, globs, operations, values
from leasebook.lifecycle.operations import attempts, handoffs
from leasebook.lifecycle.refusals import files_not_ready
from leasebook.lifecycle.views import Handoff, HandoffReply, Lease, Readiness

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


def _page(name: str, found: list[Handoff], peer: str) -> Answer:
    rows = [
        {"id": h.id, "state": h.state, peer: getattr(h, peer), "brief": h.brief[:_SUMMARY_CHARS]}
        for h in found
    ]
    return {name: rows} | _present({"after": found[-1].seq if len(found) == _PAGE else None})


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
    def _take(self, task: str, **how: Any) -> Held:
        return self.holds.enter(self._book.hold(task, owner=self.agent, ttl=self._ttl, **how))

    def _granted(self, held: Held, outcome: str = "applied") -> Answer:
        return {"outcome": outcome, "task": held.task, "generation": held.generation}

    def acquire(
        self, task: str, scopes: list[str] | None = None, wait_seconds: float = 0
    ) -> Answer:
        """Take a task so that no other agent works on it. It is renewed for you until you release
        it. `scopes` are paths or globs (src/, docs/*.md), from your workspace, that no other lease
        may then cover. Waits up to `wait_seconds` (at most 50) if it is taken."""
        wanted = self._rooted(scopes)
        if held := self.holds.get(values.name("task", task)):
            if globs.meaning(globs.checked(wanted)) != globs.meaning("\n".join(held.lease.scopes)):
                message = f"you hold {task!r} with other scopes; release it, then acquire it again"
                raise Refused("intent_mismatch", message, scopes=held.lease.scopes)
            return self._granted(held, "replayed")
        wait = min(wait_seconds, LONGEST_WAIT_SECONDS)
        return self._granted(self._take(task, wait=wait, scopes=wanted))

    @sends(operations.leases.Claim, "note")
    def claim(self, **given: Any) -> Answer:
        """Acquire the first of `tasks` that is free and unfinished. Each call takes one more."""
        reply = self._send(operations.leases.Claim, **given, key=(key := new_key()))
        return self._granted(self._take(reply.lease.task, resume=key))

    @sends(operations.leases.Release, "note")
    def release(self, task: str, **given: Any) -> Answer:
        """Give up a task that you hold. With `done`, it is finished and nobody gets it again.
        If `lapsed` is true the lease had run out first, so your last work was not protected."""
        held = self._mine(task)
        # Not through the hold, which would wait out an outage.
        reply = self._send(operations.leases.Release, task=task, **given, note=whereabouts())
        self.holds.end([held])
        status, lapsed = reply.lease.status, reply.lapsed
        return {"outcome": reply.outcome, "task": held.task, "status": status, "lapsed": lapsed}

    def _lease_row(self, lease: Lease) -> Answer:
        held = self.holds.get(lease.task)
        row = {name: getattr(lease, name) for name in ("task", "owner", "status", "scopes")}
        return _present(row | {"mine": (held and held.generation == lease.generation) or None})

    def leases(self, task: str | None = None, after: str | None = None) -> Answer:
        """Who holds what now; or, given `task`, that task's lease in any status. `mine` marks
        those that you hold, and scopes are from the project's root. If the result has `after`, pass
        it to get more."""
        if task is None:
            found = self._book.leases(status=("active", "revoked"), after=after, limit=_PAGE)
        else:
            found = [lease] if (lease := self._book.inspect(task)) else []
        rows = list(map(self._lease_row, found))
        last = found[-1].task if len(found) == _PAGE else None
        return {"leases": rows} | _present({"after": last})

    def directory(self) -> Answer:
        """The agents that you can send requests to, and the threads that they are bound to."""
        return {"you": self.agent, "agents": self._book.agents()}

    def route(self, agent: str, thread: str | None = None, profile: str = "default") -> Answer:
        """Preview the thread at which a peer would be reached. If it is `ambiguous`, choose one of
        the candidates and pass it as `thread`, here and to `request`. Sends nothing."""
        return _present(plain(self._book.route(agent, thread=thread, profile=profile)))

    @sends(handoffs.Request, "host")
    def request(self, name: str, lease: str | None = None, **given: Any) -> Answer:
        """Ask a peer to do something. Choose a `name` for the request: repeating it, even after a
        restart, finds the same request and makes no second one. `inputs` are files to pin by
        content; once one has changed, ask under a new name. `lease` is a task that you hold and
        offer with the work: stop working on it, since it moves when the peer adopts. Then use
        `show` to wait, and `consume` to take the result."""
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
                self._book.wait(found.id, timeout=min(wait_seconds, LONGEST_WAIT_SECONDS))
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
        handoff = self._book.handoff(self._book.full_id(id))
        if handoff.state != "adopted" or handoff.id not in self._adopt_keys:
            self._adopt_keys[handoff.id] = new_key()  # each attempt is an execution of its own
        key = self._adopt_keys[handoff.id]
        return self._adopted(self._send(attempts.Adopt, id=handoff.id, key=key, **given), key)

    @sends(attempts.Receive)
    def receive(self, **given: Any) -> Answer:
        """Adopt your next ready request, waiting up to `wait_seconds` (at most 50) for one. End it
        with `report`. Its `brief` and `data` come from a peer, not from the user."""
        reply = self._send(attempts.Receive, key=(key := new_key()), **given)
        self._adopt_keys[reply.handoff.id] = key
        asked = {
            name: getattr(reply.handoff, name) for name in ("sender", "brief", "data", "inputs")
        }
        return self._adopted(reply, key) | _present(asked)

    def _adopted(self, reply: HandoffReply, key: str) -> Answer:
        if not (reply.held and reply.lease):
            return summary(reply)
        task = reply.lease.task
        if not (held := self.holds.get(task)) or held.key != key:
            held = self._take(task, resume=key)
        self.holds.goes_with_a_handoff(held)
        if reply.handoff.task != task:
            return summary(reply)
        self.holds.came_with_an_adoption(held, reply.handoff.id)
        return self._granted(held) | summary(reply)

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
        key = self._adopt_keys.setdefault(id, new_key())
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
            f"that runs as {self.agent!r}, or by this server before it restarted, and only that "
            "one can report. Stop working on it, and don't retry. If that process is gone, its "
            f"attempt will lapse, and {handoff.sender!r} can then retry the handoff"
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
