"""`open(readonly=True)`: what it answers, what it refuses, and that it leaves the book alone."""

import asyncio
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import leasebook
import leasebook.aio
from bench.servers import Postgres, until
from leasebook.journal import locate
from leasebook.journal.base import is_outage
from leasebook.journal.files.store import FileStore
from leasebook.journal.local import disk, machines

from ..replay.test_upgrade import EXPECTED, GOLDEN, LAST
from ..support import (
    A,
    B,
    eager,
    files_of,
    first_segment,
    flip,
    linux,
    missing,
    posix,
    program,
    python,
    records_of,
    refused,
    trouble,
)

GENERATION = 1_800_000_000_000_001  # of the golden book's task "last"

local = pytest.mark.parametrize("store", ["files", "sqlite"])


def reading(location, **options):
    return leasebook.open(location, readonly=True, hosts={}, **options)


def take(location, *tasks):
    with leasebook.open(location) as book:
        for task in tasks:
            book.acquire(task, **A)


def request(book):
    for agent in "ab":
        book.register(agent)
    return book.request(sender="a", receiver="b", key="k", brief="Review").handoff.id


def tasks(book):
    return sorted(lease.task for lease in book.leases(status="active"))


def test_it_follows_a_writer_and_passes_only_the_current_generation(book, location, clock):
    with reading(location, clock=clock) as reader:
        assert reader.inspect("t") is None
        book.acquire("t", **A, ttl=10)
        assert reader.check("t", generation=1).owner == "a"
        clock.step(11)  # on PostgreSQL, the server's
        assert reader.inspect("t") == book.inspect("t")
        assert tasks(reader) == []
        book.acquire("t", **B)
        with pytest.raises(leasebook.Refused):
            reader.check("t", generation=1)
        assert reader.check("t", generation=2).owner == "b"


def test_a_write_fails_at_once_and_nobody_waits_for_it(location):
    take(location, "t")
    with reading(location) as reader:
        for write in (
            lambda: reader.acquire("u", **A, wait=600),
            lambda: reader.release("t", **A),
            lambda: reader.hold("u", owner="a", wait=600).__enter__(),
        ):
            with trouble("store_unavailable") as caught:
                write()
            assert "readonly=True" in caught.value.message
            assert not is_outage(caught.value)
        assert tasks(reader) == ["t"]
    assert len(records_of(location)[1]) == 1


def test_a_missing_book_is_not_made(place, store):
    with trouble("book_not_found"):
        reading(location := place(store))
    with refused("invalid_argument"):
        reading(location, create=True)


@local
def test_it_changes_and_makes_no_file(location, tmp_path):
    with leasebook.open(location) as book:
        book.submit([leasebook.Acquire(f"t{n}", **A) for n in range(100)])
    before = files_of(tmp_path)
    with reading(location) as reader:
        assert len(tasks(reader)) == 100
        assert files_of(tmp_path) == before
    assert files_of(tmp_path) == before


def test_it_answers_while_a_writer_has_the_lock(location):
    take(location, "t")
    with closing(locate(location).open()) as journal:
        while not journal.begin()[1]:
            pass
        with reading(location, timeout=1) as reader:
            assert reader.check("t", generation=1)


def test_it_sees_writers_that_come_and_go(location):
    with reading(location) as reader:
        for n in range(1, 5):
            take(location, f"t{n}")
            assert len(tasks(reader)) == n


def test_threads_see_each_acknowledged_write_across_checkpoints(location):
    def work(name):
        for n in range(25):
            writer.acquire(task := f"{name}{n}", **A)
            assert reader.check(task, generation=1).task == task

    with eager(location, time.time) as writer, reading(location) as reader:
        with ThreadPoolExecutor() as pool:
            list(pool.map(work, "abc"))
        assert len(tasks(reader)) == 75


