"""The crash bench's independent reader, for tests that want events and not commits."""

from bench.crash.reader import read


def read_book(location):
    """Every record as a list, and the chain hash after the last."""
    commits, link = read(location)
    return [list(record) for commit in commits for record in commit], link
