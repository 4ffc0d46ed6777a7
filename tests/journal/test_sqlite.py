"""What ordinary hosts do to a SQLite book's files while it is open."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pytest

import leasebook
from leasebook.journal import StoreError, locate
from leasebook.journal.local.disk import Disk
from leasebook.replay import verify

from ..support import ROOT, A, B, linux, posix, python, records_of, trouble

ID, NEW_ID = bytes(range(16)), bytes(range(1, 17))
as_root = pytest.mark.skipif(getattr(os, "geteuid", lambda: 1)() != 0, reason="needs root")


def at(path):
    return "sqlite:///" + str(path).lstrip("/")


@pytest.fixture
def path(tmp_path):
    leasebook.open(at(made := tmp_path / "books" / "book.db"), create=True).close()
    return made


@pytest.fixture
def opened(path):
    with leasebook.open(at(path)) as book:
        yield book


@pytest.fixture
def raw(tmp_path):
    """A store with one record."""
    store = locate(at(tmp_path / "raw.db"), timeout=0.2)
    store.create(ID, [[b"old"]])
    return store


def append(journal, *records):
    while not journal.begin()[1]:
        pass
    journal.append(list(records))


def elsewhere(path, task="t"):
    """What a new process gets for acquiring the task."""
    code = """
        try:
            with leasebook.open(sys.argv[1]) as book:
                print(book.acquire(sys.argv[2], owner="other", key="other").outcome)
        except (leasebook.Refused, leasebook.StoreError) as error:
            print(error.code)
    """
    return python(code, at(path), task).communicate()[0].strip()


def foreign(path, sql):
    """Runs a statement in another program, which knows nothing of leasebook's lock."""
    code = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1], uri=True); "
    code += "db.execute(sys.argv[2]).fetchall(); db.close()"
    subprocess.run([sys.executable, "-c", code, path, sql], check=True)


def overwrite(source, target):
    """In place, and from another process, which leaves this one's locks alone."""
    subprocess.run(["cp", source, target], check=True)


def fill(book, prefix, commits):
    for number in range(commits):
        book.acquire(f"{prefix}{number}", **A, note="n" * 300)


@pytest.fixture(params=["descriptor locks", "process locks only"])
def locks(request, monkeypatch):
    if request.param == "process locks only":
        monkeypatch.delattr("fcntl.F_OFD_SETLK", raising=False)


@posix
@pytest.mark.parametrize("visitor", ["leasebook", "sqlite"])
def test_copying_the_files_from_the_holders_process_makes_no_second_holder(
    locks, path, opened, tmp_path, visitor
):
    opened.acquire("first", **A)
    shutil.copytree(path.parent, tmp_path / "copy")
    if visitor == "leasebook":
        assert elsewhere(path, "first") == "lease_held"
    else:
        foreign(path, "SELECT * FROM leasebook_head")
    with suppress(StoreError):
        opened.inspect("t")
    opened.acquire("t", **A)
    assert elsewhere(path) == "lease_held"


@linux
def test_another_program_leaves_the_log_of_a_holder_that_copied_it(path, opened, tmp_path):
    opened.acquire("t", **A)
    shutil.copytree(path.parent, tmp_path / "copy")
    foreign(path, "SELECT * FROM leasebook_head")
    assert Path(f"{path}-wal").stat().st_size


@posix
def test_a_turn_excludes_others_though_the_files_are_read_during_it(raw):
    code = """
        try:
            leasebook.journal.locate(sys.argv[1], timeout=0.1).open().begin()
        except leasebook.StoreError as error:
            print(error.code)
    """
    with closing(raw.open()) as journal:
        journal.begin()
        for suffix in ("", "-shm"):
            Path(raw.path + suffix).read_bytes()
        assert python(code, raw.location).communicate()[0].strip() == "book_busy"


def delete_and_init(path, older):
    shutil.rmtree(path.parent)
    leasebook.open(at(path), create=True).close()


def delete_the_database_and_init(path, older):
    path.unlink()
    leasebook.open(at(path), create=True).close()


def empty_the_database_and_init(path, older):
    os.truncate(path, 0)
    leasebook.open(at(path), create=True).close()


def unpack(path, older):
    for file in older.iterdir():
        (path.parent / file.name).unlink()
        shutil.copy(file, path.parent)


def swap_directories(path, older):
    path.parent.rename(older.with_name("moved"))
    older.rename(path.parent)


MISHAPS = {
    "directory deleted": lambda path, older: shutil.rmtree(path.parent),
    "directory made anew": delete_and_init,
    "directory swapped": swap_directories,
    "older files unpacked": unpack,
    "older files copied": lambda path, older: [overwrite(f, path.parent) for f in older.iterdir()],
    "database deleted": lambda path, older: path.unlink(),
    "database made anew": delete_the_database_and_init,
    "database replaced": lambda path, older: (older / path.name).replace(path),
    "database overwritten": lambda path, older: overwrite(older / path.name, path),
    "database emptied": lambda path, older: os.truncate(path, 0),
    "database emptied and made anew": empty_the_database_and_init,
    "log overwritten": lambda path, older: overwrite(older / f"{path.name}-wal", f"{path}-wal"),
    "log emptied": lambda path, older: os.truncate(f"{path}-wal", 0),
}


