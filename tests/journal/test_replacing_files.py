"""Replacing the book in a directory."""

import os
import stat
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

from leasebook.journal import StoreError
from leasebook.journal.base import Stale
from leasebook.journal.files.store import FileStore
from leasebook.journal.local.disk import Disk

from ..support import files_of, posix, records_of, trouble

OLD = bytes(16 * [1]), [bytes([n]) * 200 for n in range(4)]
NEW = bytes(16 * [2]), [bytes([n]) * 200 for n in range(10, 15)]


def parts(book):
    return book[0], [[record] for record in book[1]]


def store_at(path, **options):
    return FileStore(str(path), segment_bytes=400, **options)


def dying_at(step):
    """A disk that does nothing from that change on, as if its process had been killed."""
    changes = count(1)

    def dying(name):
        def method(self, *arguments):
            if next(changes) >= step:
                raise KeyboardInterrupt
            return getattr(super(kind, self), name)(*arguments)

        return method

    names = ("create", "write", "rename", "remove", "make_directory")
    kind = type("Dying", (Disk,), {name: dying(name) for name in names})
    return kind()


@pytest.mark.parametrize("finisher", ["a worker", "the same call"])
def test_a_kill_at_any_step_leaves_one_whole_book_and_loses_nothing(tmp_path, finisher):
    outcomes = set()
    for step in count(1):
        store = store_at(path := tmp_path / str(step))
        store.create(*parts(OLD))
        try:
            store_at(path, disk=dying_at(step)).replace(*parts(NEW))
            break
        except KeyboardInterrupt:
            pass
        assert not store.create(bytes(16))
        if finisher == "a worker":
            store.open().close()
            assert records_of(path) in (OLD, NEW)
            outcomes.add(records_of(path)[0])
        if finisher != "a worker" or records_of(path) == OLD:
            store.replace(*parts(NEW))
        assert (records_of(path), records_of(path / "replaced-1")) == (NEW, OLD)
        assert not [name for name in os.listdir(path) if "incoming" in name or "outgoing" in name]
        with trouble("book_sealed"):
            store_at(path / "replaced-1").open()
    assert step > 20 and len(outcomes) == 2 * (finisher == "a worker")


@posix
def test_open_handles_are_stale_and_permissions_stay(tmp_path):
    store_at(path := tmp_path / "book", shared=True).create(*parts(OLD))
    before = os.stat(path)
    with closing(store_at(path).open()) as journal:
        while not journal.begin()[1]:
            pass
        journal.abort()
        aside = store_at(path).replace(*parts(NEW))
        for call in (journal.latest, journal.begin):
            with pytest.raises(Stale):
                call()
    assert os.path.samestat(before, os.stat(path)) and records_of(aside) == OLD
    assert {stat.S_IMODE(file.stat().st_mode) for file in files_of(path)} == {0o660}


def test_a_failure_while_the_new_book_is_written_changes_nothing(tmp_path):
    def failing():
        yield from parts(NEW)[1]
        raise StoreError("book_damaged", "the backup can't be read")

    (store := store_at(tmp_path)).create(*parts(OLD))
    store.open().close()
    before = files_of(tmp_path)
    with trouble("book_damaged"):
        store.replace(NEW[0], failing())
    assert files_of(tmp_path) == before


def test_only_a_book_in_service_is_replaced(tmp_path):
    Path(tmp_path, "notes").write_text("mine")
    for path in (tmp_path, tmp_path / "nothing"):
        with trouble("book_not_found"):
            store_at(path).replace(*parts(NEW))
    (store := store_at(tmp_path / "book")).create(*parts(OLD))
    with trouble("book_sealed"):
        store_at(store.replace(*parts(NEW))).replace(*parts(NEW))
