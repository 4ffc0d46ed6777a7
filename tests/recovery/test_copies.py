import sqlite3
import time
from contextlib import closing
from itertools import product
from pathlib import Path

import pytest

import leasebook
from leasebook import replay
from leasebook.journal import locate
from leasebook.journal.files import frames
from leasebook.replay.audit.offline import reading

from ..conftest import STORES, Clock
from ..support import A, B, Cli, eager, files_of, first_segment, flip, records_of, refused, trouble
from .recovering import GOLDEN, begun, format_1, format_1_seal, grants, interrupted


@pytest.mark.parametrize(("one", "other"), list(product(STORES, repeat=2)))
def test_copy_and_move_between_any_two_stores(place, one, other):
    source, backup, destination = place(one), place(other), place(other)
    renewed = begun(source)
    head = replay.verify(source).head
    with leasebook.open(source) as worker:
        leasebook.copy(source, backup)
        worker.renew("t", **A, expected_version=2)
        leasebook.move(source, destination)
        for call in (
            lambda: worker.renew("t", **A, expected_version=3),
            lambda: worker.inspect("t"),
        ):
            with trouble("book_sealed"):
                call()
    assert all(replay.verify(book, head=head).ok for book in (source, backup, destination))
    with leasebook.open(destination) as moved:
        assert moved.renew("t", **A, expected_version=1).receipt == renewed.receipt
        assert moved.renew("t", **A, expected_version=3).held


def test_a_backup_opened_by_mistake_grants_nothing(location, store, place):
    begun(location)
    Cli(location)("copy", backup := place(store))
    with leasebook.open(backup, create=True) as book:
        assert book.inspect("t").owner == "a"
        for call in (
            lambda: book.acquire("u", **B),
            lambda: book.acquire("t", **A, scopes=["src/"]),
            lambda: book.check("t", generation=1),
        ):
            with trouble("book_sealed"):
                call()
    with refused("destination_exists"):
        leasebook.copy(location, backup)
    with refused("not_the_authority"):
        leasebook.move(backup, place(store))


def test_a_restored_book_waits_for_lost_leases_and_repeats_no_number(directory, place):
    begun(directory)
    leasebook.copy(directory, backup := place("files"))
    with leasebook.open(directory) as original:
        lost = [
            original.transfer("t", **A, new_owner="b", new_key="b"),
            original.acquire("unseen", **B),
        ]
    clock = Clock()
    clock.now = time.time()
    for first in (True, False):  # the second restore loses what the first one granted
        restored = leasebook.restore(backup, replace=directory, clock=clock).location
        with leasebook.open(restored, clock=clock) as book:
            with refused("lease_not_active"):
                book.renew("t", **A, expected_version=2)
            clock.step(86_399)
            with refused("grants_held"):
                book.acquire("unseen", owner="c", key="c")
            clock.step(1)
            granted = [book.acquire(task, owner="c", key="c") for task in ("t", "unseen")]
        for before, after in zip(lost, granted, strict=True):
            for number in ("generation", "fence", "version"):
                assert getattr(after.lease, number) > getattr(before.lease, number)
        assert replay.verify(restored).ok
        assert ("by a restore" in next(replay.explain(restored, "t"))) == first
        lost = granted


def test_confirming_that_workers_are_stopped_ends_the_wait(location, store, place):
    cli = Cli(location)
    cli("copy", backup := place(store))
    assert cli("restore --source-gone", backup)["grants_held_for"] == 86_400
    assert Cli(backup)("acquire t --owner a", status=1)["code"] == "grants_held"
    cli("restore --workers-stopped", backup)
    assert Cli(backup)("acquire t --owner a")["lease"]["generation"] > 10**15


@pytest.mark.parametrize("step", range(1, 8))
def test_an_interrupted_move_never_leaves_two_authorities_and_can_be_run_again(
    location, store, place, step
):
    begun(location)
    destination = place(store)
    assert interrupted(step, lambda: leasebook.move(location, destination))
    assert not (grants(location) and grants(destination))
    for _ in range(2):
        leasebook.move(location, destination)
    assert (grants(location), grants(destination)) == (False, True)
    for second_authority in (
        lambda: leasebook.move(location, place(store)),
        lambda: leasebook.restore(location),
    ):
        with refused("not_the_authority"):
            second_authority()


def test_the_copy_of_an_abandoned_move_cannot_be_moved_into_service(directory, place):
    begun(directory)
    abandoned, chosen = place("files"), place("files")
    assert interrupted(5, lambda: leasebook.move(directory, abandoned))
    leasebook.move(directory, chosen)
    with refused("not_the_authority"):
        leasebook.move(abandoned, place("files"))
    with refused("source_active"):
        leasebook.restore(abandoned)
    assert [grants(book) for book in (directory, abandoned, chosen)] == [False, False, True]


