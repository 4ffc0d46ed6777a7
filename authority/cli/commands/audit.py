"""Commands that show history."""

import os
from collections.abc import Iterator

from leasebook import Acquire, replay
from leasebook.cli import converters, formatting
from leasebook.cli.converters import moment, or_moment
from leasebook.cli.deriving import borrowed
from leasebook.cli.invocation import STORE_TROUBLE, Invocation
from leasebook.cli.options import ARCHIVE, Commands, Option, duration, number, operand
from leasebook.cli.retrying import Patience
from leasebook.cli.text import books
from leasebook.cli.text.phrases import ID_DIGITS, dated, span
from leasebook.journal import locate
from leasebook.json_output import plain, to_json
from leasebook.lifecycle.refusals import invalid
from leasebook.lifecycle.state.queues import OWN_TASK
from leasebook.replay.audit.entries import KINDS
from leasebook.replay.text import visible

from .handoffs import HANDOFFS
from .leases import LEASES

_OFFLINE = "It takes no lock and writes nothing into the book, which may be live or read-only."
_KEY = borrowed(Acquire, "key")[0]._replace(required=False)
_FILTERS = (
    Option("--task", "TASK", "only events about this task"),
    Option("--owner", "NAME", "only events that this owner or agent is party to"),
    Option("--handoff", "ID", "only events about handoffs whose id begins with this"),
    _KEY._replace(help="only intents that were sent with this key, or named it"),
    Option(
        "--kind", "KIND", "only events of this kind, such as acquire", repeats=True, choices=KINDS
    ),
    Option("--since", "TIME", "only from then on, such as '10m ago' or 14:30", convert=moment),
    Option("--until", "TIME", "only up to this time", convert=moment),
)
_AT = Option("--at", "SEQ|TIME", "(default: the last event)", convert=or_moment(converters.number))
_SUBJECT = operand("SUBJECT", "a task, or at least four digits of a handoff's id")
_HEAD = Option("--head", "SEQ:HASH", "a head noted earlier, which this history must contain")
_OUTPUT = Option("--output", "FILE", "where to write it", True, alias="-o")
_LOG_COLUMNS = ("seq", "at", "kind", "actor", "task", "what")

COMMANDS = Commands()


def _happened(entry: replay.Entry, numbers: str, id_digits: int) -> tuple[str | None, str]:
    """The task that an event is about, and what became of it. `numbers` is a format."""
    said = []
    if entry.handoff:
        said.append(f"handoff {entry.handoff[:id_digits]} {entry.state}")
    task = None if entry.handoff and entry.task == OWN_TASK + entry.handoff else entry.task
    if entry.status and task:
        holder = f" for {entry.owner!r}" * (entry.owner != entry.actor)
        said.append(f"{numbers.format(entry.generation, entry.version)} {entry.status}{holder}")
    said += filter(None, (entry.thread and repr(entry.thread), entry.detail))
    if entry.waited is not None:
        said.append(f"waited {span(entry.waited)}")
    if entry.text:
        said.append(repr(formatting.shortened(entry.text)))
    said += ["no change"] * (entry.outcome == "no_change") + ["UNCONFIRMED"] * (not entry.confirmed)
    return task, "; ".join(said)


def _log_row(entry: replay.Entry) -> tuple[object, ...]:
    happened = _happened(entry, "generation {} version {}", 12)
    return entry.seq, plain(entry.at), entry.kind, entry.actor, *happened


def _log_line(entry: replay.Entry) -> str:
    """Never folded, so that a search finds a whole event."""
    words = (entry.actor, *_happened(entry, "gen {} v{}", ID_DIGITS))
    line = f"{entry.seq:>4} {dated(entry.at)} {entry.kind:<8} {'  '.join(filter(None, words))}"
    return visible(line.rstrip())


def _event_lines(form: str, entries: Iterator[replay.Entry]) -> Iterator[str]:
    """Events in one of the output formats, each as soon as it comes."""
    if form == "markdown":
        return formatting.markdown_table(_LOG_COLUMNS, map(_log_row, entries))
    return map(to_json if form == "json" else _log_line, entries)


@COMMANDS.add(
    "watch",
    number("--since", "start after this seq (default: 0, the beginning)"),
    duration("--timeout", "end after this long without an event"),
)
def _watch(call: Invocation) -> None:
    """Print durable events as they happen; JSON lines by default."""
    call.patience = Patience(call.values.get("timeout"))
    entries = call.reader.watch(**call.values)
    call.stream(_event_lines(call.named_format or "json", entries), flush=True)


@COMMANDS.add("log", *_FILTERS, ARCHIVE, notes=_OFFLINE)
def _log(call: Invocation) -> None:
    """Print events; --format json gives one object a line."""
    call.stream(_event_lines(call.format, call.offline(replay.log)))


@COMMANDS.add("state", _AT, ARCHIVE, notes=_OFFLINE)
def _state(call: Invocation) -> None:
    """Show leases and handoffs as they stood at some point."""
    found = call.offline(replay.state)
    if call.format != "markdown":
        call.answer(found, books.snapshot)
        return
    call.show({"seq": found.seq, "at": found.at, "confirmed": found.confirmed})
    for listing, items in ((LEASES, found.leases), (HANDOFFS, found.handoffs)):
        if items:
            call.write("", *formatting.markdown_rows(listing.columns, items))


@COMMANDS.add("explain", _SUBJECT, ARCHIVE, notes=_OFFLINE)
def _explain(call: Invocation) -> None:
    """Tell the story of a task or a handoff."""
    if call.format == "text":
        call.values["when"] = dated
    lines = call.offline(replay.explain)
    if call.format == "json":
        call.show({"story": list(lines)})
    elif call.format == "markdown":
        call.stream(f"- {formatting.markdown(line)}" for line in lines)
    else:
        call.stream(map(visible, lines))


@COMMANDS.add("verify", _HEAD, ARCHIVE, notes=_OFFLINE)
def _verify(call: Invocation) -> int:
    """Check the chain, and decide every intent again."""
    verdict = call.offline(replay.verify)
    facts = plain(verdict) | {"head": verdict.head}
    del facts["ok"], facts["problem"]
    if verdict.problem:
        return call.fail(STORE_TROUBLE, "book_damaged", verdict.problem, facts)
    call.answer({"verdict": "sound"} | facts, lambda _: books.verdict(verdict))
    return 0


@COMMANDS.add("report", _OUTPUT, *_FILTERS, ARCHIVE, notes=_OFFLINE)
def _report(call: Invocation) -> None:
    """Write one HTML page about the book."""
    real = os.path.realpath(output := call.values.pop("output"))
    book = os.path.realpath(locate(call.location()).location.removeprefix("sqlite://"))
    if real == book or real.startswith(book + os.sep):
        raise invalid("output", "must not be inside the book")
    page = call.offline(replay.report)
    try:
        with open(output, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise invalid("output", f"{output!r} can't be written: {error.strerror}") from None
    path = os.path.abspath(output)
    call.answer({"report": path}, lambda _: [f"Wrote the report to {path}."])
