"""`run`: a command that is supervised under a hold."""

import os
import sys
import time

from leasebook.held import Held
from leasebook.holding import LeaseLost

from . import options
from .grammar import Command, Option
from .invocation import Invocation
from .options import OWNER, SCOPE, TASK, WAIT

if sys.platform == "win32":
    from .tree_windows import ProcessTree
else:
    from .tree_posix import ProcessTree

NEVER_HELD, LOST = 75, 76
_GRACE_SECONDS = 5.0


def _supervise(tree: ProcessTree, held: Held) -> int:
    """Wait for the command. It is asked to stop when the lease is lost, and then made to."""
    hold, nap, kill_at = held._subject, 0.001, None
    while (status := tree.poll()) is None:
        # Half-way between the holder's deadline and the expiry.
        left = hold.deadline + hold.ttl / 20 - hold.keeper.now()
        if held.lost.is_set() and kill_at is None:
            tree.terminate()
            kill_at = time.monotonic() + _GRACE_SECONDS
        if left <= 0 or (kill_at and time.monotonic() >= kill_at):
            return LOST
        tree.allow(left)
        time.sleep(min(nap := min(nap * 1.5, 0.02), left))
    return status


def _run(call: Invocation) -> int:
    values, call.failure_status = call.values, NEVER_HELD
    command, finish = values.pop("command"), values.pop("finish", False)
    try:
        with call.book.hold(**values) as held:
            call.failure_status = None
            told = {"TASK": held.task, "GENERATION": held.generation, "FENCE": held.fence}
            environment = os.environ | {f"LEASEBOOK_{k}": str(v) for k, v in told.items()}
            try:
                tree = ProcessTree(command, environment, held._subject.ttl / 2)
            except OSError as error:
                status = 127 if isinstance(error, FileNotFoundError) else 126
                return call.fail(status, "command_failed", f"{command[0]}: {error.strerror}", {})
            try:
                status = _supervise(tree, held)
            finally:
                tree.end()
            if finish and status == 0:
                held.finish()
    except LeaseLost as lost:
        return call.fail(LOST, lost.code, str(lost), {})
    return status


COMMANDS = {
    "run": Command(
        "Run a command while holding a task",
        _run,
        (
            TASK,
            OWNER,
            options.ttl("default: 30s; it is renewed for as long as the command runs"),
            WAIT,
            SCOPE,
            Option("--finish", None, "finish the task if the command succeeds"),
            Option("COMMAND", None, "the program and its arguments", True, repeats=True),
        ),
        "The command gets LEASEBOOK_GENERATION, LEASEBOOK_FENCE and LEASEBOOK_TASK. Signals are "
        "forwarded to it, and all its processes are ended before the lease can lapse.\n"
        "Exit status: the command's; 75 if the lease was never granted; 76 if it was lost.",
    ),
}
