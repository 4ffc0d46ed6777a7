"""What the tests of copies, restores and repairs share."""

import shutil
import sqlite3
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from unittest.mock import patch

from msgpack import packb, unpackb

import leasebook
from leasebook.journal import locate

from ..golden.books import Golden
from ..support import A

GOLDEN = Golden("format-1-open")


def begun(location):
    with leasebook.open(location, create=True) as book:
        book.acquire("t", **A, scopes=["src/"])
        return book.renew("t", **A, expected_version=1)


def grants(location):
    """Whether the book is an authority: only those answer a check."""
    try:
        with leasebook.open(location) as book:
            book.check("t", generation=1)
    except leasebook.StoreError:
        return False
    except leasebook.Refused:
        pass
    return True


def format_1(tmp_path, kind):
    """A copy of a released book."""
    return GOLDEN.copied(kind, None, tmp_path)


def format_1_seal(records, cause, destination):
    now_us, skew_us = unpackb(records[-1])[2:4]
    return packb((31, 1, now_us, skew_us, True, None, cause, destination))


def interrupted(step, action, steps=("committed", "verified")):
    """Run `action`, with Ctrl-C before or after one of its steps. False if it had too few."""
    from leasebook.recovery import copying

    def interrupting(function):
        def wrapper(*arguments):
            for result in (lambda: None, lambda: function(*arguments)):
                value = result()
                if next(moments) == step:
                    raise KeyboardInterrupt
            return value

        return wrapper

    moments = count(1)
    with ExitStack() as patches:
        for name in steps:
            patches.enter_context(patch.object(copying, name, interrupting(getattr(copying, name))))
        try:
            action()
        except KeyboardInterrupt:
            return True
    return False


def sql(location, statement):
    if location.startswith("postgres"):
        import psycopg

        with psycopg.connect(location.rpartition("&book=")[0], autocommit=True) as connection:
            return connection.execute(statement).rowcount
    with closing(sqlite3.connect(locate(location).path)) as database, database:
        return database.execute(statement).rowcount


def delete_index(location):
    if "://" in location:
        assert sql(location, "DELETE FROM leasebook_blobs")
    else:
        shutil.rmtree(Path(location, "index"))
