"""Functions that are written out field by field, where a loop would double the cost of a batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from attrs import fields


def compiled(name: str, parameters: Iterable[str], body: Iterable[str], **scope: Any) -> Any:
    exec("\n    ".join([f"def {name}({', '.join(parameters)}):", *body]), scope)
    return scope[name]


def maker[F: Callable[..., Any]](kind: F, names: Sequence[str] = ()) -> F:
    """Makes instances of an attrs class with slots, from those fields or all, without `__init__`.

    They are filled in as a subclass that is not frozen, which takes a third of the time.
    """
    made: Any = kind
    names = names or [field.name for field in fields(made)]
    plain = {name: getattr(object, name) for name in ("__init__", "__setattr__", "__delattr__")}
    blank = type(made.__name__, (made,), {"__slots__": (), **plain})
    body = [
        "self = _blank()",
        *(f"self.{name} = {name}" for name in names),
        "self.__class__ = _kind",
    ]
    function: F = compiled("make", names, [*body, "return self"], _blank=blank, _kind=kind)
    return function
