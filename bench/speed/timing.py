"""Measuring, and printing what was measured."""

import multiprocessing
import statistics
import time
from typing import NamedTuple

# Workers start afresh, as separate programs would, and inherit no connection.
PROCESSES = multiprocessing.get_context("spawn")
_HEADED = []


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def typical(work, times=200, seconds=1.0, at_least=3):
    """The median time of up to so many calls."""
    samples, deadline = [], time.perf_counter() + seconds
    while len(samples) < times and (len(samples) < at_least or time.perf_counter() < deadline):
        samples.append(timed(work))
    return statistics.median(samples)


def average(work, seconds):
    """The mean time of as many calls as fit, and at least one."""
    calls, elapsed, started = 0, 0, time.perf_counter()
    while not calls or elapsed < seconds:
        work()
        calls, elapsed = calls + 1, time.perf_counter() - started
    return elapsed / calls


class Comparison(NamedTuple):
    """Two contenders' times in each round."""

    ours: list
    theirs: list

    @property
    def ratios(self):
        return sorted(a / b for a, b in zip(self.ours, self.theirs, strict=True))

    @property
    def ratio(self):
        return statistics.median(self.ratios)

    def cells(self):
        """Each one's median, the median ratio, and the range of the middle half of the ratios."""
        ratios, quarter = self.ratios, len(self.ours) // 4
        return [
            *(duration(statistics.median(times)) for times in self),
            f"{self.ratio:.2f}×",
            f"{ratios[quarter]:.2f} to {ratios[-1 - quarter]:.2f}",
        ]


def paired(ours, theirs, rounds):
    """Rounds of turns in the order A B B A, which cancels a steady drift. A turn returns a time."""
    found = Comparison([], [])
    for _ in range(rounds):
        first, second, third, fourth = ours(), theirs(), theirs(), ours()
        found.ours.append((first + fourth) / 2)
        found.theirs.append((second + third) / 2)
    return found


def interleaved(works, rounds, seconds):
    """Each work's median rate over rounds taken in turn."""
    rates = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            rates[name].append(1 / average(work, seconds))
    return {name: statistics.median(found) for name, found in rates.items()}


def in_own_process(function, *arguments):
    with PROCESSES.Pool(1) as pool:
        return pool.apply(function, arguments)


def peak_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def duration(seconds):
    if seconds < 20e-6:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e6:.0f} µs" if seconds < 0.001 else f"{seconds * 1e3:,.1f} ms"


def print_row(cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def table(title, headings, rows):
    print(f"\n{title}\n")
    for cells in (headings, ["---"] * len(headings), *rows):
        print_row(cells)


def ratio_row(work, ours, other, theirs, ratio):
    """A row of the one table that the parts which run by default share."""
    if not _HEADED:
        _HEADED.append(True)
        table("Above 1× is better", ["Work", "leasebook", "Against", "That", "Ratio"], [])
    print_row([work, ours, other, theirs, ratio and f"{ratio:.2f}×"])


def compare(title, rates, each=1):
    """The first of the rates beside each of the others."""
    (_, ours), *others = rates.items()
    for name, rate in others or [("", 0)]:
        theirs = f"{rate * each:,.0f}/s" if rate else ""
        ratio_row(title, f"{ours * each:,.0f}/s", name, theirs, (rate and ours / rate) or "")


def compare_times(title, ours, other="", theirs=0):
    ratio_row(title, duration(ours), other, duration(theirs) if theirs else "", theirs / ours or "")
