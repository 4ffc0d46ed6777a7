"""Task leases and peer handoffs on a durable, auditable journal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .book import Book, open
from .journal import StoreError
from .lifecycle import Refused
from .lifecycle.values import handoff_id
from .lifecycle.views import Handoff, HandoffReply, Lease, Receipt, Reply

if TYPE_CHECKING:
    from . import aio
    from .holds.handles import Held
    from .holds.holding import LeaseLost
    from .hosts import Host
    from .lifecycle.intents import Acquire, Release, Renew, Reopen, Revoke, Transfer
    from .recovery.copies import copy, move, repair, restore

# Imported on first use, because every run of the command line pays for what is imported here.
_LATER = {
    "Held": ".holds.handles",
    "Host": ".hosts",
    "LeaseLost": ".holds.holding",
    **dict.fromkeys(("copy", "move", "repair", "restore"), ".recovery.copies"),
    **dict.fromkeys(
        ("Acquire", "Release", "Renew", "Reopen", "Revoke", "Transfer"), ".lifecycle.intents"
    ),
}

__all__ = [
    "Acquire",
    "Book",
    "Handoff",
    "HandoffReply",
    "Held",
    "Host",
    "Lease",
    "LeaseLost",
    "Receipt",
    "Refused",
    "Release",
    "Renew",
    "Reopen",
    "Reply",
    "Revoke",
    "StoreError",
    "Transfer",
    "aio",
    "copy",
    "handoff_id",
    "move",
    "open",
    "repair",
    "restore",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "aio":
            return import_module(".aio", __name__)
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(_LATER[name], __name__), name)
        return globals()[name]
