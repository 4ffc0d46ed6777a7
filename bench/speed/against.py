"""This tree beside a Git revision, row by row, in the same run."""

from contextlib import ExitStack
from functools import partial

from .. import revisions
from ..servers import Missing
from .rows import ROWS
from .timing import paired, print_row, table
from .workers import serve_rows, take_turn, worker

_LIMIT = 1.1


def chosen(words):
    """The names of the rows that have any of the words."""
    return [name for name in ROWS if any(word.lower() in name.lower() for word in words)]


def _databases(stage):
    """One for each side, because each installs its own version of the schema."""
    if not (server := stage.postgres()):
        return None
    names = ("this_tree", "other_rev")
    for name in names:
        server.sql(f"CREATE DATABASE {name}")
    return [f"{server.url.rpartition('/')[0]}/{name}" for name in names]


def _compare(stage, sides, name, databases):
    for side, database in zip(sides, databases or (None, None), strict=True):
        side.send((name, database))
    for side in sides:
        side.recv()
    seconds = ROWS[name].seconds * stage.options.scale
    for side in sides:
        take_turn(side, seconds)  # unmeasured, for lazy imports and caches
    found = paired(*(partial(take_turn, side, seconds) for side in sides), stage.rounds)
    for side in sides:
        take_turn(side, None)
    return found


def compared(stage, revision, words):
    """Yields the name and the times of each row that has any of the words."""
    names, directories = chosen(words), (stage.path(), stage.path())
    try:
        revisions.install_revision(directories[1], revision)
    except Missing as missing:
        print(f"\nMissing from the comparison: {missing}")
        return
    revisions.install_tree(directories[0])
    on_postgres = [name for name in names if "PostgreSQL" in name]
    if not (databases := on_postgres and _databases(stage)):
        names = [name for name in names if name not in on_postgres]
    with ExitStack() as stack:
        sides = [stack.enter_context(worker(serve_rows, where)) for where in directories]
        for name in names:
            try:
                yield name, _compare(stage, sides, name, databases)
            except EOFError, ConnectionError:
                raise SystemExit(f"A worker failed in the row {name!r}.") from None


def against(stage):
    revision, slower = stage.options.revision, []
    headings = ["", "this tree", revision, "ratio", "middle half", ""]
    table(f"Time for each operation, against {revision}; above 1 is slower", headings, [])
    for name, found in compared(stage, revision, stage.options.rows or [""]):
        slower.append(found.ratio > _LIMIT)
        print_row([name, *found.cells(), "**slower**" * slower[-1]])
    print(f"\n{sum(slower)} of {len(slower)} rows are more than {_LIMIT - 1:.0%} slower.")
