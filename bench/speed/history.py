"""What a long history costs: the fold, the audit, opening, and memory."""

import os
import statistics
import subprocess
import sys
from contextlib import closing
from itertools import count

import leasebook
from leasebook import Acquire, Release, Renew, replay
from leasebook.journal import locate

from . import peers
from .peers import KEY, OWNER, PROGRAM, TTL, fresh_key
from .timing import compare, duration, in_own_process, peak_megabytes, table, timed, typical

_LIVE = [f"live-{number}" for number in range(100)]
OPERATIONS = (
    "open, renew, close",
    "renew",
    "acquire a new task",
    "duplicate of one of the oldest intents",
)


def fill(location, events, finished):
    """100 leases that are renewed throughout, among tasks that are acquired and finished."""
    holder = {"owner": OWNER, "key": KEY}
    with leasebook.open(location, create=True) as book:
        book.submit([Acquire(task, ttl=86_400, **holder) for task in _LIVE])
        rounds = (events - 2 * finished) // 100
        for version in range(1, rounds):
            batch = [Renew(task, expected_version=version, **holder) for task in _LIVE]
            for _ in range(
                finished * version // (rounds - 1) - finished * (version - 1) // (rounds - 1)
            ):
                task, once = fresh_key(), {"owner": OWNER, "key": fresh_key()}
                batch += [Acquire(task, **once), Release(task, done=True, **once)]
            book.submit(batch)
    return peak_megabytes()


def _one_commit_each(source, destination):
    """The same events, as if each had been a commit of its own.

    Through public calls each would need its own sync, so this uses the journal directly.
    """
    with closing(locate(source).open(readonly=True)) as journal:
        batches = ([record] for records in journal.scan() for record in records)
        locate(destination).create(journal.book_id, batches)
    leasebook.open(destination).close()
    return destination


def _book(stage, events, finished):
    filled = stage.path()
    writer_megabytes = in_own_process(fill, filled, events, finished)
    return _one_commit_each(filled, stage.path()), writer_megabytes


def _audit_megabytes(function, location):
    getattr(replay, function)(location)
    return peak_megabytes()


def folds(stage):
    location, _ = _book(stage, 100_000, 0)
    works = {
        "fold": lambda: replay.state(location).seq,
        "verify": lambda: replay.verify(location).seq,
    }
    for kind, where in stage.peers("eventsourcing").values():
        peer, versions = kind(where), dict.fromkeys(_LIVE, 1)
        for task in _LIVE:
            peer.acquire(task)
        for _ in range(999):
            versions = dict(zip(_LIVE, peer.renew_many(versions), strict=True))
        works["eventsourcing"] = peer.replay
    if any(work() != 100_000 for work in works.values()):
        raise peers.Conflict("a replay missed events")
    times = [{name: timed(work) for name, work in works.items()} for _ in range(3)]
    rates = {name: 100_000 / statistics.median(t[name] for t in times) for name in works}
    for ours in ("fold", "verify"):
        pair = {name: rate for name, rate in rates.items() if name in (ours, "eventsourcing")}
        compare(f"Events replayed from 100,000: {ours}", pair)


def audit_memory(stage):
    location, larger = (_book(stage, events, 0)[0] for events in (100_000, 1_000_000))
    rows = [
        [
            name,
            *(f"{in_own_process(_audit_megabytes, name, at):.0f} MB" for at in (location, larger)),
        ]
        for name in ("state", "verify", "report")
    ]
    rows.append(
        [
            "size of the report",
            *(f"{len(replay.report(at)) // 1000} kB" for at in (location, larger)),
        ]
    )
    table(
        "Peak memory of the audit, on the same 100 tasks", ["", "100,000 events", "1,000,000"], rows
    )


def operations(location, book):
    versions, oldest = {task: book.inspect(task).version for task in _LIVE[:2]}, count()

    def renew(book, task):
        book.renew(task, owner=OWNER, key=KEY, expected_version=versions[task])
        versions[task] += 1

    def opening():
        with leasebook.open(location) as opened:
            renew(opened, _LIVE[0])

    def duplicate():  # each time another, so that no cache has it
        version, task = divmod(next(oldest), 100)
        reply = book.renew(_LIVE[task], owner=OWNER, key=KEY, expected_version=version + 1)
        if reply.outcome != "replayed":
            raise peers.Conflict

    def acquire():
        book.acquire(fresh_key(), owner=OWNER, key=KEY)

    works = opening, lambda: renew(book, _LIVE[1]), acquire, duplicate
    return dict(zip(OPERATIONS, works, strict=True))


def _working_megabytes(location):
    with leasebook.open(location) as book:
        for work in operations(location, book).values():
            typical(work, 100)
    return peak_megabytes()


def sizes(stage):
    counts = (10_000, 1_000_000, *([10_000_000] if stage.huge else []))
    made = [_book(stage, events, events // 10) for events in counts]
    books = [leasebook.open(location) for location, _ in made]
    by_size = [operations(book.location, book) for book in books]
    rows = []
    for name in OPERATIONS:
        times = [[typical(works[name], 60) for works in by_size] for _ in range(5)]
        small, *large = map(statistics.median, zip(*times, strict=True))
        rows.append([name, duration(small), *(f"{duration(t)} ({t / small:.2f}×)" for t in large)])
    rows.append(
        [
            "memory of a worker",
            *(f"{in_own_process(_working_megabytes, at):.0f} MB" for at, _ in made),
        ]
    )
    rows.append(["memory of the process that wrote it all", *(f"{mb:.0f} MB" for _, mb in made)])
    table(
        "By history size; a tenth as many tasks are finished",
        ["", *(f"{n:,}" for n in counts)],
        rows,
    )


def renew_commands(location, versions):
    """Makes a book with one lease, and returns the command that renews it at each version."""
    with leasebook.open(location, create=True) as book:
        book.acquire("task-8c1f0f6e", owner=OWNER, key=KEY, ttl=TTL)
    renew = [PROGRAM, "renew", "task-8c1f0f6e", "--book", location, "--owner", OWNER, "--key", KEY]
    return ([*renew, f"--expected-version={version}"] for version in versions)


def command_line(stage):
    """A book that only short-lived commands write, so that they must keep its index fresh too."""
    location, versions = stage.path(), count(1)
    renews = renew_commands(location, versions)
    imports = [sys.executable, "-c", "import attrs, msgpack"]

    def run(command):
        return timed(lambda: subprocess.run(command, check=True, capture_output=True))

    rows = []
    for written in (0, 5000):
        for _ in range(written):
            with leasebook.open(location) as book:
                book.renew("task-8c1f0f6e", owner=OWNER, key=KEY, expected_version=next(versions))
        pairs = [(run(next(renews)), run(imports)) for _ in range(30)]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        rows.append([f"{written:,}", duration(ours), duration(theirs), f"{ours / theirs:.2f}×"])
    headings = [
        "earlier short-lived writers",
        "leasebook renew",
        "importing attrs and msgpack",
        "ratio",
    ]
    table("A whole process", headings, rows)
    with closing(locate(location).open(readonly=True)) as journal:
        alone = len(journal.read(journal.latest(), 1)[0])
    with open(os.path.join(location, f"{1:020}.seg"), "rb") as segment:
        framed = len(segment.read().rstrip(b"\0")) / next(versions)
    table("Journal bytes for a renew", ["as a commit", "its record"], [[f"{framed:.0f}", alone]])
