"""One self-contained HTML page about a book. It has no script, and loads nothing."""

import time
from collections.abc import Callable, Iterable
from datetime import datetime
from importlib.resources import files

from leasebook.journal import locate
from leasebook.journal.addresses import Location
from leasebook.lifecycle import Event, Now, State

from . import activity, charts, listings
from .activity import Digest
from .entries import Filters
from .markup import section, table, text, utc
from .offline import Directories, Progress, beginning, folding
from .restarting import restarting
from .stuck import StuckList
from .tenures import span
from .verification import Verdict, examine


def _sections(
    found: Digest, stuck: StuckList, state: State, now: Now
) -> dict[str, tuple[str, str]]:
    """By title, a remark and the body."""
    taken = (
        (utc(t.wall_us), t.task, t.previous, t.owner, t.generation, span(max(t.vacant_us, 0)))
        for t in found.takeovers
    )
    latest = f"Up to {activity.ROWS} that were active last"
    return {
        "Stuck": (
            f"{stuck.count:,} in all, as of {utc(stuck.as_of_us)} UTC.",
            table(("What", "Who", "Why"), stuck.rows),
        ),
        "Holders": (
            f"Up to {activity.TASKS} tasks that were active last, with up to {activity.TENURES} "
            "generations each. A red end is an expiry or a revocation, and a dotted line a wait. "
            "Point at a bar for more.",
            charts.timeline(found, now),
        ),
        "Line": (
            f"Those who are waiting, and the longest of {found.waits:,} waits that have ended.",
            listings.line(found, now),
        ),
        "Takeovers": (
            f"The last {len(found.takeovers)} of {found.taken_over:,} after an expiry or "
            "revocation.",
            table(("When (UTC)", "Task", "From", "To", "Generation", "Vacant for"), taken),
        ),
        "Handoffs": (f"{latest}, from sender to receiver.", charts.arrows(found, state, now)),
        "Attempts": (
            f"{latest}, of those with an attempt that went wrong.",
            listings.attempts(found, state, now),
        ),
        "Dependencies": (
            f"{latest}, of those that follow others.",
            listings.dependencies(found, state, now),
        ),
    }


def _verdict(verdict: Verdict) -> str:
    if verdict.ok:
        unsure = f" The last {verdict.unconfirmed} are unconfirmed." * bool(verdict.unconfirmed)
        part = f" But {text(beginning(verdict.start, verdict.archive), 1000)}." * bool(
            verdict.start
        )
        return (
            f'<div class="verdict"><p><b>Verified.</b> All {verdict.seq - verdict.start:,} events '
            f"follow the chain and the rules.{unsure}{part}</p>"
            f'<p class="aside">Head {verdict.head}</p></div>'
        )
    return (
        f'<div class="verdict bad"><p><b>Not sound.</b> {text(verdict.problem, 1000)}</p>'
        f'<p class="aside">This page shows the first {verdict.seq:,} events.</p></div>'
    )


@restarting
def report(
    location: Location,
    *,
    task: str | None = None,
    owner: str | None = None,
    handoff: str | None = None,
    key: str | None = None,
    kind: str | Iterable[str] | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    archive: Directories = None,
    progress: Progress | None = None,
    clock: Callable[[], float] = time.time,
) -> str:
    """The page, as text. The filters are those of `log`; verdict and totals are of the whole book.

    What has run out since the last event is judged by `clock`.
    """
    filters = Filters(task, owner, handoff, key, kind, since, until)
    found, stuck = Digest(filters.admit), StuckList(filters)

    def observe(state: State, event: Event) -> None:
        found.observe(state, event)
        stuck.observe(state, event)

    # Read first: a lease that is renewed while the journal is being read has not run out.
    wall_us = round(clock() * 1e6)
    with folding(indexed=True) as fold:
        verdict = examine(location, fold, progress=progress, observe=observe, archive=archive)
        state = fold.state
        # The history of a backup, a moved book or a damaged one may go on where it can't be seen.
        whole = verdict.ok and not state.seal
        now = Now(max(state.now_us, wall_us + state.skew_us if whole else 0), state.skew_us)
        stuck.close(state, now)
        sections, totals = _sections(found, stuck, state, now), listings.totals(state, now)
    links = "".join(f'<a href="#{title.lower()}">{title}</a>' for title in sections)
    body = "".join(section(title, *content) for title, content in sections.items())
    summary = ", ".join(f"{count:,} {name}" for name, count in found.counts.most_common())
    given = {"task": task, "owner": owner, "handoff": handoff, "key": key and "(not shown)"}
    shown = {**given, "kind": kind, "since": since, "until": until}
    chosen = "; ".join(f"{name} {text(value)}" for name, value in shown.items() if value)
    where = text(locate(location).location, 300)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
        "style-src 'unsafe-inline'\">"
        f"<title>leasebook: {where}</title>"
        f"<style>{files(__package__).joinpath('page.css').read_text('utf-8')}</style>"
        f"<h1>leasebook report</h1><p>{where}</p>"
        f'<p class="aside">{chosen and f"Only {chosen}. "}Events: {summary or "none"}.</p>'
        f"{_verdict(verdict)}{totals}<nav>{links}</nav>{body}</html>\n"
    )
