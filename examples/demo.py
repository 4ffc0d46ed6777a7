"""A pipeline on real workers: count the words of each page of the docs, and add them up.

One step fails and is tried again. One worker is killed in mid-job, and one interrupted.
"""

import multiprocessing
import os
import signal
import tempfile
import time
from pathlib import Path

import leasebook
from leasebook import Request, handoff_id, replay

ROOT = Path(__file__).resolve().parent.parent
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md"))


def step(key, brief, **more):
    return Request(
        sender="lead", receiver="counters", key=key, brief=brief, attempts=5, backoff=0.1, **more
    )


def perform(book, job):
    if job.handoff.brief == "plan":
        counts = [step(page, "count", inputs=[page], workspace=ROOT) for page in PAGES]
        total = step("total", "add up", after=[count.id for count in counts])
        job.report(f"{len(counts)} pages", then=[*counts, total])
    elif job.handoff.brief == "count":
        page = job.handoff.inputs[0].path
        if page == PAGES[-1] and job.attempt == 1:
            raise OSError("a disk that fails once")
        words = len((ROOT / page).read_text("utf-8").split())
        job.report(f"{page} has {words:,} words", data=words)
    else:
        words = sum(book.handoff(id).result.data for id in job.handoff.after)
        job.report(f"the docs have {words:,} words")


def worker(location, stalled=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with leasebook.open(location) as book:
        for job in book.serve("counters", ttl=1, idle=2, workspace=ROOT):
            try:
                with job:
                    if stalled and job.handoff.brief == "count" and not stalled.is_set():
                        stalled.set()
                        time.sleep(60)
                    perform(book, job)
            except (OSError, KeyboardInterrupt, leasebook.LeaseLost) as error:
                print(f"attempt {job.attempt} ended in {error!r}; its worker goes on", flush=True)


def started(location, stalled=None):
    process = multiprocessing.Process(target=worker, args=(location, stalled))
    process.start()
    if stalled:
        stalled.wait(30)
        time.sleep(0.05)
    return process


def run(book):
    book.submit([leasebook.Register("lead"), leasebook.Register("counters"), step("plan", "plan")])
    started(book.location, multiprocessing.Event()).kill()
    print("a worker was killed in mid-job", flush=True)
    workers = [started(book.location, multiprocessing.Event())]
    os.kill(workers[0].pid, signal.SIGINT)
    workers.append(started(book.location))
    for handoff in book.results("lead", timeout=60):
        endings = ", ".join(attempt.ending for attempt in handoff.attempts)
        print(f"{handoff.result.text} ({endings})", flush=True)
        book.consume(handoff.id, agent="lead", key="demo")
    for process in workers:
        process.join()
    assert [process.exitcode for process in workers] == [0, 0]
    (again,) = book.submit([step("plan", "plan")])
    print(f"asking for the plan again: {again.outcome}, and no second job")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as location:
        with leasebook.open(location, create=True) as book:
            run(book)
        story = replay.explain(location, handoff_id("lead", PAGES[0]))
        print(f"\nThe story of {PAGES[0]}:", *story, sep="\n")
        (page := ROOT / "build/demo.html").parent.mkdir(exist_ok=True)
        page.write_text(replay.report(location), "utf-8")
        verdict = replay.verify(location)
        print(f"\nverify: {verdict.problem or 'sound'}, {verdict.seq} events; the report is {page}")
        raise SystemExit(not verdict.ok)
