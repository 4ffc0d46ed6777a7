"""The cases that matter most on Windows. They run on every system."""

import os
import platform
import subprocess
import sys
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest

import leasebook
from leasebook.journal import locate
from leasebook.journal.local import paths

from . import journeys
from .support import ROOT, A, Cli, python, trouble


@pytest.mark.parametrize(
    ("typed", "extended", "plain"),
    [
        (r"C:\a\book", r"\\?\C:\a\book", r"C:\a\book"),
        ("C:/a/./x/../book/", r"\\?\C:\a\book", r"C:\a\book"),
        (r"\\?\C:\a\book", r"\\?\C:\a\book", r"C:\a\book"),
        ("//?/C:/a/book", r"\\?\C:\a\book", r"C:\a\book"),
        (r"\\host\share\book", r"\\?\UNC\host\share\book", r"\\host\share\book"),
        (r"\\?\unc\host\share\book", r"\\?\UNC\host\share\book", r"\\host\share\book"),
        (r"\\?\Volume{1}\book", r"\\?\Volume{1}\book", r"\\?\Volume{1}\book"),
    ],
)
def test_path_spelling(typed, extended, plain):
    assert paths.windows_extended(typed) == extended
    assert paths.windows_plain(extended) == plain


@pytest.fixture
def deep(tmp_path):
    path = str(tmp_path.joinpath(*["a rather long directory name"] * 10))
    os.makedirs(paths.native(path))
    assert len(path) > 260
    return path


def test_case_both_spellings_are_one_book_with_one_lock(deep):
    plain, extended = os.path.join(deep, "book"), paths.native(os.path.join(deep, "book"))
    with leasebook.open(plain, create=True) as one, leasebook.open(extended) as other:
        assert one.location == other.location
        assert one.acquire("t", **A).receipt == other.acquire("t", **A).receipt
    with closing(locate(extended).open()) as holder:
        holder.begin()
        with trouble("book_busy"):
            leasebook.open(plain, timeout=0.1)


def test_case_a_second_process_is_excluded_and_then_gets_in(directory):
    code = """
        journal = leasebook.journal.locate(sys.argv[1]).open()
        journal.begin()
        input("locked\\n")
        journal.abort()
        input("unlocked\\n")
    """
    with python(code, directory) as first:
        first.stdout.readline()
        with trouble("book_busy"):
            leasebook.open(directory, timeout=0.2)
        print(file=first.stdin, flush=True)
        first.stdout.readline()
        with leasebook.open(directory) as book:
            assert book.acquire("t", **A).held
        assert first.poll() is None
        print(file=first.stdin, flush=True)


def test_case_a_handoff_with_retries_at_a_long_path(deep):
    cli = Cli(os.path.join(deep, "book"))
    cli("init")
    journeys.handoff_with_retries(cli, Path(paths.native(deep)))


def test_case_the_digest_of_crlf_and_ctrl_z_bytes(live, tmp_path):
    (tmp_path / "file").write_bytes(content := b"one\r\ntwo\x1athree\n")
    for agent in "ab":
        live.register(agent)
    sent = {"key": "k", "brief": "\r\n\x1a.", "inputs": [tmp_path / "file"], "workspace": tmp_path}
    live.request(sender="a", receiver="b", **sent)
    (handoff,) = leasebook.replay.state(live.location).handoffs
    assert (handoff.brief, handoff.inputs) == (
        "\r\n\x1a.",
        (leasebook.Pin("file", sha256(content).hexdigest(), 15),),
    )


if __name__ == "__main__":
    try:
        revision = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True)
    except OSError, subprocess.CalledProcessError:
        revision = os.environ.get("REVISION", "unknown")
    print(f"revision {revision.strip()}\nOS {platform.platform()}\nPython {sys.version}")
    sys.exit(pytest.main(["-v", "--no-header", __file__, "-k", "test_case"]))
