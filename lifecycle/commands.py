"""Intents in their checked form, as they are decided and stored.

Keys are digests and times are microseconds. `identity` tells which earlier intent this one would
duplicate; equality compares content, so notes and observations stay out of it.
"""

from typing import ClassVar, NamedTuple

from attrs import define, field

from . import globs, values


class Pin(NamedTuple):
    """A file of the workspace, known by its exact bytes."""

    path: str
    sha256: str
    size: int


class Sighting(NamedTuple):
    """What a host said about a thread: `reachable`, `unreachable` or `not_observed`."""

    host: str
    thread: str
    reachability: str


class Command:
    __slots__ = ()
    kind: ClassVar[str]
    # True if applying it makes the same intent inapplicable for ever. A decision to apply such
    # an intent proves that it is no duplicate, which saves the look-up.
    applies_once: ClassVar[bool] = False

    def identity(self) -> str | None:
        """Names hold no control characters, so joining them with NUL is unambiguous."""
        return None


@define
class Acquire(Command):
    kind = "acquire"
    applies_once = True
    task: str
    owner: str
    key: str
    expected_version: int | None
    ttl_us: int
    scopes: str = field(eq=globs.meaning)
    note: str | None = field(eq=False)

    def identity(self) -> str:
        return f"a{self.task}\0{self.owner}\0{self.key}"


@define
class Claim(Command):
    kind = "claim"
    owner: str
    key: str
    tasks_digest: str
    ttl_us: int
    note: str | None = field(eq=False)
    # Not stored: a worker that drains a list would otherwise write it out once for each task.
    tasks: tuple[str, ...] = field(eq=False, default=())

    def identity(self) -> str:
        return f"c{self.owner}\0{self.key}"


@define
class Renew(Command):
    kind = "renew"
    applies_once = True
    task: str
    owner: str
    key: str
    expected_version: int | None  # None is replaced by the current one before it is decided
    ttl_us: int | None
    scopes: str | None = field(eq=globs.meaning)

    def identity(self) -> str:
        return f"n{self.task}\0{self.owner}\0{self.key}{self.expected_version}"


@define
class Transfer(Command):
    kind = "transfer"
    applies_once = True
    task: str
    owner: str
    key: str
    expected_version: int | None
    ttl_us: int | None
    new_owner: str
    new_key: str

    def identity(self) -> str:
        return f"t{self.task}\0{self.owner}\0{self.key}{self.expected_version}"


@define
class Release(Command):
    kind = "release"
    applies_once = True
    task: str
    owner: str
    key: str
    expected_version: int | None
    done: bool
    note: str | None = field(eq=False)

    def identity(self) -> str:
        return f"r{self.task}\0{self.owner}\0{self.key}{self.expected_version}"


@define
class Override(Command):
    """An operator's word on one generation."""

    task: str
    by: str
    key: str
    generation: int
    reason: str
    force: bool

    def identity(self) -> str:
        return f"o{self.kind}\0{self.task}\0{self.by}\0{self.key}"


class Revoke(Override):
    __slots__ = ()
    kind = "revoke"


class Reopen(Override):
    __slots__ = ()
    kind = "reopen"


@define
class Register(Command):
    kind = "register"
    agent: str

    def identity(self) -> str:
        return f"g{self.agent}"


@define
class BindingChange(Command):
    agent: str
    key: str
    host: str | None
    thread: str
    profile: str | None

    def identity(self) -> str:
        return f"b{self.kind}\0{self.agent}\0{self.key}"


class Bind(BindingChange):
    __slots__ = ()
    kind = "bind"


class RevokeBinding(BindingChange):
    __slots__ = ()
    kind = "revoke_binding"


class ArchiveBinding(BindingChange):
    __slots__ = ()
    kind = "archive_binding"


@define
class Request(Command):
    kind = "request"
    id: str
    sender: str
    key: str
    receiver: str
    brief: str
    data: str | None = field(eq=values.same_data)
    inputs: tuple[str, ...]
    revision: str | None
    lease: tuple[str, str] | None
    deadline_after_us: int | None
    deadline_at_us: int | None
    parent: str | None
    host: str | None
    thread: str | None
    profile: str
    pins: tuple[Pin, ...] | None = field(eq=False, default=None)
    sightings: tuple[Sighting, ...] = field(eq=False, default=())

    def identity(self) -> str:
        return f"I{self.id}"  # the row that leads from an id to its handoff


class Move(Command):
    """A step of an existing handoff."""

    __slots__ = ()
    id: str
    agent: str
    key: str

    def identity(self) -> str:
        return f"h{self.id}{self.kind}\0{self.agent}\0{self.key}"


@define
class Adopt(Move):
    kind = "adopt"
    applies_once = True
    id: str
    agent: str
    key: str
    ttl_us: int
    accept_changed: bool
    readiness: tuple[str, ...] | None = field(eq=False, default=None)


@define
class Report(Move):
    kind = "report"
    id: str
    agent: str
    key: str
    text: str
    data: str | None = field(eq=values.same_data)
    artifacts: tuple[str, ...]
    revision: str | None
    failed: bool
    final: bool
    pins: tuple[Pin, ...] | None = field(eq=False, default=None)

    def identity(self) -> str:
        if self.final:
            return Move.identity(self)
        # All progress is sent with the adopt key, so only its content tells one from another.
        content = (self.text, values.same_data(self.data), self.artifacts, self.revision)
        return Move.identity(self) + values.digest(ascii((*content, self.failed)))


@define
class Answer(Move):
    """A step that carries at most a reason."""

    id: str
    agent: str
    key: str
    reason: str | None


class Defer(Answer):
    __slots__ = ()
    kind = "defer"


class Decline(Answer):
    __slots__ = ()
    kind = "decline"


class Cancel(Answer):
    __slots__ = ()
    kind = "cancel"


class Consume(Answer):
    __slots__ = ()
    kind = "consume"
    applies_once = True


@define
class Deliver(Move):
    """The start (`attempted`) or the end (`delivered`, `failed`) of one try to wake a thread."""

    kind = "deliver"
    id: str
    agent: str
    key: str
    host: str
    thread: str
    delivery: str
    detail: str | None


class ClockStep(Command):
    """The clock went back; the event's skew makes up for it."""

    __slots__ = ()
    kind = "clock_step"


@define
class Upgrade(Command):
    """A newer format begins. The padding fills what the store has left of the older one."""

    kind = "upgrade"
    padding: bytes = field(repr=False)


@define
class Seal(Command):
    """The book stops being an authority: it is a `backup`, or is `moving` or has `moved`."""

    kind = "seal"
    cause: str
    destination: str | None  # for a backup, the book that it was taken from


@define
class Activate(Command):
    """A copy becomes the authority, after a `move`, `restore` or `repair`.

    `workers_stopped` ends the wait for lost leases that the last two impose.
    """

    kind = "activate"
    cause: str
    floor: int  # numbers up to this may have been granted in history that was lost
    hold_us: int
