"""A Book that is passed to another process."""

import multiprocessing
import os
import pickle
import shutil

import pytest

import leasebook
from bench.servers import until

from ..support import START, A, B, posix, refused, trouble

PATIENCE = 60


@pytest.fixture(scope="module")
def pool():
    with multiprocessing.get_context("spawn").Pool(1) as started:
        yield started


def acquire(book, holder):
    return book.acquire("t", **holder)


def stopped_clock():
    return START


def test_replies_and_refusals_come_back_from_a_spawn_pool(pool, location):
    with leasebook.open(location) as book:
        reply = pool.apply_async(acquire, (book, A)).get(PATIENCE)
        assert reply.held and reply.lease == book.inspect("t")
        with refused("lease_held") as caught:
            pool.apply_async(acquire, (book, B)).get(PATIENCE)
        assert caught.value.expires_at == reply.lease.expires_at


def test_a_relative_path_and_the_options_hold_in_another_directory(pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with leasebook.open("tasks.book", create=True, clock=stopped_clock) as book:
        os.mkdir("elsewhere")
        monkeypatch.chdir("elsewhere")
        assert pool.apply_async(acquire, (book, A)).get(PATIENCE).receipt.at.timestamp() == START
        assert book.head == 1 and os.listdir() == []


def test_a_book_that_only_reads_stays_so(directory):
    with (
        leasebook.open(directory, readonly=True) as book,
        pickle.loads(pickle.dumps(book)) as copy,
    ):
        with pytest.raises(leasebook.Error) as expected:
            acquire(book, A)
        with refused(expected.value.code, leasebook.Error):
            acquire(copy, A)
        assert copy.head == 0


def test_a_book_that_has_gone_is_an_error_and_hangs_no_pool(pool, place):
    (book := leasebook.open(location := place("files"), create=True)).close()
    shutil.rmtree(location)
    with trouble("book_not_found"):
        pool.apply_async(acquire, (book, A)).get(PATIENCE)
    assert not os.path.exists(location)


@posix
def test_a_password_goes_along_though_it_is_never_shown(pool, postgres, place):
    def needs_a_password():
        try:
            leasebook.open(location.replace(":hunter2", ""), create=True).close()
        except leasebook.StoreError as error:
            return "password" in error.message

    location = place("postgres").replace("bench@", "guarded:hunter2@")
    postgres.sql("CREATE ROLE guarded SUPERUSER LOGIN PASSWORD 'hunter2'")
    rules = postgres.data / "pg_hba.conf"
    rules.write_text(f"host all guarded 127.0.0.1/32 scram-sha-256\n{rules.read_text()}")
    postgres.sql("SELECT pg_reload_conf()")
    until(needs_a_password, "the server to ask for a password")
    with leasebook.open(location, create=True) as book:
        assert pool.apply_async(acquire, (book, A)).get(PATIENCE).held
        assert "hunter2" not in book.location + repr(book)


def test_an_intent_can_be_pickled_and_then_submitted():
    sound, refused = (leasebook.Acquire(task, owner="a", key="k", ttl=5) for task in ("t", ""))
    copies = pickle.loads(pickle.dumps([sound, refused]))
    assert copies[0] == sound
    assert copies[1] != sound
    reply, refusal = leasebook.open(":memory:").submit(copies)
    assert (reply.held, refusal.field) == (True, "task")
