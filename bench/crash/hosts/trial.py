"""One run of a scenario: what it is given, and what it leaves to be judged."""

from ..client import answer_of
from .stage import LONG_TTL, SHORT_TTL


class Trial:
    def __init__(self, stage, book, scenario, intent=None):
        self._stage, self.location = stage, stage.location
        self.book, self.scenario, self.intent = book, scenario, intent
        self.kind = f"{scenario.__name__} {intent[0]}" if intent else scenario.__name__
        self.ttl = SHORT_TTL if stage.rng.random() < 0.2 else LONG_TTL
        self.how, self.landings, self.futures = "", [], []
        self.opened = None
        # These stay referred to, as in a debugger or a notebook, so no finaliser does the work.
        self.errors, self._holds = [], []
        self._tasks, self._to_release = [], set()

    def __str__(self):
        return f"{self.kind}, ttl {self.ttl}, {self.how}: " + "; then ".join(self.landings)

    def new_intent(self):
        return self._stage.grant("caller")

    def answered(self, intent, answer):
        self._stage.seen.append((intent, answer))

    def replied(self, intent, reply):
        self.answered(intent, answer_of(intent[0], reply))

    def task_to_hold(self):
        self._tasks.append(task := self._stage.name("held"))
        self._to_release.add(task)
        return task

    def tasks_to_drain(self):
        """A hold from `drain` that is never entered may last for its ttl."""
        tasks = [self._stage.name("drained") for _ in range(2)]
        self._tasks += tasks
        return tasks

    def entered(self, held):
        self._holds.append(held)
        self._to_release.add(held.task)

    def finished(self, held, reply):
        self.replied(("release", {"key": held.key}), reply)

    def in_the_pool(self, work, held):
        self.futures.append(self._stage.pool.submit(work, self, held))

    def left_behind(self, statuses):
        """Its tasks that are still held. A short lease that stays active is being renewed."""
        tasks = self._tasks if self.ttl == SHORT_TTL else self._to_release
        return [task for task in tasks if statuses.get(task) == "active"]
