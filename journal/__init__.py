"""An ordered, durable, hash-chained log of opaque records. It knows nothing of leases."""

from .addresses import redacted
from .base import FORMAT_VERSION, Blobs, Journal, Position, Store, StoreError
from .locations import locate

__all__ = [
    "FORMAT_VERSION",
    "Blobs",
    "Journal",
    "Position",
    "Store",
    "StoreError",
    "locate",
    "redacted",
]
