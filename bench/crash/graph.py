"""A graph of jobs on real workers that are killed and stopped until all of it is done."""

import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import leasebook
from leasebook import Request, handoff_id, replay

from .checker import check
from .reader import read
from .records import expect

_ATTEMPTS, _TTL = 12, 1.5
_WORKERS = 4


def _request(key, **more):
    return Request(
        sender="lead", receiver="crew", key=key, brief=key, attempts=_ATTEMPTS, backoff=0.01, **more
    )


def _work(location):
    with leasebook.open(location) as book:
        parent = multiprocessing.parent_process()
        for job in book.serve("crew", ttl=_TTL, idle=60):
            with suppress(ZeroDivisionError, leasebook.LeaseLost), job:
                name = job.handoff.brief
                if name.endswith("7") and job.attempt == 1:
                    raise ZeroDivisionError
                job.report(job.key, then=[_request(f"{name} again")] * name.endswith("0"))
            if not parent.is_alive():
                return


def run(location, jobs, seed):
    rng, counts, processes = (
        random.Random(seed),
        Counter(),
        multiprocessing.get_context("forkserver"),
    )
    processes.set_forkserver_preload([__name__])

    def started():
        (process := processes.Process(target=_work, args=[location])).start()
        return process

    with leasebook.open(location, create=True) as book:
        book.submit([leasebook.Register("lead"), leasebook.Register("crew")])
        names = list(map(str, range(jobs)))
        follows = [
            rng.sample(names[max(n - 500, 0) : n], min(n, rng.choice((0, 0, 1, 2))))
            for n in range(jobs)
        ]
        book.submit(
            _request(
                name, after=[handoff_id("lead", one) for one in before], priority=rng.randrange(3)
            )
            for name, before in zip(names, follows, strict=True)
        )
        workers, results, due = [started() for _ in range(_WORKERS)], {}, 0
        try:
            for count, handoff in enumerate(book.results("lead", timeout=600)):
                expect(handoff.brief not in results, "a job ended twice:", handoff)
                expect(
                    handoff.state == "reported" and not handoff.result.failed,
                    "a job failed:",
                    handoff,
                )
                results[handoff.brief] = handoff
                if count < due:
                    continue
                due, at = count + rng.randrange(10, 90), rng.randrange(_WORKERS)
                os.kill(workers[at].pid, signal.SIGSTOP)
                if stop := rng.random() < 0.3:
                    time.sleep(_TTL * 1.1 if rng.random() < 0.1 else 0.01)
                    os.kill(workers[at].pid, signal.SIGCONT)
                else:
                    workers[at].kill()
                    workers[at].join()
                    workers[at] = started()
                counts["stops" if stop else "kills"] += 1
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
    expected = {*names, *(f"{name} again" for name in names if name.endswith("0"))}
    expect(results.keys() == expected, "jobs are missing or extra:", results.keys() ^ expected)
    events = check(read(location)[0], []).events
    kinds = Counter(event.op for event in events)
    expect(
        kinds["request"] == kinds["report"] == len(expected), "not one of each for a job:", kinds
    )
    expect(not (problem := replay.verify(location).problem), problem)
    endings = Counter(attempt.ending for found in results.values() for attempt in found.attempts)
    return counts + Counter(
        {"jobs": len(results)} | {f"attempts {end}": n for end, n in endings.items()}
    )
