"""The rows of a state on disk: recent changes in memory, over immutable sorted runs.

Each flush adds a run at level 0, and `_FAN_IN` runs of one level are merged into one of the next.
A merge advances by a bounded step at each flush and keeps its place in the checkpoint, so no caller
pauses for longer in a large book, and short-lived processes finish each other's work.
"""

from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple

from leasebook.journal import Blobs
from leasebook.lifecycle.state import Rows, revived

from . import parts
from .parts import ABSENT, Part, Run

_FAN_IN = 4
_STEP_BLOCKS = 4096  # bounds a step whose rows are large
_CACHED_ROWS = 30_000


class Level(NamedTuple):
    runs: tuple[Run, ...]  # newest first
    merged: Run = ()  # what the merge of the oldest runs has produced so far
    resume_at: str = ""


Levels = tuple[Level, ...]


def levels_from(stored: Any) -> Levels:
    def run(items: Any) -> Run:
        return tuple(map(Part._make, items))

    return tuple(Level(tuple(map(run, runs)), run(merged), at) for runs, merged, at in stored)


def blob_names(levels: Levels) -> set[str]:
    return {part.name for level in levels for run in (*level.runs, level.merged) for part in run}


class Table(Rows):
    """As a dict, it holds the rows changed since the last flush; it finds the rest on demand."""

    def __init__(self, blobs: Blobs, levels: Levels = ()) -> None:
        self._blobs = blobs
        self._reader = parts.Reader(blobs)
        self._cache: dict[str, Any] = {}
        self._use(levels)

    def _use(self, levels: Levels) -> None:
        self.levels = levels
        self._runs = tuple(run for level in levels for run in level.runs)

    def __missing__(self, key: str) -> Any:
        if not self._runs:
            return None
        if (value := self._cache.get(key, ABSENT)) is ABSENT:
            value = self._reader.get(self._runs, key)
            if len(self._cache) >= _CACHED_ROWS:
                self._cache.clear()
            value = self._cache[key] = None if value is ABSENT else revived(key, value)
        return value

    def scan(self, prefix: str, after: str = "") -> Iterator[tuple[str, Any]]:
        start = max(prefix, after + "\0")
        recent = tuple(sorted(key for key in self if key.startswith(prefix) and key >= start))
        blocks = (recent[at : at + 64] for at in range(0, len(recent), 64))
        sources = [((keys, tuple(map(self.__getitem__, keys))) for keys in blocks)]
        for keys, values in parts.merged(
            [*sources, *(self._reader.blocks(run, start) for run in self._runs)]
        ):
            for key, value in zip(keys, values, strict=True):
                if not key.startswith(prefix):
                    return
                if value is not None:
                    yield key, revived(key, value)

    def written(self, seq: int, step_rows: int) -> Levels:
        """Put the recent rows on the blobs and advance the merges. The table itself is unchanged.

        A step must take in more rows than a flush brings, or the merges would fall behind.
        """
        levels = list(self.levels or (Level(()),))
        if keys := sorted(self):
            run = (parts.write(self._blobs, str(seq), keys, list(map(self.__getitem__, keys))),)
            levels[0] = levels[0]._replace(runs=(run, *levels[0].runs))
        for depth in range(len(levels)):
            if len(levels[depth].runs) >= _FAN_IN:
                self._merge_step(levels, depth, seq, max(step_rows, 2 * len(keys)))
        return tuple(levels)

    def flushed(self, levels: Levels) -> None:
        self._use(levels)
        self._cache = dict(self)
        self.clear()

    def _merge_step(self, levels: list[Level], depth: int, seq: int, step_rows: int) -> None:
        runs, merged, resume_at = levels[depth]
        keys: list[str] = []
        values: list[Any] = []
        finished = True
        sources = [self._reader.blocks(run, resume_at) for run in runs[-_FAN_IN:]]
        for blocks, (more_keys, more_values) in enumerate(parts.merged(sources)):
            if len(keys) >= step_rows or blocks >= _STEP_BLOCKS:
                resume_at, finished = more_keys[0], False
                break
            keys += more_keys
            values += more_values
        if depth == len(levels) - 1 and None in values:  # nothing older is left to hide
            kept = [value is not None for value in values]
            keys, values = list(compress(keys, kept)), list(compress(values, kept))
        if keys:
            merged += (parts.write(self._blobs, f"{seq}.{depth}", keys, values),)
        if not finished:
            levels[depth] = Level(runs, merged, resume_at)
            return
        levels[depth] = Level(runs[:-_FAN_IN])
        if depth == len(levels) - 1:
            levels.append(Level(()))
        levels[depth + 1] = levels[depth + 1]._replace(runs=(merged, *levels[depth + 1].runs))


class Overlay(Rows):
    """Changes that may yet be thrown away."""

    def __init__(self, below: Rows) -> None:
        self._below = below

    def __missing__(self, key: str) -> Any:
        return self._below[key]
