"""How an operation is declared. Its class is what callers submit, and what is decided and stored.

The constructor takes arguments as callers give them, and the attributes have them checked: keys as
digests, and durations in microseconds. A bad argument is kept as the intent's refusal, so that in a
batch it is one refusal and not a failed batch.
"""

import inspect
import re
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import (
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Protocol,
    Self,
    dataclass_transform,
    get_args,
    get_origin,
)

import attrs

from leasebook.lifecycle.making import compiled
from leasebook.lifecycle.refusals import Refused
from leasebook.lifecycle.state.events import RECEIPTS
from leasebook.lifecycle.state.rows import Row
from leasebook.lifecycle.state.tables import State
from leasebook.lifecycle.views import Availability, Binding, Pin, Reachability

Check = Callable[[str, Any], Any]
REQUIRED = inspect.Parameter.empty

Effects = tuple[Row, ...]


class Unchanged(tuple[Row, ...]):
    """The result of an intent that has nothing to do: the rows as it found them."""


class Unconfined(tuple[Row, ...]):
    """A result that depends on more than its intent's subject, though its rows don't show that."""


class Observer(Protocol):
    """Looks at files and hosts for the rules, which do no I/O."""

    def paths(self, given: Iterable[str], workspace: str) -> tuple[str, ...]: ...

    def pins(self, field: str, paths: tuple[str, ...], workspace: str) -> tuple[Pin, ...]: ...

    def readiness(self, pinned: tuple[Pin, ...], workspace: str) -> dict[str, Availability]: ...

    def at_revision(self, differing: list[Pin], workspace: str, revision: str) -> str | None: ...

    def passed_over(self, id: str, readiness: dict[str, Availability]) -> None: ...

    def reachability(self, binding: Binding) -> Reachability: ...


class Unobserved(Exception):
    """The intent is new and otherwise acceptable. `look` gives it again with what it lacks."""

    def __init__(self, look: Callable[[Observer], Intent[Any]]) -> None:
        self.look = look


class Checked[Given, Kept]:
    """The type of an argument that is given as one type and kept as another. Only for editors."""

    def __get__(self, intent: object, kind: type) -> Kept:
        raise NotImplementedError

    def __set__(self, intent: object, value: Given) -> None:
        raise NotImplementedError


def _itself(value: Any) -> Any:
    return value


class Argument(NamedTuple):
    check: Callable[..., Any] | None
    help: str
    default: Any
    kw_only: bool
    content: Callable[[Any], Any] | None
    name: str | None  # as callers spell it; None if they don't give it
    attribute: str = ""
    given: Any = None
    kept: Any = None


def arg(
    check: Check,
    help: str,
    *,
    default: Any = REQUIRED,
    alias: str = "",
    kw_only: bool = True,
    content: Callable[[Any], Any] | None = _itself,
) -> Any:
    """An argument. With a default of None, None needs no check.

    A duplicate must give `content` the same result; without that, it is no part of the content.
    """
    return attrs.field(metadata={Argument: Argument(check, help, default, kw_only, content, alias)})


def derived(
    make: Callable[..., Any] | None = None, *, called: str = "", init: Literal[False] = False
) -> Any:
    """A field that callers don't give.

    The parameters of `make` name what it needs: arguments as given, or `self` for them checked. It
    is part of the content if it is `called` something. Without `make`, it awaits an observation.
    """
    found = Argument(make, called, None, True, _itself if called else None, None)
    return attrs.field(metadata={Argument: found})


