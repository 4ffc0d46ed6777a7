"""Checks that the values of a record have the types that their fields declare."""

from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from attrs import fields
lazy from cattrs import BaseConverter, UnstructureStrategy

from leasebook.lifecycle.making import compiled, maker
from leasebook.lifecycle.operations.intents import REQUIRED, Intent
from leasebook.lifecycle.state.tables import RULES_VERSION
from leasebook.lifecycle.views import Pin

_SCALARS = (int, str, bool, bytes, NoneType)


def _scalars(kind: Any) -> tuple[Any, ...]:
    """The types that a value of this kind can have, if they are all plain; otherwise none."""
    if get_origin(kind) is Literal:  # the audit judges which word it is
        return (str,)
    members = get_args(kind) if type(kind) is UnionType else (kind,)
    return members if all(member in _SCALARS for member in members) else ()


@cache
def _converter() -> BaseConverter:
    def exactly(kind: Any) -> Callable[[Any, Any], Any]:
        allowed = _scalars(kind)

        def structure(value: Any, _: Any) -> Any:
            if type(value) not in allowed:
                raise TypeError(f"{type(value).__name__} where {kind} belongs")
            return value

        return structure

    converter = BaseConverter(
        unstruct_strat=UnstructureStrategy.AS_TUPLE, detailed_validation=False
    )
    # cattrs would coerce, and make "None" of a missing name.
    for kind in _SCALARS[:-1]:
        converter.register_structure_hook(kind, exactly(kind))
    converter.register_structure_hook_factory(lambda kind: bool(_scalars(kind)), exactly)
    converter.register_structure_hook(Pin, lambda v, _: Pin(*structured(v, (str, str, int))))
    return converter


@cache
def _hook(kinds: tuple[Any, ...]) -> Callable[[Any], tuple[Any, ...]]:
    whole = tuple[*kinds]  # type: ignore[valid-type]
    hook = _converter().get_structure_hook(whole)
    return lambda values: hook(values, whole)


def structured(values: Any, kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    """Raises `TypeError` or `ValueError`."""
    if type(values) is not tuple or len(values) != len(kinds):
        raise ValueError(f"it should have {len(kinds)} values there")
    return _hook(kinds)(values) if kinds else ()


def _declared(kind: Any) -> list[tuple[Any, Any]]:
    """The type and the default of each stored field."""
    if not issubclass(kind, Intent):
        return [(field.type, field.default) for field in fields(kind)[: len(kind.layout)]]
    stored = map(kind.arguments.__getitem__, kind.layout)
    return [
        (a.kept, a.default if a.default in (None, REQUIRED) else a.check(a.name, a.default))
        for a in stored
    ]


def _reader(kind: Any) -> Callable[[Any, int], Any]:
    """A function that makes an intent or a row of its stored values and their version of the rules.

    Fields that were added later take their defaults. Values that are plainly right skip cattrs,
    which would treble the cost of a fold.
    """
    declared = _declared(kind)
    kinds, defaults = tuple(pair[0] for pair in declared), [pair[1] for pair in declared]
    make = maker(kind, kind.layout) if issubclass(kind, Intent) else kind
    unstored = () if issubclass(kind, Intent) else fields(kind)[len(kinds) :]

    def checked(values: Any, rules: int) -> Any:
        if rules < RULES_VERSION:
            return read((*values, *defaults[len(values) :]), RULES_VERSION)
        return make(*structured(values, kinds))

    each = [f"self.{name}" for name in kind.layout]
    tests = " and ".join(map(_plain_test, each, kinds, strict=True)) or "True"
    body = [
        f"if type(values) is tuple and len(values) == {len(kinds)}:",
        "    self = new(kind)",
        f"    [{', '.join(each)}] = values",
        *(f"    self.{field.name} = {field.default!r}" for field in unstored),
        f"    if {tests}: return self",
        "return checked(values, rules)",
    ]
    read: Callable[[Any, int], Any] = compiled(
        "read", ["values", "rules"], body, new=object.__new__, kind=kind, checked=checked
    )
    return read


def _plain_test(name: str, kind: Any) -> str:
    """An expression that is true of most values of that type, and of no other value."""
    if get_origin(kind) is UnionType:
        return f"({' or '.join(_plain_test(name, member) for member in get_args(kind))})"
    if scalar := _scalars(kind):
        return f"{name} is None" if kind is NoneType else f"type({name}) is {scalar[0].__name__}"
    if kind == tuple[str, ...]:
        return f"type({name}) is tuple and {{str}}.issuperset(map(type, {name}))"
    return f"{name} == ()" if ... in get_args(kind) else "False"


class _Readers(dict[Any, Callable[[Any, int], Any]]):
    def __missing__(self, kind: Any) -> Callable[[Any, int], Any]:
        return self.setdefault(kind, _reader(kind))


READERS = _Readers()  # by the class of an intent or a row
