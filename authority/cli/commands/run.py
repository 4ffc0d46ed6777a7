"""`run`: a command that is supervised under a hold."""

import math
import signal
import sys
import time
from contextlib import closing

from leasebook import Acquire
from leasebook.cli.deriving import borrowed
from leasebook.cli.invocation import Invocation
from leasebook.cli.options import Commands, Option, duration
from leasebook.cli.supervision.signals import Interrupted, Signals, die_of
from leasebook.holds.handles import Held
from leasebook.holds.holding import LeaseLost
from leasebook.journal import locate, redacted

if sys.platform == "win32":
    from leasebook.cli.supervision.tree_windows import ProcessTree
else:
    from leasebook.cli.supervision.tree_posix import ProcessTree

NEVER_HELD, LOST, KILLED = 75, 76, 137
_GRACE_SECONDS = 5.0
_TICK_SECONDS = 0.02

COMMANDS = Commands()


def _supervise(tree: ProcessTree, held: Held) -> int:
    """Wait for the command. It is asked to stop when the lease is lost, and then made to.

    Raises `TimeoutError` when it has to be killed.
    """
    hold, kill_at = held._subject, math.inf

    def seconds_left() -> float:
        # Half-way between the holder's deadline and the expiry.
        return min(hold.deadline + hold.ttl / 20 - hold.keeper.now(), kill_at - time.monotonic())

    while True:
        if held.lost.is_set() and kill_at == math.inf:
            tree.terminate()
            kill_at = time.monotonic() + _GRACE_SECONDS
        tree.allow(seconds_left)
        left = seconds_left()
        if (status := tree.wait(max(0, min(left, _TICK_SECONDS)))) is not None:
            return status
        if left <= 0:
            raise TimeoutError


def _variables(call: Invocation, held: Held) -> dict[str, str]:
    named = call.location()
    # A store's own name for itself is absolute, but has no password.
    book = named if redacted(named) != named else locate(named).location
    told = {"BOOK": book, "TASK": held.task, "GENERATION": held.generation, "FENCE": held.fence}
    return {f"LEASEBOOK_{name}": str(value) for name, value in told.items()}


def _execute(call: Invocation, command: list[str], held: Held, signals: Signals) -> int:
    """The command's status, once all its processes have gone. A negative one is a signal."""
    variables = _variables(call, held)
    try:
        with signals.collecting(), closing(ProcessTree(command, variables, signals)) as tree:
            status = _supervise(tree, held)
            signals.received.clear()  # those were the command's to answer
            return status
    except TimeoutError:
        if held.lost.is_set():
            held.check()  # raises, with the reason
        raise LeaseLost(held.task, held.generation, "it could not be renewed in time") from None
    except ChildProcessError as error:
        return call.fail(KILLED, "command_failed", f"{command[0]} was killed: {error}", {})
    except OSError as error:
        status = 127 if isinstance(error, FileNotFoundError) else 126
        return call.fail(status, "command_failed", f"{command[0]}: {error.strerror}", {})


def _hold_and_execute(call: Invocation, signals: Signals) -> int:
    values, call.failure_status = call.values, NEVER_HELD
    command, finish = values.pop("command"), values.pop("finish", False)
    try:
        with call.book.hold(**values) as held:
            call.failure_status = None
            status = _execute(call, command, held, signals)
            if finish and status == 0:
                held.finish()
    except LeaseLost as lost:
        return call.fail(LOST, lost.code, str(lost), {})
    return status


@COMMANDS.add(
    "run",
    *borrowed(Acquire, "task owner"),
    duration("--ttl", "how long the lease lasts; it is renewed meanwhile (default: 30s)"),
    *borrowed(Acquire, "wait scopes"),
    Option("--finish", None, "if the command succeeds, the task is done and never runs again"),
    Option("COMMAND", None, "the program and its arguments", True, repeats=True),
)
def _run(call: Invocation) -> int:
    """Run a command while holding a task.

    The command gets LEASEBOOK_GENERATION, LEASEBOOK_FENCE, LEASEBOOK_TASK and LEASEBOOK_BOOK.
    Signals are forwarded to it, and all its processes are ended before the lease can lapse.

    Exit status: the command's; 75 if the lease was never granted; 76 if it was lost.
    """
    try:
        with Signals() as signals, call.opened:
            status = _hold_and_execute(call, signals)
    except Interrupted as interruption:
        return die_of(interruption.number)
    # A shell goes on with its script after Ctrl-C unless its child has died of that.
    if status == -signal.SIGINT or signal.SIGINT in signals.received - signals.ignored:
        return die_of(signal.SIGINT)
    return status if status >= 0 else 128 - status
