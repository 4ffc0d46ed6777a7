"""From records to state: the codec, the fold and its checkpoints, and the offline audit.

The audit functions take no lock, write nothing into the book and need none of its derived files.
"""

# Lazy, so that opening a book does not pay for the audit.
lazy from .audit.entries import Entry
lazy from .audit.explaining import explain
lazy from .audit.history import Snapshot, log, state
lazy from .audit.page import report
lazy from .audit.verification import Verdict, verify

__all__ = ["Entry", "Snapshot", "Verdict", "explain", "log", "report", "state", "verify"]
