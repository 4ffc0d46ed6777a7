"""Makes a method, blocking or awaitable, of an operation or of a function that returns a plan.

The method has the signature, return type and docstring of what it is made from. Its object has a
`_subject`, which plans take first: the session, or a hold.
"""

import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, get_args, overload

from leasebook.lifecycle.operations import Intent

from .plans import Plan, drive
from .sending import send

Function = Callable[..., Any]


def _described(call: Any) -> tuple[inspect.Signature, str]:
    itself = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    if not isinstance(call, type):
        found = inspect.signature(call)
        _, *parameters = found.parameters.values()
        returned, doc = get_args(found.return_annotation)[-1], inspect.getdoc(call) or ""
    else:
        parameters = list(inspect.signature(call).parameters.values())
        bases = (base for kind in call.__mro__ for base in vars(kind).get("__orig_bases__", ()))
        returned = next(get_args(base)[0] for base in bases if get_args(base))
        lines = (f"\n{a.name}: {a.help}" for a in vars(call)["arguments"].values() if a.name)
        doc = f"{inspect.getdoc(call)}\n{''.join(lines)}"
    return inspect.Signature([itself, *parameters], return_annotation=returned), doc


class _Method:
    """Described only when first used, because every run of the command line would pay for that."""

    def __init__(self, call: Any, method: Function) -> None:
        self._call, self._method = call, method

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: object, owner: type) -> Any:
        method: Any = self._method
        method.__name__, method.__module__ = self._name, self._owner.__module__
        method.__qualname__ = f"{self._owner.__name__}.{self._name}"
        signature, method.__doc__ = _described(self._call)
        parameters = list(signature.parameters.values())[1:]
        method.__annotations__ = {p.name: p.annotation for p in parameters}
        method.__annotations__["return"] = signature.return_annotation
        method.__signature__ = signature
        setattr(self._owner, self._name, method)
        return method.__get__(instance, owner)


@overload
def blocking[**P, T](call: Callable[P, Intent[T]]) -> Callable[Concatenate[Any, P], T]: ...
@overload
def blocking[**P, T](
    call: Callable[Concatenate[Any, P], Plan[T]],
) -> Callable[Concatenate[Any, P], T]: ...
def blocking(call: Function) -> Any:
    def sending(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return drive(self._session, send(self._session, call(*args, **kwargs)))

    def driving(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return drive(self._session, call(self._subject, *args, **kwargs))

    return _Method(call, sending if isinstance(call, type) else driving)


@overload
def awaitable[**P, T](
    call: Callable[P, Intent[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]: ...
@overload
def awaitable[**P, T](
    call: Callable[Concatenate[Any, P], Plan[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]: ...
def awaitable(call: Function) -> Any:
    async def sending(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await self._driver.drive(send(self._subject, call(*args, **kwargs)))

    async def driving(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await self._driver.drive(call(self._subject, *args, **kwargs))

    return _Method(call, sending if isinstance(call, type) else driving)