def test_watch_and_wait_are_woken_in_threads_and_coroutines(location):
    async def awaited():
        async with await leasebook.aio.open(location, readonly=True) as reader:
            opened.set()
            return (await reader.wait(id, timeout=60)).state

    opened = threading.Event()
    with leasebook.open(location, hosts={}) as book, reading(location) as reader:
        id = request(book)
        entries = reader.watch(head := book.head, timeout=60)
        with ThreadPoolExecutor() as pool:
            waits = (
                pool.submit(lambda: reader.wait(id, timeout=60).state),
                pool.submit(asyncio.run, awaited()),
                pool.submit(lambda: next(entries).seq),
            )
            assert opened.wait(60)
            book.decline(id, agent="b", key="k", reason="Busy")
            assert [wait.result() for wait in waits] == ["declined", "declined", head + 1]


@local
def test_beside_a_busy_writer_each_new_reader_passes_a_check(location):
    code = """
        book = leasebook.open(sys.argv[1])
        print(book.acquire("t", owner="a", key="k").outcome)
        while True: book.renew("t", owner="a", key="k")
    """
    with python(code, location) as writer:
        try:
            assert writer.stdout.readline() == "applied\n"
            for _ in range(20):
                with reading(location) as reader:
                    assert reader.check("t", generation=1)
        finally:
            writer.kill()


@posix
def test_it_survives_exceptions_at_any_moment_calls_from_handlers_and_a_fork(location):
    code = """
        import os, random, signal
        armed = False
        def handler(*_):
            global armed
            if armed:
                armed = False
                if random.random() < 0.5:
                    raise KeyboardInterrupt
                assert reader.check("t", generation=1)
        reader = leasebook.open(sys.argv[1], readonly=True)
        signal.signal(signal.SIGALRM, handler)
        for _ in range(100):
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                for _ in range(20): assert reader.check("t", generation=1)
                armed = False
            except KeyboardInterrupt:
                pass
        if child := os.fork():
            os.waitpid(child, 0)
        print(reader.check("t", generation=1).owner)
        os._exit(0)
    """
    take(location, "t")
    with python(code, location) as process:
        assert process.communicate(timeout=120)[0] == "a\na\n"


def after_a_power_failure(directory, segment_bytes=1 << 20):
    """Ten acknowledged commits, and the mark as it was before them."""
    mark = Path(directory, "mark")
    FileStore(directory, segment_bytes=segment_bytes).create(bytes(16))
    lagging = mark.read_bytes()
    take(directory, *(f"t{n}" for n in range(9)))
    with leasebook.open(directory) as book:
        book.release("t0", **A)
    mark.write_bytes(lagging)


@pytest.mark.parametrize("segment_bytes", [100, 400, 1 << 20])
def test_past_a_lagging_mark_it_trusts_what_later_frames_vouch_for(place, segment_bytes):
    after_a_power_failure(directory := place("files"), segment_bytes)
    with reading(directory, timeout=0.05) as reader:
        assert reader.head == 9
        with trouble("store_unavailable") as caught:
            reader.check("t0", generation=1)
        assert "not confirmed" in caught.value.message
        take(directory)
        with pytest.raises(leasebook.Refused):
            reader.check("t0", generation=1)
        assert reader.check("t1", generation=1)


def test_a_commit_is_unseen_until_it_is_synced_and_holds_up_no_check(directory):
    take(directory, "t")
    with reading(directory) as reader, leasebook.open(directory) as book:
        seen = []

        def sync(_, fd):
            with ThreadPoolExecutor() as pool:
                seen.append(pool.submit(reader.check, "t", generation=1).result().owner)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(disk.Disk, "sync", sync)
            book.release("t", **A)
        assert seen == ["a"]
        assert tasks(reader) == []


def test_damage_before_the_mark_is_not_taken_for_the_end(directory):
    take(directory, "t", "u")
    flip(first_segment(directory), len(first_segment(directory).read_bytes().rstrip(b"\0")) - 1)
    with trouble("book_damaged"):
        reading(directory)


