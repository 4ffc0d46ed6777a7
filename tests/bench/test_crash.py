"""A quick slice of `python -m bench crash`."""

import subprocess
import sys

import pytest

from bench.crash import (
    archiving,
    archiving_sql,
    checker,
    damage,
    graph,
    kills,
    mutants,
    reader,
    records,
)
from bench.crash.hosts import files, sections
from bench.crash.simulation import Simulation
from bench.servers import Missing

from ..support import ROOT, posix

pytestmark = [posix, pytest.mark.slow]

# Each of these bugs is there to prove one check.
CAUGHT_AS = {
    "a batch takes two commits": "a batch is not whole",
    "scopes are not compared": "two live scopes overlap",
    "brackets are only a pattern": "two live scopes overlap: {'app/[id]/p'}",
    "a report takes any key": "without its adopt key",
    "progress is told apart by its key": "a report was taken for another",
    "the chain starts from another hash": "departs from the format page",
    "an upgrade leaves room in its segment": "format 1 is not fenced out",
    "a batch commits before its observation": "a batch was committed without its request",
    "the index forgets a renewed lease's scopes": "two live scopes overlap",
    "the index forgets the scopes that a renewal sets": "two live scopes overlap",
    "a grant stores a later fence": "a fence did not rise by one",
    "an inbox lacks what came with a lease": "an inbox is not its journal's",
    "a box drops what has expired": "box is not its journal's",
}

# These take many histories to show, so only the bench itself plants them.
RARE = {
    "reads are not compared",
    "a second sync is trusted",
    "no conflict check",
    "fences start again after an upgrade",
    "files are copied without a fence",
    "a late copy can take a live segment's name",
    "a late draft can become a segment",
    "an answer before another's sync has ended",
    "a job does not wait for those it follows",
    "an archive's names are not synced",
    "a snapshot counts before its pages are stored",
    "segments go before the snapshot's name is synced",
}


@pytest.mark.parametrize("seed", [1, 3])
def test_a_crash_at_every_call(seed):
    counts = Simulation(seed, intents=6).run()
    assert counts["crashes"] > 200 and counts["crashes in recovery"] > 20
    assert counts["upgrades"] == (seed == 3)
    assert (counts["crashes in an upgrade's commit"] > 3) == (seed == 3)
    assert (counts["crashes between that and format 2's first segment"] > 3) == (seed == 3)


def test_many_histories_with_faults_and_kills():
    counts = [Simulation(seed, crash_chance=0.005).run() for seed in range(100, 140)]
    assert sum(c["store errors"] for c in counts) > 30 and sum(c["kills"] for c in counts) > 15


def test_a_stop_at_calls_all_through_a_history_is_passed_or_harmless():
    calls = Simulation(3, 5, 0, stop_at=0).run()["calls"]
    counts = [Simulation(3, 5, 0.002, stop_at=calls * n // 60).run() for n in range(20, 60)]
    assert sum(c["stops"] for c in counts) > 20 and sum(c["fences"] for c in counts) > 2


def test_a_seed_repeats_exactly():
    assert Simulation(7, crash_chance=0.02).run() == Simulation(7, crash_chance=0.02).run()


@pytest.mark.parametrize("seed", [1, 2])
def test_faults_all_through_an_archiving(seed):
    counts = archiving.sweep(seed, step=53)
    assert all(counts[fault] for fault in archiving.FAULTS)


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")  # pytest has threads
@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_faults_all_through_an_archiving_of_a_sql_book(request, store):
    server = request.getfixturevalue(store).url if store == "postgres" else None
    counts = archiving_sql.sweep(server, seed=29, step=47)
    assert all(counts[fault] for fault in archiving_sql.FAULTS)


def test_the_damage_sweep():
    counts = damage.sweep(1, share=0.02)
    assert counts["same answers"] > 100 and counts["book_damaged"] > 100


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", [name for name in mutants.MUTANTS if name not in RARE])
def test_a_planted_bug_is_caught(name):
    violation = mutants.caught(name, seed=1)
    assert violation and CAUGHT_AS.get(name, "") in str(violation)


@pytest.mark.parametrize("module", [checker, reader, records])
def test_the_judges_share_no_code_with_the_product(module):
    assert "import leasebook" not in (source := (ROOT / module.__file__).read_text())
    assert "from leasebook import" not in source and "leasebook." not in source.split('"""')[2]


def test_real_kills(location):
    assert kills.run(location, blows=6, seed=1)["receipts"] > 20


def test_a_graph_of_jobs_under_kills_and_stops(location):
    counts = graph.run(location, 200, seed=1)
    assert counts["jobs"] == counts["attempts succeeded"] == 220 and counts["kills"]


def test_a_failover(postgres):
    assert kills.failover(rounds=2, seed=1)["receipts"] > 20


@pytest.mark.parametrize(
    ("section", "exceptions"), [("calls", 100), ("opening", 30), ("holds", 60), ("asyncio", 60)]
)
def test_exceptions_at_random_instructions(section, exceptions):
    assert sections.run_section(section, "files", exceptions, seed=1)["exceptions"] >= exceptions


def test_exceptions_in_holds_on_sqlite():
    assert sections.run_section("holds", "sqlite", 40, seed=1)["exceptions"] >= 40


def test_calls_from_handlers_and_finalisers():
    counts = sections.run_section("handlers", "files", 40, seed=1)
    assert counts["calls from handlers and finalisers"] >= 40


def test_a_release_on_sigterm():
    assert sections.run_section("sigterm", "files", 8, seed=1)["releases on SIGTERM"] == 8


@pytest.mark.parametrize("kind", ["files", "sqlite"])
def test_files_changed_under_an_open_book(kind):
    counts = sections.run_section("files", kind, len(files.CHANGES), seed=1)
    assert counts["changes to files"] == len(files.CHANGES) and counts["store errors"] > 0


def test_a_server_restart_under_waiters(postgres):
    assert sections.run_section("restarts", "postgres", 1, seed=1)["waiters that rode it out"] == 16


def test_a_real_full_disk():
    try:
        assert kills.full_disk(seed=1)["times full"] == 2
    except Missing as what:
        pytest.skip(str(what))


def test_a_failure_prints_the_command_that_repeats_it():
    planted = (
        "import runpy, multiprocessing; from bench.crash import mutants\n"
        "multiprocessing.set_start_method('fork')\n"
        "with mutants._edited(*mutants.MUTANTS['no sync'][0]):\n"
        "    runpy.run_module('bench', run_name='__main__')"
    )

    def last_line(*words):
        command = [sys.executable, "-c", planted, *words]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 1
        return done.stdout.splitlines()[-1]

    line = last_line("crash", "--only", "simulated")
    assert last_line(*line.partition("python -m bench ")[2].split()) == line
