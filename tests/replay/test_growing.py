"""Adding an operation and then a field, as the format page says; and meeting newer rules."""

import sys
from contextlib import closing, contextmanager
from unittest.mock import patch

import pytest
from attrs import define
from msgpack import packb, unpackb

import leasebook
from leasebook import replay
from leasebook.journal import locate
from leasebook.lifecycle import RULES_VERSION, decide, values
from leasebook.lifecycle.operations import OPERATIONS
from leasebook.lifecycle.operations.intents import arg, operation
from leasebook.lifecycle.operations.leases import OnTask
from leasebook.lifecycle.state.leases import LEASES
from leasebook.lifecycle.state.rows import ROWS, Row, row
from leasebook.replay.records import codec

from ..support import A, B, records_of, trouble

TAG = 99


@contextmanager
def release(newer):
    """This release with one more operation, or a newer one in which that has gained a field."""
    readers = patch.dict(codec.READERS, clear=True)  # they know the version
    with patch.dict(OPERATIONS), readers, pytest.MonkeyPatch.context() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("leasebook") and "RULES_VERSION" in vars(module):
                patches.setattr(module, "RULES_VERSION", RULES_VERSION + newer)
        patches.setattr(decide, "__defaults__", (RULES_VERSION + newer,))

        @operation("postpone", TAG, "task owner key" + " by_us" * newer)
        class Postpone(OnTask):
            owner: str = arg(values.name, "who holds the lease")
            key: str = arg(values.key, "its key")
            by_us: int = arg(values.duration_us, "how much later it ends", default=5, alias="by")

            def identity(self):
                return f"{self.tag}\0{self.task}\0{self.key}"

            def decide(self, state, now_us):
                lease = state[LEASES][self.task]
                later_us = self.by_us if newer else 5_000_000
                return (
                    lease.but(expires_us=lease.expires_us + later_us, version=lease.version + 1),
                )

        yield Postpone


def test_a_declared_operation_is_checked_stored_replayed_and_audited(directory):
    with release(newer=False) as postpone, leasebook.open(directory) as book:
        before = book.acquire("t", **A).lease
        first, again, bad = book.submit([postpone("t", **A), postpone("t", **A), postpone("", **A)])
        assert (first.lease.expires_at - before.expires_at).total_seconds() == 5
        assert (again.outcome, again.receipt) == ("replayed", first.receipt)
        assert (bad.code, bad.field) == ("invalid_argument", "task")
        assert [entry.kind for entry in replay.log(directory)] == ["acquire", "postpone"]
        assert replay.verify(directory).ok
    with trouble("format_too_new"):
        leasebook.open(directory)


def test_an_added_field_has_its_default_in_older_records(directory):
    with release(newer=False) as postpone, leasebook.open(directory) as book:
        book.submit([leasebook.Acquire(task, **A) for task in "tu"])
        (first,) = book.submit([postpone("t", **A)])
    with release(newer=True) as postpone, leasebook.open(directory) as book:
        same, other = book.submit([postpone("t", **A), postpone("t", **A, by=6)])
        assert (same.outcome, same.receipt) == ("replayed", first.receipt)
        assert (other.code, other.fields) == ("intent_mismatch", ["by"])
        book.submit([postpone("u", **A, by=6)])
        assert [entry.kind for entry in replay.log(directory)][3:] == ["upgrade", "postpone"]
    old, _, new = map(unpackb, records_of(directory)[1][2:])
    assert (old[1], new[1], new[5][3:]) == (RULES_VERSION, RULES_VERSION + 1, [6_000_000])


def test_only_an_older_record_may_lack_a_field_and_only_one_with_a_default():
    def decoded(rules, *fields):
        return codec.decode(packb([10, rules, 0, 0, True, ["a"], [TAG, *fields]]), 1).rows

    with release(newer=True), patch.dict(ROWS):

        @row(TAG, "name size")
        @define
        class Sized(Row):
            name: str
            size: int = 7

        assert decoded(RULES_VERSION, "n") == (Sized("n", 7),)
        assert decoded(RULES_VERSION + 1, "n", 8) == (Sized("n", 8),)
        for short in ((RULES_VERSION + 1, "n"), (RULES_VERSION,)):
            with trouble("book_damaged"):
                decoded(*short)


def test_a_record_of_newer_rules_stops_every_writer(book, location):
    book.acquire("t", **A)
    tag, _, *rest = unpackb(records_of(location)[1][0])
    with closing(locate(location).open()) as journal:
        while not journal.begin()[1]:
            pass
        assert journal.append([packb([tag, RULES_VERSION + 1, *rest])])
        journal.confirm()
    before = records_of(location)
    for call in (
        lambda: book.acquire("u", **B),
        lambda: book.renew("t", **A),
        lambda: leasebook.open(location),
        lambda: replay.verify(location),
    ):
        with trouble("format_too_new"):
            call()
    assert records_of(location) == before
