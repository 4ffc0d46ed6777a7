"""`Book`: the calls of an open book, for threads."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Self

from .calls import delivery, reading, sending
from .calls.methods import blocking
from .calls.plans import Plan, drive
from .calls.session import Options, Progress, Session
from .commit.engine import Clock
from .hosts import Host
from .journal.addresses import MEMORY, Location
from .journal.base import LOCK_TIMEOUT_SECONDS
from .lifecycle import limits, operations
from .lifecycle.values import Duration, Path
from .lifecycle.views import Handoff
lazy from .calls.collecting import Results
lazy from .calls.watching import Cursor
lazy from .holds import draining, handles, serving, taking
lazy from .holds.handles import Held, Job
lazy from .lifecycle.status_views import BookStatus
lazy from .replay.audit.entries import Entry


class Book:
    """An open book. It serves any number of threads, works after a fork, and can be pickled."""

    def __init__(self, session: Session) -> None:
        self._session = self._subject = session
        self.location = session.engine.store.location

    acquire = blocking(operations.leases.Acquire)
    claim = blocking(operations.leases.Claim)
    renew = blocking(operations.leases.Renew)
    extend = blocking(operations.leases.Extend)
    transfer = blocking(operations.leases.Transfer)
    release = blocking(operations.leases.Release)
    revoke = blocking(operations.leases.Revoke)
    reopen = blocking(operations.leases.Reopen)

    register = blocking(operations.agents.Register)
    bind = blocking(operations.agents.Bind)
    revoke_binding = blocking(operations.agents.RevokeBinding)
    archive_binding = blocking(operations.agents.ArchiveBinding)

    request = blocking(operations.handoffs.Request)
    adopt = blocking(operations.attempts.Adopt)
    receive = blocking(operations.attempts.Receive)
    defer = blocking(operations.handoffs.Defer)
    decline = blocking(operations.handoffs.Decline)
    report = blocking(operations.attempts.Report)
    abort = blocking(operations.attempts.Abort)
    retry = blocking(operations.handoffs.Retry)
    consume = blocking(operations.handoffs.Consume)
    cancel = blocking(operations.handoffs.Cancel)

    submit = blocking(sending.submit)
    deliver = blocking(delivery.deliver)

    inspect = blocking(reading.inspect)
    check = blocking(reading.check)
    leases = blocking(reading.leases)
    who = blocking(reading.who)
    waiting = blocking(reading.waiting)
    agents = blocking(reading.agents)
    route = blocking(reading.route)
    inbox = blocking(reading.inbox)
    outbox = blocking(reading.outbox)
    handoffs = blocking(reading.handoffs)
    handoff = blocking(reading.handoff)
    full_id = blocking(reading.full_id)
    readiness = blocking(reading.readiness)
    wait = blocking(reading.wait)

    @property
    def head(self) -> int:
        """The seq of the last committed event; 0 in a new book."""
        return drive(self._session, reading.head(self._session))

    def status(self) -> BookStatus:
        """Who holds what, who waits, how deep each queue is, and what is stuck.

        It costs what is live, however long the history: a trouble is a count and its ten newest.
        """
        return drive(self._session, reading.status(self._session))

    def hold(
        self,
        task: str | Iterable[str],
        *,
        owner: str,
        ttl: Duration = limits.DEFAULT_HOLD_SECONDS,
        wait: Duration = 0,
        scopes: Iterable[str] = (),
        reads: Iterable[str] = (),
        resume: str | None = None,
        time_limit: Duration | None = None,
    ) -> AbstractContextManager[Held]:
        """Hold a task, or any one of a list, for a `with` block. With `wait`, it stands in line.

        No other lease may cover `scopes`, nor write `reads`. `resume` is the key of a lease that is
        already yours. After `time_limit` the hold is lost, so that work which hangs lets go.
        """
        wish = {"owner": owner, "ttl": ttl, "wait": wait, "scopes": scopes, "reads": reads}
        return handles.Held(*taking.take(self._session, task, resume, time_limit, **wish))

    def drain(
        self,
        tasks: Iterable[str],
        *,
        owner: str,
        ttl: Duration = limits.DEFAULT_HOLD_SECONDS,
        wait: Duration = math.inf,
        attempts: int = limits.DEFAULT_DRAIN_ATTEMPTS,
        time_limit: Duration | None = None,
    ) -> Iterator[Held]:
        """Claim one task after another until all are done. Use each in a `with` block.

        Raises `tasks_failed` when only those are left that stayed unfinished in `attempts` turns.
        """
        drain = draining.Drain(self._session, tasks, owner, ttl, wait, attempts, time_limit)
        return handles.each(handles.Held, drain)

    def serve(
        self,
        agent: str,
        *,
        ttl: Duration = limits.DEFAULT_HOLD_SECONDS,
        idle: Duration | None = None,
        time_limit: Duration | None = None,
        workspace: Path = ".",
    ) -> Iterator[Job]:
        """Register an agent, and take its requests in turn. Use each in a `with` block.

        It ends after `idle` seconds without work. A job is lost once it has run for `time_limit`.
        """
        server = serving.Server(self._session, agent, ttl, idle, time_limit, workspace)
        return handles.each(handles.Job, server)

    def results(
        self, agent: str, ids: Iterable[str] | None = None, *, timeout: Duration | None = None
    ) -> Iterator[Handoff]:
        """A sender's handoffs, as each ends: these, or else its outbox with all that joins it.

        Raises `timed_out` if some have not ended after `timeout`.
        """
        return self._pages(Results(self._session, agent, ids, timeout).more)

    def _pages[T](self, more: Callable[[], Plan[list[T]]]) -> Iterator[T]:
        pages: Iterator[list[T]] = iter(lambda: drive(self._session, more()), [])
        return (item for page in pages for item in page)

    def watch(self, since: int = 0, *, timeout: Duration | None = None) -> Iterator[Entry]:
        """The durable events after `since`, in order. Ends after `timeout` without a new one."""
        return self._pages(Cursor(self._session, since, timeout).more)

    def stats(self) -> dict[str, int]:
        """Counters of what this handle has done, for metrics. Touches no store."""
        return self._session.stats()

    def close(self) -> None:
        """Close the store. Holds that are still in their blocks are lost."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[Options], Book], tuple[Options]]:
        if self.location == MEMORY or not self._session.options:
            raise TypeError("a book in memory belongs to its one handle, and can't be pickled")
        return _unpickled, (self._session.options,)

    def __repr__(self) -> str:
        return f"<leasebook.Book {self.location}>"


def _unpickled(options: Options) -> Book:
    """The store is opened at the first call, because an error in unpickling hangs a pool."""
    return Book(options.session())


def open(
    location: Location,
    create: bool = False,
    clock: Clock = time.time,
    *,
    hosts: Mapping[str, Host] | None = None,
    timeout: Duration = LOCK_TIMEOUT_SECONDS,
    shared: bool = False,
    max_file_bytes: int = limits.FILE_BYTES,
    readonly: bool = False,
    progress: Progress | None = None,
) -> Book:
    """Open the book at a directory, `sqlite:///path` or `postgresql://…?book=NAME`.

    `:memory:` is a new book that only this handle has.
    A missing book is an error unless `create` is set; `shared` then opens it to the file's group.
    `hosts` replaces the installed host adapters, and `timeout` bounds each wait for the lock.
    With `readonly` it writes and locks nothing. `progress(events, of)` is called during a long
    catch-up, such as an index rebuild, by whichever thread is at it; it must not call the book.
    """
    options = Options(location, clock, hosts, timeout, shared, max_file_bytes, readonly)
    return Book(options.connect(create, progress))
