"""A restore or a repair never leaves two books of one id that grant."""

import os
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

import leasebook
from leasebook import replay
from leasebook.journal import locate
from leasebook.journal.files.store import FileStore

from ..conftest import STORES
from ..support import (
    COMMAND,
    ROOT,
    WINDOWS,
    A,
    B,
    Cli,
    eager,
    files_of,
    first_segment,
    flip,
    linux,
    posix,
    records_of,
    refused,
    trouble,
)
from ..test_examples import blocks
from .recovering import GOLDEN, begun, format_1, format_1_seal, grants, interrupted


@pytest.fixture
def backup(directory, place):
    begun(directory)
    leasebook.copy(directory, made := place("files"))
    return made


def damage(directory, text=b"src/"):
    flip(first_segment(directory), first_segment(directory).read_bytes().index(text))


@posix
def test_the_manual_leaves_one_book_that_grants_after_each_line(tmp_path):
    environment = os.environ | {"PATH": f"{Path(COMMAND[0]).parent}:{os.environ['PATH']}"}
    for line in blocks(ROOT / "docs/recovery.md", "bash").splitlines():
        subprocess.run(line, shell=True, cwd=tmp_path, env=environment, check=True)
        books = [mark.parent for mark in tmp_path.rglob("mark")]
        books += [f"sqlite://{database}" for database in tmp_path.rglob("*.db")]
        granting = []
        for location in filter(grants, books):
            with leasebook.open(location) as book:
                try:
                    granting.append(book.acquire(line, **A))
                except leasebook.Refused as refusal:
                    assert refusal.code == "grants_held"
        assert len(granting) <= 1, line
    assert granting


@pytest.mark.parametrize("stopped", [False, True])
def test_a_backup_is_not_restored_beside_its_live_source(location, store, place, stopped):
    begun(location)
    leasebook.copy(location, backup := place(store))
    before = records_of(location), records_of(backup)
    for to in (None, elsewhere := place(store)):
        with refused("source_active") as caught:
            leasebook.restore(backup, to, workers_stopped=stopped)
        assert caught.value.source == locate(location).location
    assert (records_of(location), records_of(backup)) == before
    with trouble("book_not_found"):
        leasebook.open(elsewhere)


def test_replace_puts_the_backup_where_workers_look_and_keeps_the_old_book(location, store, place):
    begun(location)
    leasebook.copy(location, backup := place("files"))
    with leasebook.open(location) as book:
        later = book.acquire("later", **B).lease
    before, untouched = records_of(location), files_of(backup)
    aside = Cli()("restore --workers-stopped", backup, "--replace", location)["kept_aside"]
    assert records_of(aside) == before and replay.verify(aside).ok
    assert all(files_of(backup)[path] == content for path, content in untouched.items())
    with trouble("book_sealed"):
        leasebook.open(aside, create=True)
    with leasebook.open(location) as book:
        assert book.acquire("later", **A).lease.generation > later.generation
    for second_authority in ({}, {"to": place(store)}):
        with refused("source_active"):
            leasebook.restore(aside, **second_authority)
    with trouble("book_sealed"):
        leasebook.restore(aside, replace=aside)

    undone = leasebook.restore(aside, replace=location)
    assert undone.kept_aside != aside
    assert records_of(location)[1][: len(before[1])] == before[1]
    assert list(map(grants, (location, aside, undone.kept_aside, backup))) == [True, *[False] * 3]


@posix
def test_a_worker_that_has_the_book_open_writes_nothing_to_the_one_that_was_replaced(
    location, place
):
    begun(location)
    leasebook.copy(location, backup := place("files"))
    with leasebook.open(location) as worker:
        worker.renew("t", **A, expected_version=2)
        before = records_of(location)
        aside = leasebook.restore(backup, replace=location).kept_aside
        with pytest.raises((leasebook.StoreError, leasebook.Refused)):
            worker.renew("t", **A, expected_version=3)
    assert records_of(aside) == before


@pytest.mark.parametrize("fate", ["renamed", "made anew", "damaged"])
def test_a_source_that_cannot_be_seen_is_not_taken_for_gone(directory, backup, place, fate):
    if fate == "damaged":
        damage(directory)
    else:
        os.rename(directory, place("files"))
    if fate == "made anew":
        begun(directory)
    for way in ({}, {"to": place("files")}, {"replace": place("files")}):
        with refused("source_active"):
            leasebook.restore(backup, workers_stopped=True, **way)
    done = leasebook.restore(backup, replace=directory)
    assert (done.kept_aside is None) == (fate == "renamed")
    assert grants(directory) and records_of(directory)[0] == records_of(backup)[0]


def test_a_backup_that_is_put_at_the_path_of_its_source_is_not_trusted(directory, backup, place):
    os.rename(directory, place("files"))  # as on another machine, where the source isn't seen
    os.rename(backup, directory)
    with refused("source_active"):
        leasebook.restore(directory)
    leasebook.restore(directory, replace=directory)
    assert grants(directory)


