"""Replacing a SQLite book, and ending its connections at any moment."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest

from leasebook.journal import StoreError, locate
from leasebook.journal.base import Stale

from ..support import ROOT, posix, python, records_of, trouble
from .test_sqlite import ID, NEW_ID, append, at


@pytest.fixture
def raw(tmp_path):
    store = locate(at(tmp_path / "raw.db"), timeout=0.2)
    store.create(ID, [[b"old"]])
    return store


def test_replacing_keeps_the_old_book_aside_for_readers_only(raw):
    with closing(raw.twin().open()) as journal:
        append(journal, b"in the log")
        aside = raw.replace(NEW_ID, [[b"new"]])
        with pytest.raises(Stale):
            journal.begin()
    with closing(raw.open()) as journal:
        append(journal, b"newer")
    assert records_of(raw.location) == (NEW_ID, [b"new", b"newer"])
    assert records_of(aside) == (ID, [b"old", b"in the log"])
    assert [piece.records for piece in locate(aside).salvage().pieces] == [
        [b"old"],
        [b"in the log"],
    ]
    with trouble("book_sealed"):
        locate(aside).open()
    assert not locate(aside).create(ID)


@posix
def test_a_handle_in_another_process_commits_nothing_after_a_replacement(raw):
    code = """
        journal = leasebook.journal.locate(sys.argv[1]).open()
        journal.begin(), journal.append([b"in the log"]), print(), input()
        try:
            journal.begin(), journal.append([b"late"])
        except leasebook.StoreError as error:
            print(type(error).__name__)
        journal.close()
    """
    (worker := python(code, raw.location)).stdout.readline()
    aside = raw.replace(ID, [[b"new"]])
    with closing(raw.open()) as journal:
        append(journal, b"newer")
        assert worker.communicate("\n")[0] == "Stale\n"
        assert records_of(raw.location)[1] == [b"new", b"newer"]
    assert records_of(aside)[1] == [b"old", b"in the log"]


@pytest.mark.parametrize("offset", [0, 100, 4096])
def test_a_damaged_book_is_replaced_and_kept_byte_for_byte(raw, offset):
    with open(raw.path, "r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 50)
    content = Path(raw.path).read_bytes()
    aside = locate(raw.replace(ID, [[b"new"]]))
    assert (records_of(raw.location)[1], Path(aside.path).read_bytes()) == ([b"new"], content)
    with trouble("book_sealed"):
        aside.open()


def test_a_replaced_book_of_format_1_refuses_commits_by_itself(tmp_path):
    path = shutil.copy(ROOT / "tests/golden/format-1-open/book.sqlite", tmp_path)
    before = records_of(at(path))
    aside = locate(at(path)).replace(ID, [])
    with closing(sqlite3.connect(locate(aside).path)) as db, pytest.raises(sqlite3.IntegrityError):
        db.execute("INSERT INTO leasebook_commits VALUES (1000000, '', '')")
    assert records_of(aside) == before


def test_only_a_book_is_replaced(tmp_path):
    with trouble("book_not_found"):
        locate(at(tmp_path / "none.db")).replace(ID, [])
    with closing(sqlite3.connect(tmp_path / "mine.db")) as db:
        db.execute("CREATE TABLE mine (x)")
    with trouble("store_unavailable"):
        locate(at(tmp_path / "mine.db")).replace(ID, [])
    assert os.listdir(tmp_path) == ["mine.db"]


@posix
def test_a_replacement_that_is_killed_at_any_step_loses_nothing_and_can_be_run_again(tmp_path):
    code = """
        import itertools, os
        steps = itertools.count(1)

        def die(event, arguments):
            if event in ("os.link", "os.rename", "os.remove") and next(steps) == fatal:
                os._exit(1)

        import leasebook.journal.sqlite
        for line in sys.stdin:
            fatal, location = int(line.split()[0]), line.split(None, 1)[1].strip()
            if not os.fork():
                store = leasebook.journal.locate(location)
                journal = store.open()
                journal.begin(), journal.append([b"in the log"])
                sys.addaudithook(die)
                store.replace(bytes(16), [[b"new"]])
                os._exit(0)
            print(os.wait()[1])
    """
    with python(code) as killer:
        for step in count(1):
            store = locate(at(tmp_path / str(step) / "book.db"))
            store.create(ID, [[b"old"]])
            print(step, store.location, file=killer.stdin, flush=True)
            if killer.stdout.readline() == "0\n":
                break
            assert not store.create(NEW_ID)
            if (found := records_of(store.location)) != (bytes(16), [b"new"]):
                assert found == (ID, [b"old", b"in the log"])
                assert records_of(store.replace(bytes(16), [[b"new"]])) == found
            with closing(store.open()) as journal:
                append(journal, b"newer")
            assert records_of(store.location)[1] == [b"new", b"newer"]
    assert step > 12


@contextmanager
def at_instruction(number, action):
    """Runs `action` as a signal handler would, before that instruction of the store's code."""
    steps, reached = count(), []

    def trace(frame, event, argument):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == number:
            reached.append(True)
            action()
        return trace if "journal" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        yield reached
    finally:
        sys.settrace(None)


def session(store, start):
    journal = store.open()
    journal.seek(start)
    append(journal, b"interrupted")
    with journal.blobs.writing() as ours:
        if ours:
            journal.blobs.put("blob", b"content")
    journal.blobs.read("blob", 0, 3)
    journal.close()


# Set it to 1 to try every instruction.
STRIDE = int(os.environ.get("LEASEBOOK_TEST_STRIDE", "79"))


def another_commit(store):
    with closing(store.twin().open()) as journal:
        journal.seek(journal.stored_head())
        append(journal, b"other")
        return journal.head


def test_disconnecting_frees_the_book_after_an_exception_at_any_instruction(raw):
    def interrupt():
        raise KeyboardInterrupt

    for number in count(0, STRIDE):
        start = another_commit(raw)
        try:
            with at_instruction(number, interrupt) as reached:
                session(raw, start)
        except KeyboardInterrupt as error:
            kept = error  # noqa: F841 - its traceback keeps the frames alive
        raw.disconnect_all()
        if not reached:
            break
    assert number > 1000
    another_commit(raw)
    assert not os.path.exists(raw.path + "-wal")  # no connection was left open


def test_a_severed_connection_frees_the_book_and_writes_no_more(raw):
    def handler():
        if raw._connections:  # before that, the call has not begun
            raw.sever()
            heads.append(another_commit(raw))

    for number in count(0, STRIDE):
        start, heads = another_commit(raw), []
        with suppress(StoreError), at_instruction(number, handler) as reached:
            session(raw, start)
        raw.disconnect_all()
        if not reached:
            break
        if heads:
            assert another_commit(raw).seq == heads[0].seq + 1
    assert number > 1000
