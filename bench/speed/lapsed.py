"""What lapsed leases and expired handoffs cost those who come after them."""

import asyncio
import os
import shutil
import statistics
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import leasebook

from . import features
from .peers import OWNER, Conflict, fresh_key
from .timing import paired, print_row, table, timed

_LIMIT = 1.5
_LIFE_SECONDS = 600


def _book(location, lapsing, now):
    """So many scoped leases and requests that will lapse, then 10 requests that will not."""
    options = {"clock": lambda: now}
    features.filled(location, lapsing, lapsing, 0, ttl=_LIFE_SECONDS, **options)
    asyncio.run(features.requests(location, lapsing, deadline=_LIFE_SECONDS, **options))
    asyncio.run(features.requests(location, 10, **options))
    return location


def _inbox(book):
    started = time.perf_counter()
    found = book.inbox("c")
    seconds = time.perf_counter() - started
    if len(found) != 10:
        raise Conflict(f"an inbox of 10 has {len(found)}")
    return seconds


def _acquire(scopes, book):
    task, holder = fresh_key(), {"owner": OWNER, "key": fresh_key()}
    seconds = timed(lambda: book.acquire(task, scopes=scopes, **holder))
    book.release(task, **holder)
    return seconds


# Each makes one call, and returns its seconds.
_CALLS = {
    "inbox of 10": _inbox,
    "acquire": partial(_acquire, []),
    "acquire, a file scope": partial(_acquire, ["src/p5/m5.py"]),
    "acquire, scope `**/*.md`": partial(_acquire, ["**/*.md"]),
}


@contextmanager
def _opened_copy(stage, model, now):
    """A handle on a copy, so that no earlier write has tidied up, and the seconds to open it."""
    location = shutil.copytree(model, stage.path())
    os.sync()  # or the first commit would pay for the copying
    started = time.perf_counter()
    with leasebook.open(location, clock=lambda: now) as book:
        yield book, time.perf_counter() - started
    shutil.rmtree(location)


def _later(stage, call, copies):
    def turn(book):
        samples, deadline = [], time.perf_counter() + 0.05 * stage.options.scale
        while not samples or time.perf_counter() < deadline:
            samples.append(call(book))
        return statistics.mean(samples)  # counts tidying that only some calls do

    with ExitStack() as stack:
        books = [stack.enter_context(copy())[0] for copy in copies]
        for book in books:
            call(book)
        return paired(*(partial(turn, book) for book in books), stage.rounds)


def _first(stage, call, copies, with_opening=False):
    def turn(copy):
        with copy() as (book, opening_seconds):
            return call(book) + opening_seconds * with_opening

    return paired(*(partial(turn, copy) for copy in copies), min(stage.rounds, 5))


def lapsed(stage):
    size, now = stage.options.lapsed, time.time()
    models = [_book(stage.path(), lapsing, now) for lapsing in (size, 0)]
    copies = [partial(_opened_copy, stage, model, now + 2 * _LIFE_SECONDS) for model in models]
    title = f"After {size:,} lapsed scoped leases and as many expired handoffs"
    headings = ["", "after them", "new book", "ratio", "middle half", ""]
    table(f"{title}; the target is {_LIMIT}×", headings, [])
    for name, call in _CALLS.items():
        for label, measure in ((name, _later), (f"{name}: a handle's first call", _first)):
            try:
                found = measure(stage, call, copies)
            except leasebook.Refused as refusal:
                print_row([label, f"`{refusal.code}`", "", "", "", "**refused**"])
            else:
                print_row([label, *found.cells(), "**over**" * (found.ratio > _LIMIT)])
    # Shows work that is done at opening. Any long history costs something there, so no target.
    found = _first(stage, _inbox, copies, with_opening=True)
    print_row(["opening and an inbox of 10", *found.cells(), "no target"])
