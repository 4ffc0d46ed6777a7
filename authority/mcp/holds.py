"""The holds that an agent keeps from one tool call to the next.

A hold rides out an outage for as long as its lease lasts, but a tool has to answer. So whatever
may make a hold wait for the store runs in a thread that the tool can leave behind.
"""

import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from threading import Thread
from typing import Any

from leasebook.book import Book
from leasebook.errors import Error
from leasebook.holds.handles import Held
from leasebook.holds.holding import LeaseLost
from leasebook.journal import StoreError
from leasebook.lifecycle.state.queues import OWN_TASK

_LONGEST_END_SECONDS = 10


class AgentHolds:
    """Holds by task, each with its `with` block left open."""

    def __init__(self, book: Book) -> None:
        self._book = book
        self._by_task: dict[str, Held] = {}
        self._blocks: dict[Held, ExitStack] = {}
        self._with_handoffs: set[Held] = set()
        self._own_tasks: dict[Held, str] = {}  # of the adoption that each came with
        self._losses: dict[Held, dict[str, Any]] = {}

    def enter(self, hold: AbstractContextManager[Held]) -> Held:
        """Start a hold, and keep it until it ends."""
        block = ExitStack()
        held = block.enter_context(hold)
        self._blocks[held], self._by_task[held.task] = block, held
        return held

    def get(self, task: str) -> Held | None:
        """The latest hold on a task, unless it is known to have ended."""
        return self._by_task.get(task)

    def goes_with_a_handoff(self, held: Held) -> None:
        """Have `close` leave this lease to lapse, so that the peer sees the work abandoned."""
        self._with_handoffs.add(held)

    def came_with_an_adoption(self, held: Held, id: str) -> None:
        """If it is released or passed on, hold the lease that the adoption then gets."""
        self._own_tasks[held] = OWN_TASK + id

    def losses(self) -> list[dict[str, Any]]:
        """The leases lost since this was last asked. Forgets every hold that has ended."""
        holds = list(self._blocks)
        ended = {held for held in holds if held.lost.is_set()}
        with suppress(StoreError):  # each hold's deadline will decide
            ended.update(held for held in holds if held in ended or not self._live(held))
        self.end(ended)
        # Tools run side by side, and whichever pops a loss is the one to tell of it.
        return [loss for held in list(self._losses) if (loss := self._losses.pop(held, None))]

    def end(self, holds: Iterable[Held]) -> None:
        """Leave the blocks of these holds, which releases any that are still held."""
        threads = []
        for held in holds:
            if block := self._blocks.pop(held, None):
                if self._by_task.get(held.task) is held:
                    del self._by_task[held.task]
                self._with_handoffs.discard(held)
                threads.append(Thread(target=self._leave, args=(held, block), daemon=True))
                threads[-1].start()
        deadline = time.monotonic() + _LONGEST_END_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        """Release all that go with no handoff."""
        self.end(set(self._blocks) - self._with_handoffs)

    def _live(self, held: Held) -> bool:
        lease = self._book.inspect(held.task)
        return bool(lease and (lease.generation, lease.status) == (held.generation, "active"))

    def _leave(self, held: Held, block: ExitStack) -> None:
        with suppress(LeaseLost, StoreError), block:
            try:
                held.check()  # only the hold knows whether it was lost or passed on
            except LeaseLost as loss:
                if held.lost.is_set():
                    lost = {"task": held.task, "generation": held.generation, "why": loss.reason}
                    self._losses[held] = lost
        if (task := self._own_tasks.pop(held, None)) and not held.lost.is_set():
            with suppress(Error):  # the adoption has ended too
                own = self._book.hold(
                    task, owner=held.owner, ttl=held._subject.ttl, resume=held.key
                )
                self.goes_with_a_handoff(self.enter(own))
