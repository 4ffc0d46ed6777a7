"""What only the file store has to get right."""

import errno
import os
import shutil
import signal
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product
from pathlib import Path

import pytest

import leasebook
from leasebook import replay
from leasebook.journal import locate
from leasebook.journal.base import origin
from leasebook.journal.files import frames
from leasebook.journal.files.segments import judge_tail
from leasebook.journal.local.disk import Disk

from ..conftest import Clock
from ..support import A, B, eager, files_of, first_segment, flip, posix, python, trouble


def end_of(directory):
    return len(first_segment(directory).read_bytes().rstrip(b"\0"))


def fill(directory, count=3):
    with leasebook.open(directory) as book:
        for number in range(count):
            book.acquire(f"t{number}", **A)


def test_each_tail_has_exactly_one_verdict():
    verdicts = {case: judge_tail(5, *case) for case in product((4, 5, 6), (False, True))}
    assert verdicts == {
        **{(4, False): "clean", (5, False): "clean", (4, True): "torn", (5, True): "torn"},
        **{(6, False): "damaged", (6, True): "damaged"},
    }


def test_a_torn_tail_is_set_aside_and_the_book_goes_on(directory):
    fill(directory)
    with open(first_segment(directory), "r+b") as segment:
        segment.seek(end_of(directory) + 700)
        segment.write(b"half a frame")
    assert replay.verify(directory).torn_bytes > 0
    with leasebook.open(directory) as book:
        assert book.acquire("next", **A).receipt.seq == 4
    (kept,) = Path(directory).glob("torn-*")
    assert kept.read_bytes().endswith(b"half a frame")
    assert replay.verify(directory).torn_bytes == 0


@pytest.mark.parametrize("harm", ["last record", "shortened", "segment gone", "mark gone"])
def test_damage_to_acknowledged_data_is_never_cut_off(directory, harm):
    fill(directory)
    segment, end = first_segment(directory), end_of(directory)
    {
        "last record": lambda: flip(segment, end - 5),
        "shortened": lambda: os.truncate(segment, end - 5),
        "segment gone": segment.unlink,
        "mark gone": Path(directory, "mark").unlink,
    }[harm]()
    before = files_of(directory)
    with trouble("book_damaged") as caught:
        leasebook.open(directory, create=True)
    assert "leasebook repair" in caught.value.message
    assert files_of(directory) == before
    assert not replay.verify(directory).ok


def test_a_later_frame_vouches_where_the_mark_is_behind(directory):
    old_mark = Path(directory, "mark").read_bytes()
    fill(directory)
    Path(directory, "mark").write_bytes(old_mark)
    assert replay.verify(directory).unconfirmed == 3
    assert [entry.confirmed for entry in replay.log(directory)] == [False] * 3
    flip(first_segment(directory), frames.SEGMENT_HEADER_BYTES + 40)
    with trouble("book_damaged"):
        leasebook.open(directory)


def test_a_mark_written_in_part_leaves_the_older_slot(directory, live, monkeypatch):
    write = Disk.write

    def short(fd, content, offset):
        if len(content) == frames.SLOT_BYTES - 18:
            raise OSError(errno.ENOSPC, "full")
        return write(fd, content[:18] if len(content) == frames.SLOT_BYTES else content, offset)

    monkeypatch.setattr(Disk, "write", staticmethod(short))
    with trouble("outcome_unknown"):
        live.acquire("t", **A)
    monkeypatch.undo()
    assert live.acquire("t", **A).outcome == "replayed"


def test_after_a_failed_sync_the_bytes_are_written_again(live, monkeypatch):
    def failing(fd):
        raise OSError(errno.EIO, "I/O error")

    with monkeypatch.context() as patch, trouble("outcome_unknown"):
        patch.setattr(Disk, "sync", staticmethod(failing))
        live.acquire("a task", **A)
    calls, write, sync = [], Disk.write, Disk.sync
    monkeypatch.setattr(Disk, "write", lambda _, *a: calls.append(b"a task" in a[1]) or write(*a))
    monkeypatch.setattr(Disk, "sync", lambda _, fd: calls.append("sync") or sync(fd))
    assert live.acquire("a task", **A).outcome == "replayed"
    assert calls[:2] == [True, "sync"]


def test_a_handle_that_opens_its_segment_anew_writes_unconfirmed_frames_again(
    directory, monkeypatch
):
    """Its new descriptor would not hear of a sync that failed before."""
    fill(directory)
    with closing(locate(directory).open()) as handle, closing(locate(directory).open()) as other:
        handle.begin()
        handle.abort()
        other.begin()
        other.append([b"unconfirmed"])
        handle.seek(origin(handle.book_id))
        written, write = [], Disk.write
        monkeypatch.setattr(Disk, "write", lambda _, *a: written.append(a[1]) or write(*a))
        handle.begin()
    assert [content[-11:] for content in written] == [b"unconfirmed"]


