"""A refusal or an error: its cause, with local times, and the command to try next."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, get_args

from leasebook.journal.base import UNSOUND_ARCHIVE
from leasebook.lifecycle.refusals import NoRoute

from . import handoffs
from .phrases import ID_DIGITS, when
from .suggestions import Suggest, command_line

_WORTH_WAITING = ("lease_held", "write_scope_conflict", "none_free", "none_ready")
_CAN_WAIT = ("acquire", "claim", "run", "handoff receive")


def _next_commands(name: str, code: str, facts: dict[str, Any], suggest: Suggest) -> list[str]:
    if code == "invalid_argument":
        if "field" not in facts and (args := facts.get("args")) and "<COMMAND>" not in args[:2]:
            return [command_line(args)]
        return [f"leasebook {name} --help"] if name else []
    if code == "task_done":
        return [suggest("reopen", facts["task"], generation=facts["generation"], reason="again")]
    if code == "unknown_agent":
        return [suggest("agent list"), suggest("agent register", facts["agent"])]
    if code in get_args(NoRoute) and "agent" in facts:
        return [suggest("agent list")]
    if code == "none_ready":
        return [suggest("handoff inbox", facts["agent"])]
    if code in ("unknown_handoff", "unknown_subject"):
        return [suggest("handoff list"), *[suggest("list")] * (code == "unknown_subject")]
    if code == "book_damaged" and name not in ("repair", "restore"):
        return [suggest("repair")]
    if code == "receipt_archived":
        later = [suggest("watch", since=facts["cut"])] * (name == "watch")
        return [*later, suggest("log", archive=facts["archive"])]
    if "id" in facts:
        return [suggest("handoff show", facts["id"][:ID_DIGITS])]
    if task := facts.get("held_task") or facts.get("task"):
        return [suggest("inspect", task)]
    return [suggest("list")] if "inspect" in facts else []


def lines(
    name: str, code: str, message: str, facts: dict[str, Any], suggest: Suggest
) -> Iterator[str]:
    """`name` is that of the command, if one was found."""
    for fact in facts.values():
        if isinstance(fact, datetime):
            message = message.replace(fact.isoformat(timespec="seconds"), when(fact))
    yield f"leasebook: {code}: {message}"
    if "key" in facts:
        yield f"key: {facts['key']}"
    for candidate in facts.get("candidates", ()):
        yield f"  {candidate if isinstance(candidate, str) else handoffs.thread(candidate)}"
    if facts.get("waiting"):
        yield f"ahead in line: {facts['waiting']:,}"
    if code == "none_ready" and facts["ready_at"]:
        yield f"next due: {when(facts['ready_at'])}"
    if not message.startswith(UNSOUND_ARCHIVE):
        yield from (f"try: {command}" for command in _next_commands(name, code, facts, suggest))
    if code in _WORTH_WAITING and name in _CAN_WAIT:
        yield "or, to wait for it, give --wait a duration such as 10m"
