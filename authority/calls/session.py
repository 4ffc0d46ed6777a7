"""What one open book consists of, whether it is called from threads or from coroutines."""

import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from leasebook.commit.engine import BACKUP, Clock, Engine, Job
from leasebook.commit.notifier import Notifier
from leasebook.commit.threads import log
from leasebook.journal import Store, locate
from leasebook.journal.addresses import MEMORY, Location
from leasebook.journal.base import BOOK_ID_BYTES
from leasebook.lifecycle import limits, values
from leasebook.lifecycle.refusals import invalid

if TYPE_CHECKING:
    from leasebook.holds.keeper import Keeper
    from leasebook.hosts import Host

__all__ = ["Session", "connect", "log", "new_key"]


def new_key() -> str:
    return os.urandom(16).hex()


class Session:
    def __init__(
        self,
        engine: Engine,
        hosts: "Mapping[str, Host] | None" = None,
        max_file_bytes: int = limits.FILE_BYTES,
    ) -> None:
        self.engine, self.hosts, self.max_file_bytes = engine, hosts, max_file_bytes
        # By process id: threads and their locks don't survive a fork.
        self._notifiers: dict[int, Notifier] = {}
        self._keepers: dict[int, Keeper] = {}

    @property
    def notifier(self) -> Notifier:
        pid = os.getpid()
        return self._notifiers.get(pid) or self._notifiers.setdefault(pid, Notifier(self.engine))

    @property
    def keeper(self) -> "Keeper":
        if keeper := self._keepers.get(pid := os.getpid()):
            return keeper
        from leasebook.holds.keeper import Keeper

        return self._keepers.setdefault(pid, Keeper(self.engine))

    def stats(self) -> dict[str, int]:
        keeper = self._keepers.get(os.getpid())
        always = dict.fromkeys(("commits", "events", "replays", "index_reloads", "holds_lost"), 0)
        now = {"head": self.engine.head, "holds": len(keeper.holds) if keeper else 0}
        return always | dict(self.engine.counts.copy()) | now

    def close(self) -> None:
        if keeper := self._keepers.get(os.getpid()):
            keeper.close()
        self.engine.close()


def connect(
    location: Location,
    create: bool,
    clock: Clock,
    hosts: "Mapping[str, Host] | None",
    timeout: values.Duration,
    shared: bool,
    max_file_bytes: int,
) -> Session:
    if not isinstance(location, (str, os.PathLike)) or not isinstance(os.fspath(location), str):
        raise invalid("location", f"must be a path or a URL, not {type(location).__name__}")
    if not callable(clock):
        raise invalid("clock", "must be a function that returns epoch seconds")
    if hosts is not None and not isinstance(hosts, Mapping):
        raise invalid("hosts", "must map the name of each host to its adapter")
    seconds = min(values.seconds("timeout", timeout), threading.TIMEOUT_MAX, limits.TTL_SECONDS)
    values.flag("shared", shared)
    if os.fspath(location) == MEMORY:
        from leasebook.journal.memory import MemoryStore

        store: Store = MemoryStore(os.urandom(BOOK_ID_BYTES))
    else:
        store = locate(location, timeout=seconds, shared=shared)
    session = Session(
        Engine(store, clock, seconds), hosts, values.counter("max_file_bytes", max_file_bytes)
    )
    values.flag("create", create)
    try:
        session.engine.run([opening := Job(despite=BACKUP)])
        if create and getattr(opening.error, "code", None) == "book_not_found":
            store.create(os.urandom(BOOK_ID_BYTES))
            session.engine.counts.clear()
            session.engine.run([opening.again()])
        if opening.error:
            raise opening.error
        return session
    except BaseException:
        session.engine.close()
        raise
