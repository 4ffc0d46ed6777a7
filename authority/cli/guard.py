"""Leads a command's process group, and kills it when `leasebook run` dies or falls silent.

A script, run with every signal blocked. Each line of its input is a new time limit, on the
monotonic clock and on the wall clock.
"""

import os
import select
import signal
import time

if __name__ == "__main__":
    try:
        limits = [float("inf")] * 2
        while (left := min(limits[0] - time.monotonic(), limits[1] - time.time())) > 0:
            if select.select([0], [], [], min(left, 0.1))[0]:
                # Lines have one length and each is written whole, so none is read in part.
                limits = [float(word) for word in os.read(0, 64 * 1024).split()[-2:]]
    finally:
        os.killpg(0, signal.SIGKILL)
