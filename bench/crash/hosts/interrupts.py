"""Exceptions at random instructions of calls, of opening and closing, of holds, and in asyncio."""

import asyncio
import gc
import sys
from contextlib import contextmanager, suppress
from functools import partial

import leasebook
import leasebook.workspace.pins  # now, since the first book may pin nothing

from ..client import Client, answer_of
from ..records import Violation, expect
from . import scenarios
from .injection import Injector, in_a_scenario, in_the_product
from .stage import SHORT_TTL, open_files, resources, soon
from .trial import Trial
from .witness import TIMEOUT

_TRIALS_A_BOOK = 80  # a handle may open the book again after each, so it is kept small
_SPARE_DESCRIPTORS = 8  # what an open book may add by itself, as when it first waits


class Injected:
    """Marks the exceptions that the bench raises."""


class CtrlC(Injected, KeyboardInterrupt):
    pass


class Alarm(Injected, Exception):
    pass


class Timeout(Injected, TimeoutError):
    """An `OSError`, so it can be mistaken for trouble with the store."""


class Threads:
    """Interrupts blocking scenarios in the main thread."""

    eligible = staticmethod(in_a_scenario)

    def __init__(self, stage, *chosen):
        self.stage, self.scenarios = stage, chosen
        self.injector = injector = Injector(stage.rng, self.eligible)
        self.ways = [injector.tracing] * 3 + [injector.timer, injector.burst]

    def run(self, exceptions):
        """After one book without exceptions, so that none lands in an import."""
        stage, report = self.stage, sys.unraisablehook
        sys.unraisablehook = lambda it: isinstance(it.exc_value, Injected) or report(it)
        self._one_book(self.scenarios * 3)
        before = resources()
        gc.freeze()
        while (left := exceptions - stage.counts["exceptions"]) > 0:
            chosen = stage.rng.choices(self.scenarios, k=min(_TRIALS_A_BOOK, left + 10))
            self._one_book(chosen, self._strike)
        stage.expect_no_more_than(before)

    def _strike(self):
        self.stage.counts["exceptions"] += 1
        raise self._exception

    def _one_book(self, chosen, strike=lambda: None):
        stage = self.stage
        stage.new_book()
        self._clients = [Client(name, [peer], stage.rng, SHORT_TTL) for name, peer in ("ab", "ba")]
        with self.open() as book:
            before = resources()["descriptors"] + _SPARE_DESCRIPTORS
            trials = [self._trial(book, scenario, strike) for scenario in chosen]
            self.idle(partial(self._expect_released, trials))
            stage.begin("counting descriptors, with the book still open")
            expect(resources()["descriptors"] <= before, "descriptors grew:", open_files())
        stage.judge()

    def _trial(self, book, scenario, strike):
        stage, rng = self.stage, self.stage.rng
        client = rng.choice(self._clients)
        sends = scenario in (scenarios.call, scenarios.open_and_close)
        trial = Trial(stage, book, scenario, client.next_intent() if sends else None)
        way, self._exception = rng.choice(self.ways), rng.choice((CtrlC, CtrlC, Alarm, Timeout))
        trial.how = f"{self._exception.__name__} by {way.__name__}"
        stage.begin(trial)
        others = self.bystanders(book)
        with way(trial.kind, strike, trial.landings):
            self.play(trial)
        self._judge_errors(trial)
        for future in others:
            future.result()
        for future in trial.futures:
            with suppress(leasebook.LeaseLost):  # an interrupted drain may take back its last hold
                future.result()
        self.idle(stage.expect_unlocked)
        answer = self.next_call(book, trial.intent or stage.grant("next"))
        if sends:
            client.learn(trial.intent, answer)
        if scenario is scenarios.open_and_close:
            if trial.opened:
                trial.opened.close()
            trial.opened, trial.errors = None, []  # or they would use up a server's connections
            gc.collect()
        return trial

    def _judge_errors(self, trial):
        """An exception may end one call, in any way. The others must work."""
        excused = (asyncio.CancelledError, Injected)
        if trial.ttl == SHORT_TTL:  # on a busy machine
            excused += (leasebook.LeaseLost,)
        others = [error for error in trial.errors if not isinstance(error, excused)]
        arrived = sum(isinstance(error, Injected) for error in trial.errors)
        if len(others) > max(len(trial.landings) - arrived, 0):
            raise Violation(f"a call failed uninterrupted: {others[0]!r}") from others[0]
        self.stage.counts.update(f"came out as {type(error).__name__}" for error in others)

    def _expect_released(self, trials):
        def culprits():
            statuses = self.stage.statuses()
            return [(trial, tasks) for trial in trials if (tasks := trial.left_behind(statuses))]

        self.stage.begin("waiting for the leases of ended blocks")
        if not soon(lambda: not culprits()):
            found = "".join(f"\n  {tasks} after {trial}" for trial, tasks in culprits())
            expect(not found, "a lease outlived its block:", found)

    @contextmanager
    def open(self):
        """Not closed after a violation, since a wedged handle would hang there."""
        yield (book := self.stage.open())
        book.close()

    def bystanders(self, book):
        return self.stage.bystanders(book)

    def play(self, trial):
        try:
            trial.scenario(trial)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and not isinstance(error, Injected):
                raise
            trial.errors.append(error)

    def idle(self, check):
        check()

    def next_call(self, book, intent):
        return self.stage.send(book, intent, "a handle is wedged")