@posix
@pytest.mark.parametrize("mishap", MISHAPS)
def test_nothing_is_granted_from_files_that_were_lost(request, path, tmp_path, mishap):
    request.addfinalizer((opened := leasebook.open(at(path), timeout=1)).close)
    opened.acquire("early", **A)
    subprocess.run(["cp", "-r", path.parent, older := tmp_path / "older"], check=True)
    fill(opened, "before", 20)
    foreign(path, "PRAGMA wal_checkpoint")
    fill(opened, "after", 3)
    MISHAPS[mishap](path, older)
    for _ in range(3):
        with pytest.raises(StoreError):
            opened.acquire("t", **A)


@posix
@pytest.mark.parametrize("suffixes", ["wal", "shm", "wal shm", "lock", "shm lock machine"])
def test_deleting_side_files_under_open_handles_loses_nothing(locks, path, opened, suffixes):
    with leasebook.open(at(path)) as idle:
        opened.acquire("t", **A)
        for suffix in suffixes.split():
            Path(f"{path}-{suffix}").unlink(missing_ok=True)
        assert elsewhere(path) in ("lease_held", "book_damaged", "store_unavailable")
        for book, task in ((opened, "u"), (idle, "v")):
            with suppress(StoreError):
                book.inspect("t")
            book.acquire(task, **A)
            assert elsewhere(path, task) == "lease_held"
    assert (verify(at(path)).ok, verify(at(path)).seq) == (True, 3)


@posix
@pytest.mark.parametrize("then", ["close", "open another", "verify"])
def test_a_deleted_log_is_saved_by_the_handle_that_has_it_open(path, opened, then):
    opened.acquire("t", **A)
    os.unlink(f"{path}-wal")
    if then == "close":
        opened.close()
    elif then == "verify":
        assert verify(at(path)).ok
    else:
        leasebook.open(at(path)).close()
    assert elsewhere(path) == "lease_held"


@posix
def test_a_log_deleted_after_a_kill_is_damage_and_not_a_free_task(path):
    code = """
        import os
        book = leasebook.open(sys.argv[1])
        book.acquire("t", owner="o", key="k")
        os._exit(0)
    """
    python(code, at(path)).communicate()
    os.unlink(f"{path}-wal")
    assert elsewhere(path) == "book_damaged"
    assert leasebook.repair(at(path)).lost == 1


@posix
def test_closing_a_stale_handle_leaves_the_live_log_alone(locks, path, opened):
    opened.acquire("first", **A)
    os.unlink(f"{path}-shm")
    code = """
        import os
        book = leasebook.open(sys.argv[1])
        book.acquire("t", owner="o", key="k")
        os._exit(0)
    """
    python(code, at(path)).communicate()
    opened.close()
    assert elsewhere(path) == "lease_held"


@posix
def test_a_commit_is_not_acknowledged_if_the_files_go_during_it(raw):
    with closing(raw.open()) as journal:
        journal.begin()
        os.unlink(raw.path)
        with trouble("outcome_unknown"):
            journal.append([b"lost"])


@posix
def test_a_symbolic_link_leads_to_the_same_lock_and_may_be_pointed_elsewhere(raw, tmp_path):
    (link := tmp_path / "link.db").symlink_to(raw.path)
    with closing(locate(at(link)).open()) as linked, closing(raw.open()) as direct:
        linked.begin()
        with direct.blobs.writing() as ours:
            assert not ours
        linked.abort()
        locate(at(tmp_path / "other.db")).create(NEW_ID)
        link.unlink()
        link.symlink_to(tmp_path / "other.db")
        with trouble("store_unavailable"):
            linked.begin()


def test_checkpoints_and_backups_by_other_programs_disturb_nothing(path, opened, tmp_path):
    for number, sql in enumerate(("PRAGMA wal_checkpoint(TRUNCATE)", "VACUUM", "SELECT 1")):
        fill(opened, f"round{number}.", 5)
        foreign(path, sql)
    fill(opened, "past a checkpoint of its own", 500)
    foreign(path, f"VACUUM INTO '{tmp_path / 'plain.db'}'")
    with leasebook.open(at(tmp_path / "plain.db")) as copied:
        assert copied.acquire("t", **B).receipt.seq == opened.head + 1 == 516


def test_the_last_close_leaves_everything_in_the_database_file(path, tmp_path):
    with leasebook.open(at(path)) as first, leasebook.open(at(path)) as second:
        first.acquire("t", **A)
        second.acquire("u", **A)
    assert not Path(f"{path}-wal").exists()
    assert verify(at(shutil.copy(path, tmp_path))).seq == 2


def test_a_book_that_is_left_open_closes_quietly_at_exit(path):
    code = """
        leasebook.kept = leasebook.open(sys.argv[1])
        leasebook.kept.acquire("t", owner="o", key="k")
        open(sys.argv[2], "w").close()
    """
    assert python(code, at(path), f"{path}.txt", stderr=subprocess.PIPE).communicate()[1] == ""
    assert elsewhere(path) == "lease_held"


