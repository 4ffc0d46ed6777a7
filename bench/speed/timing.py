"""Measuring, and printing what was measured."""

import multiprocessing
import statistics
import time

# Workers start afresh, as separate programs would, and inherit no connection.
PROCESSES = multiprocessing.get_context("spawn")


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def typical(work, times=200, seconds=1.0):
    """The median time of up to so many calls."""
    samples, deadline = [], time.perf_counter() + seconds
    while len(samples) < times and (len(samples) < 3 or time.perf_counter() < deadline):
        samples.append(timed(work))
    return statistics.median(samples)


def interleaved(works, rounds, seconds):
    """Each work's median rate over rounds taken in turn, and all its latencies, sorted."""
    rates, latencies = {name: [] for name in works}, {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            samples, started = latencies[name], time.perf_counter()
            before, last = len(samples), started
            while last - started < seconds:
                work()
                samples.append(-last + (last := time.perf_counter()))
            rates[name].append((len(samples) - before) / (last - started))
    medians = {name: statistics.median(found) for name, found in rates.items()}
    return medians, {name: sorted(found) for name, found in latencies.items()}


def in_own_process(function, *arguments):
    with PROCESSES.Pool(1) as pool:
        return pool.apply(function, arguments)


def peak_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def duration(seconds):
    return f"{seconds * 1e6:.0f} µs" if seconds < 0.001 else f"{seconds * 1e3:,.1f} ms"


def table(title, headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    print(
        f"\n{title}\n",
        *(f"| {' | '.join(map(str, line))} |" for line in lines),
        sep="\n",
        flush=True,
    )


def compare(title, rates, latencies=None, each=1, more=None):
    """Rates as a table, with the first one's ratio to each."""
    ours = next(iter(rates.values()))
    headings = ["", "per second", "ratio", *(["p99", "worst"] * bool(latencies)), *(more or {})]
    rows = []
    for name, rate in rates.items():
        rows.append([name, f"{rate * each:,.0f}", f"{ours / rate:.2f}×"])
        if latencies:
            found = latencies[name]
            rows[-1] += [duration(found[len(found) * 99 // 100]), duration(found[-1])]
        rows[-1] += [column[name] for column in (more or {}).values()]
    table(title, headings, rows)