def test_a_source_is_followed_through_its_moves_and_a_backup_through_its_copies(
    directory, backup, place
):
    leasebook.copy(backup, second := place("sqlite"))
    shutil.rmtree(backup)
    leasebook.move(directory, between := place("sqlite"))
    leasebook.move(between, home := place("files"))
    for origin, way in (
        (second, {}),
        (second, {"replace": directory}),
        (directory, {"to": place("files")}),
    ):
        with refused("source_active") as caught:
            leasebook.restore(origin, **way)
        assert caught.value.source == home
    leasebook.restore(second, replace=home)
    assert list(map(grants, (directory, between, second, home))) == [False, False, False, True]


def test_a_damaged_source_is_followed_too(directory, backup, place):
    leasebook.move(directory, home := place("files"))
    damage(directory)
    for call, origin in ((leasebook.restore, backup), (leasebook.repair, directory)):
        with refused("source_active") as caught:
            call(origin, replace=directory)
        assert caught.value.source == home


def test_a_source_that_moves_during_the_restore_is_not_replaced(
    directory, backup, place, monkeypatch
):
    def replace_after_a_move(store, *arguments):
        leasebook.move(directory, home)
        return replace(store, *arguments)

    home, replace = place("files"), FileStore.replace
    monkeypatch.setattr(FileStore, "replace", replace_after_a_move)
    with refused("source_active") as caught:
        leasebook.restore(backup, replace=directory)
    assert "meanwhile" in caught.value.message
    assert (grants(directory), grants(home)) == (False, True)


def test_one_backup_restored_twice_leaves_one_authority(directory, backup, place):
    shutil.rmtree(directory)
    leasebook.restore(backup, first := place("files"), source_gone=True)
    for way in ({"to": place("files")}, {"replace": directory}):
        with refused("source_active") as caught:
            leasebook.restore(backup, **way)
        assert caught.value.source == first
    assert leasebook.restore(backup, second := place("files"), source_gone=True).sealed == (first,)
    assert list(map(grants, (backup, first, second))) == [False, False, True]


def test_a_source_that_was_said_to_be_gone_and_is_not_is_sealed(location, place):
    begun(location)
    leasebook.copy(location, backup := place("files"))
    with leasebook.open(location) as worker:
        worker.acquire("later", **B)
        assert leasebook.restore(backup, source_gone=True).sealed == (locate(location).location,)
        with trouble("book_sealed"):
            worker.acquire("u", **B)
    leasebook.restore(location, replace=backup)  # so the mistake lost nothing
    assert "later" in [entry.task for entry in replay.log(backup)]


def test_a_copy_without_a_seal_needs_a_word_and_is_sealed_once_it_was_used(directory, place):
    begun(directory)
    snapshot, standby = (shutil.copytree(directory, place("files")) for _ in range(2))
    for way in ({}, {"workers_stopped": True}, {"to": place("files")}):
        with refused("source_active"):
            leasebook.restore(snapshot, **way)
    assert leasebook.restore(snapshot, replace=directory).sealed == (snapshot,)
    assert (grants(snapshot), grants(directory)) == (False, True)
    leasebook.restore(standby, source_gone=True, workers_stopped=True)
    with leasebook.open(standby) as book:
        assert book.inspect("t").status == "revoked"
        assert book.acquire("u", **A).lease.generation > 10**15


def test_a_backup_of_format_1_does_not_say_where_its_source_is(tmp_path, place):
    source, backup = format_1(tmp_path, "files"), place("sqlite")
    book_id, records = records_of(GOLDEN.path / "book")
    locate(backup).create(book_id, [records, [format_1_seal(records, "backup", None)]])
    for way in ({}, {"to": place("files")}, {"replace": place("files")}):
        with refused("source_active") as caught:
            leasebook.restore(backup, **way)
        assert caught.value.source is None
    aside = leasebook.restore(backup, replace=source).kept_aside
    assert records_of(aside) == (book_id, records)
    assert grants(source) and replay.verify(source).ok


def test_a_fork_is_another_book_and_cannot_displace_the_real_one(directory, backup, place):
    before = records_of(directory), records_of(backup)
    Cli()("restore --fork --workers-stopped", backup, "--to", fork := place("sqlite"))
    assert records_of(fork)[0] != before[0][0] and replay.verify(fork).ok
    with leasebook.open(fork) as drill:
        assert drill.inspect("t").status == "revoked"
    leasebook.copy(fork, of_fork := place("files"))
    for gone in (False, True):
        with refused("destination_exists"):
            leasebook.restore(of_fork, replace=directory, source_gone=gone)
    assert (records_of(directory), records_of(backup)) == before and grants(fork)


@posix
def test_a_link_to_the_source_is_the_source(directory, backup, place):
    os.symlink(directory, link := place("files"))
    leasebook.restore(backup, replace=link)
    assert os.path.islink(link) and grants(directory)


