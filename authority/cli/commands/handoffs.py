"""Commands on handoffs."""

from collections.abc import Callable
from typing import Any

from leasebook.calls.reading import DEFAULT_PAGE
from leasebook.cli import converters, options
from leasebook.cli.grammar import Command, Option
from leasebook.cli.invocation import NOT_HELD, Invocation
from leasebook.cli.options import HOST, PROFILE, REASON, STEP_KEY, THREAD, number, operand
from leasebook.cli.retrying import Patience
from leasebook.lifecycle.refusals import invalid

HANDOFF_COLUMNS = "id seq state sender receiver task brief"

_ID = operand("ID", "the handoff's id, or a unique beginning of it")
_AGENT = Option("--agent", "AGENT", "who is doing this", True)
_STEP = (_ID, _AGENT, STEP_KEY)
_WORKSPACE = Option("--workspace", "DIRECTORY", "where the pinned files are (default: here)")
_REVISION = Option("--revision", "TEXT", "the revision that this is about, such as a commit")
_BOX = (
    Option("AGENT", None, "the agent's name", True),
    Option("--state", "STATE", "only handoffs in this state", repeats=True),
    number("--after", "start after the handoff with this seq"),
    number("--limit", f"at most this many (default: {DEFAULT_PAGE})"),
)


def _inline_or_file(name: str, value: str, help: str, convert: Any) -> tuple[Option, Option]:
    """The file is read later, once it is known that no other option wants standard input."""
    return (
        Option(f"--{name}", value, help, convert=convert),
        Option(f"--{name}-file", "FILE", "the same, from a UTF-8 file; - is standard input"),
    )


_DATA = _inline_or_file("data", "JSON", "any JSON value", converters.data)


def _files(flag: str, parameter: str) -> Option:
    help = "a file of the workspace, to pin by its SHA-256"
    return Option(flag, "PATH", help, repeats=True, parameter=parameter)


def _content(call: Invocation, prose: str) -> None:
    values = call.values
    if values.get(f"{prose}_file") == values.get("data_file") == "-":
        raise invalid("data", f"and {prose} can't both come from standard input")
    for name, read in ((prose, converters.prose_file), ("data", converters.data_file)):
        if (path := values.pop(f"{name}_file", None)) is not None:
            if name in values:
                raise invalid(name, f"is given both as --{name} and as --{name}-file")
            values[name] = read(name, path)
    if prose not in values:
        refusal = invalid(prose, f"is missing; give --{prose} or --{prose}-file")
        refusal.facts["missing"] = [f"--{prose}"]
        raise refusal


def _values(call: Invocation) -> dict[str, Any]:
    for name in ("id", "parent"):
        if name in call.values:
            call.values[name] = call.book.full_id(call.values[name])
    return call.values


def _calling(name: str) -> Callable[[Invocation], None]:
    return lambda call: call.show(getattr(call.book, name)(**_values(call)))


def _request(call: Invocation) -> None:
    _content(call, "brief")
    task, key = call.values.pop("lease", None), call.values.pop("lease_key", None)
    if (task is None) != (key is None):
        raise invalid("lease", "needs both --lease and --lease-key")
    call.show(call.book.request(**_values(call), lease=None if task is None else (task, key)))


def _adopt(call: Invocation) -> int:
    call.show(reply := call.book.adopt(**_values(call)))
    return NOT_HELD if reply.handoff.task and not reply.held else 0


def _report(call: Invocation) -> None:
    _content(call, "text")
    final = not call.values.pop("progress", False)
    call.show(call.book.report(**_values(call), final=final))


def _show(call: Invocation) -> None:
    values = _values(call)
    call.show({"handoff": call.book.handoff(values["id"])}, readiness=call.book.readiness(**values))


def _wait(call: Invocation) -> None:
    timeout = call.values.get("timeout")
    call.patience = patience = Patience(timeout)
    book = call.book
    id = patience.retry(lambda: book.full_id(call.values["id"]))
    call.show({"handoff": book.wait(id, timeout=timeout and patience.left())})


def _box(name: str) -> Callable[[Invocation], None]:
    def run(call: Invocation) -> None:
        found = getattr(call.book, name)(**call.values)
        full = len(found) == call.values.get("limit", DEFAULT_PAGE)
        call.table("handoffs", HANDOFF_COLUMNS, found, next=found[-1].seq if full else None)

    return run


COMMANDS = {
    "handoff request": Command(
        "Ask a peer to do something",
        _request,
        (
            Option("--sender", "AGENT", "who is asking", True, alias="--from"),
            Option("--receiver", "AGENT", "who is asked", True, alias="--to"),
            options.key("a stable name for this request; the same one finds it again"),
            *_inline_or_file("brief", "TEXT", "what to do", converters.prose),
            *_DATA,
            _files("--input", "inputs"),
            _WORKSPACE,
            _REVISION,
            Option("--lease", "TASK", "offer the sender's lease on this task with the work"),
            Option("--lease-key", "KEY", "the key that holds that lease"),
            Option(
                "--deadline",
                "WHEN",
                "a duration such as 2h, or a time with its zone",
                convert=converters.duration_or_moment,
            ),
            Option("--parent", "ID", "a handoff that the sender received, of which this is part"),
            THREAD,
            HOST,
            PROFILE,
        ),
    ),
    "handoff inbox": Command("List what an agent has to answer", _box("inbox"), _BOX),
    "handoff outbox": Command("List what an agent has asked for", _box("outbox"), _BOX),
    "handoff show": Command(
        "Show a handoff, and whether its files are unchanged", _show, (_ID, _WORKSPACE)
    ),
    "handoff adopt": Command(
        "Take the work, and the lease that is offered with it",
        _adopt,
        (
            _ID,
            _AGENT,
            options.key("a new, random key; keep it for report, and for the lease's renew"),
            options.ttl("default: 45m"),
            _WORKSPACE,
            Option("--accept-changed", None, "adopt even if an input is not as it was pinned"),
        ),
    ),
    "handoff defer": Command("Put a request off", _calling("defer"), (*_STEP, REASON)),
    "handoff decline": Command("Turn a request down", _calling("decline"), (*_STEP, REASON)),
    "handoff report": Command(
        "Give the result, or word of progress",
        _report,
        (
            _ID,
            _AGENT,
            options.key("the key that adopted this handoff; not a fresh one"),
            *_inline_or_file("text", "TEXT", "what came of it", converters.prose),
            *_DATA,
            _files("--artifact", "artifacts"),
            _WORKSPACE,
            _REVISION,
            Option("--failed", None, "the work did not succeed"),
            Option("--progress", None, "this is not the result yet"),
        ),
        "An adoption is one execution, named by its key. Every report, progress too, takes that "
        "adopt key, and any other is refused. Sending the same report twice is safe.",
    ),
    "handoff consume": Command("Take the result, once", _calling("consume"), _STEP),
    "handoff cancel": Command("Withdraw a request", _calling("cancel"), (*_STEP, REASON)),
    "handoff wait": Command(
        "Wait until a handoff has a result, or can have none",
        _wait,
        (_ID, options.duration("--timeout", "give up after this long (default: never)")),
    ),
    "handoff deliver": Command(
        "Wake the receiver's thread; this starts a model turn",
        _calling("deliver"),
        (_ID, THREAD, HOST, PROFILE._replace(help="(default: the request's)")),
        "Once it has succeeded, delivering again sends nothing.",
    ),
}
