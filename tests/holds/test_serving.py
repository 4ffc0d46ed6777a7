"""`serve` and `results`, and what a queue does with follow-ups, files and bad input."""

import asyncio
import logging
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import leasebook
from bench.servers import until
from leasebook import LeaseLost, Request, handoff_id, replay

from ..support import A, in_a_loop, posix, refused

files_only = pytest.mark.parametrize("store", ["files"])


@pytest.fixture
def book(location):
    with leasebook.open(location, hosts={}) as opened:
        opened.submit([leasebook.Register("a"), leasebook.Register("q")])
        yield opened
    assert (verdict := replay.verify(location)).ok, verdict


def job(key, **more):
    return Request(**{"sender": "a", "receiver": "q", "key": key, "brief": key} | more)


def enqueue(book, key, **more):
    (reply,) = book.submit([job(key, **more)])
    if isinstance(reply, Exception):
        raise reply
    return reply.handoff.id


def test_jobs_come_by_priority_and_after_those_that_they_follow(book):
    join = job("join", priority=9, after=[handoff_id("a", key) for key in ("low", "high")])
    book.submit([job("low", priority=-1), job("plain"), job("high", priority=1), join])
    served = []
    for one in book.serve("q", idle=0):
        with one:
            served.append(one.handoff.brief)
            one.progress("half way")
            one.report(one.handoff.brief.upper())
    assert served == ["high", "plain", "low", "join"]
    assert [found.result.text for found in book.results("a")] == ["HIGH", "PLAIN", "LOW", "JOIN"]


def test_an_exception_is_recorded_and_tried_again_until_no_attempt_is_left(book):
    id, attempts = enqueue(book, "bad", attempts=3, backoff=0.01), []
    for one in book.serve("q", idle=10):
        with pytest.raises(ValueError), one:
            attempts.append(one.attempt)
            raise ValueError("boom")
        if one.attempt == 3:
            break
    found = book.wait(id, timeout=0)
    assert (attempts, found.state, found.result.failed) == ([1, 2, 3], "reported", True)
    assert all("ValueError: boom" in text for text in (found.result.text, found.attempts[0].detail))
    assert sum(line.startswith("attempt") for line in replay.explain(book.location, id)) == 3


def test_follow_ups_are_made_with_the_report_or_not_at_all(book, tmp_path):
    id = enqueue(book, "first")
    (tmp_path / "in").write_text("x")
    good = [job(key, inputs=["in"], workspace=tmp_path, after=[id]) for key in "bc"]
    with next(book.serve("q")) as one:
        head = book.head
        with refused("unknown_handoff"):
            one.report("Good", then=[*good, job("bad", after=["0" * 64])])
        assert book.head == head
        one.report("Good", then=good)
    assert book.head == head + 3
    again = {"agent": "q", "key": one.key, "text": "Good"}
    assert book.report(id, **again, then=good).outcome == "replayed"
    with refused("intent_mismatch"):
        book.report(id, **again, then=[job("another")])
    assert [found.brief for found in book.inbox("q")] == ["b", "c"]


def test_a_job_that_was_lost_reports_nothing_and_makes_no_follow_up(book):
    id = enqueue(book, "first")
    with pytest.raises(LeaseLost), next(book.serve("q")) as one:
        book.cancel(id, agent="a", key="k", reason="no need")
        one.report("Good", then=[job("next")])
    assert book.inbox("q") == [] and book.inspect(one.task).status == "released"


@files_only
def test_a_time_limit_ends_a_job_a_hold_and_a_drain(book):
    id = enqueue(book, "hangs")
    limit = {"time_limit": 0.05}
    for make in (
        lambda: next(book.serve("q", **limit)),
        lambda: book.hold("t", owner="a", **limit),
        lambda: next(book.drain(["u"], owner="a", **limit)),
    ):
        with pytest.raises(LeaseLost, match="time limit"), make() as held:
            assert held.lost.wait(30)
    until(lambda: not book.leases(status="active"), "the releases")
    assert book.wait(id, timeout=30).result.failed


@files_only
def test_a_job_that_nobody_entered_is_given_back(book):
    id = enqueue(book, "dropped")
    next(book.serve("q"))
    until(lambda: book.handoff(id).state == "requested", "the release")
    assert next(book.serve("q")).attempt == 1


@files_only
def test_an_offered_lease_goes_with_its_job(book):
    for task in "tu":
        book.acquire(task, **A)
        enqueue(book, task, lease=(task, A["key"]), finish=True)
    for one in book.serve("q", idle=0):
        with one:
            if one.task == "t":
                one.report("Good")
    assert [lease.status for lease in book.leases()] == ["done", "released"]
    assert [found.result.failed for found in book.results("a")] == [False, True]


@files_only
def test_a_request_with_changed_inputs_is_passed_over_with_one_warning(book, tmp_path, caplog):
    (file := tmp_path / "in").write_text("one")
    id = enqueue(book, "pinned", inputs=["in"], workspace=tmp_path)
    book.submit([job("b"), job("c")])
    file.write_text("two")
    for one in book.serve("q", idle=0, workspace=tmp_path):
        with one:
            one.report()
    with refused("none_ready"):
        book.receive("q", key="k", workspace=tmp_path)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert [found.id for found in book.inbox("q")] == [id]
    file.write_text("one")
    assert book.receive("q", key="k", workspace=tmp_path).handoff.id == id


