"""What `status` returns. Apart from the other views, which every command has to import."""

from datetime import datetime

from attrs import frozen

from .views import Handoff, Lease, View, Waiter


@frozen
class Line(View):
    """Those that one lease keeps waiting, in order. Without one, only other waiters do."""

    holder: Lease | None
    waiters: tuple[Waiter, ...]


@frozen
class Queue(View):
    """How many requests to one agent are open. Those that are blocked don't count."""

    agent: str
    ready: int
    running: int
    not_ready: int  # for a delay, a back-off, or the handoffs that they follow
    deferred: int
    ready_since: datetime | None  # of the oldest that is ready
    unserved: bool  # some are ready, and no attempt is running or has just ended


@frozen
class Trouble[V](View):
    """How many leases or handoffs have one kind of trouble, and up to ten of them, newest first."""

    count: int
    newest: tuple[V, ...]


@frozen
class BookStatus(View):
    """Who holds what, who waits, and what is stuck, just after event `seq`."""

    seq: int
    at: datetime
    backup: bool  # it is a sealed copy, which grants nothing
    grants_held_until: datetime | None  # after a restore
    holders: tuple[Lease, ...]  # by task; a revoked lease is one until its task is free
    lines: tuple[Line, ...]  # the longest first
    queues: tuple[Queue, ...]  # by agent
    lapsed: Trouble[Lease]  # expired, and not taken over
    unserved: Trouble[Handoff]  # ready, in a queue that nobody serves
    unadoptable: Trouble[Handoff]  # its offered lease has ended, or its deadline passed
    abandoned: Trouble[Handoff]  # its last attempt lost its lease, or ran past the deadline
    failed: Trouble[Handoff]  # and neither retried nor consumed
    declined: Trouble[Handoff]
    blocked: Trouble[Handoff]
    blocked_by: dict[str, Handoff]  # for `blocked.newest`, by id, each outstanding cause