@linux
def test_a_book_whose_path_is_not_text_can_be_copied_and_replaced(tmp_path, place):
    begun(source := tmp_path / os.fsdecode(b"\xff"))
    leasebook.copy(source, backup := place("files"))
    with refused("source_active"):
        leasebook.restore(backup)
    assert leasebook.restore(backup, replace=source).kept_aside


@pytest.mark.skipif(WINDOWS, reason="needs PostgreSQL")
def test_no_password_is_stored_or_shown(place):
    begun(source := place("postgres") + "&password=hunter2")
    cli = Cli(source)
    shown = cli("copy", backup := place("files"))
    refusal = cli("restore", backup, status=1)
    done = cli("restore", backup, "--replace", refusal["source"])
    assert "hunter2" not in f"{shown}{refusal}{done}{files_of(backup)}{records_of(source)}"


@pytest.mark.parametrize(
    "way",
    [
        {"fork": True},
        {"fork": True, "replace": "x"},
        {"fork": True, "to": "x", "source_gone": True},
        {"to": "x", "replace": "y"},
        {"replace": True},
        {"source_gone": "no"},
    ],
)
def test_options_that_contradict_each_other_are_refused(backup, way, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for call in (leasebook.restore, leasebook.repair):
        with refused("invalid_argument"):
            call(backup, **way)


def test_a_book_that_grants_despite_old_damage_is_not_repaired_beside_itself(directory, place):
    with eager(directory, time.time) as book:
        for task in ("kept", "damaged", *map(str, range(80))):
            book.acquire(task, **A)
    damage(directory, b"damaged")
    assert grants(directory)
    with refused("source_active"):
        leasebook.repair(directory, place("files"), workers_stopped=True)
    segment = first_segment(directory).read_bytes()
    aside = Cli(directory)("repair --replace", directory)["written"]["kept_aside"]
    assert first_segment(aside).read_bytes() == segment
    assert (grants(aside), grants(directory), replay.verify(directory).ok) == (False, True, True)
    assert leasebook.repair(aside).kept == 1


def test_a_damaged_backup_is_not_repaired_into_a_second_authority(directory, backup, place):
    flip(first_segment(backup), 70)
    for way in ({"to": place("files")}, {"replace": backup}):
        with refused("source_active") as caught:
            leasebook.repair(backup, **way)
        assert caught.value.source == directory


@pytest.mark.parametrize(
    ("way", "kind"),
    [("replace", kind) for kind in STORES] + [(way, "files") for way in ("gone", "fork", "repair")],
)
def test_an_interrupted_restore_is_finished_by_running_it_again(place, way, kind):
    for step in count(1):
        begun(source := place(kind))
        leasebook.copy(source, backup := place("files"))
        target, (book_id, records) = place("files"), records_of(source)
        call, origin, options = {
            "replace": (leasebook.restore, backup, {"replace": source}),
            "gone": (leasebook.restore, backup, {"to": target, "source_gone": True}),
            "fork": (leasebook.restore, backup, {"to": target, "fork": True}),
            "repair": (leasebook.repair, source, {"replace": source}),
        }[way]
        if way == "repair":
            Path(source, "mark").unlink()

        def run(call=call, origin=origin, options=options):
            call(origin, **options)

        if not interrupted(step, run, ("create", "verified", "committed")):
            break
        assert way == "fork" or not (grants(source) and grants(target))
        result = options.get("replace", target)
        if not (grants(result) and records_of(result)[1] != records):
            run()
        assert [entry.kind for entry in replay.log(result)][-2:] == ["seal", "activate"]
        assert grants(result) and grants(source) == (way != "gone")
        assert records_of(result)[1][:2] == records
        assert (records_of(result)[0] == book_id) == (way != "fork")
    assert step > 6


def test_an_unfinished_restore_is_not_finished_with_another_backup(directory, backup, place):
    with leasebook.open(directory) as book:
        book.acquire("later", **B)
    leasebook.copy(directory, newer := place("files"))
    target = place("files")
    assert interrupted(2, lambda: leasebook.restore(backup, target, source_gone=True), ["create"])
    with refused("destination_exists"):
        leasebook.restore(newer, target, source_gone=True)
    assert (grants(directory), grants(target)) == (True, False)


@pytest.mark.parametrize("call", [leasebook.restore, leasebook.repair])
def test_a_sqlite_book_that_was_left_half_replaced_is_replaced_by_the_next_run(
    place, monkeypatch, call
):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    begun(source := place("sqlite"))
    leasebook.copy(source, origin := place("files"))
    if call is leasebook.repair:
        with closing(sqlite3.connect(locate(origin := source).path)) as db, db:
            db.execute("UPDATE leasebook_commits SET body = hash WHERE seq = 2")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("leasebook.journal.sqlite.replacing.finish", interrupt)
        call(origin, replace=source)
    assert not grants(source)
    call(origin, replace=source)
    assert grants(source)