def test_a_newer_format_is_not_called_damage(directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(frames.SegmentHeader.__new__, "__defaults__", (3,))
        locate(directory + "2").create(bytes(16))
    with trouble("format_too_new"):
        leasebook.open(directory + "2")


@pytest.mark.parametrize("harm", ["deleted", "flipped", "a file"])
def test_the_index_can_be_lost_or_damaged(directory, harm):
    with eager(directory, clock := Clock()) as book:
        for number in range(50):
            book.acquire(f"t{number}", **A, ttl=1)
    index = Path(directory, "index")
    if harm == "flipped":
        for part in index.rglob("*part-*"):
            flip(part, 10)
    else:
        shutil.rmtree(index)
        if harm == "a file":
            index.touch()
    clock.step(1)
    with eager(directory, clock) as book:
        assert {book.acquire(f"t{n}", **B).lease.generation for n in range(50)} == {2}


def test_short_lived_processes_keep_the_index_fresh(directory):
    for number in range(300):
        with leasebook.open(directory) as book:
            book.acquire(f"t{number}", **A)
    (checkpoint,) = Path(directory, "index").rglob("*checkpoint-*")
    assert int(checkpoint.name.split("-")[1]) > 300 - 128


def test_threads_share_one_book_and_its_commits(live):
    def work(number):
        live.acquire(f"t{number}", **A)
        return [live.renew(f"t{number}", **A, expected_version=v).receipt.seq for v in range(1, 60)]

    with ThreadPoolExecutor(16) as pool:
        seqs = [seq for some in pool.map(work, range(16)) for seq in some]
    assert len(set(seqs)) == 16 * 59
    assert live.stats()["commits"] < live.head == 16 * 60


@posix
def test_a_forked_child_is_a_writer_of_its_own(location):
    code = """
        import os
        book = leasebook.open(sys.argv[1])
        with book.hold("parent's", owner="p") as held:
            children = []
            while len(children) < 3 and (pid := os.fork()):
                children.append(pid)
            for number in range(50):
                book.acquire(f"{os.getpid()}.{number}", owner="o", key="k")
            if not pid:
                sys.exit()  # leaves the block, which must not release the parent's lease
            statuses = [os.waitpid(pid, 0)[1] for pid in children]
            held.check()
        print(statuses, book.head)
    """
    assert python(code, location).communicate()[0] == "[0, 0, 0] 202\n"
    assert replay.verify(location).ok


@posix
def test_a_child_does_not_keep_its_dead_parents_lock(directory):
    code = """
        import os
        book = leasebook.open(sys.argv[1])
        if not os.fork():
            sys.stdin.read()
            os._exit(0)
        book._session.engine.clock = lambda: print("locked") or time.sleep(60)
        book.acquire("t", owner="o", key="k")
    """
    with python(code, directory) as parent:
        parent.stdout.readline()
        parent.send_signal(signal.SIGSTOP)
        with trouble("book_busy"):
            leasebook.open(directory, timeout=0.1)
        parent.kill()
        with leasebook.open(directory, timeout=5) as book:
            assert book.head == 0


@posix
def test_no_file_can_be_deleted_to_get_a_second_writer(directory):
    fill(directory)
    with closing(locate(directory).open()) as first:
        first.begin()
        for path in Path(directory).iterdir():  # each is replaced by a copy
            content = path.read_bytes()
            path.unlink()
            path.write_bytes(content)
        with leasebook.open(directory) as second:
            assert second.acquire("t", **B).receipt.seq == 4
        first.append([b"into the files that have gone"])
        with trouble("outcome_unknown"):
            first.confirm()
    assert replay.verify(directory).seq == 4


@posix
@pytest.mark.parametrize(("shared", "modes"), [(False, {0o700, 0o600}), (True, {0o2770, 0o660})])
@pytest.mark.parametrize("prefix", ["", "sqlite://"])
def test_a_book_is_private_unless_shared(tmp_path, prefix, shared, modes):
    with leasebook.open(f"{prefix}{tmp_path}/book", create=True, shared=shared) as book:
        book.submit([leasebook.Acquire(str(n), **A, note="n" * 300) for n in range(5000)])
        book.acquire("in the next segment", **A)
        found = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert found == ({min(modes)} if prefix else modes)


@posix
@pytest.mark.parametrize("prefix", ["", "sqlite://"])
def test_read_only_media_can_be_audited_and_are_not_called_busy(prefix, tmp_path):
    code = """
        import os
        from leasebook.replay import verify
        if os.geteuid() == 0:
            # Imports all that is needed while the interpreter's files can still be read.
            leasebook.open(sys.argv[3], create=True).acquire("t", owner="o", key="k")
            verify(sys.argv[3])
            os.setuid(65534)  # nothing is read-only to root
        print(verify(sys.argv[1]).seq)
        for location in sys.argv[1:3]:
            try:
                leasebook.open(location, create=True).acquire("u", owner="o", key="k")
            except leasebook.StoreError as error:
                print(error.code)
    """
    with tempfile.TemporaryDirectory() as top:
        location = f"{prefix}{top}/book"
        with leasebook.open(location, create=True) as book:
            book.acquire("t", **A)
        for path in (*Path(top).rglob("*"), Path(top)):
            path.chmod(0o555)
        scratch = f"{prefix}{tmp_path}/scratch"
        output = python(code, location, location + "2", scratch).communicate()[0]
    assert output.split() == ["1", "store_unavailable", "store_unavailable"]


def test_a_path_that_is_not_a_book_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine, and not a database " * 10)
    database = "sqlite:///" + str(tmp_path / "notes.txt").lstrip("/")
    before = files_of(tmp_path)
    for location in (tmp_path, tmp_path / "notes.txt", database, "", "mysql://x/y", "sqlite://x"):
        with trouble("book_not_found"):
            leasebook.open(location)
        with pytest.raises(leasebook.StoreError):
            leasebook.open(location, create=True)
    assert {p: c for p, c in files_of(tmp_path).items() if p.name != "lock"} == before
