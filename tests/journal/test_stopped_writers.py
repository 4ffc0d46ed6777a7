"""A process that is stopped in mid-commit is passed, and is harmless when it goes on."""

import signal
import time
from pathlib import Path

import pytest

import leasebook
from bench.servers import process_state, until
from leasebook import replay

from ..support import A, B, eager, linux, python, trouble

pytestmark = linux

STOPPING = """
    import os, signal
    from leasebook.journal.local.disk import Disk

    def stopping_once(call, when=lambda *arguments: True):
        def stop(*arguments):
            if when(*arguments):
                setattr(Disk, call, staticmethod(real))
                os.kill(os.getpid(), signal.SIGSTOP)
            return real(*arguments)

        real = getattr(Disk, call)
        setattr(Disk, call, staticmethod(stop))

    book = leasebook.open(sys.argv[1])
    book.acquire("first", owner="a", key="k", note="n" * 100)
"""
ACQUIRE = """
    print(getattr(book.submit([leasebook.Acquire("t", owner="a", key="k")])[0], "code", "applied"))
"""


def stopped(code, directory):
    process = python(STOPPING + code, directory)
    until(lambda: process_state(process.pid) == "T", "the stop")
    return process


def resumed(process):
    process.send_signal(signal.SIGCONT)
    return process.communicate()[0].strip()


@pytest.mark.parametrize(
    ("call", "its_answer", "owner"),
    [("write", "lease_held", "b"), ("unlock", "applied", "a"), ("sync", "applied", "a")],
)
def test_a_stopped_writer_is_passed_and_learns_whether_its_commit_counted(
    directory, live, call, its_answer, owner
):
    with stopped(f"    stopping_once({call!r})" + ACQUIRE, directory) as process:
        live.submit([leasebook.Acquire("t", **B)])
        live.acquire("other", **B)
        assert resumed(process) == its_answer
    assert live.inspect("t").owner == owner
    assert (verdict := replay.verify(directory)).ok and verdict.seq == 3
    assert not list(Path(directory).glob("copy-*"))


def test_a_stopped_reader_does_not_call_a_renewed_lease_expired(directory, live):
    code = """
    def late():
        book._session.engine.clock = time.time
        os.kill(os.getpid(), signal.SIGSTOP)
        return time.time() + 100

    book._session.engine.clock = late
    print(book.inspect("t").status)
    """
    live.acquire("t", **B, ttl=60)
    with stopped(code, directory) as process:
        live.renew("t", **B, ttl=600)
        assert resumed(process) == "active"


def test_a_writer_stopped_before_naming_a_segment_names_none(directory, live):
    code = """
    note = "n" * 4000
    book.submit([leasebook.Acquire(str(n), owner="a", key="k", note=note) for n in range(270)])
    stopping_once("rename")
    """
    with stopped(code + ACQUIRE[1:].lstrip(" "), directory) as process:
        live.acquire("t", **B)
        assert resumed(process) == "lease_held"
    assert len(list(Path(directory).glob("*.seg"))) == 2 and replay.verify(directory).seq == 272


def test_a_slow_turn_is_passed_only_once(directory, live):
    code = """
    def slow():
        print("deciding")
        while os.stat(mark).st_ino == first:
            time.sleep(0.01)
        time.sleep(1.5 * len(turns))
        turns.append(True)
        return time.time()

    first, turns = os.stat(mark := sys.argv[1] + "/mark").st_ino, []
    book._session.engine.clock = slow
    book.acquire("t", owner="a", key="k")
    print("done")
    """
    with python(STOPPING + code, directory) as process:
        process.stdout.readline()
        while process.poll() is None:
            live.inspect("t")
            time.sleep(0.01)
        assert process.stdout.read().split() == ["deciding", "done"]
    assert live.inspect("t").owner == "a"


def test_a_short_timeout_is_still_kept(directory):
    with stopped("    stopping_once('write')" + ACQUIRE, directory) as process:
        with trouble("book_busy"):
            leasebook.open(directory, timeout=0.05)
        assert resumed(process) == "applied"


def test_a_reader_and_an_audit_follow_the_copies(directory, live):
    live.acquire("before", **B)
    with leasebook.open(directory, readonly=True) as reader:
        entries = replay.log(directory)
        next(entries)
        with stopped("    stopping_once('write')" + ACQUIRE, directory) as process:
            live.acquire("t", **B)
            resumed(process)
        assert reader.check("t", generation=1).owner == "b"
    assert [(entry.task, entry.confirmed) for entry in entries] == [("first", True), ("t", True)]


def test_a_process_stopped_in_a_checkpoint_is_passed_too(directory, monkeypatch):
    monkeypatch.setattr("leasebook.journal.files.blobs._STILL_SECONDS", 0.05)
    code = """
    stopping_once("sync", lambda fd: "part-" in os.readlink(f"/proc/self/fd/{fd}"))
    book.submit([leasebook.Acquire(str(n), owner="a", key="k") for n in range(5000)])
    print(book.inspect("7").owner, book.inspect("later-0").owner)
    """
    index, numbers = Path(directory, "index"), iter(range(10**6))
    with stopped(code, directory) as process, eager(directory, time.time) as book:
        until(
            lambda: (
                book.acquire(f"later-{next(numbers)}", **A) and any(index.rglob("*checkpoint-*"))
            ),
            "a checkpoint",
        )
        assert resumed(process) == "a a"
        assert book.inspect("8").owner == "a" and book.stats()["index_reloads"] == 0
    assert replay.verify(directory).ok
