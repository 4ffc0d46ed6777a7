"""What one open book consists of, whether it is called from threads or from coroutines."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from leasebook.commit.engine import Clock, Engine
from leasebook.commit.jobs import BACKUP, Job
from leasebook.commit.notifier import Notifier
from leasebook.hosts import Host
from leasebook.journal import Store, locate
from leasebook.journal.addresses import MEMORY, Location
from leasebook.journal.base import BOOK_ID_BYTES
from leasebook.lifecycle import limits, values
from leasebook.lifecycle.refusals import invalid
lazy from leasebook.commit.readonly import ReadOnlyEngine
lazy from leasebook.journal.memory import MemoryStore

from .observing import LocalObserver

Progress = Callable[[int, int], object]


def new_key() -> str:
    return os.urandom(16).hex()


class Session:
    options: Options | None = None

    def __init__(
        self,
        engine: Engine,
        hosts: Mapping[str, Host] | None = None,
        max_file_bytes: int = limits.FILE_BYTES,
    ) -> None:
        self.engine, self.observer = engine, LocalObserver(hosts, max_file_bytes)
        # By process id too, because threads don't survive a fork.
        self._services: dict[tuple[int, Any], Any] = {}

    def service[T](self, kind: Callable[[Engine], T]) -> T:
        """This process's one instance of something that has threads, a `close` and `stats`."""
        key = os.getpid(), kind
        found: T = self._services.get(key) or self._services.setdefault(key, kind(self.engine))
        return found

    def _ours(self) -> list[Any]:
        return [found for (pid, _), found in self._services.copy().items() if pid == os.getpid()]

    @property
    def notifier(self) -> Notifier:
        return self.service(Notifier)

    def stats(self) -> dict[str, int]:
        always = dict.fromkeys(("commits", "events", "replays", "index_reloads", "holds_lost"), 0)
        holds = sum(len(getattr(service, "holds", ())) for service in self._ours())
        return always | dict(self.engine.counts.copy()) | {"head": self.engine.head, "holds": holds}

    def close(self) -> None:
        for service in self._ours():
            service.close()
        self.engine.close()


class Options(NamedTuple):
    """The arguments of `open`."""

    location: Location
    clock: Clock
    hosts: Mapping[str, Host] | None
    timeout: values.Duration
    shared: bool
    max_file_bytes: int
    readonly: bool

    def session(self) -> Session:
        """One that opens the store at its first call."""
        where = self.location
        if not isinstance(where, (str, os.PathLike)) or not isinstance(os.fspath(where), str):
            raise invalid("location", f"must be a path or a URL, not {type(where).__name__}")
        if not callable(self.clock):
            raise invalid("clock", "must be a function that returns epoch seconds")
        if self.hosts is not None and not isinstance(self.hosts, Mapping):
            raise invalid("hosts", "must map the name of each host to its adapter")
        seconds = values.seconds("timeout", self.timeout)
        seconds = min(seconds, threading.TIMEOUT_MAX, limits.TTL_SECONDS)
        kind, shared = Engine, values.flag("shared", self.shared)
        if values.flag("readonly", self.readonly):
            kind = ReadOnlyEngine
        if os.fspath(where) == MEMORY:
            store: Store = MemoryStore(os.urandom(BOOK_ID_BYTES))
        else:
            store = locate(where, timeout=seconds, shared=shared)
        limit = values.counter("max_file_bytes", self.max_file_bytes)
        session = Session(kind(store, self.clock, seconds), self.hosts, limit)
        # A path becomes absolute. A URL is so already, and keeps its password.
        is_url = store.location.startswith("postgres")
        session.options = self if is_url else self._replace(location=store.location)
        return session

    def connect(self, create: bool, progress: Progress | None = None) -> Session:
        if values.flag("create", create) and self.readonly:
            raise invalid("create", "can't go with `readonly`, which writes nothing")
        if progress is not None and not callable(progress):
            raise invalid("progress", "must be a function of two numbers")
        engine = (session := self.session()).engine
        engine.progress = progress
        try:
            engine.run([opening := Job(despite=BACKUP)])
            if create and getattr(opening.error, "code", None) == "book_not_found":
                engine.store.create(os.urandom(BOOK_ID_BYTES))
                engine.counts.clear()
                engine.run([opening.again()])
            if opening.error:
                raise opening.error
            return session
        except BaseException:
            engine.close()
            raise
