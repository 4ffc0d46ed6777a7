import asyncio
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise

import pytest

from leasebook import LeaseLost, aio, replay

from ..support import B, refused

TASKS = [f"t{number:02}" for number in range(40)]


def test_a_pool_runs_each_task_once_under_its_hold_and_is_fed_at_its_own_pace(live):
    runs, most = Counter(), []

    def work(held):
        with held:
            runs[held.task] += 1
            time.sleep(0.01)
            most.append(len(live.leases(status="active")))
            held.finish()

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(work, held) for held in live.drain(TASKS, owner="a", wait=0)]
    assert [future.result() for future in futures] == [None] * 40
    assert runs == dict.fromkeys(TASKS, 1)
    assert 2 <= max(most) <= 5


def test_a_task_that_keeps_failing_goes_last_rests_longer_each_time_and_is_left(live):
    seen = []
    with refused("tasks_failed") as caught:
        for held in live.drain(TASKS, owner="a", attempts=4):
            seen.append(held.task)
            with suppress(ValueError), held:
                if held.task == "t00":
                    raise ValueError
                held.finish()
    assert (seen, caught.value.tasks) == ([*TASKS, "t00", "t00", "t00"], ["t00"])
    times = [entry.at for entry in replay.log(live.location, task="t00")]
    rests = [(b - a).total_seconds() for a, b in pairwise(times)][1::2]
    assert all(rest >= least for rest, least in zip(rests, (0.1, 0.2, 0.4), strict=True))


def test_a_failed_task_that_another_worker_finishes_is_no_failure(live):
    for held in live.drain(["hard", "easy"], owner="a", attempts=1):
        if held.task == "hard":
            held.release()
        else:
            live.acquire("hard", **B)
            live.release("hard", **B, done=True)
            held.finish()
    assert len(live.leases(status="done")) == 2


def test_a_hold_that_is_not_entered_within_its_ttl_is_released_and_cannot_be_entered(live):
    drain = live.drain(["a", "b"], owner="a", ttl=1)
    first, second = next(drain), next(drain)
    assert first.lost.is_set() and second.task == "b"
    with pytest.raises(LeaseLost, match="entered"), first:
        pytest.fail("the block ran")
    with second:
        time.sleep(1.2)
        second.check()
    assert live.inspect("a").status == "released"
    with pytest.raises(LeaseLost), second:
        pytest.fail("the block ran again")


def test_waiting_behind_a_busy_pool_uses_up_no_attempt(live):
    drain = live.drain(["a", "b"], owner="a", ttl=1, attempts=1)
    with next(drain) as slow:
        crowded_out = next(drain)
        assert crowded_out.lost.wait(30)
        slow.finish()
    assert [held.finish().lease.task for held in drain] == ["b"]


def test_a_hold_outlives_the_loop_that_yielded_it(live):
    for held in live.drain(["a", "b"], owner="a"):  # noqa: B007
        break
    (thread := threading.Thread(target=lambda: held.__enter__().finish())).start()
    thread.join()
    assert live.inspect("a").status == "done"


@pytest.mark.parametrize("attempts", [0, 1.5, True])
def test_attempts_must_be_a_count(live, attempts):
    with refused("invalid_argument"):
        live.drain(["a"], owner="a", attempts=attempts)


def test_coroutines_run_each_task_once_and_give_up_on_a_failing_one(directory):
    runs = Counter()

    async def work(held):
        async with held:
            runs[held.task] += 1
            await asyncio.sleep(0.01)
            if held.task != "t00":
                await held.finish()

    async def main():
        async with aio.open(directory) as book, asyncio.TaskGroup() as group:
            with refused("tasks_failed"):
                async for held in book.drain(TASKS, owner="a", attempts=2):
                    group.create_task(work(held))

    asyncio.run(main())
    assert runs == dict.fromkeys(TASKS, 1) | {"t00": 2}