@posix
def test_closing_does_not_checkpoint_while_another_has_the_lock(locks, raw):
    import fcntl

    journal = raw.open()
    append(journal, b"in the log")
    before = os.stat(raw.path).st_mtime_ns
    with open(raw.path + "-lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        journal.close()
        assert os.stat(raw.path).st_mtime_ns == before
        with trouble("book_busy"):
            raw.open()
    assert records_of(raw.location)[1] == [b"old", b"in the log"]


@linux
def test_closing_keeps_the_locks_of_the_programs_own_connection_and_leaks_nothing(path):
    before = set(os.listdir("/dev/fd"))
    with closing(sqlite3.connect(path)) as own:
        own.execute("SELECT * FROM leasebook_head").fetchall()
        for task in "tuv":
            with leasebook.open(at(path)) as book:
                book.acquire(task, **A)
        foreign(path, "SELECT * FROM leasebook_head")
        assert Path(f"{path}-wal").exists()
    leasebook.open(at(path)).close()
    assert set(os.listdir("/dev/fd")) <= before


def test_threads_that_open_write_and_close_lose_nothing(path):
    def work(name):
        for number in range(15):
            with leasebook.open(at(path), create=True, timeout=60) as book:
                book.acquire(f"{name}{number}", **A)
            assert verify(at(path)).ok

    threads = [threading.Thread(target=work, args=(name,)) for name in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert verify(at(path)).seq == 60


@linux
def test_the_log_stays_if_the_files_are_copied_while_the_book_is_being_opened(path, monkeypatch):
    class Copied(sqlite3.Cursor):
        def execute(self, sql, values=()):
            super().execute(sql, values)
            if "sqlite_master" in sql and not visits:
                visits.append(path.read_bytes())
                foreign(path, "SELECT * FROM leasebook_head")
                foreign(f"file:{path}?mode=ro", "SELECT * FROM leasebook_head")
            return self

    class Watched(sqlite3.Connection):
        def cursor(self):
            return super().cursor(Copied)

    visits = []
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Watched))
    with leasebook.open(at(path)) as book:
        book.acquire("t", **A)
        assert (len(visits), elsewhere(path)) == (1, "lease_held")


def test_a_lock_that_does_not_exclude_is_refused(path, monkeypatch):
    monkeypatch.setattr(Disk, "try_lock", staticmethod(lambda fd: True))
    with trouble("store_unavailable") as caught:
        leasebook.open(at(path))
    assert "one lock to two callers" in caught.value.message


def test_a_second_machine_is_refused_on_a_shared_file_system(path):
    Path(f"{path}-machine").write_bytes(b"far\nlinux\nanother-boot\n1\nnfs4\n")
    with trouble("store_unavailable") as caught:
        leasebook.open(at(path))
    assert "'far'" in caught.value.message
    assert verify(at(path)).ok
    os.unlink(f"{path}-machine")
    assert elsewhere(path) == "applied"


@as_root
def test_a_book_is_not_made_directly_in_the_root(path, tmp_path):
    code = """
        import os
        leasebook.open(sys.argv[1]).close()  # imports all that is needed
        os.chroot(sys.argv[2])
        os.chdir("/books")
        try:
            leasebook.open("sqlite:///x.db", create=True)
        except leasebook.StoreError as error:
            print(error)
    """
    assert "sqlite:///books/x.db" in python(code, at(path), tmp_path).communicate()[0]
    assert os.listdir(tmp_path) == ["books"]


@as_root
def test_members_of_the_directorys_group_share_a_book_without_setgid(path):
    code = """
        import os
        leasebook.open(sys.argv[1]).acquire(sys.argv[3], owner="o", key="k")  # imports
        os.setgroups([4000]), os.setgid(int(sys.argv[3])), os.setuid(int(sys.argv[3]))
        book = leasebook.open(sys.argv[2], create=True, shared=True)
        print(book.acquire(sys.argv[3], owner="o", key="k").outcome)
        sys.stdin.read()
    """
    with tempfile.TemporaryDirectory() as top:
        os.chown(top, 0, 4000)
        os.chmod(top, 0o770)
        members = []
        for user in (4001, 4002):
            members.append(python(code, at(path), at(f"{top}/book.db"), user))
            assert members[-1].stdout.readline() == "applied\n"
        found = {(f.stat().st_gid, f.stat().st_mode & 0o777) for f in Path(top).iterdir()}
        for member in members:
            member.communicate()
    assert found == {(4000, 0o660)}


def test_reading_a_released_book_leaves_its_format_and_the_first_write_raises_it(tmp_path):
    def versions():
        with closing(sqlite3.connect(path)) as db:
            sql = "SELECT format, user_version FROM leasebook_head, pragma_user_version"
            return db.execute(sql).fetchone()

    path = shutil.copy(ROOT / "tests/golden/format-1-open/book.sqlite", tmp_path)
    with leasebook.open(at(path)) as book:
        book.leases()
    assert versions() == (1, 1)
    assert elsewhere(path, "a new task") == "applied"
    assert versions()[0] == 2