class Coroutines(Threads):
    """Runs each scenario in two tasks. Exceptions land only in the product: asyncio isn't safe."""

    eligible = staticmethod(in_the_product)

    def __init__(self, stage, *chosen):
        super().__init__(stage, *chosen)
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(stage.pool)
        self.loop.set_exception_handler(self._unhandled)
        self.ways += [self.cancelling] * 2

    def _unhandled(self, loop, context):
        if not isinstance(context.get("exception"), Injected):
            loop.default_exception_handler(context)

    def cancelling(self, kind, strike, landings):
        def cancel():
            with suppress(self._exception):
                strike()  # for its count
            self._cancel_every_task()

        return self.injector.between_callbacks(self.loop, kind, cancel, landings)

    def _cancel_every_task(self):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()

    def _complete(self, *awaitables):
        futures = [asyncio.ensure_future(it, loop=self.loop) for it in awaitables]
        for future in futures:
            future.add_done_callback(lambda _: self.loop.stop())
        while not all(future.done() for future in futures):
            try:
                self.loop.run_forever()
            except CtrlC:
                self._cancel_every_task()  # as `asyncio.run` does
        return futures

    def _result(self, awaitable):
        return self._complete(awaitable)[0].result()

    @contextmanager
    def open(self):
        book = self._result(leasebook.aio.open(self.stage.location, timeout=TIMEOUT))
        yield book
        self._result(book.close())

    def bystanders(self, book):
        return []

    def play(self, trial):
        for task in self._complete(trial.scenario(trial), trial.scenario(trial)):
            try:
                task.result()
            except BaseException as error:
                trial.errors.append(error)

    def idle(self, check):
        self._result(asyncio.to_thread(check))

    def next_call(self, book, intent):
        try:
            reply = self._result(book.acquire(**intent[1]))
        except (Exception, asyncio.CancelledError) as error:
            raise Violation(f"a handle is wedged: {error!r}") from error
        self.stage.seen.append((intent, answer_of("acquire", reply)))


def calls(stage, exceptions):
    Threads(stage, scenarios.call).run(exceptions)


def opening(stage, exceptions):
    Threads(stage, scenarios.open_and_close).run(exceptions)


def holds(stage, exceptions):
    chosen = (scenarios.hold, scenarios.finish, scenarios.drain, scenarios.drain_to_a_pool)
    Threads(stage, *chosen).run(exceptions)


def coroutines(stage, exceptions):
    chosen = (
        *(scenarios.async_call, scenarios.async_hold),
        *(scenarios.async_finish, scenarios.async_drain),
    )
    Coroutines(stage, *chosen).run(exceptions)
