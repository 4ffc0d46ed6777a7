import os
import signal
import sys
import time
from contextlib import closing

import pytest

from leasebook.journal import locate

from .support import B, posix

# Ignores the polite signal and starts a child. Once the child runs, only it has the output open,
# besides `run` itself, so the end of the output shows that it is gone.
STUBBORN = """
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen([sys.executable, "-c", sys.argv[2]], stdout=1)
time.sleep(float(sys.argv[1]))
"""
TICKING = "import time\nfor _ in range(6000): print(time.time(), flush=True); time.sleep(0.01)"


def run(cli, options, code, *arguments):
    return cli.start(
        f"run t --owner a {options} --", sys.executable, "-c", code, *arguments, stderr=-3
    )


@pytest.mark.parametrize(("status", "left"), [(0, "done"), (9, "released")])
def test_it_passes_the_generation_in_and_the_status_out(cli, live, status, left):
    live.acquire("t", **B, ttl=0.5)
    code = f"import os; print(os.environ['LEASEBOOK_GENERATION']); raise SystemExit({status})"
    process = run(cli, "--wait 30 --finish", code)
    assert (process.communicate()[0], process.returncode) == ("2\n", status)
    assert live.inspect("t").status == left


def test_it_exits_75_without_the_lease_and_127_without_the_program(cli, live):
    live.acquire("t", **B)
    process = run(cli, "", "print('ran')")
    assert (process.communicate()[0], process.returncode) == ("", 75)
    assert cli.run("run u --owner a -- no-such-program").returncode == 127
    assert live.inspect("u").status == "released"
    assert cli.run("run u --owner a --key mine -- true").returncode == 2


def test_what_the_command_leaves_behind_is_ended(cli):
    process = run(cli, "", STUBBORN, 1.5, TICKING)
    assert process.communicate(timeout=30)[0]
    assert process.returncode == 0


def test_killing_run_ends_the_whole_tree(cli):
    process = run(cli, "--ttl 10m", STUBBORN, 60, TICKING)
    assert process.stdout.readline()
    process.kill()
    process.communicate(timeout=30)


@pytest.mark.parametrize("trouble", ["renewal hangs", pytest.param("run is stopped", marks=posix)])
def test_the_whole_tree_ends_before_the_lease_can_lapse(cli, live, directory, trouble):
    process = run(cli, "--ttl 4", STUBBORN, 60, TICKING)
    process.stdout.readline()
    with closing(locate(directory).open()) as hog:
        hog.begin()
        if trouble == "run is stopped":
            process.send_signal(signal.SIGSTOP)
        time.sleep(4.2)
    if trouble == "run is stopped":
        process.send_signal(signal.SIGCONT)
    last_tick = float(process.communicate(timeout=30)[0].split()[-1])
    assert process.returncode == 76
    assert last_tick < live.inspect("t").expires_at.timestamp()


@posix
def test_signals_are_forwarded(cli, live):
    process = run(cli, "", "print(flush=True); import time; time.sleep(60)")
    process.stdout.readline()
    time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=30)
    assert (process.returncode, live.inspect("t").status) == (128 + signal.SIGTERM, "released")


@posix
def test_the_command_can_read_the_terminal(cli):
    ours, theirs = os.openpty()
    session = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    cli.command = [sys.executable, "-c", session, *cli.command]
    process = cli.start(
        "run t --owner a --", sys.executable, "-c", "exit(int(input()))", stdin=theirs
    )
    os.write(ours, b"7\n")
    process.communicate(timeout=30)
    assert process.returncode == 7
