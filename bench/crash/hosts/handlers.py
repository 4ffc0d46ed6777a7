"""Calls from signal handlers and finalisers, made while their thread is in a call of its own."""

import gc
import json
import multiprocessing
import os
import signal
import tempfile
import time
import weakref
from contextlib import ExitStack
from functools import partial

import leasebook

from ..client import Client, send
from ..records import Violation, expect
from ..worker import read_diary
from . import scenarios
from .injection import Injector, in_a_scenario
from .stage import LONG_TTL, SHORT_TTL, resources
from .trial import Trial
from .witness import TIMEOUT

_TRIALS_A_BOOK = 60


def _from_a_handler(action):
    signal.signal(signal.SIGUSR1, lambda *_: action())
    signal.raise_signal(signal.SIGUSR1)


class _Cycle:
    def __init__(self):
        self.itself = self


def _from_a_finaliser(action):
    weakref.finalize(_Cycle(), action)
    gc.collect()


def _contend(stage, book, task):
    """Ask for the task that the interrupted call may be asking for too."""
    intent, started = stage.grant("handler", task), time.monotonic()
    try:
        stage.seen.append((intent, send(book, intent)))
    except leasebook.StoreError as error:
        waited = time.monotonic() - started >= TIMEOUT
        expect(not waited, "a handle is wedged: a call waited for its own thread:", error)
        stage.counts["refused at once"] += 1


def _trial(stage, injector, client, first, second):
    rng, problems = stage.rng, []
    intent = rng.choice((client.next_intent, partial(stage.grant, "caller")))()
    trial = Trial(stage, first, scenarios.call, intent)
    way = rng.choice((injector.tracing, injector.timer))
    source = rng.choice((_from_a_handler, _from_a_finaliser))
    book, releases = rng.choice((first, second)), rng.random() < 0.3
    which = "the same" if book is first else "a second"
    trial.how = f"{'release' if releases else 'acquire'} on {which} Book{source.__name__}"
    trial.how += f" by {way.__name__}"
    stage.begin(trial)

    def inner():
        stage.counts["calls from handlers and finalisers"] += 1
        try:
            if releases:
                trial.finished(held, held.release())
            else:
                _contend(stage, book, intent[1].get("task"))
        except Exception as error:
            problems.append(error)

    with ExitStack() as block:
        if releases:
            held = block.enter_context(book.hold(stage.name("held"), owner="a", ttl=LONG_TTL))
        others = stage.bystanders(first)
        with way(trial.kind, partial(source, inner), trial.landings):
            scenarios.call(trial)
        if problems:
            raise Violation(f"a call from a handler failed: {problems[0]!r}") from problems[0]
    for future in others:
        future.result()
    stage.expect_unlocked()
    client.learn(intent, stage.send(first, intent, "a handle is wedged"))
    stage.send(second, stage.grant("next"), "a handle is wedged")


def reentry(stage, calls):
    injector, before = Injector(stage.rng, in_a_scenario), None
    while not before or stage.counts["calls from handlers and finalisers"] < calls:
        stage.new_book()
        clients = [Client(name, [peer], stage.rng, SHORT_TTL) for name, peer in ("ab", "ba")]
        with stage.open() as first, stage.open() as second:
            with first.hold("imports", owner="a"):
                pass
            gc.freeze()  # so that a collection takes little time
            for _ in range(min(calls // 2 + 1, _TRIALS_A_BOOK)):
                _trial(stage, injector, stage.rng.choice(clients), first, second)
        gc.unfreeze()
        stage.judge()
        before = before or resources()
    stage.expect_no_more_than(before)


def _hold_until_terminated(stage, task, diary, working):
    def leave(*_):
        held.release()
        os._exit(0)

    book = stage.open()
    with book.hold(task, owner="holder", ttl=LONG_TTL) as held:
        signal.signal(signal.SIGTERM, leave)
        while True:
            held.check()
            intent = stage.grant(task)
            os.write(diary, f"{json.dumps(intent)}!\n{json.dumps(send(book, intent))}!\n".encode())
            working.release()


def sigterm(stage, processes):
    """Each process releases its hold in the handler and exits there, with no cleaning up."""
    forking = multiprocessing.get_context("fork")
    stage.new_book()
    for _ in range(processes):
        task, working = stage.name("held"), forking.Semaphore(0)
        stage.begin(f"SIGTERM to the holder of {task}")
        with tempfile.NamedTemporaryFile() as diary:
            given = (stage, task, diary.fileno(), working)
            holder = forking.Process(target=_hold_until_terminated, args=given)
            holder.start()
            working.acquire()
            time.sleep(stage.rng.uniform(0, 0.005))
            holder.terminate()
            holder.join()
            stage.seen += read_diary(diary.name)[0]
        expect(holder.exitcode == 0, "a hold could not be released on SIGTERM; see above")
        stage.expect_unlocked()
        expect(stage.statuses()[task] == "released", "a lease outlived its release:", task)
        stage.counts["releases on SIGTERM"] += 1
    stage.judge()