def test_repeating_a_move_does_not_unseal_a_destination_that_is_moving_on(directory, place):
    begun(directory)
    leasebook.move(directory, second := place("files"))
    assert interrupted(5, lambda: leasebook.move(second, place("files")))
    with refused("not_the_authority"):
        leasebook.move(directory, second)
    assert not grants(second)


@pytest.mark.parametrize("kind", STORES[:2])
def test_a_copy_upgrades_nothing_in_a_source_of_format_1(tmp_path, place, kind):
    source = format_1(tmp_path, kind)
    before = records_of(source)
    leasebook.copy(source, backup := place(kind))
    with refused("source_active"):
        leasebook.restore(backup)
    assert records_of(source) == before
    with reading(source) as history:
        assert history.journal.format == 1
    assert [entry.kind for entry in replay.log(backup)][len(before[1]) :] == ["upgrade", "seal"]


@pytest.mark.parametrize("step", [1, 3, 4, 5, 6])
@pytest.mark.parametrize("copied", [False, True])
def test_a_move_that_was_begun_under_format_1_can_be_finished(place, copied, step):
    source, destination = place("files"), place("sqlite")
    book_id, records = records_of(GOLDEN.path / "book")
    records.append(format_1_seal(records, "moving", locate(destination).location))
    for location in (source, destination)[: 1 + copied]:
        locate(location).create(book_id, [records])
    assert interrupted(step, lambda: leasebook.move(source, destination))
    for _ in range(2):
        leasebook.move(source, destination)
    assert (grants(source), grants(destination)) == (False, True)
    assert replay.verify(source).ok and replay.verify(destination).ok


def test_a_move_to_an_unusable_place_seals_nothing(directory, live, tmp_path):
    with trouble("store_unavailable"):
        leasebook.move(directory, tmp_path)
    with refused("destination_exists"):
        leasebook.move(directory, directory)
    assert live.acquire("t", **A).receipt.seq == 1


def test_repair_says_what_is_lost_and_leaves_the_original_alone(cli, directory, place):
    with leasebook.open(directory) as book:
        for task in ("kept", "damaged", "beyond"):
            book.acquire(task, **A)
    assert cli("repair")["verdict"] == "sound"
    flip(first_segment(directory), first_segment(directory).read_bytes().index(b"damaged"))
    before = files_of(directory)
    report = cli("repair", status=4)
    assert (report["kept"], report["lost"], report["lost_tasks"]) == (1, 2, ["beyond"])
    cli("repair --workers-stopped --source-gone --to", repaired := place("files"))
    assert files_of(directory) == before
    assert records_of(repaired)[1][0] in before[first_segment(directory)]
    with leasebook.open(repaired) as book:
        assert book.inspect("kept").status == "revoked"
        assert book.acquire("beyond", **B).lease.generation > 10**15


@pytest.mark.parametrize("harm", ["header", "mark"])
def test_repair_loses_no_event_to_a_bad_header_or_mark(directory, place, harm):
    begun(directory)
    if harm == "mark":
        Path(directory, "mark").unlink()
    else:
        flip(first_segment(directory), frames.SEGMENT_HEADER_BYTES - 9)
    found = leasebook.repair(directory, place("sqlite"), source_gone=True)
    assert (found.kept, found.lost, found.written.grants_held_for) == (2, 0, 86_400)


@pytest.mark.parametrize("store", STORES[1:])
@pytest.mark.parametrize(
    "harm", ["DELETE FROM {} WHERE seq = 2", "UPDATE {} SET body = hash WHERE seq = 2"]
)
def test_a_sql_store_notices_a_lost_or_changed_commit(request, location, store, place, harm):
    begun(location)
    if store == "postgres":
        request.getfixturevalue("postgres").sql(
            harm.format(location.rpartition("=")[2] + ".leasebook_commits")
        )
    else:
        with closing(sqlite3.connect(leasebook.journal.locate(location).path)) as db, db:
            db.execute(harm.format("leasebook_commits"))
    with trouble("book_damaged"):
        leasebook.open(location)
    diagnosis = leasebook.repair(location, place("files"), source_gone=True)
    assert (diagnosis.kept, diagnosis.lost) == (1, 1)


def test_a_move_leaves_a_book_with_old_damage_in_service(directory, place):
    with eager(directory, time.time) as book:
        for number in range(20):
            book.acquire(f"t{number}", **A)
    flip(first_segment(directory), 120)
    with trouble("book_damaged"):
        leasebook.move(directory, place("files"))
    with leasebook.open(directory) as book:
        assert book.acquire("new", **A).held
