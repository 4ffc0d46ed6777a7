import asyncio
import json
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import closing, contextmanager
from functools import wraps
from pathlib import Path

import pytest

import leasebook
from leasebook.journal import locate

ROOT = Path(__file__).parent.parent
WINDOWS = sys.platform == "win32"
posix = pytest.mark.skipif(WINDOWS, reason="needs POSIX")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

# Under Wine the package is unpacked, not installed, so it has no launcher.
COMMAND = (
    [sys.executable, "-m", "leasebook"]
    if WINDOWS
    else [str(Path(sys.executable).with_name("leasebook"))]
)
A = {"owner": "a", "key": "key-of-a"}
B = {"owner": "b", "key": "key-of-b"}
START = 1_800_000_000.0


def missing(what):
    """CI installs everything, so there a skip would hide a broken set-up."""
    if os.environ.get("LEASEBOOK_TEST_EVERYTHING"):
        pytest.fail(str(what))
    pytest.skip(str(what))


def program(name):
    return shutil.which(name) or missing(f"{name} was not found")


def git(directory, *words):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    subprocess.run(
        [program("git"), *identity, *words], cwd=directory, check=True, capture_output=True
    )


@contextmanager
def refused(code, kind=leasebook.Refused):
    with pytest.raises(kind) as caught:
        yield caught
    assert caught.value.code == code, caught.value


def trouble(code):
    return refused(code, leasebook.StoreError)


def in_a_loop(test):
    @wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


class Cli:
    def __init__(self, location=None, command=COMMAND, cwd=None, **environment):
        self.command, self.cwd = command, cwd
        self.environment = (
            os.environ | environment | ({"LEASEBOOK": str(location)} if location else {})
        )

    def words(self, line, *more):
        return [*self.command, *line.split(), *map(str, more)]

    def run(self, line, *more, input=b""):
        done = subprocess.run(
            self.words(line, *more),
            env=self.environment,
            cwd=self.cwd,
            input=input,
            capture_output=True,
            timeout=90,
        )
        assert b"Traceback" not in done.stderr, done.stderr.decode()
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        return done

    def start(self, line, *more, **options):
        options = {"stdout": subprocess.PIPE, "text": True} | options
        return subprocess.Popen(
            self.words(line, *more), env=self.environment, cwd=self.cwd, **options
        )

    def __call__(self, line, *more, status=0, input=b""):
        done = self.run(line, *more, "--format", "json", input=input)
        assert done.returncode == status, done.stdout + done.stderr
        answer = json.loads(done.stdout)
        assert answer["ok"] == (status in (0, 3))
        return answer


def python(code, *arguments, **options):
    """A process that runs `code` with `leasebook`, `sys` and `time` imported."""
    source = "import leasebook, sys, time\n" + textwrap.dedent(code)
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, "-u", "-c", source, *map(str, arguments)], **options)


def records_of(location):
    with closing(locate(location).open(readonly=True)) as journal:
        return journal.book_id, [record for records in journal.scan() for record in records]


def files_of(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def flip(path, offset):
    content = bytearray(Path(path).read_bytes())
    content[offset] ^= 1
    Path(path).write_bytes(content)


def first_segment(directory):
    return Path(directory, f"{1:020}.seg")


def eager(location, clock, flush_events=4):
    """A book that checkpoints every few events, so that small tests go through the index."""
    from leasebook.calls.session import Session
    from leasebook.commit.engine import Engine

    return leasebook.Book(Session(Engine(locate(location), clock, 10, flush_events), hosts={}))


def as_far_as(found, released):
    """`found` without the fields that a view has gained since `released` was written."""
    if isinstance(found, dict) and isinstance(released, dict):
        return {name: as_far_as(found[name], released[name]) for name in found if name in released}
    if isinstance(found, list) and isinstance(released, list) and len(found) == len(released):
        return list(map(as_far_as, found, released, strict=True))
    return found
