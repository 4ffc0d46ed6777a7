"""Checks that the values of a record have the types that their fields declare."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from attrs import NOTHING, fields

from leasebook.lifecycle.operations.intents import REQUIRED, Intent, compiled
from leasebook.lifecycle.views import Pin

if TYPE_CHECKING:
    from cattrs import BaseConverter

_SCALARS = (int, str, bool, bytes, type(None))


def _scalars(kind: Any) -> tuple[Any, ...]:
    """The types that a value of this kind can have, if they are all plain; otherwise none."""
    if get_origin(kind) is Literal:  # the audit judges which word it is
        return (str,)
    members = get_args(kind) if type(kind) is type(int | None) else (kind,)
    return members if all(member in _SCALARS for member in members) else ()


@cache
def _converter() -> "BaseConverter":
    from cattrs import BaseConverter, UnstructureStrategy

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


class Shape:
    """How one kind of intent or row is made from its stored values."""

    def __init__(self, kind: Any) -> None:
        self.make: Callable[..., Any] = kind
        if issubclass(kind, Intent):
            stored = [kind.arguments[name] for name in kind.layout]
            self._kinds = tuple(argument.kept for argument in stored)
            self._defaults = [
                a.check(a.name, a.default) if a.default not in (None, REQUIRED) else a.default
                for a in stored
            ]
            body = ["self = new(kind)", *(f"self.{n} = {n}" for n in kind.layout), "return self"]
            self.make = compiled("make", kind.layout, body, new=object.__new__, kind=kind)
        else:
            declared = fields(kind)[: len(kind.layout)]
            self._kinds = tuple(field.type for field in declared)
            self._defaults = [REQUIRED if f.default is NOTHING else f.default for f in declared]

    def checked(self, values: Any, older: bool = False) -> Any:
        """With `older`, fields that were added later take their defaults."""
        if older:
            values = (*values, *self._defaults[len(values) :])
        return self.make(*structured(values, self._kinds))


shape: Callable[[Any], Shape] = cache(Shape)
