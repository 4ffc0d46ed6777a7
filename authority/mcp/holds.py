"""The holds that an agent keeps from one tool call to the next.

A hold rides out an outage for as long as its lease lasts, but a tool has to answer. So whatever
may make a hold wait for the store runs in a thread that the tool can leave behind.
"""

import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from threading import Thread
from typing import Any

from attrs import define

from leasebook.book import Book
from leasebook.calls.plans import ask, drive
from leasebook.errors import Error
from leasebook.holds import taking
from leasebook.holds.handles import Held
from leasebook.holds.holding import LeaseLost
from leasebook.journal import StoreError
from leasebook.lifecycle import Refused, values
from leasebook.lifecycle.state.leases import given_up
from leasebook.lifecycle.state.queues import OWN_TASK

from . import cancelling
from .news import News

_LONGEST_END_SECONDS = 10


@define
class _Kept:
    block: ExitStack
    with_handoff: bool = False
    adoption: str | None = None  # the id of the handoff that it came with


class AgentHolds:
    """Holds by task, each with its `with` block left open."""

    def __init__(self, book: Book, agent: str, ttl: float, news: News) -> None:
        self._book, self._agent, self._ttl, self._news = book, agent, ttl, news
        self._by_task: dict[str, Held] = {}
        self._kept: dict[Held, _Kept] = {}

    def take(self, task: str | list[str], resume: str | None = None, **wish: Any) -> Held:
        """Start a hold, and keep it until it ends."""
        wish |= {"owner": self._agent, "ttl": self._ttl}
        hold, plan = taking.take(self._book._session, task, resume, None, **wish)
        block, call = ExitStack(), cancelling.current()
        held = block.enter_context(Held(hold, lambda: call.interruptible(plan())))
        self._kept[held], self._by_task[held.task] = _Kept(block), held
        return held

    def get(self, task: str) -> Held | None:
        """The latest hold on a task, unless it is known to have ended."""
        return self._by_task.get(task)

    def goes_with_a_handoff(self, held: Held, adoption: str | None = None) -> None:
        """Have `close` leave this lease for the next server, or else to lapse."""
        if kept := self._kept.get(held):
            kept.with_handoff, kept.adoption = True, adoption or kept.adoption

    def saved(self) -> list[dict[str, Any]]:
        return [
            {"task": held.task, "key": held.key, "generation": held.generation}
            | {"with_handoff": kept.with_handoff, "adoption": kept.adoption}
            for held, kept in self._kept.copy().items()
        ]

    def inherit(
        self, task: str, key: str, generation: int, with_handoff: bool, adoption: str | None
    ) -> None:
        """Go on with a hold that a dead server saved, or tell of its loss."""
        try:
            held = self.get(task)
            held = held if held and held.key == key else self.take(task, resume=key)
        except Refused as refusal:
            digest = values.key("key", key)
            if not drive(self._book._session, ask(lambda s, now: given_up(s, task, digest))):
                lease = self._book.inspect(task)
                status = lease and lease.generation == generation and lease.status
                why = f"this server found it {status} as it started" if status else refusal.message
                self._news.add("lost", task=task, generation=generation, why=why, id=adoption)
            elif adoption:
                self._hold_own_lease(adoption, key)
            return
        if with_handoff:
            self.goes_with_a_handoff(held, adoption)
        self._news.add("resumed", id=adoption, task=not task.startswith(OWN_TASK) and task)

    def sweep(self) -> None:
        """Forget every hold that has ended. Those that were lost become news."""
        holds = list(self._kept)
        ended = {held for held in holds if held.lost.is_set()}
        with suppress(StoreError):  # each hold's deadline will decide
            ended.update(held for held in holds if held in ended or not self._live(held))
        self.end(ended)

    def end(self, holds: Iterable[Held]) -> None:
        """Leave the blocks of these holds, which releases any that are still held."""
        threads = []
        for held in holds:
            if kept := self._kept.pop(held, None):
                if self._by_task.get(held.task) is held:
                    del self._by_task[held.task]
                threads.append(Thread(target=self._leave, args=(held, kept), daemon=True))
                threads[-1].start()
        deadline = time.monotonic() + _LONGEST_END_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def close(self, releasing: bool) -> None:
        """Release all that go with no handoff, and stop renewing the rest."""
        kept = self._kept.copy() if releasing else {}
        plain = [held for held in kept if not kept[held].with_handoff]
        self.end(plain)
        for held in plain:
            if not held.lost.is_set():
                self._news.add("released", task=held.task, generation=held.generation)
        for held in list(self._kept):
            held._subject.leave_to_lapse()

    def _live(self, held: Held) -> bool:
        lease = self._book.inspect(held.task)
        return bool(lease and (lease.generation, lease.status) == (held.generation, "active"))

    def _leave(self, held: Held, kept: _Kept) -> None:
        with suppress(LeaseLost, StoreError), kept.block:
            try:
                held.check()  # only the hold knows whether it was lost or passed on
            except LeaseLost as loss:
                if held.lost.is_set():
                    lost = {"task": held.task, "generation": held.generation, "why": loss.reason}
                    self._news.add("lost", **lost, id=kept.adoption)
        if kept.adoption and not (held.lost.is_set() or held.task.startswith(OWN_TASK)):
            self._hold_own_lease(kept.adoption, held.key)

    def _hold_own_lease(self, adoption: str, key: str) -> None:
        """An adoption gets one when its offered lease is released or passed on."""
        with suppress(Error):  # the adoption has ended too
            self.goes_with_a_handoff(self.take(OWN_TASK + adoption, resume=key), adoption)
