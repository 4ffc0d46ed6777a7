"""Ordered sets whose members run out, kept as B-trees in the rows of one table.

Each entry of a page has the time until which anything below it counts. So a walk steps over all
that has lapsed without looking at it, and nothing has to be written when time passes.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from typing import Any

from .tables import Rows, State, Table

FOREVER = 1 << 62
_PAGE_ENTRIES = 64

# Keys in order, the time of each, and the name of the page below each; a leaf has no names.
# Above a leaf, a key is the least that the page below can have, and the first one means nothing.
Page = tuple[tuple[Any, ...], tuple[int, ...], tuple[str, ...]]
Entry = tuple["Index[Any]", str, Any, int]  # the index, the group, the key and its time

_PAGES: Table[Any] = Table("pages")
_LAST_NUMBER = "#"
_EMPTY: Page = ((), (), ())


class Index[K]:
    """One ordered set for each group."""

    def __init__(self, name: str) -> None:
        self.prefix = f"{name}\0"

    def walk(
        self, state: State, group: str, now_us: int = -1, after: K | None = None
    ) -> Iterator[K]:
        """In order, the keys after `after` that have not run out by `now_us`."""
        return _walk(state[_PAGES], self.prefix + group, now_us, after)

    def backwards(self, state: State, group: str) -> Iterator[K]:
        """From the last to the first, all keys, whether they have run out or not."""
        return _backwards(state[_PAGES], self.prefix + group)

    def latest(self, state: State, group: str) -> int | None:
        """The greatest time of any key."""
        return max((state[_PAGES][self.prefix + group] or _EMPTY)[1], default=None)


def refile(state: State, old: Iterable[Entry], new: Iterable[Entry]) -> None:
    """Replace a row's entries in the indexes. This is the only way that they change."""
    pages = state[_PAGES]
    for index, group, key, _ in old:
        if page := _changed(pages, root := index.prefix + group, key, None):
            pages[root] = _as_root(pages, page)
    for index, group, key, until_us in new:
        if page := _changed(pages, root := index.prefix + group, key, until_us):
            pages[root] = _as_root(pages, page)


def _walk(pages: Rows[Any], name: str, now_us: int, after: Any) -> Iterator[Any]:
    keys, times, below = pages[name] or _EMPTY
    start = 0 if after is None else bisect_right(keys, after, bool(below)) - bool(below)
    counting = compress((below or keys)[start:], map(now_us.__lt__, times[start:]))
    if not below:
        return counting
    return chain.from_iterable(_walk(pages, child, now_us, after) for child in counting)


def _backwards(pages: Rows[Any], name: str) -> Iterator[Any]:
    keys, _, below = pages[name] or _EMPTY
    if not below:
        return reversed(keys)
    return chain.from_iterable(_backwards(pages, child) for child in reversed(below))


def _changed(pages: Rows[Any], name: str, key: Any, until_us: int | None) -> Page | None:
    """The page with `key` added below it, or without a time, removed. None if it stays the same."""
    keys, times, below = pages[name] or _EMPTY
    if not below:
        at = bisect_left(keys, key)
        if until_us is not None and at == len(keys):  # most arrive in order
            return (*keys, key), (*times, until_us), ()
        if until_us is not None:
            return (*keys[:at], key, *keys[at:]), (*times[:at], until_us, *times[at:]), ()
        if keys[at : at + 1] != (key,):
            return None
        return keys[:at] + keys[at + 1 :], times[:at] + times[at + 1 :], ()
    at = bisect_right(keys, key, 1) - 1
    if not (child := _changed(pages, below[at], key, until_us)):
        return None
    new_keys, new_times, names = _stored(pages, below[at], keys[at], child)
    if new_times == times[at : at + 1]:
        return None
    return (
        keys[:at] + new_keys + keys[at + 1 :],
        times[:at] + new_times + times[at + 1 :],
        below[:at] + names + below[at + 1 :],
    )


def _stored(pages: Rows[Any], name: str, least: Any, page: Page) -> Page:
    """Store a page, and return its parent's entries for it: none, one, or two after a split."""
    keys, times, below = page
    if len(keys) <= _PAGE_ENTRIES:
        pages[name] = page if keys else None
        return ((least,), (_latest(times),), (name,)) if keys else _EMPTY
    half, second = len(keys) // 2, _new_name(pages)
    pages[name] = keys[:half], times[:half], below[:half]
    pages[second] = keys[half:], times[half:], below[half:]
    return (least, keys[half]), (_latest(times[:half]), _latest(times[half:])), (name, second)


def _latest(times: tuple[int, ...]) -> int:
    return FOREVER if times[0] == FOREVER else max(times)


def _new_name(pages: Rows[Any]) -> str:
    pages[_LAST_NUMBER] = number = (pages[_LAST_NUMBER] or 0) + 1
    return str(number)


def _as_root(pages: Rows[Any], page: Page) -> Page | None:
    if len(page[0]) > _PAGE_ENTRIES:
        return _stored(pages, _new_name(pages), page[0][0], page)
    while len(below := page[2]) == 1:
        page, pages[below[0]] = pages[below[0]] or _EMPTY, None
    return page if page[0] else None
