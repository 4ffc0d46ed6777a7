"""Ways to break into the calling thread at a random instruction."""

import dis
import math
import os
import signal
import sys
import time
from contextlib import contextmanager

import leasebook

from .. import client

_PRODUCT = os.path.dirname(leasebook.__file__) + os.sep
_BENCH = os.path.dirname(client.__file__) + os.sep
_CALLERS = (client.__file__, os.path.join(os.path.dirname(__file__), "scenarios.py"))
# The interpreter's record of the exception in hand is half-changed here, and it would crash.
_UNWINDING = {dis.opmap[name] for name in ("PUSH_EXC_INFO", "POP_EXCEPT", "RERAISE", "COPY")}


def in_a_scenario(frame):
    """In a scenario or whatever it calls, except for imports and the bench's own bookkeeping."""
    while frame and not frame.f_code.co_filename.startswith((_BENCH, "<frozen importlib")):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename in _CALLERS


def in_the_product(frame):
    return frame.f_code.co_filename.startswith(_PRODUCT)


def _place(frame):
    code = frame.f_code
    return f"{os.path.basename(code.co_filename)}:{frame.f_lineno} {code.co_name}"


def _landing(frame):
    places = [f"{dis.opname[frame.f_code.co_code[frame.f_lasti]]} at {_place(frame)}"]
    while (frame := frame.f_back) and len(places) < 6:
        if in_the_product(frame):
            places.append(_place(frame))
    return " < ".join(places)


class Injector:
    """Calls `strike` somewhere in a block, at a frame that `eligible` accepts.

    It learns how long each kind of block is, so that the strikes are spread over all of it.
    """

    def __init__(self, rng, eligible):
        self._rng, self._eligible, self._lengths = rng, eligible, {}

    def _draw(self, kind):
        return self._rng.random() * self._lengths[kind] if kind in self._lengths else math.inf

    def _learn(self, kind, struck, length):
        # The estimate creeps up until a strike comes too late, and the block is measured again.
        self._lengths[kind] = self._lengths[kind] * 1.03 if struck else length

    @contextmanager
    def tracing(self, kind, strike, landings):
        """At the Nth instruction, which may be one where no signal handler could run."""
        target, done = self._draw(kind := ("tracing", kind)), 0

        def on_instruction(frame, event, _):
            nonlocal done
            if event == "opcode" and not landings:
                done += 1
                if done > target and frame.f_code.co_code[frame.f_lasti] not in _UNWINDING:
                    landings.append(_landing(frame))
                    strike()
            return on_instruction

        def on_call(frame, *_):
            if landings or frame.f_code.co_filename in _CALLERS or not self._eligible(frame):
                return None
            frame.f_trace = on_instruction  # needed before the next line
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
            return on_instruction

        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(None)
            self._learn(kind, landings, done)

    @contextmanager
    def timer(self, kind, strike, landings, times=1):
        """From the handler of a real signal."""
        delay, started = self._draw(kind := ("timer", kind)), time.perf_counter()

        def on_alarm(_, frame):
            nonlocal times
            if times > 0 and self._eligible(frame):
                times -= 1
                landings.append(_landing(frame))
                if not times:
                    signal.setitimer(signal.ITIMER_REAL, 0)
                strike()

        signal.signal(signal.SIGALRM, on_alarm)
        if delay < math.inf:
            signal.setitimer(signal.ITIMER_REAL, delay + 1e-6, self._rng.uniform(4e-5, 3e-4))
        try:
            yield
        finally:
            times = 0
            signal.setitimer(signal.ITIMER_REAL, 0)
            self._learn(kind, landings, time.perf_counter() - started)

    def burst(self, kind, strike, landings):
        """The later signals land in whatever cleans up after the first."""
        return self.timer(kind, strike, landings, self._rng.randint(2, 4))

    @contextmanager
    def between_callbacks(self, loop, kind, strike, landings):
        """Up to three times, in turns of an event loop that are close together."""
        delay, started = self._draw(kind := ("loop", kind)), time.perf_counter()
        times = self._rng.randint(1, 3)

        def each_turn():
            nonlocal pending
            if (elapsed := time.perf_counter() - started) > delay:
                landings.append(f"after {elapsed * 1e6:.0f} us")
                strike()
            if len(landings) < times:
                pending = loop.call_soon(each_turn)

        pending = loop.call_soon(each_turn)
        try:
            yield
        finally:
            pending.cancel()
            self._learn(kind, landings, time.perf_counter() - started)
