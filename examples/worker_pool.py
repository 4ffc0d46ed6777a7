"""A pool that finishes every task exactly once, though its workers are killed at random.

python examples/worker_pool.py BOOK [TASKS]
"""

import multiprocessing
import os
import random
import sys
import time
from contextlib import suppress

import leasebook


def work(location, tasks):
    with leasebook.open(location) as book:
        for held in book.drain(tasks, owner=f"worker-{os.getpid()}", ttl=1):
            with suppress(leasebook.LeaseLost), held:  # whoever has it now will finish it
                time.sleep(0.02)  # the work, which may be started more than once
                held.finish()


def main(location, count="100"):
    tasks = [f"task-{number}" for number in range(int(count))]
    leasebook.open(location, create=True).close()

    def start():
        process = multiprocessing.Process(target=work, args=(location, tasks))
        process.start()
        return process

    pool, kills = [start() for _ in range(8)], 0
    while all(process.exitcode != 0 for process in pool):  # a worker ends when all is done
        time.sleep(0.1)
        victim = random.randrange(len(pool))
        if pool[victim].exitcode != 0:
            pool[victim].kill()
            pool[victim].join()
            pool[victim], kills = start(), kills + 1
    for process in pool:
        process.join()
    with leasebook.open(location) as book:
        print(f"{len(book.leases(status='done'))} tasks done, despite {kills} kills")


if __name__ == "__main__":
    main(*sys.argv[1:])
