"""That `python -m bench speed` compares fairly and runs. No test here judges a speed."""

import subprocess
import sys
from itertools import count

import pytest

from bench.speed.timing import paired

from ..support import ROOT, missing, posix


def speed(*words):
    command = [sys.executable, "-m", "bench", "speed", "--rounds=1", "--scale=0.01", *words]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


def row_names(done):
    assert done.returncode == 0, done.stderr
    return [line.split(" | ")[0][2:] for line in done.stdout.splitlines() if "× |" in line]


def test_paired_turns_cancel_a_steady_drift():
    drift = count(10)
    assert paired(lambda: 2 * next(drift), lambda: next(drift), rounds=3).ratios == [2, 2, 2]


@posix
@pytest.mark.slow
def test_a_word_picks_the_rows_that_are_compared_with_the_release():
    done = speed("--rows", "INBOX of 10")
    if "Missing" in done.stdout:
        missing(done.stdout)
    assert row_names(done) == ["an inbox of 10", "an inbox of 10, with opening"]


@posix
def test_a_word_that_picks_no_row_is_refused():
    done = speed("--rows", "inbox", "nonesuch")
    assert done.returncode == 2
    assert "no row has 'nonesuch'" in done.stderr
