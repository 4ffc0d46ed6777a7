"""What ordinary hosts do to a file book: replace its files, share them, and lack operations."""

import errno
import os
import shutil
import stat
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import leasebook
from leasebook.journal.local import disk, machines
from leasebook.journal.local.disk import Disk

from ..support import A, B, first_segment, linux, posix, trouble

pytestmark = posix


def emptied(directory, older):
    for path in Path(directory).iterdir():
        path.unlink()
    leasebook.open(directory, create=True).close()


def made_again(directory, older):
    shutil.rmtree(directory)
    leasebook.open(directory, create=True).close()


def unpacked(directory, older):
    packed = shutil.make_archive(str(older), "zip", older)
    for path in Path(directory).iterdir():  # as tar and unzip do
        path.unlink()
    shutil.unpack_archive(packed, directory)


HARMS = {
    "emptied": emptied,
    "made again": made_again,
    "an older archive unpacked": unpacked,
    "an older copy written over it": lambda d, older: shutil.copytree(older, d, dirs_exist_ok=True),
    "an older segment written over it": lambda d, older: shutil.copy(first_segment(older), d),
    "its segment deleted": lambda d, older: first_segment(d).unlink(),
    "its segment emptied": lambda d, older: os.truncate(first_segment(d), 0),
    "its mark deleted": lambda d, older: Path(d, "mark").unlink(),
    "renamed": lambda d, older: os.rename(d, f"{d}-renamed"),
}


@pytest.mark.parametrize("idle", [0, 0.05])
@pytest.mark.parametrize("harm", HARMS)
def test_a_handle_whose_files_were_replaced_grants_nothing(directory, live, tmp_path, harm, idle):
    shutil.copytree(directory, older := tmp_path / "older")
    time.sleep(idle)  # the directory's time stamp is trusted only once it is a little old
    live.acquire("first", **A)
    HARMS[harm](directory, older)
    time.sleep(idle)
    for call in (lambda: live.acquire("t", **A), lambda: live.check("first", generation=1)):
        with pytest.raises(leasebook.StoreError) as caught:
            call()
        assert caught.value.code in ("book_damaged", "book_not_found")


def test_files_that_go_in_mid_commit_give_no_receipt(directory):
    harm = []
    with leasebook.open(directory, clock=lambda: (harm and harm.pop()()) or time.time()) as book:
        harm.append(lambda: first_segment(directory).unlink())
        with trouble("outcome_unknown"):
            book.acquire("t", **A)


def test_an_earlier_segment_that_goes_is_noticed(directory, live):
    live.submit([leasebook.Acquire(str(n), **A, note="n" * 4000) for n in range(300)])
    live.acquire("in the second segment", **A)
    first_segment(directory).unlink()
    with trouble("book_damaged"):
        live.acquire("t", **A)


def test_a_handle_goes_on_with_an_exact_copy_of_its_files(directory, live, tmp_path):
    live.acquire("first", **A)
    shutil.copytree(directory, tmp_path / "copy")
    shutil.rmtree(directory)
    (tmp_path / "copy").rename(directory)
    assert live.acquire("t", **A).held
    with leasebook.open(directory) as other:
        assert other.inspect("t").owner == "a"


def test_a_lock_that_excludes_nobody_is_refused(directory, monkeypatch):
    monkeypatch.setattr(Disk, "try_lock", staticmethod(lambda fd: True))
    with trouble("store_unavailable") as caught:
        leasebook.open(directory)
    assert "one lock to two callers" in caught.value.message


@pytest.fixture
def become(monkeypatch):
    def become(host, boot_id, file_system):
        monkeypatch.setattr(machines, "_host", lambda: host)
        monkeypatch.setattr(machines, "_boot_id", lambda: boot_id)
        monkeypatch.setattr(machines, "file_system", lambda path: file_system)

    return become


@pytest.mark.parametrize("store", ["files", "sqlite"])
@pytest.mark.parametrize(
    ("first", "second", "admitted"),
    [
        (("one", "1", "nfs4"), ("two", "2", "nfs4"), False),
        (("host", "1", "ext4"), ("guest", "2", "virtiofs"), False),
        (("guest", "1", "fuse.sshfs"), ("host", "2", "ext4"), False),
        (("one", "", "smbfs"), ("two", "", "smbfs"), False),
        (("rebooted", "1", "9p"), ("rebooted", "2", "9p"), True),
        (("a container", "1", "nfs"), ("another", "1", "nfs"), True),
        (("a container", "1", "ext4"), ("after a reboot", "2", "ext4"), True),
    ],
)
def test_a_second_machine_is_refused_on_a_shared_file_system(
    store, place, become, first, second, admitted
):
    become(*first)
    with leasebook.open(location := place(store), create=True) as book:
        book.acquire("t", **A)
        become(*second)
        if not admitted:
            with trouble("store_unavailable") as caught:
                leasebook.open(location)
            assert "PostgreSQL" in caught.value.message and repr(first[0]) in caught.value.message
            assert leasebook.replay.verify(location).ok
            os.unlink(caught.value.message.partition(" delete ")[2].partition(". Nothing")[0])
        with leasebook.open(location) as other:
            assert other.acquire("u", **B).held
        if not admitted:  # it has been taken over
            become(*first)
            with trouble("store_unavailable"):
                book.renew("t", **A)


@linux
def test_the_kind_of_file_system_is_found():
    assert machines.file_system("/proc/self") == "proc"


@pytest.mark.parametrize("existing", [False, True])
def test_a_shared_book_gets_its_directorys_group_without_setgid(tmp_path, existing):
    others = [12345] if os.geteuid() == 0 else sorted(set(os.getgroups()) - {os.getegid()})
    if not others:
        pytest.skip("this user is in one group only")
    os.chown(tmp_path, -1, others[0])
    assert not tmp_path.stat().st_mode & stat.S_ISGID
    with leasebook.open(tmp_path / ("" if existing else "book"), create=True, shared=True) as book:
        book.submit([leasebook.Acquire(str(n), **A, note="n" * 300) for n in range(5000)])
        book.acquire("in the next segment", **A)
    assert {path.stat().st_gid for path in tmp_path.rglob("*")} == {others[0]}


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_directory_that_cannot_be_synced_is_no_obstacle_but_one_that_fails_is(place, monkeypatch):
    fsync = os.fsync

    def directories_give(number):
        return lambda fd: (failing(number) if stat.S_ISDIR(os.fstat(fd).st_mode) else fsync)(fd)

    monkeypatch.setattr(os, "fsync", directories_give(errno.EINVAL))
    with leasebook.open(place("files"), create=True) as book:
        assert book.acquire("t", **A).held
    monkeypatch.setattr(os, "fsync", directories_give(errno.EIO))
    with trouble("store_unavailable"):
        leasebook.open(place("files"), create=True)


def test_without_a_full_sync_an_ordinary_one_is_used_but_not_after_a_failure(monkeypatch):
    synced, fcntl = [], SimpleNamespace(F_FULLFSYNC=51, fcntl=failing(errno.ENOTSUP))
    monkeypatch.setattr(disk, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    monkeypatch.setattr(os, "fsync", synced.append)
    disk.full_sync(7)
    fcntl.fcntl = failing(errno.EIO)
    with pytest.raises(OSError):
        disk.full_sync(8)
    assert synced == [7]
