"""Task leases and peer handoffs on a durable, auditable journal."""

# All are lazy, so that the command line decides when and how it pays for each.
lazy from . import aio
lazy from . import replay as replay
lazy from .book import Book, open
lazy from .errors import Error
lazy from .holds.handles import Held, Job
lazy from .holds.holding import LeaseLost
lazy from .hosts import Host
lazy from .journal.base import StoreCode, StoreError
lazy from .json_output import to_json
lazy from .lifecycle.operations.agents import ArchiveBinding, Bind, Register, RevokeBinding
lazy from .lifecycle.operations.attempts import Abort, Adopt, Receive, Report
lazy from .lifecycle.operations.handoffs import Cancel, Consume, Decline, Defer, Request, Retry
lazy from .lifecycle.operations.intents import Intent
lazy from .lifecycle.operations.leases import (
    Acquire,
    Claim,
    Extend,
    Release,
    Renew,
    Reopen,
    Revoke,
    Transfer,
)
lazy from .lifecycle.refusals import RefusalCode, Refused
lazy from .lifecycle.status_views import BookStatus, Line, Queue, Trouble
lazy from .lifecycle.values import handoff_id
lazy from .lifecycle.views import (
    Agent,
    AgentReply,
    Attempt,
    Availability,
    Binding,
    BindingStatus,
    Candidate,
    Delivery,
    Ending,
    Handoff,
    HandoffReply,
    HandoffState,
    Lease,
    Outcome,
    Pin,
    Reachability,
    Readiness,
    Receipt,
    Reply,
    Result,
    Route,
    Status,
    Waiter,
)
lazy from .recovery.archiving import Archival, archive
lazy from .recovery.calls import Activation, Diagnosis, copy, move, repair, restore
lazy from .replay import Entry, Snapshot, Verdict

__all__ = [  # noqa: RUF022 - by subject
    "open", "Book", "Held", "Job", "aio", "Host", "handoff_id", "to_json",
    "copy", "move", "restore", "repair", "archive",
    "Error", "Refused", "StoreError", "LeaseLost",
    "Intent", "Acquire", "Claim", "Renew", "Extend", "Transfer", "Release", "Revoke", "Reopen",
    "Register", "Bind", "RevokeBinding", "ArchiveBinding",
    "Request", "Adopt", "Receive", "Defer", "Decline", "Report", "Abort", "Retry", "Consume",
    "Cancel",
    "Reply", "HandoffReply", "AgentReply", "Receipt", "Lease", "Handoff", "Result", "Pin",
    "Attempt", "Waiter", "Readiness", "Agent", "Binding", "Candidate", "Route",
    "BookStatus", "Line", "Queue", "Trouble",
    "Entry", "Snapshot", "Verdict", "Activation", "Diagnosis", "Archival",
    "Status", "HandoffState", "Outcome", "Delivery", "Availability", "BindingStatus",
    "Ending", "Reachability", "RefusalCode", "StoreCode",
]  # fmt: skip
