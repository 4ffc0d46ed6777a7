"""Commands that read a journal offline."""

import os
from collections.abc import Iterator

from leasebook import replay
from leasebook.cli import converters, layout
from leasebook.cli.grammar import Command, Option
from leasebook.cli.invocation import STORE_TROUBLE, Invocation
from leasebook.cli.options import key, operand
from leasebook.journal import locate
from leasebook.json_output import json_line, plain
from leasebook.lifecycle.refusals import invalid
from leasebook.replay.text import visible

from .handoffs import HANDOFF_COLUMNS
from .leases import LEASE_COLUMNS

_OFFLINE = "It takes no lock and writes nothing into the book, which may be live or read-only."
_FILTERS = (
    Option("--task", "TASK", "only events about this task"),
    Option("--owner", "NAME", "only events that this owner or agent is party to"),
    Option("--handoff", "ID", "only events about handoffs whose id begins with this"),
    key("only intents that were sent with this key, or named it", required=False),
    Option("--kind", "KIND", "only events of this kind, such as acquire", repeats=True),
    Option(
        "--since",
        "TIME",
        "only from this time on, as in 2030-01-31T09:00Z",
        convert=converters.moment,
    ),
    Option("--until", "TIME", "only up to this time", convert=converters.moment),
)
_LOG_COLUMNS = ("seq", "at", "kind", "actor", "task", "what")


def _entry_json(entry: "replay.Entry") -> str:
    return json_line(plain(entry))


def _log_row(entry: "replay.Entry") -> tuple[object, ...]:
    said = []
    if entry.handoff:
        said.append(f"handoff {entry.handoff[:12]} {entry.state}")
    if entry.status:
        holder = f" for {entry.owner!r}" * (entry.owner != entry.actor)
        said.append(f"generation {entry.generation} version {entry.version} {entry.status}{holder}")
    said += filter(None, (entry.thread and repr(entry.thread), entry.detail))
    if entry.text:
        said.append(repr(layout.shortened(entry.text)))
    said += ["no change"] * (entry.outcome == "no_change") + ["UNCONFIRMED"] * (not entry.confirmed)
    return entry.seq, plain(entry.at), entry.kind, entry.actor, entry.task, "; ".join(said)


def _log_lines(entries: "Iterator[replay.Entry]") -> Iterator[str]:
    for seq, at, kind, actor, task, what in map(_log_row, entries):
        yield visible(f"{seq:>6}  {at}  {kind:<8}  {actor or '-'}  {task or '-'}  {what}".rstrip())


def event_lines(form: str, entries: "Iterator[replay.Entry]") -> Iterator[str]:
    """Events in one of the output formats, each as soon as it comes."""
    if form == "markdown":
        return layout.markdown_table(_LOG_COLUMNS, map(_log_row, entries))
    return map(_entry_json, entries) if form == "json" else _log_lines(entries)


def _log(call: Invocation) -> None:
    entries = replay.log(call.location(), **call.values, progress=call.progress)
    call.stream(event_lines(call.format, entries))


def _state(call: Invocation) -> None:
    found = replay.state(call.location(), **call.values, progress=call.progress)
    if call.format == "json":
        call.show(found)
        return
    call.show({"seq": found.seq, "at": found.at, "confirmed": found.confirmed})
    for columns, items in ((LEASE_COLUMNS, found.leases), (HANDOFF_COLUMNS, found.handoffs)):
        if items:
            call.write("", *call.rows(columns, items))


def _explain(call: Invocation) -> None:
    lines = replay.explain(call.location(), **call.values, progress=call.progress)
    if call.format == "json":
        call.show({"story": list(lines)})
    elif call.format == "markdown":
        call.stream(f"- {layout.markdown(line)}" for line in lines)
    else:
        call.stream(map(visible, lines))


def _verify(call: Invocation) -> int:
    verdict = replay.verify(call.location(), **call.values, progress=call.progress)
    facts = plain(verdict) | {"head": verdict.head}
    del facts["ok"], facts["problem"]
    if verdict.problem:
        return call.fail(STORE_TROUBLE, "book_damaged", verdict.problem, facts)
    call.show({"verdict": "sound"} | facts)
    return 0


def _report(call: Invocation) -> None:
    output, location = call.values.pop("output"), call.location()
    book, real = (
        os.path.realpath(locate(location).location.removeprefix("sqlite://")),
        os.path.realpath(output),
    )
    if real == book or real.startswith(book + os.sep):
        raise invalid("output", "must not be inside the book")
    page = replay.report(location, **call.values, progress=call.progress)
    try:
        with open(output, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise invalid("output", f"{output!r} can't be written: {error.strerror}") from None
    call.show({"report": os.path.abspath(output)})


COMMANDS = {
    "log": Command("Print events; --format json gives one object a line", _log, _FILTERS, _OFFLINE),
    "state": Command(
        "Show leases and handoffs as they stood at some point",
        _state,
        (
            Option(
                "--at", "SEQ|TIME", "(default: the last event)", convert=converters.seq_or_moment
            ),
        ),
        _OFFLINE,
    ),
    "explain": Command(
        "Tell the story of a task or a handoff",
        _explain,
        (operand("SUBJECT", "a task, or at least four digits of a handoff's id"),),
        _OFFLINE,
    ),
    "verify": Command(
        "Check the chain, and decide every intent again",
        _verify,
        (Option("--head", "SEQ:HASH", "a head noted earlier, which this history must contain"),),
        _OFFLINE,
    ),
    "report": Command(
        "Write one HTML page about the book",
        _report,
        (Option("--output", "FILE", "where to write it", True, alias="-o"), *_FILTERS),
        _OFFLINE,
    ),
}
