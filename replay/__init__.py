"""From records to state: the codec, the fold and its checkpoints, and the offline audit.

The audit functions take no lock, write nothing into the book and need none of its derived files.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .audit.entries import Entry
    from .audit.explaining import explain
    from .audit.history import Snapshot, log, state
    from .audit.page import report
    from .audit.verification import Verdict, verify

# Imported on first use, so that opening a book does not pay for the audit.
_LATER = {
    "Entry": ".audit.entries",
    "Snapshot": ".audit.history",
    "Verdict": ".audit.verification",
    "explain": ".audit.explaining",
    "log": ".audit.history",
    "report": ".audit.page",
    "state": ".audit.history",
    "verify": ".audit.verification",
}

__all__ = ["Entry", "Snapshot", "Verdict", "explain", "log", "report", "state", "verify"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LATER[name], __name__), name)
