"""Keeps a child process from inheriting an open store.

A copied descriptor keeps its parent's lock alive after the parent dies, and a copied database
connection corrupts the session. So every engine finishes its commit and closes before a fork, and
both sides open again when they next need to.
"""

import os
import threading
import weakref
from contextlib import suppress
from typing import Any, Protocol


class Forkable(Protocol):
    def before_fork(self, locked: list[Any]) -> None: ...

    def in_child(self) -> None: ...


_ENGINES: set[weakref.ref[Forkable]] = set()
_LOCKED: dict[int, list[Any]] = {}  # engines' mutexes, by the thread that is forking
_FORKING = threading.RLock()


def track(engine: Forkable) -> None:
    _ENGINES.add(weakref.ref(engine, _ENGINES.discard))


def _engines() -> list[Forkable]:
    return [engine for reference in list(_ENGINES) if (engine := reference())]


def _before_fork() -> None:
    _FORKING.acquire()
    locked = _LOCKED.setdefault(threading.get_ident(), [])
    for engine in _engines():
        engine.before_fork(locked)


def _in_parent() -> None:
    for lock in (*_LOCKED.get(threading.get_ident(), ()), _FORKING):
        with suppress(RuntimeError):
            lock.release()
    _LOCKED.pop(threading.get_ident(), None)


def _in_child() -> None:
    global _FORKING
    _FORKING = threading.RLock()
    _LOCKED.clear()
    for engine in _engines():
        engine.in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
    # A signal that arrives during the fork is raised in the first of these.
    os.register_at_fork(after_in_parent=_in_parent, after_in_child=_in_child)
