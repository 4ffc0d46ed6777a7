"""`work`: serves an agent's queue with a command."""

import os
import signal
import time
from contextlib import closing, suppress
from queue import SimpleQueue
from tempfile import TemporaryFile
from threading import Thread
from typing import IO

from leasebook.cli.deriving import borrowed
from leasebook.cli.invocation import Invocation
from leasebook.cli.options import Commands, duration, number
from leasebook.cli.retrying import Patience
from leasebook.cli.supervision.signals import ENDING, Signals, die_of
from leasebook.cli.supervision.supervising import ProcessTree, supervise, variables
from leasebook.commit.threads import log
from leasebook.holds import handles
from leasebook.holds.handles import Job
from leasebook.holds.holding import LeaseLost
from leasebook.holds.serving import Server
from leasebook.journal import StoreError
from leasebook.lifecycle import limits, values
from leasebook.lifecycle.operations.attempts import Receive

from .run import COMMAND, TIME_LIMIT, TTL

_MOST_JOBS = 1000
_TWIN_SECONDS = 0.05  # timeout(1), for one, sends each signal twice

COMMANDS = Commands()


class _Workers(Signals):
    """The first signal that asks for an end stops the server; the second ends its commands."""

    def __init__(self, server: Server, command: list[str], location: str) -> None:
        super().__init__()
        self._server, self._command, self._location = server, command, location
        self._first_at: float | None = None
        self.ended_by: int | None = None
        self.failure: BaseException | None = None  # that every other job would meet too

    def _handle(self, number: int, _: object) -> None:
        if number not in ENDING:
            return
        self._server.stop()
        self._first_at = self._first_at or time.monotonic()
        if time.monotonic() - self._first_at > _TWIN_SECONDS:
            self.ended_by = number

    def serve(self, count: int) -> None:
        free: SimpleQueue[None] = SimpleQueue()
        jobs, running = handles.each(Job, self._server), 0
        try:
            while True:
                while running == count or not free.empty():
                    free.get()
                    running -= 1
                if (job := next(jobs, None)) is None:
                    return
                Thread(target=self._work, args=(job, free)).start()
                running += 1
        finally:
            for _ in range(running):
                free.get()

    def _work(self, job: Job, free: SimpleQueue[None]) -> None:
        try:
            with job:
                self._attempt(job)
        except LeaseLost:
            pass  # the library has warned of it, and the book decides what comes next
        except BaseException as error:
            self.failure = self.failure or error
            self._server.stop()
        finally:
            free.put(None)

    def _attempt(self, job: Job) -> None:
        try:
            with TemporaryFile() as brief, TemporaryFile() as output:
                brief.write(job.handoff.brief.encode())
                brief.seek(0)
                problem = self._run(job, brief, output)
                output.seek(0)
                content = output.read(limits.TEXT_BYTES + 1)
        except OSError as error:
            with suppress(LeaseLost, StoreError):
                job.abort(f"its command could not be run: {error}", counted=False)
            raise
        text = content.decode(errors="replace")
        if len(content) > limits.TEXT_BYTES:
            problem = "its output is larger than 1 MiB; write a file instead"
        elif not problem and text.encode() != content:
            problem = "its output is not UTF-8 text"
        if not problem:
            job.report(text)
        elif self.ended_by:
            job.abort("its worker was told to stop", counted=False)
        else:
            job.abort(f"{problem}{': ' * bool(text.strip())}{text.strip()[-2000:]}")
            log.warning("attempt %d at %s failed: %s", job.attempt, job.handoff.id[:12], problem)

    def _run(self, job: Job, brief: IO[bytes], output: IO[bytes]) -> str | None:
        """What went wrong with the command, if anything did."""
        told = variables(self._location, job, HANDOFF=job.handoff.id, ATTEMPT=job.attempt)
        ended = False

        def unwanted() -> bool:
            nonlocal ended
            if os.fstat(output.fileno()).st_size > limits.TEXT_BYTES:
                raise TimeoutError
            return (ended := bool(self.ended_by))

        try:
            with closing(ProcessTree(self._command, told, self, (brief, output))) as tree:
                status = supervise(tree, job, unwanted)
        except TimeoutError, ChildProcessError:
            return "its command was killed"
        if status < 0 or ended:
            return f"its command was ended by signal {-status if status < 0 else signal.SIGTERM:d}"
        return f"its command exited with status {status}" if status else None


@COMMANDS.add(
    "work",
    *borrowed(Receive, "agent"),
    number("--jobs", "how many commands run at once (default: 1)")._replace(alias="-j"),
    duration("--idle", "stop after this long without work (default: never)"),
    TTL,
    TIME_LIMIT,
    *borrowed(Receive, "workspace"),
    COMMAND,
)
def _work(call: Invocation) -> int:
    """Serve an agent's requests with a command.

    The command gets the brief on standard input, and LEASEBOOK_HANDOFF, LEASEBOOK_ATTEMPT and the
    variables of `run`. Its standard output is the result. Any status but 0 is a failed attempt.

    The first SIGTERM or Ctrl-C lets running commands finish. A second ends them, and gives their
    requests back without using up an attempt.

    Exit status: 0, whatever became of the jobs; 126 or 127 if the program can't be run.
    """
    given = call.values
    count = values.counter("jobs", given.get("jobs", 1), _MOST_JOBS, 1)
    call.patience = Patience(given.get("idle"))
    server = Server(
        call.book._session,
        given["agent"],
        given.get("ttl", limits.DEFAULT_HOLD_SECONDS),
        given.get("idle"),
        given.get("time_limit"),
        given.get("workspace", "."),
    )
    call.progress.close()
    with _Workers(server, given["command"], call.location()) as workers, call.opened:
        workers.serve(count)
    if isinstance(error := workers.failure, OSError):
        status = 127 if isinstance(error, FileNotFoundError) else 126
        return call.fail(status, "command_failed", f"{given['command'][0]}: {error.strerror}", {})
    if error:
        raise error
    return die_of(workers.ended_by) if workers.ended_by else 0
