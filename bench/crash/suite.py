"""Crash, interrupt and damage a book; check that nothing acknowledged is lost or done twice."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import Counter

from ..servers import Missing, Postgres
from . import archiving, archiving_sql, damage, graph, kills, mutants
from .hosts import sections
from .records import Violation
from .simulation import Simulation


class Failed(Exception):
    """Carries the seed that repeats a failure, and its traceback."""


def _simulate(seed):
    try:
        # One run in eight crashes at every call. The rest buy more histories for the same time.
        return Simulation(seed, crash_chance=1 if seed % 8 == 1 else 0.03).run()
    except Exception:
        raise Failed(seed, traceback.format_exc()) from None


def _simulated(options):
    counts, seed = Counter(), options.seed
    with multiprocessing.Pool() as pool:
        while counts["crashes"] < options.crashes:
            runs = 1 if options.crashes == 1 else 16
            counts = sum(pool.map(_simulate, range(seed, seed + runs), 1), counts)
            counts["runs"] += runs
            seed += runs
    return counts


def _stop_at(call):
    seed, call = call
    try:
        return Simulation(seed, intents=6, crash_chance=0.002, stop_at=call).run()
    except Exception:
        raise Violation(f"seed {seed}, stopped at call {call}") from sys.exception()


def _stops(options):
    """Three histories, each run once for every call that it has, with a stop at that call."""
    seeds = range(options.seed, options.seed + 3)
    calls = [(seed, n) for seed in seeds for n in range(1, _stop_at((seed, 0))["calls"])]
    with multiprocessing.Pool() as pool:
        return sum(pool.map(_stop_at, calls, 16), Counter(runs=len(calls)))


def _archiving(options):
    sweeps = [(options.seed + n, 1, [fault]) for n in range(2) for fault in archiving.FAULTS]
    with multiprocessing.Pool() as pool:
        return sum(pool.starmap(archiving.sweep, sweeps, 1), Counter())


def _archiving_sql(options, server=None):
    faults = archiving_sql.FAULTS
    sweeps = [(server, options.seed + n, 1, [fault]) for n in range(2) for fault in faults]
    with multiprocessing.Pool() as pool:
        return sum(pool.starmap(archiving_sql.sweep, sweeps, 1), Counter())


def _archiving_postgres(options):
    with Postgres() as server:
        return _archiving_sql(options, server.url)


def _planted(options):
    for name in mutants.MUTANTS:
        if not (violation := mutants.caught(name, options.seed)):
            raise Violation(f"the bench missed a planted bug: {name}")
        print(f"  caught {name!r}: {str(violation).split(':')[0]}")
    return {"planted bugs caught": len(mutants.MUTANTS)}


def _on_disk(prefix, share):
    def run(options):
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            location = prefix + os.path.abspath(os.path.join(directory, "book"))
            return kills.run(location, max(options.kills // share, 1), options.seed)

    return run


def _graph(options):
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        return graph.run(os.path.join(directory, "book"), 10_000, options.seed)


def _on_postgres(options):
    with Postgres() as server:
        return kills.run(f"{server.url}?book=b", max(options.kills // 10, 1), options.seed)


PARTS = {
    "simulated": _simulated,
    "stops": _stops,
    "archiving": _archiving,
    "archiving-sqlite": _archiving_sql,
    "archiving-postgres": _archiving_postgres,
    "damage": lambda options: damage.sweep(options.seed),
    "planted": _planted,
    "kills": _on_disk("", 1),
    "kills-sqlite": _on_disk("sqlite://", 10),
    "kills-postgres": _on_postgres,
    "graph": _graph,
    "failover": lambda options: kills.failover(max(options.kills // 100, 2), options.seed),
    "full-disk": lambda options: kills.full_disk(options.seed),
    "hosts": lambda options: sections.run(options.exceptions, options.seed, options.directory),
}


def add_arguments(parser):
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--crashes", type=int, default=100_000, help="simulated, at least")
    parser.add_argument(
        "--kills", type=int, default=1000, help="and stops; a tenth as many on SQL stores"
    )
    parser.add_argument(
        "--exceptions", type=int, default=100_000, help="injected; the rest of hosts scales with it"
    )
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    parser.add_argument("--directory", help="where the real books go (default: a temporary one)")


def run(options):
    # Each restarted worker would otherwise compile the package anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    failed = False
    for name in options.only:
        started, again = time.monotonic(), f"--seed {options.seed} --kills {options.kills}"
        again += f" --exceptions {options.exceptions}" * (name == "hosts")
        try:
            counts = ", ".join(f"{n:,} {what}" for what, n in PARTS[name](options).items())
            print(
                f"{name}: no violation in {time.monotonic() - started:.0f} s; {counts}", flush=True
            )
            continue
        except Missing as missing:
            print(f"{name}: not run, {missing}")
            continue
        except Failed as failure:
            again, trace = f"--seed {failure.args[0]} --crashes 1", failure.args[1]
        except Exception:
            trace = traceback.format_exc()
        failed = True
        print(f"{trace}{name}: FAILED. Repeat it with: python -m bench crash --only {name} {again}")
    return int(failed)
