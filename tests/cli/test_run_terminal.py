"""`run` under an interactive bash on a pseudo-terminal. flock(1) has to pass the same tests."""

import os
import re
import select
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from bench.servers import until

from ..support import COMMAND, B, linux, program
from .test_run import WITH_OWN_GROUP, has_ended, state_of

pytestmark = linux
PROMPT = "prompt> "
ECHOING = "sh -c 'echo pid=$$.; read line; echo got=$line.'"
CTRL_C, CTRL_Z = "\x03", "\x1a"


class Terminal:
    def __init__(self, cli, *command):
        self._ours, theirs = os.openpty()
        self._unread = ""
        session = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
        settings = {"PS1": PROMPT, "TERM": "xterm", "HISTFILE": "", "LESS": "", "LESSHISTFILE": "-"}
        self.process = subprocess.Popen(
            [sys.executable, "-c", session, *command],
            stdin=theirs,
            env=cli.environment | settings,
            cwd=cli.cwd,
        )
        os.close(theirs)

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def expect(self, pattern):
        """Read up to the pattern, and return its last group."""
        deadline = time.monotonic() + 30
        while not (found := re.search(pattern, self._unread, re.DOTALL)):
            left = max(0, deadline - time.monotonic())
            assert select.select([self._ours], [], [], left)[0], (pattern, self._unread)
            self._unread += os.read(self._ours, 4096).decode(errors="replace")
        self._unread = self._unread[found.end() :]
        return found[found.lastindex or 0]

    def pid(self):
        return int(self.expect(r"pid=(\d+)\."))

    def status(self):
        self.expect(PROMPT)
        self.type("echo status=$?.\n")
        return int(self.expect(rf"status=(\d+)\..*?{PROMPT}"))

    def hang_up(self):
        with suppress(OSError):
            os.close(self._ours)
        self._ours = -1

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.hang_up()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.process.kill()


@pytest.fixture
def bash(cli):
    with Terminal(cli, program("bash"), "--norc", "--noediting", "-i", "-b") as terminal:
        terminal.expect(PROMPT)
        yield terminal


def leasebook_run(options="", command=COMMAND):
    return f"{shlex.join(command)} run t --owner a {options} --"


@pytest.fixture(params=["run", "flock"])
def run(request, tmp_path):
    if request.param == "own group":
        (tmp_path / "launch.py").write_text(WITH_OWN_GROUP[-1])
        return leasebook_run(command=[sys.executable, "launch.py"])
    return leasebook_run() if request.param == "run" else f"{program('flock')} lock"


on_every_system = pytest.mark.parametrize("run", ["run", "flock", "own group"], indirect=True)


def test_a_pager_reads_the_terminal_while_the_command_runs(bash, run, tmp_path):
    os.mkfifo(tmp_path / "end")
    bash.type(f"{run} sh -c 'seq -f line%g 500; cat end' | {program('less')}\n")
    bash.expect("line1\r")
    bash.type("300g")
    bash.expect("line300\r")
    (tmp_path / "end").write_text("")
    bash.type("q")
    assert bash.status() == 0


@on_every_system
def test_the_command_reads_the_terminal(bash, run):
    bash.type(f"{run} {ECHOING}\n")
    bash.pid()
    bash.type("typed\n")
    bash.expect("got=typed.")
    assert bash.status() == 0


def test_the_command_reads_dev_tty_when_its_input_is_a_pipe(bash, run):
    bash.type(f"echo piped | {run} sh -c 'echo pid=$$.; read a; read b </dev/tty; echo $a+$b'\n")
    bash.pid()
    bash.type("typed\n")
    bash.expect(r"piped\+typed")
    assert bash.status() == 0


@on_every_system
@pytest.mark.parametrize("rest", ["", "| cat"])
def test_ctrl_z_and_fg(bash, run, rest):
    bash.type(f"{run} {ECHOING} {rest}\n")
    command = bash.pid()
    for _ in range(2):
        bash.type(CTRL_Z)
        bash.expect(f"Stopped.*{PROMPT}")
        until(lambda: state_of(command) == "T", "the command to stop")
        bash.type("fg\n")
        until(lambda: state_of(command) == "S", "the command to go on")
    bash.type("typed\n")
    bash.expect("got=typed.")
    assert bash.status() == 0


def test_ctrl_z_and_bg(bash, run, tmp_path):
    os.mkfifo(tmp_path / "end")
    bash.type(f"{run} sh -c 'echo pid=$$.; read line <end; exit 3' </dev/null\n")
    command = bash.pid()
    bash.type(CTRL_Z)
    bash.expect(f"Stopped.*{PROMPT}")
    until(lambda: state_of(command) == "T", "the command to stop")
    bash.type("bg\n")
    (tmp_path / "end").write_text("\n")
    bash.expect("Exit 3")


def test_in_the_background_it_stops_for_input_until_fg(bash, run):
    bash.type(f"{run} {ECHOING} &\n")
    command = bash.pid()
    bash.expect("Stopped")
    bash.type("fg\n")
    until(lambda: state_of(command) == "S", "the command to go on")
    bash.type("typed\n")
    bash.expect("got=typed.")
    assert bash.status() == 0


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_ctrl_c_stops_a_script_that_loops(bash, run, live, tmp_path, shell):
    loop = f"for n in 1 2; do {run} sh -c 'echo pid=$$.; exec sleep 100'; done"
    (tmp_path / "loop").write_text(loop)
    bash.type(f"{shell} loop\n")
    bash.pid()
    bash.type(CTRL_C)
    assert bash.status() == 130
    until(lambda: all(lease.status == "released" for lease in live.leases()), "the release")


def test_ctrl_z_does_nothing_where_no_shell_could_undo_it(cli, run):
    with Terminal(cli, *shlex.split(f"{run} {ECHOING}")) as terminal:
        terminal.pid()
        terminal.type(CTRL_Z)
        terminal.expect(r"\^Z")
        terminal.type("typed\n")
        terminal.expect("got=typed.")
        assert terminal.process.wait(30) == 0


@pytest.mark.parametrize("run", ["run", "own group"], indirect=True)
def test_a_stopped_command_that_loses_its_lease_never_goes_on(bash, run, live):
    bash.type(f"{run.removesuffix('--')} --ttl 3 -- {ECHOING}\n")
    command = bash.pid()
    bash.type(CTRL_Z)
    bash.expect(f"Stopped.*{PROMPT}")
    live.acquire("t", **B, wait=30)
    assert has_ended(command)
    bash.type("fg\n")
    bash.expect("lease_lost")
    assert bash.status() == 76


def test_closing_the_terminal_ends_the_command_and_releases(bash, live):
    bash.type(f"{leasebook_run('--ttl 10m')} sh -c 'echo pid=$$.; exec sleep 100'\n")
    command = bash.pid()
    bash.hang_up()
    until(lambda: live.inspect("t").status == "released", "the release")
    assert has_ended(command)


def test_under_nohup_the_command_outlives_a_hang_up(bash, live, tmp_path):
    os.mkfifo(tmp_path / "end")
    script = "echo pid=$$. >/dev/tty; read line <end"
    bash.type(f"nohup {leasebook_run('--finish')} sh -c '{script}'\n")
    os.killpg(os.getpgid(command := bash.pid()), signal.SIGHUP)
    bash.hang_up()
    time.sleep(0.3)
    assert not has_ended(command)
    (tmp_path / "end").write_text("\n")
    until(lambda: live.inspect("t").status == "done", "the finish")