class Intent[R]:
    """One operation with its arguments. `R` is the type of its reply."""

    __slots__ = ("refusal",)
    refusal: Refused | None

    kind: ClassVar[str]
    tag: ClassVar[int]
    arguments: ClassVar[dict[str, Argument]]  # by attribute
    layout: ClassVar[list[str]]
    stored: ClassVar[Callable[[Intent[Any]], tuple[Any, ...]]]
    # True if applying it makes the same intent inapplicable for ever. A decision to apply such
    # an intent proves that it is no duplicate, which saves the look-up.
    applies_once: ClassVar[bool] = False
    observes: ClassVar[bool] = False  # its rule may raise `Unobserved`
    public: ClassVar[bool] = True  # callers may submit it
    names_its_lease: ClassVar[bool] = False  # its first three fields are its lease's first three
    then: Any = ()  # intents that are committed with it, all or none, if it has such an argument
    wait: Any = 0  # seconds for which to try again, if it has such an argument

    def identity(self) -> str | None:
        """What a duplicate has in common. No name has a NUL, so that can join them."""
        return None

    def stored_at(self, state: State) -> int | None:
        """The seq of the event whose intent has the same identity."""
        identity = self.identity()
        return state[RECEIPTS][identity] if identity else None

    def confined_to(self) -> str | None:
        """A name that is in every event which could change a result that `is_confined`.

        Such a result stands, whatever else happens, for as long as its lease has not lapsed.
        """
        return None

    def is_confined(self, rows: Effects) -> bool:
        return len(rows) == 1 and type(rows) is tuple

    def prepared(self, observer: Observer) -> Self:
        """If it `observes`: with its paths as they are stored. No file is read."""
        return self

    def resolved(self, state: State) -> Self:
        """With whatever it leaves to the state filled in."""
        return self

    def decide(self, state: State, now_us: int) -> Effects:
        """The rule: the rows that it changes. Raises `Refused`, and changes nothing."""
        return ()

    def but(self, **changes: Any) -> Self:
        """A copy with other values, which are not checked."""
        copy = object.__new__(type(self))
        for name in ("refusal", *self.arguments):
            setattr(copy, name, getattr(self, name, None))
        for name, value in changes.items():
            setattr(copy, name, value)
        return copy

    def differences(self, other: Intent[Any]) -> list[str]:
        """The arguments whose content is not the same."""
        if type(self).stored(self) == type(other).stored(other):
            return []
        compared = (a for a in map(self.arguments.__getitem__, self.layout) if a.content)
        return [
            a.name or a.help
            for a in compared
            if (ours := getattr(self, a.attribute)) != (theirs := getattr(other, a.attribute))
            and a.content
            and a.content(ours) != a.content(theirs)
        ]

    def __eq__(self, other: object) -> bool:
        if getattr(self, "refusal", None) or getattr(other, "refusal", None):
            return self is other
        return isinstance(other, type(self)) and not self.differences(other)

    def __repr__(self) -> str:
        shown = (
            a for a in self.arguments.values() if a.name and not re.search("key|lease", a.name)
        )
        values = (f"{a.attribute}={getattr(self, a.attribute, None)!r:.80}" for a in shown)
        return f"<{type(self).__name__} {', '.join(values)}>"


OPERATIONS: dict[int, type[Intent[Any]]] = {}


def _constructor(arguments: dict[str, Argument]) -> Callable[..., None]:
    given = sorted((a for a in arguments.values() if a.name), key=attrgetter("kw_only"))
    parameters = [f"{a.name}{f'=_{a.name}.default' * (a.default is not REQUIRED)}" for a in given]
    if any(a.kw_only for a in given):
        parameters.insert(sum(not a.kw_only for a in given), "*")
    body = ["try:", "    self.refusal = None"]
    for a in given:
        optional = f"None if {a.name} is None else " * (a.default is None)
        body.append(
            f"    self.{a.attribute} = {optional}_check_{a.attribute}({a.name!r}, {a.name})"
        )
    for a in arguments.values():
        if not a.name:
            needs = a.check and ", ".join(
                a.check.__code__.co_varnames[: a.check.__code__.co_argcount]
            )
            body.append(f"    self.{a.attribute} = {a.check and f'_check_{a.attribute}({needs})'}")
    body += ["except Refused as refusal:", "    self.refusal = refusal"]
    scope: dict[str, Any] = {f"_check_{name}": a.check for name, a in arguments.items()}
    scope |= {f"_{a.name}": a for a in given}
    made: Callable[..., None] = compiled(
        "__init__", ["self", *parameters], body, Refused=Refused, **scope
    )
    made.__annotations__ = {str(a.name): a.given for a in given}
    return made


# Python's own pickling keeps the refusal, and allows for the fields that a refused intent lacks.
_define = attrs.define(
    init=False, eq=False, repr=False, weakref_slot=False, getstate_setstate=False
)


def _getter(names: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    return (
        attrgetter(*names) if names[1:] else lambda intent: tuple(getattr(intent, n) for n in names)
    )


def _argument(field: attrs.Attribute[Any]) -> Argument:
    found: Argument = field.metadata[Argument]
    given, kept = get_args(field.type) if get_origin(field.type) is Checked else [field.type] * 2
    name = None if found.name is None else found.name or field.name
    return found._replace(name=name, attribute=field.name, given=given, kept=kept)


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(arg, derived))
def operation[C: type[Intent[Any]]](
    kind: str = "", tag: int = 0, layout: str = ""
) -> Callable[[C], C]:
    """Declare an operation, or without a tag, the arguments that several share.

    `layout` lists the attributes that are stored. With the tag it is the format, so that no rename
    can change that. A new one goes at its end, with a default and a new version of the rules.
    """

    def declare(declared: C) -> C:
        made = _define(declared)
        if tag:
            made.kind, made.tag, made.layout = kind, tag, layout.split()
            made.arguments = {field.name: _argument(field) for field in attrs.fields(made)}  # type: ignore[arg-type]
            assert {*made.layout} <= {*made.arguments} and tag not in OPERATIONS
            OPERATIONS[tag] = made
            made.stored = _getter(made.layout)
            made.__init__ = _constructor(made.arguments)  # type: ignore[method-assign]
            made.__init__.__qualname__ = made.__name__
        return made

    return declare
