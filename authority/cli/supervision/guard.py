"""The parent of a command under `leasebook run`. It ends the command and all that it started when
`run` says so, dies, or lets a time limit pass.

This is a script that imports only the standard library. It starts with every signal blocked, and
its argument is the descriptor of a connection to `run`, which first sends it a `Launch`.

| From `run` | Meaning |
|---|---|
| `"limit", (monotonic, wall)` | End the tree at this time. The first limit starts the command. |
| `"command", signal` | Signal the command |
| `"tree", signal` | Signal the whole tree |
| `"end", None`, or the connection closes | End the tree now |

| To `run` | Meaning |
|---|---|
| `"forked", pid` | The command's process exists, and waits for the first limit |
| `"failed", errno` | It could not execute the program |
| `"stopped", signal` | It was stopped |
| `"exited", status` | It has ended; a negative status is a signal |
| `"expired", None` | The limit has passed |
"""

import errno
import os
import shutil
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, NoReturn

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
_TICK_SECONDS = 0.1  # how soon a jump of the wall clock is noticed
_DETACH_SECONDS = 0.1  # a daemon calls setsid only after its parent has exited


class Launch(NamedTuple):
    """What to execute, and the state that it is to inherit."""

    arguments: list[bytes]
    environment: dict[bytes, bytes]
    ignored: set[int]
    blocked: set[int]
    shares_group: bool
    detached: bool  # from the terminal's signals, in a session of its own


def prctl(option: int, value: int) -> bool:
    """Set one of Linux's process attributes. False where that can't be done."""
    try:
        import ctypes

        return not ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
    except ImportError, OSError, AttributeError:
        return False


def send_signal(target: int, number: int) -> bool:
    """False if the target has gone, or is another user's."""
    try:
        os.kill(target, number)
    except ProcessLookupError, PermissionError:
        return False
    return True


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


class Process(NamedTuple):
    pid: int
    parent: int
    session: int
    is_zombie: bool


def processes_by_parent() -> defaultdict[int, list[Process]]:
    """Every process, or none if this one has no children and so no need to look."""
    found = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc") if has_children() else ()):
        with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            state, parent, _, session = file.read().rpartition(b")")[2].split()[:4]
            found[int(parent)].append(Process(int(name), int(parent), int(session), state == b"Z"))
    return found


class Descendants:
    """A tree on Linux: all that is below this process, which adopts orphans as a subreaper.

    A daemon, which is an orphan in a session of its own, is not part of it.
    """

    def __init__(self, command: int, session: int, spared: Collection[int] = ()) -> None:
        self._command, self._sessions, self._spared = command, {session}, spared

    def _members(self) -> list[Process]:
        children = processes_by_parent()
        members = [
            child
            for child in children.pop(os.getpid(), ())
            if child.pid not in self._spared
            and (child.pid == self._command or child.session in self._sessions)
        ]
        for member in members:
            members += children.pop(member.pid, ())
        return members

    def signal(self, number: int) -> list[Process]:
        """Returns those that the signal reached."""
        members = self._members()
        # Those that this signal makes orphans don't become daemons by that.
        self._sessions.update(member.session for member in members)
        return [member for member in members if send_signal(member.pid, number)]

    def kill(self) -> None:
        """Returns once all have gone, however fast they fork."""
        # Children are reaped only between searches. A search can miss a new process, but not the
        # child that it descends from, so that is followed by another.
        while left := [
            member
            for member in self.signal(signal.SIGKILL)
            if member.parent == os.getpid() or not member.is_zombie
        ]:
            time.sleep(0.001)
            for member in left:
                with suppress(ChildProcessError):
                    os.waitpid(member.pid, os.WNOHANG)


class Group:
    """A tree on other systems: the process group that the command leads."""

    def __init__(self, command: int) -> None:
        self._command = command

    def signal(self, number: int) -> None:
        send_signal(-self._command, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        with suppress(ChildProcessError):
            if not os.waitpid(self._command, os.WNOHANG)[0]:
                send_signal(self._command, signal.SIGKILL)  # in case it has left its group
                os.waitpid(self._command, 0)


def _execute(launch: Launch) -> NoReturn:
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        with suppress(OSError):
            signal.signal(number, signal.SIG_IGN if number in launch.ignored else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, launch.blocked)
    program, *rest = launch.arguments
    if not program:
        raise OSError(errno.ENOENT, "no name")
    try:
        os.execvpe(program, launch.arguments, launch.environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC or not (script := shutil.which(program)):
            raise
    # A script with no #! line, which execvp(3) and shells accept.
    os.execve("/bin/sh", [b"/bin/sh", script, *rest], launch.environment)


def _fork(launch: Launch, run: Connection) -> tuple[int, int]:
    """The command's pid, and a descriptor to write to when it may start."""
    awaited, start = os.pipe()
    if pid := os.fork():
        return pid, start
    try:
        os.close(start)
        if launch.shares_group:
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if launch.shares_group and launch.detached:
            os.setsid()
            for number in signal.sigpending():  # ignoring a signal drops it
                signal.signal(number, signal.SIG_IGN)
        if os.read(awaited, 1):
            _execute(launch)
    except OSError as error:
        run.send(("failed", error.errno))
    finally:
        os._exit(126)


def _on_child_change() -> int:
    """A descriptor that becomes readable at each SIGCHLD."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    return readable


def _reap(command: int, run: Connection) -> bool:
    """Collect the orphans that have ended, and tell `run` of the command. True if it has ended."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
        if not pid:
            return False
        if pid == command and os.WIFSTOPPED(status):
            run.send(("stopped", os.WSTOPSIG(status)))
        elif pid == command:
            run.send(("exited", os.waitstatus_to_exitcode(status)))
            return True


def _serve(run: Connection, command: int, start: int, tree: Descendants | Group) -> float:
    """Do as `run` says until the tree has to end. Returns how many seconds that can wait."""
    changed, started = _on_child_change(), False
    limit = (float("inf"), float("inf"))
    run.send(("forked", command))
    while True:
        while run.poll():
            match run.recv():
                case "limit", value:
                    limit = value
                case "command", number:
                    send_signal(command, number)
                case "tree", number:
                    tree.signal(number)
                case _:
                    return 0
        left = min(limit[0] - time.monotonic(), limit[1] - time.time())
        if _reap(command, run):
            return left
        if left <= 0:
            run.send(("expired", None))
            return 0
        if not started and left < float("inf"):
            started = bool(os.write(start, b"."))
        if changed in wait([run, changed], min(left, _TICK_SECONDS)):
            os.read(changed, 4096)


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    run = Connection(descriptor)
    launch, session = Launch(*run.recv()), os.getsid(0)
    if launch.shares_group:
        prctl(PR_SET_CHILD_SUBREAPER, 1)
    command, start = _fork(launch, run)
    session = command if launch.detached else session
    tree = Descendants(command, session) if launch.shares_group else Group(command)
    try:
        # Leave the job, to outlast a SIGKILL or SIGSTOP for all of it. A parent elsewhere in the
        # same session would make the job look as if a shell could continue it after Ctrl-Z.
        if launch.shares_group:
            os.setsid()
        else:
            os.setpgid(command, command)
            os.setpgid(0, 0)
        left = _serve(run, command, start, tree)
        if left > 2 * _DETACH_SECONDS and launch.shares_group and has_children():
            time.sleep(_DETACH_SECONDS)
    finally:
        tree.kill()


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # `run` has died
        main(int(sys.argv[1]))
