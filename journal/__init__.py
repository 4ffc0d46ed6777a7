"""An ordered, durable, hash-chained log of opaque records. It knows nothing of leases."""

from .base import FORMAT_VERSION, Journal, Position, Shelf, Store, StoreError
from .locations import locate, redacted

__all__ = [
    "FORMAT_VERSION",
    "Journal",
    "Position",
    "Shelf",
    "Store",
    "StoreError",
    "locate",
    "redacted",
]
