"""A reader takes no lock, so an archiving may remove what it was about to read. It starts again."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from itertools import islice
from typing import Any

from leasebook.journal.base import Overtaken

_RESTARTS = 5


def _reusable(options: dict[str, Any]) -> Any:
    return {name: [*one] if isinstance(one, Iterator) else one for name, one in options.items()}


def restarting[**P, T](read: Callable[P, T]) -> Callable[P, T]:
    @wraps(read)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        options = _reusable(options)
        for _ in range(_RESTARTS):
            with suppress(Overtaken):
                return read(*arguments, **options)
        return read(*arguments, **options)

    return run


def resuming[**P, T](read: Callable[P, Iterator[T]]) -> Callable[P, Iterator[T]]:
    """For one that answers bit by bit. Only with an `archive` does its answer begin as before."""

    @wraps(read)
    def run(*arguments: P.args, **options: P.kwargs) -> Iterator[T]:
        options, given = _reusable(options), 0
        for restarts in range(_RESTARTS + 1):
            try:
                for item in islice(read(*arguments, **options), given, None):
                    given += 1
                    yield item
                return
            except Overtaken:
                if restarts == _RESTARTS or (given and not options.get("archive")):
                    raise

    return run
