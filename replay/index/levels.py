"""The rows of a state on disk: recent changes in memory, over immutable sorted runs.

Each flush adds a run at level 0, and `_FAN_IN` runs of one level are merged into one of the next.
A merge advances by a bounded step at each flush and keeps its place in the checkpoint, so no caller
pauses for longer in a large book, and short-lived processes finish each other's work.
"""

from collections.abc import Callable, Iterator
from itertools import chain, compress, starmap
from operator import attrgetter
from typing import Any, NamedTuple

from leasebook.journal import Blobs
from leasebook.lifecycle.state.tables import State, Table

from . import parts
from .parts import Part, Run

_FAN_IN = 4
_STEP_BLOCKS = 4096  # bounds a step whose rows are large
_MERGED_ROWS = 256  # from memory at a time, since each step of a merge copies the rest of a block
_PRUNED_ROWS = 20_000  # in one step
_CACHED_ROWS = 15_000  # of each table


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


def _changed(state: State) -> tuple[list[str], list[Any]]:
    """The keys of the rows that it holds itself, in order, and their values as they are stored."""
    keys: list[str] = []
    values: list[Any] = []
    for table in sorted(state, key=attrgetter("prefix")):
        rows, flatten = state[table], table.flatten
        keys += map(table.prefix.__add__, names := sorted(rows))
        found = map(rows.get, names)
        values += (row and flatten(row) for row in found) if flatten else found
    return keys, values


class _Source(dict[str, Any]):
    """One table's share of the runs. It holds the rows that were used last."""

    def __init__(self, tables: DiskTables, table: Table[Any]) -> None:
        self._tables, self._prefix, self._revive = tables, table.prefix, table.revive

    def __missing__(self, key: str) -> Any:
        if len(self) >= _CACHED_ROWS:
            self.clear()
        value = self._tables.reader.get(self._tables.runs, self._prefix + key)
        self[key] = value = self._revive(value) if self._revive and value is not None else value
        return value

    def scan(self, prefix: str = "", after: str = "") -> Iterator[tuple[str, Any]]:
        start, prefix = self._prefix + max(prefix, after + "\0"), self._prefix + prefix
        runs = [self._tables.reader.blocks(run, start) for run in self._tables.runs]
        for keys, values in parts.merged(runs):
            for key, value in zip(keys, values, strict=True):
                if not key.startswith(prefix):
                    return
                if value is not None:
                    yield key[len(self._prefix) :], self._revive(value) if self._revive else value


class DiskTables:
    """The rows of all tables as of the last flush. A state holds those that have changed since."""

    def __init__(
        self, blobs: Blobs, levels: Levels = (), reader: parts.Reader | None = None
    ) -> None:
        self._blobs, self.reader = blobs, reader or parts.Reader(blobs)
        self._use(levels)

    def _use(self, levels: Levels) -> None:
        self.levels = levels
        self.runs = tuple(run for level in levels for run in level.runs)

    def source(self, table: Table[Any]) -> _Source | None:
        return _Source(self, table) if self.runs else None

    def rows(self, over: State | None = None) -> Iterator[tuple[str, Any]]:
        """Those of every table as they are stored, in order, with the changes in `over`."""
        keys, values = ([], []) if over is None else _changed(over)
        cuts = (slice(at, at + _MERGED_ROWS) for at in range(0, len(keys), _MERGED_ROWS))
        recent = ((tuple(keys[cut]), tuple(values[cut])) for cut in cuts)
        blocks = parts.merged([recent, *(self.reader.blocks(run, "") for run in self.runs)])
        return (row for row in chain.from_iterable(starmap(zip, blocks)) if row[1] is not None)

    def written(self, state: State, step_rows: int) -> Levels:
        """Store the state's changed rows and advance the merges. Nothing in memory changes.

        They share `step_rows`, or more if they would fall behind: each row passes every level.
        """
        keys, values = _changed(state)
        levels = list(self.levels or (Level(()),))
        if keys:
            run = (parts.write(self._blobs, str(state.seq), keys, values),)
            levels[0] = levels[0]._replace(runs=(run, *levels[0].runs))
        step_rows = max(step_rows, (len(levels) + 1) * len(keys))
        for depth in range(len(levels)):
            if step_rows > 0 and len(levels[depth].runs) >= _FAN_IN:
                step_rows -= self._merge_step(levels, depth, state.seq, step_rows)
        return tuple(levels)

    def pruned(
        self,
        levels: Levels,
        table: Table[Any],
        needless: Callable[[str, Any], bool],
        clean: set[str],
    ) -> tuple[Levels, bool]:
        """Rewrite some parts without a table's needless rows, and say whether those were the last.

        An older value that this uncovers must be needless too. `clean` gains the parts' names.
        """
        prefix, budget = table.prefix, _PRUNED_ROWS

        def rewritten(part: Part) -> Run:
            nonlocal budget
            if budget <= 0 or part.name in clean or not part.first[:3] <= prefix <= part.last:
                return (part,)
            budget -= part.rows
            rows = chain.from_iterable(starmap(zip, self.reader.blocks((part,), "")))
            kept = {
                key: value
                for key, value in rows
                if not (key.startswith(prefix) and needless(key[len(prefix) :], value))
            }
            if kept and len(kept) < part.rows:
                part = parts.write(self._blobs, f"of-{part.name[-8:]}", [*kept], [*kept.values()])
            clean.add(part.name)
            return (part,) if kept else ()

        def run(old: Run) -> Run:
            return tuple(chain.from_iterable(map(rewritten, old)))

        return tuple(Level(tuple(map(run, r)), run(m), at) for r, m, at in levels), budget > 0

    def flushed(self, state: State, levels: Levels) -> None:
        self._use(levels)
        for table, rows in state.items():
            rows.below = below = _Source(self, table)
            below.update(rows)
            rows.clear()

    def _merge_step(self, levels: list[Level], depth: int, seq: int, step_rows: int) -> int:
        """Returns how many rows it wrote."""
        runs, merged, resume_at = levels[depth]
        keys: list[str] = []
        values: list[Any] = []
        finished = True
        sources = [self.reader.blocks(run, resume_at) for run in runs[-_FAN_IN:]]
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
            return len(keys)
        levels[depth] = Level(runs[:-_FAN_IN])
        if depth == len(levels) - 1:
            levels.append(Level(()))
        levels[depth + 1] = levels[depth + 1]._replace(runs=(merged, *levels[depth + 1].runs))
        return len(keys)
