"""A SQL table that rejects the write of a holder who paused for too long.

python examples/fenced_table.py BOOK
"""

import secrets
import sqlite3
import sys

import leasebook


def write(db, task, generation, result):
    """The comparison and the write are one statement, so nothing can come between them."""
    changed = db.execute(
        "INSERT INTO results VALUES (?, ?, ?) ON CONFLICT DO UPDATE "
        "SET generation = excluded.generation, result = excluded.result "
        "WHERE excluded.generation >= generation",
        (task, generation, result),
    ).rowcount
    print(f"generation {generation} writes {result!r}: {'accepted' if changed else 'rejected'}")


def main(location):
    db = sqlite3.connect(":memory:", isolation_level=None)
    db.execute("CREATE TABLE results (task TEXT PRIMARY KEY, generation INTEGER, result TEXT)")
    with leasebook.open(location, create=True) as book:
        slow = book.acquire("report", owner="slow", key=secrets.token_hex(), ttl=0.2).lease
        with book.hold("report", owner="quick", wait=5) as held:
            write(db, "report", held.generation, "fresh")
        write(db, "report", slow.generation, "stale")
    print("the table has", db.execute("SELECT result FROM results").fetchone()[0])


if __name__ == "__main__":
    main(sys.argv[1])
