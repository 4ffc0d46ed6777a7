"""Commands on leases."""

import leasebook
from leasebook.cli import converters, options
from leasebook.cli.grammar import Command, Option
from leasebook.cli.invocation import NOT_HELD, Invocation
from leasebook.cli.options import OWNER, REASON, SCOPE, SHARED, STEP_KEY, TASK, WAIT, number

LEASE_COLUMNS = "task status owner generation version expires_at scopes"

_KEYS = (
    "A key has three roles. At acquire you choose it, at random, and it names that one execution. "
    "For renew, transfer and release you send that same key again, never a fresh one. A transfer "
    "also names a new key, which is the receiver's from then on. Sending a command twice is safe: "
    "the second gets the stored receipt."
)
_NOT_EXTENDED = (
    "nothing was extended: this renew was sent before. To extend the lease each time, leave out "
    "--expected-version"
)
_NEW_KEY = options.key("a new, random key for this execution (default: one is made)", False)
_HELD_KEY = options.key("the key that acquired or received this lease; not a fresh one")
_VERSION = number("--expected-version", "refuse unless the lease is at this version")
_NOTE = Option("--note", "TEXT", "a remark for the audit")
_OPERATOR = (
    TASK,
    Option("--by", "NAME", "who is doing this", True),
    STEP_KEY,
    number("--generation", "the generation that is meant", True),
    REASON,
)


def _init(call: Invocation) -> None:
    with leasebook.open(call.location(for_init=True), create=True, **call.values) as book:
        call.show({"book": book.location, "head": book.head})


def _acquire(call: Invocation) -> None:
    call.ensure_key()
    call.show(call.book.acquire(**call.values), **call.made_key)


def _claim(call: Invocation) -> None:
    call.ensure_key()
    tasks = call.values.pop("task", []) + call.values.pop("tasks", [])
    call.show(call.book.claim(tasks, **call.values), **call.made_key)


def _renew(call: Invocation) -> int:
    if call.values.pop("no_scopes", False):
        call.values.setdefault("scopes", [])
    reply = call.book.renew(**call.values)
    call.show(reply, **({"note": _NOT_EXTENDED} if reply.outcome == "replayed" else {}))
    return 0 if reply.held else NOT_HELD


def _inspect(call: Invocation) -> None:
    lease = call.book.inspect(**call.values)
    call.show({"lease": lease if lease or call.format == "json" else "none"})


def _list(call: Invocation) -> None:
    found = call.book.leases(**call.values)
    full = found and len(found) == call.values.get("limit")
    call.table("leases", LEASE_COLUMNS, found, next=found[-1].task if full else None)


COMMANDS = {
    "init": Command(
        "Make a book, unless there is one already",
        _init,
        (SHARED,),
        "By default the book goes into the Git repository's common directory, where every worktree "
        "finds it; outside a repository, into .leasebook here.",
    ),
    "acquire": Command(
        "Take a task",
        _acquire,
        (TASK, OWNER, _NEW_KEY, options.ttl("default: 45m"), SCOPE, _VERSION, WAIT, _NOTE),
        _KEYS,
    ),
    "renew": Command(
        "Extend a lease that you hold",
        _renew,
        (
            TASK,
            OWNER,
            _HELD_KEY,
            _VERSION._replace(
                help="the version in your last reply; sending it twice extends the lease only once "
                "(default: the current one)"
            ),
            options.ttl("default: as before"),
            SCOPE._replace(help="replaces the lease's scopes"),
            Option("--no-scopes", None, "drop the scopes that it has"),
        ),
        _KEYS,
    ),
    "transfer": Command(
        "Give a lease that you hold to another execution",
        lambda call: call.show(call.book.transfer(**call.values)),
        (
            TASK,
            OWNER,
            _HELD_KEY,
            Option("--new-owner", "OWNER", "who holds it next", True),
            Option(
                "--new-idempotency-key",
                "KEY",
                "a new key, which the receiver uses from now on",
                True,
                alias="--new-key",
                parameter="new_key",
            ),
            _VERSION,
            options.ttl("default: as before"),
        ),
        _KEYS,
    ),
    "release": Command(
        "End a lease that you hold",
        lambda call: call.show(call.book.release(**call.values)),
        (
            TASK,
            OWNER,
            _HELD_KEY,
            _VERSION,
            Option("--done", None, "finish the task: nobody gets it again", alias="--finish"),
            _NOTE,
        ),
        _KEYS,
    ),
    "revoke": Command(
        "End someone else's lease",
        lambda call: call.show(call.book.revoke(**call.values)),
        (
            *_OPERATOR,
            Option("--force", None, "free the task now, though its holder may be at work"),
        ),
    ),
    "reopen": Command(
        "Let a finished task be acquired again",
        lambda call: call.show(call.book.reopen(**call.values)),
        _OPERATOR,
    ),
    "inspect": Command("Show a task's lease; grants nothing", _inspect, (TASK,)),
    "check": Command(
        "Succeed only if a generation is live now",
        lambda call: call.show({"lease": call.book.check(**call.values)}),
        (TASK, number("--generation", "the fencing token to check", True)),
    ),
    "list": Command(
        "List leases by task name",
        _list,
        (
            Option(
                "--status", "STATUS", "active, expired, revoked, released or done", repeats=True
            ),
            Option("--owner", "OWNER", "only this owner's"),
            Option("--prefix", "TEXT", "only tasks whose names begin with this"),
            Option("--after", "TASK", "start after this task"),
            number("--limit", "at most this many"),
        ),
    ),
    "claim": Command(
        "Take the first free, unfinished task of several",
        _claim,
        (
            Option("TASK", None, "the tasks, in order of preference", repeats=True),
            Option(
                "--tasks-file",
                "FILE",
                "more tasks, one to a line; - is standard input",
                convert=converters.names_file,
                parameter="tasks",
            ),
            OWNER,
            _NEW_KEY,
            options.ttl("default: 45m"),
            WAIT,
            _NOTE,
        ),
        _KEYS,
    ),
}