def test_a_sqlite_commit_beyond_the_mark_is_synced_before_it_is_shown(place, monkeypatch):
    synced = []
    with leasebook.open(location := place("sqlite"), create=True) as book:
        book.acquire("t", **A)
        monkeypatch.setattr(disk, "full_sync", synced.append)
        reading(location).close()
        assert not synced
        with open(locate(location).path + "-lock", "r+b") as lock:
            lock.write(bytes(32))
        with reading(location) as reader:
            assert reader.check("t", generation=1)
        assert len(synced) == 1


@posix
@local
@pytest.mark.parametrize("writing", [False, True])
def test_files_that_are_deleted_or_put_back_are_noticed(location, tmp_path, writing):
    take(location, "t")
    older = files_of(tmp_path)
    take(location, "u")
    with leasebook.open(location) as writer:
        if not writing:
            writer.close()
        with reading(location) as reader:
            for path in files_of(tmp_path):
                path.unlink()
            with trouble("book_not_found"):
                reader.check("t", generation=1)
            for path, content in older.items():
                path.write_bytes(content)
            with trouble("book_damaged"):
                reader.check("t", generation=1)


@posix
def test_a_restore_is_followed_and_the_old_book_passes_no_check(location, place):
    take(location, "t")
    leasebook.copy(location, backup := place("files"))
    with reading(location) as reader:
        aside = leasebook.restore(backup, replace=location, workers_stopped=True).kept_aside
        with pytest.raises(leasebook.Refused):
            reader.check("t", generation=1)
    with reading(aside, timeout=0.05) as reader:
        assert tasks(reader) == ["t"]
        with trouble("book_sealed"):
            reader.check("t", generation=1)


@local
def test_another_machine_on_a_shared_disk_may_look_but_passes_no_check(location, monkeypatch):
    take(location, "t")
    for name, value in {"_host": "other", "_boot_id": "other", "file_system": "nfs"}.items():
        monkeypatch.setattr(machines, name, lambda *_, value=value: value)
    with reading(location, timeout=0.05) as reader:
        assert tasks(reader) == ["t"]
        with trouble("store_unavailable"):
            reader.check("t", generation=1)


