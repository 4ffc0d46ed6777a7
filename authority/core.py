"""What one open book consists of, whether it is called from threads or from coroutines."""

import logging
import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .bell import Bell
from .engine import BACKUP, Clock, Engine, Job
from .journal import StoreError, locate
from .journal.base import BOOK_ID_BYTES
from .journal.locations import Location
from .lifecycle import limits, values
from .lifecycle.refusals import invalid

if TYPE_CHECKING:
    from .hosts import Host
    from .keeper import Keeper

log = logging.getLogger("leasebook")
log.addHandler(logging.NullHandler())


def new_key() -> str:
    return os.urandom(16).hex()


class Core:
    def __init__(
        self,
        engine: Engine,
        hosts: "Mapping[str, Host] | None" = None,
        max_file_bytes: int = limits.FILE_BYTES,
    ) -> None:
        self.engine, self.hosts, self.max_file_bytes = engine, hosts, max_file_bytes
        # By process id: threads and their locks don't survive a fork.
        self._bells: dict[int, Bell] = {}
        self._keepers: dict[int, Keeper] = {}

    @property
    def bell(self) -> Bell:
        pid = os.getpid()
        return self._bells.get(pid) or self._bells.setdefault(pid, Bell(self.engine))

    @property
    def keeper(self) -> "Keeper":
        from .keeper import Keeper

        pid = os.getpid()
        return self._keepers.get(pid) or self._keepers.setdefault(pid, Keeper(self.engine))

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
) -> Core:
    if not isinstance(location, (str, os.PathLike)) or not isinstance(os.fspath(location), str):
        raise invalid("location", f"must be a path or a URL, not {type(location).__name__}")
    if not callable(clock):
        raise invalid("clock", "must be a function that returns epoch seconds")
    if hosts is not None and not isinstance(hosts, Mapping):
        raise invalid("hosts", "must map the name of each host to its adapter")
    seconds = min(values.seconds("timeout", timeout), threading.TIMEOUT_MAX, limits.TTL_SECONDS)
    store = locate(location, timeout=seconds, shared=values.flag("shared", shared))
    core = Core(
        Engine(store, clock, seconds), hosts, values.counter("max_file_bytes", max_file_bytes)
    )
    values.flag("create", create)
    try:
        core.engine.call(Job(despite=BACKUP))
    except StoreError as error:
        if not create or error.code != "book_not_found":
            core.engine.close()
            raise
        store.create(os.urandom(BOOK_ID_BYTES))
        core.engine.counts.clear()
        core.engine.call(Job(despite=BACKUP))
    return core
