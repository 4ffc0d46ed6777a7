"""Real workers contend for tasks. One is killed, one interrupted, and a peer reviews the result."""

import multiprocessing
import os
import secrets
import signal
import tempfile
import time

import leasebook
from leasebook import replay

TASKS = ["build", "lint", "test", "package"]


def doomed(location, key, working):
    book = leasebook.open(location)
    book.acquire("build", owner="worker-0", key=key, ttl=1)
    book.renew("build", owner="worker-0", key=key, expected_version=1)
    working.set()
    time.sleep(60)


def worker(location, name, stalled=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with leasebook.open(location) as book:
        for held in book.drain(TASKS, owner=name, ttl=5):
            try:
                with held:
                    if stalled and not stalled.is_set():
                        stalled.set()
                        time.sleep(60)
                    time.sleep(0.2)
                    held.finish()
                print(f"{name} finished {held.task!r} at generation {held.generation}", flush=True)
            except KeyboardInterrupt:
                print(f"{name} was interrupted, gave {held.task!r} back and goes on", flush=True)


def reviewer(location):
    with leasebook.open(location) as book:
        (handoff,) = book.inbox("reviewer")
        key = secrets.token_hex()
        adopted = book.adopt(handoff.id, agent="reviewer", key=key)
        print(f"reviewer adopted {handoff.brief!r} with generation {adopted.lease.generation}")
        book.report(handoff.id, agent="reviewer", key=key, text="Ship it")


def started(target, *arguments):
    process = multiprocessing.Process(target=target, args=arguments)
    process.start()
    return process


def take_over(book):
    key, working = secrets.token_hex(), multiprocessing.Event()
    first = started(doomed, book.location, key, working)
    working.wait(30)
    first.kill()
    print("worker-0 held 'build' at generation 1, and was killed", flush=True)
    workers = [started(worker, book.location, "worker-1", stalled := multiprocessing.Event())]
    stalled.wait(30)
    time.sleep(0.05)
    os.kill(workers[0].pid, signal.SIGINT)
    workers += [started(worker, book.location, f"worker-{n}") for n in (2, 3)]
    for process in workers:
        process.join()
    assert [process.exitcode for process in workers] == [0, 0, 0]
    head = book.head
    late = book.renew("build", owner="worker-0", key=key, expected_version=1)
    print(f"its late retry: {late.outcome}, held={late.held}, {book.head - head} events written")


def hand_off(book):
    book.register("lead")
    book.register("reviewer")
    key = secrets.token_hex()
    book.acquire("release", owner="lead", key=key)
    asked = book.request(
        sender="lead", receiver="reviewer", key="review", brief="Review", lease=("release", key)
    )
    started(reviewer, book.location).join()
    result = book.consume(asked.handoff.id, agent="lead", key="review").handoff.result
    print(f"lead consumed the result: {result.text!r}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as location:
        with leasebook.open(location, create=True) as book:
            take_over(book)
            hand_off(book)
        print("\nThe story of 'build':", *replay.explain(location, "build"), sep="\n")
        verdict = replay.verify(location)
        print(f"\nverify: {verdict.problem or 'sound'}, {verdict.seq} events")
        raise SystemExit(not verdict.ok)
