"""What ordinary hosts do to a book, through the public API alone.

Each section runs on each store in a process of its own: SECTION STORE AMOUNT SEED [DIRECTORY].
"""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from ...servers import Missing, Postgres
from ..records import Violation
from . import files, handlers, interrupts, restarts
from .stage import Stage
from .witness import Witness

_CHECKOUT = Path(__file__).parents[3]
_ALL = {"files": 0.7, "sqlite": 0.22, "postgres": 0.08}
# name: what runs it, its amount for each injected exception, and each store's share of that
SECTIONS = {
    "holds": (interrupts.holds, 0.3, _ALL),
    "asyncio": (interrupts.coroutines, 0.25, _ALL),
    "calls": (interrupts.calls, 0.35, _ALL),
    "opening": (interrupts.opening, 0.1, _ALL),
    "handlers": (handlers.reentry, 0.05, _ALL),
    "sigterm": (handlers.sigterm, 0.003, _ALL),
    "files": (files.run, 0.005, {"files": 0.5, "sqlite": 0.5}),
    "restarts": (restarts.run, 0.0002, {"postgres": 1}),
}
_MISSING = 3  # an exit status


def run_section(section, store, amount, seed, directory=None):
    """Its counts. Raises `Violation` or `Missing`."""
    words = [section, store, str(amount), str(seed)]
    with (
        tempfile.TemporaryDirectory(dir=directory) as home,
        tempfile.TemporaryFile("w+") as output,
    ):
        command = [sys.executable, "-m", __name__, *words, os.path.abspath(home)]
        process = subprocess.Popen(
            command, cwd=_CHECKOUT, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = process.wait()
        finally:
            with suppress(ProcessLookupError):  # whatever one that was stuck has left running
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        text = output.read()
    if status == _MISSING:
        raise Missing(text.strip())
    if status:
        again = f"python -m {__name__} {' '.join(words)}"
        raise Violation(f"{section} failed on {store} with status {status}: {again}\n{text}")
    return Counter(json.loads(text.splitlines()[-1]))


def run(exceptions, seed, directory=None):
    """Every section, with the others' amounts in proportion to the exceptions."""
    with ThreadPoolExecutor(os.cpu_count() + 1) as pool:
        futures = {
            (section, store): pool.submit(
                run_section, section, store, math.ceil(exceptions * rate * share), seed, directory
            )
            for section, (_, rate, shares) in SECTIONS.items()
            for store, share in shares.items()
        }
        totals, failures = Counter(), []
        for (section, store), future in futures.items():
            try:
                totals += (counts := future.result())
                outcome = ", ".join(f"{number:,} {what}" for what, number in counts.items())
            except Missing as missing:
                outcome = f"not run, {missing}"
            except Violation as violation:
                outcome = "FAILED"
                failures.append(str(violation))
            print(f"  {section} on {store}: {outcome}", flush=True)
    if failures:
        raise Violation("\n".join(failures))
    return totals


def _main(section, store, amount, seed, directory=None):
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(dir=directory))
        server = stack.enter_context(Postgres()) if store == "postgres" else None
        stage = Stage(home, store, server, int(seed), stack.enter_context(Witness()))
        try:
            SECTIONS[section][0](stage, int(amount))
        except Exception:
            print(f"{traceback.format_exc()}in: {stage.doing}")
            return 1
    print(json.dumps(+stage.counts))
    return 0


if __name__ == "__main__":
    try:
        status = _main(*sys.argv[1:])
    except Missing as missing:
        print(missing)
        status = _MISSING
    sys.stdout.flush()
    os._exit(status)  # a thread may be stuck in a wedged handle
