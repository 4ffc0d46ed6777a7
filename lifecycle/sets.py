"""Sets kept in rows: one row lists a set's buckets, and each bucket is a row.

Reading a set therefore costs what it holds now, however much has passed through it.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from .state import Rows


def add(rows: Rows, name: str, bucket: int, member: Any) -> None:
    buckets, key = rows[name] or (), f"{name}\0{bucket}"
    at = bisect_left(buckets, bucket)
    if at < len(buckets) and buckets[at] == bucket:
        rows[key] += (member,)
    else:
        rows[name] = (*buckets[:at], bucket, *buckets[at:])
        rows[key] = (member,)


def remove(rows: Rows, name: str, bucket: int, member: Any) -> None:
    key = f"{name}\0{bucket}"
    members = rows[key]
    rows[key] = left = _without(members, members.index(member))
    if not left:
        buckets = rows[name]
        rows[name] = _without(buckets, bisect_left(buckets, bucket))


def _without(members: tuple[Any, ...], at: int) -> tuple[Any, ...] | None:
    return members[:at] + members[at + 1 :] or None


def walk(rows: Rows, name: str, from_bucket: int = 0) -> Iterator[Any]:
    buckets = rows[name] or ()
    for at in range(bisect_left(buckets, from_bucket), len(buckets)):
        yield from sorted(rows[f"{name}\0{buckets[at]}"])