def test_results_follow_a_pool_through_follow_ups_blocking_and_a_retry(book):
    first = enqueue(book, "flaky")
    enqueue(book, "join", after=[first])

    def work(one):
        with one:
            then = [job("extra")] * (one.handoff.brief == "join")
            one.report(failed=(one.handoff.brief, one.attempt) == ("flaky", 1), then=then)

    def serve():
        with ThreadPoolExecutor(2) as pool, suppress(leasebook.StoreError):
            for one in book.serve("q"):
                pool.submit(work, one)
                if one.handoff.brief == "extra":
                    return

    (server := threading.Thread(target=serve, daemon=True)).start()
    seen = []
    for found in book.results("a", timeout=30):
        seen.append((found.brief, found.state, bool(found.result and found.result.failed)))
        if found.state == "blocked":
            book.retry(first, agent="a", key="k")
    server.join()
    assert seen[:2] == [("flaky", "reported", True), ("join", "blocked", False)]
    assert sorted(seen[2:]) == [(brief, "reported", False) for brief in ("extra", "flaky", "join")]


@files_only
def test_results_see_a_lapse_and_time_out(book):
    lapsing, waiting = enqueue(book, "lapses"), enqueue(book, "waits")
    book.receive("q", key="k", ttl=0.05)
    assert [found.state for found in book.results("a", [lapsing], timeout=30)] == ["abandoned"]
    with refused("timed_out"):
        list(book.results("a", [waiting], timeout=0.01))
    with refused("not_your_handoff"):
        list(book.results("q", [waiting]))


@files_only
def test_a_long_chain_is_blocked_from_its_start(book):
    keys = list(map(str, range(1200)))
    ids = [handoff_id("a", key) for key in keys]
    book.submit(job(key, after=ids[max(n - 1, 0) : n]) for n, key in enumerate(keys))
    book.decline(ids[0], agent="q", key="k", reason="no")
    assert book.handoff(ids[-1]).state == "blocked"
    assert sum(found.state == "blocked" for found in book.results("a", timeout=30)) == 1199


@files_only
def test_bad_requests_and_misused_leases_are_refused(book):
    book.acquire("t", **A)
    for field, bad in [
        ("attempts", {"attempts": 0}),
        ("priority", {"priority": 1.5}),
        ("backoff", {"backoff": -1}),
        ("after", {"after": "0" * 64}),
        ("finish", {"finish": True}),
        ("lease", {"lease": ("t", A["key"]), "delay": 1}),
    ]:
        with refused("invalid_argument") as caught:
            enqueue(book, "bad", **bad)
        assert caught.value.field == field
    with refused("not_ready"):
        book.adopt(enqueue(book, "later", delay=100), agent="q", key="k")
    own = {"task": book.adopt(enqueue(book, "now"), agent="q", key="k").lease.task, "owner": "q"}
    misuses = [
        leasebook.Acquire(own["task"] + "0", **A),
        leasebook.Release(**own, key="k", done=True),
        leasebook.Transfer(**own, key="k", new_owner="a", new_key="n"),
    ]
    assert [refusal.code for refusal in book.submit(misuses)] == ["invalid_argument"] * 3


@posix
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupts_anywhere_in_a_worker_lose_no_job_and_double_no_follow_up(book):
    class Interrupt(BaseException):
        pass

    def interrupt(*_):
        if armed:
            armed.clear()
            raise Interrupt

    book.submit(job(str(number), attempts=200, backoff=0) for number in range(100))
    armed, rng, jobs = [], random.Random(1), book.serve("q", ttl=600, idle=0)
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for pause in (*(rng.uniform(1e-5, 0.003) for _ in range(100)), 0, 0, 0):
            try:
                armed.append(True)
                signal.setitimer(signal.ITIMER_REAL, pause)
                for one in jobs:
                    with one:
                        one.report(then=[job(one.handoff.id, sender="q", receiver="a")])
                armed.clear()
            except Interrupt:
                one = None
                continue
            until(lambda: not book.inbox("q", state="adopted"), "the last to be given back")
            if not book.inbox("q"):
                break
            jobs = book.serve("q", ttl=600, idle=0)
    finally:
        armed.clear()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert [found.result.failed for found in book.results("a", timeout=0)] == [False] * 100
    assert len(book.inbox("a", limit=200)) == 100 and book.stats()["holds"] == 0


@in_a_loop
async def test_a_queue_in_asyncio(location):
    async with leasebook.aio.open(location) as book:

        async def serve():
            async for one in book.serve("q"):
                async with one:
                    if one.attempt == 2:
                        await one.report("Good")
                        return

        await book.submit([leasebook.Register("a"), leasebook.Register("q")])
        server = asyncio.create_task(serve())
        await book.submit([job("twice", attempts=2, backoff=0)])
        (found,) = [found async for found in book.results("a", timeout=30)]
        await server
    assert [attempt.ending for attempt in found.attempts] == ["aborted", "succeeded"]