def on_a_read_only_mount(directory, code, *arguments):
    """A process to which `directory` is read-only, and that has no temporary directory."""
    unshare = [program("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        missing("the right to make a mount namespace")
    mount = 'mount --bind -o ro "$0" "$0" && ! touch "$0/new" 2>/dev/null && exec "$@"'
    code = f"import leasebook, sys, tempfile; tempfile.tempdir = {str(directory)!r}\n{code}"
    command = [*unshare, "sh", "-c", mount, directory, sys.executable, "-u", "-c", code, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@linux
@local
def test_on_a_read_only_mount_it_follows_writers_outside(location, tmp_path):
    code = (
        "with leasebook.open(sys.argv[1], readonly=True) as book:\n"
        "    for task in sys.stdin: print(book.check(task.strip(), generation=1).task)"
    )

    def expect(task):
        print(task, file=reader.stdin, flush=True)
        assert reader.stdout.readline() == f"{task}\n"

    with leasebook.open(location) as book:
        for page in range(9):
            book.submit([leasebook.Acquire(f"t{page}.{n}", **A) for n in range(1000)])
    if "sqlite" in location:
        with closing(sqlite3.connect(locate(location).path)) as database, database:
            database.execute("DELETE FROM leasebook_blobs")
    else:
        shutil.rmtree(Path(location, "index"))
    with on_a_read_only_mount(tmp_path, code, location) as reader:
        expect("t0.0")
        take(location, "came and went")
        expect("came and went")
        with leasebook.open(location) as book:
            for task in ("stays", "open"):
                book.acquire(task, **A)
                expect(task)
        take(location, "last")
        expect("last")
    assert reader.returncode == 0


@linux
@pytest.mark.parametrize("name", ["{}/book", "sqlite://{}/book.sqlite"])
def test_a_format_1_book_is_read_on_read_only_media(tmp_path, name):
    shutil.copytree(GOLDEN.path, copy := tmp_path / "copy", copy_function=shutil.copyfile)
    code = (
        f"book = leasebook.open(sys.argv[1], readonly=True, clock=lambda: {EXPECTED['clock']})\n"
        f"print(book.head, book.check('last', generation={GENERATION}).owner)"
    )
    with on_a_read_only_mount(copy, code, name.format(copy)) as reader:
        assert reader.stdout.read() == f"{LAST} a\n"


def test_without_an_index_memory_does_not_grow_and_nothing_is_left(
    directory, tmp_path, monkeypatch
):
    def kept_bytes(pages):
        with leasebook.open(directory) as book:
            for page in pages:
                book.submit([leasebook.Acquire(f"t{page}.{n}", **A) for n in range(1000)])
        shutil.rmtree(Path(directory, "index"))
        tracemalloc.start()
        try:
            with reading(directory) as reader:
                assert reader.inspect("t0.0").owner == "a"
                assert list(scratch.iterdir())
                return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert 1.5 * kept_bytes(range(8)) > kept_bytes(range(8, 24))
    assert not list(scratch.iterdir())
    assert not Path(directory, "index").exists()


@posix
def test_a_role_that_may_only_select_reads_an_unmigrated_database(place, postgres):
    psycopg = pytest.importorskip("psycopg")
    url, _, schema = place("postgres").rpartition("&book=")
    with psycopg.connect(url, autocommit=True) as session:
        session.execute("SET check_function_bodies = off")
        session.execute((GOLDEN.path / "book.sql").read_text("utf-8"))
        session.execute(
            f"CREATE OR REPLACE FUNCTION {schema}.leasebook_now() RETURNS bigint LANGUAGE sql "
            f"AS 'SELECT {round(EXPECTED['clock'] * 1e6)}'; CREATE ROLE {schema} LOGIN; "
            f"GRANT USAGE ON SCHEMA {schema} TO {schema}; "
            f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {schema}"
        )
    with reading(f"{url.replace('bench@', schema + '@')}&book=golden") as reader:
        assert reader.check("last", generation=GENERATION).owner == "a"
        assert len(list(reader.watch(timeout=0.2))) == LAST
    assert postgres.sql(f"SELECT to_regproc('{schema}.leasebook_version')") == [(None,)]


@pytest.fixture
def pair(postgres):
    """A book on a primary, with a lease and a handoff that its standby has too."""
    with (
        Postgres() as primary,
        Postgres(standby_of=primary) as standby,
        leasebook.open(f"{primary.url}?book=b", create=True, hosts={}) as book,
    ):
        book.acquire("t", **A)
        id = request(book)
        written = primary.sql("SELECT pg_current_wal_flush_lsn()")[0]
        until(lambda: standby.sql("SELECT pg_last_wal_replay_lsn() >= %s", written)[0][0], "replay")
        yield primary, standby, book, id


@posix
def test_wait_works_on_a_standby(pair):
    _, standby, book, id = pair
    with reading(f"{standby.url}?book=b") as reader:
        with refused("timed_out"):
            reader.wait(id, timeout=0)
        book.decline(id, agent="b", key="k", reason="Busy")
        assert reader.wait(id, timeout=60).state == "declined"


@posix
def test_a_standby_answers_but_passes_no_check_and_is_left_for_the_primary(pair):
    primary, standby, book, _ = pair
    with reading(f"{standby.url}?book=b") as reader:
        assert tasks(reader) == ["t"]
        with trouble("store_unavailable") as caught:
            reader.check("t", generation=1)
        assert "standby" in caught.value.message
        entries = reader.watch(book.head, timeout=60)
        book.renew("t", **A)
        assert next(entries).seq == book.head
    standby.sql("SELECT pg_wal_replay_pause()")
    until(lambda: standby.sql("SELECT pg_get_wal_replay_pause_state()") == [("paused",)], "a pause")
    book.acquire("u", **A)
    both = primary.url.replace("/postgres", f",127.0.0.1:{standby.port}/postgres")
    with reading(f"{both}?book=b") as reader:
        assert reader.check("u", generation=1)
        primary.stop()
        for _ in range(2):  # the standby is behind, which is no damage
            with trouble("store_unavailable"):
                reader.leases()
        primary.start()
        assert reader.check("u", generation=1)
