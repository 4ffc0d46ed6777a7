"""One self-contained HTML page about a book. It has no script, and loads nothing."""

import html
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from importlib.resources import files

from attrs import evolve

from leasebook.journal import locate
from leasebook.journal.addresses import Location
from leasebook.lifecycle import Event, Now, State, replies, values
from leasebook.lifecycle.state import handoffs
from leasebook.replay.text import visible

from . import activity
from .activity import Digest
from .entries import Filters
from .offline import Progress, folding
from .stuck import StuckList
from .tenures import Tenure, span
from .verification import Verdict, examine

_WIDTH, _LABELS, _ROW = 1100, 190, 24
_HUES = (210, 28, 150, 275, 185, 330, 75, 240, 50, 300)
_LANES = 12


def _text(value: object, most: int = 120) -> str:
    text = str(value)
    return html.escape(visible(text if len(text) <= most else text[: most - 1] + "…"))


def _time(wall_us: int) -> str:
    return values.moment(wall_us).strftime("%Y-%m-%d %H:%M:%S")


def _section(name: str, title: str, aside: str, body: str) -> str:
    aside = aside if body else "None."
    return f'<section id="{name}"><h2>{title}</h2><p class="aside">{aside}</p>{body}</section>'


def _table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    body = "".join(f"<tr>{''.join(f'<td>{_text(c)}</td>' for c in row)}</tr>" for row in rows)
    return body and f"<table><tr>{''.join(f'<th>{h}</th>' for h in headings)}</tr>{body}</table>"


