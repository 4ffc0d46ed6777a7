"""What a caller hands to the engine, and gets back."""

from collections.abc import Callable, Sequence
from typing import Any

from leasebook.lifecycle import Now, State
from leasebook.lifecycle.operations import Intent
from leasebook.replay.fold import Seed

Question = Callable[[State, Now], Any]
Intents = Sequence[Intent[Any]] | Callable[[State], Sequence[Intent[Any]]]

# A backup may be looked at, but grants nothing. A book that has moved would only mislead.
BACKUP = ("backup",)
LAG = ("lag",)  # no seal will do, but a reader that may be behind the writers will
ANY_SEAL = ("backup", "moving", "moved")


class Job:
    """Intents to commit together, and a question to answer from the durable state after them.

    `intents` may be a function, which makes them from the state under the turn.
    """

    subject: str | None = None  # the task or handoff that is all it reads; see `Intent.confined_to`
    whole = False  # if any of its intents needs an observation, none of them is committed
    seeding = False  # it wants the `seed` of its leases
    urgent = False  # rather than wait for a long catch-up, it fails with `Behind`

    # Its last event and record, from before they are appended. A turn that was cut short leaves
    # them here, and the next one looks for them in the book.
    sent: tuple[int, bytes] | None = None
    passing = False  # the store chooses the place and time of that, so its identity finds it
    decided: Sequence[Any] = ()  # for each intent, a refusal, or an event and if it is replayed

    # Once it is done without an error:
    replies: list[Any]  # for each intent, a reply or an exception
    answer: Any = None
    seq: int  # the head and the time that those are true of
    now: Now
    seed: Seed

    def __init__(
        self, intents: Intents = (), question: Question | None = None, despite: tuple[str, ...] = ()
    ) -> None:
        self.intents, self.question = intents, question
        self.despite = despite  # the seals that don't stop it
        self.error: Exception | None = None
        self.done = False

    @classmethod
    def of(cls, intent: Intent[Any], despite: tuple[str, ...] = ()) -> Job:
        """One that only commits an intent."""
        job = cls((intent,), None, despite)
        job.subject = intent.confined_to()
        return job

    def again(self) -> Job:
        self.done, self.error = False, None
        return self
