"""`Book`: the calls of an open book, for threads."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, NoReturn, Self

from .calls import agent_calls, delivery, handoff_calls, lease_calls
from .calls.plans import blocking, drive
from .calls.session import Session, connect
from .commit.engine import Clock
from .journal.addresses import Location
from .journal.base import LOCK_TIMEOUT_SECONDS
from .lifecycle import limits
from .lifecycle.values import Duration

if TYPE_CHECKING:
    from .holds.handles import Held
    from .hosts import Host
    from .replay.audit.entries import Entry


class Book:
    """An open book. It serves any number of threads, and goes on working after a fork."""

    def __init__(self, session: Session) -> None:
        self._session = self._subject = session
        self.location = session.engine.store.location

    acquire = blocking(lease_calls.acquire)
    claim = blocking(lease_calls.claim)
    renew = blocking(lease_calls.renew)
    transfer = blocking(lease_calls.transfer)
    release = blocking(lease_calls.release)
    revoke = blocking(lease_calls.revoke)
    reopen = blocking(lease_calls.reopen)
    submit = blocking(lease_calls.submit)
    inspect = blocking(lease_calls.inspect)
    check = blocking(lease_calls.check)
    leases = blocking(lease_calls.leases)

    register = blocking(agent_calls.register)
    bind = blocking(agent_calls.bind)
    revoke_binding = blocking(agent_calls.revoke_binding)
    archive_binding = blocking(agent_calls.archive_binding)
    agents = blocking(agent_calls.agents)
    route = blocking(agent_calls.route)

    request = blocking(handoff_calls.request)
    adopt = blocking(handoff_calls.adopt)
    defer = blocking(handoff_calls.defer)
    decline = blocking(handoff_calls.decline)
    report = blocking(handoff_calls.report)
    consume = blocking(handoff_calls.consume)
    cancel = blocking(handoff_calls.cancel)
    inbox = blocking(handoff_calls.inbox)
    outbox = blocking(handoff_calls.outbox)
    handoff = blocking(handoff_calls.handoff)
    full_id = blocking(handoff_calls.full_id)
    readiness = blocking(handoff_calls.readiness)
    wait = blocking(handoff_calls.wait)
    deliver = blocking(delivery.deliver)

    @property
    def head(self) -> int:
        """The seq of the last committed event; 0 in a new book."""
        return drive(self._session, lease_calls.head(self._session))

    def hold(
        self,
        task: str,
        *,
        owner: str,
        ttl: Duration = limits.DEFAULT_HOLD_SECONDS,
        wait: Duration = 0,
        scopes: Iterable[str] = (),
        resume: str | None = None,
    ) -> "AbstractContextManager[Held]":
        """Hold a task for a `with` block. `resume` is the key of a lease that is already yours."""
        from .holds import handles, taking

        return handles.Held(*taking.take(self._session, task, owner, ttl, wait, scopes, resume))

    def drain(
        self,
        tasks: Iterable[str],
        *,
        owner: str,
        ttl: Duration = limits.DEFAULT_HOLD_SECONDS,
        wait: Duration = math.inf,
        attempts: int = limits.DEFAULT_DRAIN_ATTEMPTS,
    ) -> "Iterator[Held]":
        """Claim one task after another until all are done. Use each in a `with` block.

        Raises `tasks_failed` when only those are left that stayed unfinished in `attempts` turns.
        """
        from .holds import draining, handles

        drain = draining.Drain(self._session, tasks, owner, ttl, wait, attempts)
        return iter(partial(handles.next_held, drain), None)

    def watch(self, since: int = 0, *, timeout: Duration | None = None) -> "Iterator[Entry]":
        """The durable events after `since`, in order. Ends after `timeout` without a new one."""
        from .calls.watching import Cursor

        cursor = Cursor(self._session, since, timeout)
        pages = iter(lambda: drive(self._session, cursor.more()), [])
        return (entry for page in pages for entry in page)

    def stats(self) -> dict[str, int]:
        """Counters of what this handle has done, for metrics. Touches no store."""
        return self._session.stats()

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a Book can't be pickled; open {self.location} in the other process")

    def __repr__(self) -> str:
        return f"<leasebook.Book {self.location}>"


def open(
    location: Location,
    create: bool = False,
    clock: Clock = time.time,
    *,
    hosts: "Mapping[str, Host] | None" = None,
    timeout: Duration = LOCK_TIMEOUT_SECONDS,
    shared: bool = False,
    max_file_bytes: int = limits.FILE_BYTES,
) -> Book:
    """Open the book at a directory, `sqlite:///path` or `postgresql://…?book=NAME`.

    `:memory:` is a new book that only this handle has.
    A missing book is an error unless `create` is set; `shared` then opens it to the file's group.
    `hosts` replaces the installed host adapters, and `timeout` bounds each wait for the lock.
    """
    return Book(connect(location, create, clock, hosts, timeout, shared, max_file_bytes))
