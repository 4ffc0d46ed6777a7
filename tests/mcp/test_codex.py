import os
import shutil
import subprocess
import sys

import pytest

import leasebook
from leasebook.codex import CodexHost

from ..support import ROOT, linux, missing

# A network namespace with nothing in it but loopback.
OFFLINE = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


@linux
def test_delivery_to_an_existing_thread_of_the_real_binary(tmp_path):
    if not shutil.which(os.environ.get("LEASEBOOK_CODEX", "codex")):
        missing("the codex binary was not found; set LEASEBOOK_CODEX")
    if not shutil.which("unshare") or subprocess.run([*OFFLINE, "true"]).returncode:
        missing("this user can't make a network namespace")
    environment = {
        name: os.environ[name] for name in ("PATH", "LEASEBOOK_CODEX") if name in os.environ
    }
    command = [*OFFLINE, sys.executable, "-m", "tests.mcp.codex_journey", tmp_path]
    done = subprocess.run(
        command,
        cwd=ROOT,
        env=environment | {"HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.stdout == "delivered\n", done.stderr


@pytest.mark.parametrize("program", ["import sys; sys.stdin.read()", "pass", "print('not JSON')"])
def test_a_codex_that_hangs_or_fails_is_not_observed_and_delivers_nothing(directory, program):
    host = CodexHost([sys.executable, "-c", program], timeout=0.3)
    with leasebook.open(directory, hosts={"codex": host}) as book:
        for agent in "ab":
            book.register(agent)
        id = book.request(sender="a", receiver="b", key="k", brief="Do").handoff.id
        book.bind("b", key="k", host="codex", thread="one")
        assert book.route("b").selected.reachability == "not_observed"
        with pytest.raises(leasebook.Refused, match="delivery_failed"):
            book.deliver(id)
        assert book.handoff(id).delivery == "failed"