def _svg(rows: int, shapes: Iterable[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {(rows + 1) * _ROW}" role="img">{"".join(shapes)}</svg>'


def _bar(tenure: Tenure, left: float, right: float, y: int, hue: int) -> Iterator[str]:
    width = max(right - left - 1, 1.5)
    about = f"{tenure.owner}, generation {tenure.generation}: {tenure.began}; {tenure.outcome()}"
    yield (
        f'<rect class="tenure" x="{left:.1f}" y="{y + 3}" width="{width:.1f}" height="18" rx="2" '
        f'fill="hsl({hue} 55% 40%)"><title>{_text(about, 160)}</title></rect>'
    )
    if (room := int(width / 8) - 1) >= 3:
        label = _text(tenure.owner, min(room, 30))
        yield f'<text class="owner" x="{left + 4:.1f}" y="{y + 13}">{label}</text>'
    if tenure.ended in ("expired", "revoked"):
        yield f'<rect class="lapse" x="{left + width - 1:.1f}" y="{y}" width="3" height="24"/>'


def _timeline(found: Digest, now: Now) -> str:
    shown = [tenure for tenures in found.timelines.values() for tenure in tenures]
    if not shown:
        return ""
    start = min(tenure.start_us for tenure in shown)
    end = max(min(tenure.end_us, now.book_us) for tenure in shown)
    length = max(end - start, 1000)

    def x(book_us: float) -> float:
        return _LABELS + (min(book_us, end) - start) / length * (_WIDTH - _LABELS - 4)

    owners = dict.fromkeys(tenure.owner for tenure in shown)
    hues = {owner: _HUES[at % len(_HUES)] for at, owner in enumerate(owners)}
    shapes = []
    for tick in range(5):
        at_us = start + length * tick // 4
        label = f"+{span(at_us - start)}" if tick else _time(start - now.skew_us)
        anchor = "end" if tick == 4 else "middle"
        shapes.append(
            f'<text x="{x(at_us):.0f}" y="10" text-anchor="{anchor}">{label}</text>'
            f'<path class="grid" d="M{x(at_us):.0f} 20v{len(found.timelines) * _ROW + 4}"/>'
        )
    for row, task in enumerate(sorted(found.timelines), 1):
        y = row * _ROW
        shapes.append(
            f'<text y="{y + 13}">{_text(task, 26)}<title>{_text(task, 512)}</title></text>'
        )
        for tenure in found.timelines[task]:
            tenure.lapse(now.book_us)
            shapes += _bar(tenure, x(tenure.start_us), x(tenure.end_us), y, hues[tenure.owner])
    return _svg(len(found.timelines), shapes)


def _arrows(found: Digest, state: State, now: Now) -> str:
    lanes: dict[str, float] = {}
    shown = []
    for seq in reversed(found.arrows):
        row = handoffs.at(state, seq)
        if len({*lanes, row.sender, row.receiver}) <= _LANES:
            lanes |= dict.fromkeys((row.sender, row.receiver), 0)
            shown.append(evolve(replies.handoff(state, row, now), data=None))
    if not shown:
        return ""
    shapes, gap = [], 620 / len(lanes)
    for at, agent in enumerate(sorted(lanes)):
        lanes[agent] = x = gap * (at + 0.5)
        shapes.append(
            f'<text x="{x:.0f}" y="10" text-anchor="middle">{_text(agent, int(gap / 7))}'
            f"<title>{_text(agent, 512)}</title></text>"
            f'<path class="grid" d="M{x:.0f} 20v{len(shown) * _ROW + 4}"/>'
        )
    for at, handoff in enumerate(sorted(shown, key=lambda handoff: handoff.seq), 1):
        y, tail, tip = at * _ROW + 12, lanes[handoff.sender], lanes[handoff.receiver]
        back = -9 if tip > tail else 9
        good = handoff.state in ("reported", "consumed") and not (
            handoff.result and handoff.result.failed
        )
        mood = "right" if good else "" if handoff.state in handoffs.OPEN else "wrong"
        endings = "".join(f"; attempt {a.number} {a.ending or 'running'}" for a in handoff.attempts)
        about = f"{handoff.id[:12]}: {handoff.sender} → {handoff.receiver}{endings}"
        tries = f" ×{len(handoff.attempts)}" * (len(handoff.attempts) > 1)
        shapes.append(
            f'<g class="handoff {mood}"><title>{_text(about, 1000)}</title>'
            f'<path class="arrow" d="M{tail:.0f} {y}H{tip + back:.0f}"/>'
            f'<path d="M{tip:.0f} {y}l{back} -5v10z"/>'
            f'<text x="630" y="{y}">{handoff.state}{tries}</text></g>'
            f'<text x="730" y="{y}">{_text(handoff.brief, 53)}</text>'
        )
    return _svg(len(shown), shapes)


def _verdict(verdict: Verdict) -> str:
    if verdict.ok:
        unsure = f" The last {verdict.unconfirmed} are unconfirmed." * bool(verdict.unconfirmed)
        return (
            f'<div class="verdict"><p><b>Verified.</b> All {verdict.seq:,} events follow the chain '
            f'and the rules.{unsure}</p><p class="aside">Head {verdict.head}</p></div>'
        )
    return (
        f'<div class="verdict bad"><p><b>Not sound.</b> {_text(verdict.problem, 1000)}</p>'
        f'<p class="aside">This page shows the first {verdict.seq:,} events.</p></div>'
    )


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
    progress: Progress | None = None,
    clock: Callable[[], float] = time.time,
) -> str:
    """The page, as text. The filters are those of `log`; the verdict is on the whole book.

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
        verdict = examine(location, fold, progress=progress, observe=observe)
        state = fold.state
        # The history of a backup, a moved book or a damaged one may go on where it can't be seen.
        whole = verdict.ok and not state.seal
        now = Now(max(state.now_us, wall_us + state.skew_us if whole else 0), state.skew_us)
        stuck.close(state, now)
        arrows = _arrows(found, state, now)
    takeovers = found.counts.pop("takeover", 0)
    summary = ", ".join(f"{count:,} {name}" for name, count in found.counts.most_common())
    given = {"task": task, "owner": owner, "handoff": handoff, "key": key and "(not shown)"}
    shown = {**given, "kind": kind, "since": since, "until": until}
    chosen = "; ".join(f"{name} {_text(value)}" for name, value in shown.items() if value)
    taken = (
        (_time(t.wall_us), t.task, t.previous, t.owner, t.generation, span(max(t.vacant_us, 0)))
        for t in found.takeovers
    )
    sections = (
        _section(
            "stuck",
            "Stuck",
            f"{len(stuck.rows)} of {stuck.count:,}, as of {_time(stuck.as_of_us)} UTC.",
            _table(("What", "Who", "Why"), stuck.rows),
        ),
        _section(
            "holders",
            "Holders",
            f"Up to {activity.TASKS} tasks that were active last, with up to {activity.TENURES} "
            "generations each. A red end is an expiry or a revocation; point at a bar for more.",
            _timeline(found, now),
        ),
        _section(
            "takeovers",
            "Takeovers",
            f"The last {len(found.takeovers)} of {takeovers:,} after an expiry or revocation.",
            _table(("When (UTC)", "Task", "From", "To", "Generation", "Vacant for"), taken),
        ),
        _section(
            "handoffs",
            "Handoffs",
            f"Up to {activity.ROWS} that were active last, from sender to receiver.",
            arrows,
        ),
    )
    where = _text(locate(location).location, 300)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
        "style-src 'unsafe-inline'\">"
        f"<title>leasebook: {where}</title>"
        f"<style>{files(__package__).joinpath('page.css').read_text('utf-8')}</style>"
        f"<h1>leasebook report</h1><p>{where}</p>"
        f'<p class="aside">{chosen and f"Only {chosen}. "}Events: {summary or "none"}.</p>'
        f"{_verdict(verdict)}{''.join(sections)}</html>\n"
    )
