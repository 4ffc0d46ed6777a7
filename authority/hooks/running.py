"""One run of a hook: its input, its output and its exit status."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from leasebook.book import Book
from leasebook.errors import Error
from leasebook.journal import StoreError, locate
from leasebook.replay.text import visible
from leasebook.workspace import finding, identity
lazy from leasebook import claude_mail
lazy from leasebook.workspace.scope_paths import files_from_root

from . import verdicts
lazy from . import conversations, edits
lazy from .commits import Commit

# To Claude Code and Codex, any other status than 2 is a broken hook, and lets the edit through.
_FAILED, _TO_THE_MODEL = 1, 2


def _say(lines: list[str], status: int) -> int:
    for line in lines:
        print(visible(line), file=sys.stderr)
    return status if lines else 0


def _was_never_made(location: str) -> bool:
    """Only the default book may be absent. Any other name is more likely mistyped or unmounted."""
    path, default = finding.local_path(location), finding.default_book()
    return path == os.path.realpath(default) and not os.path.lexists(default)


class _Hook:
    def __init__(
        self, host: str, agent: str | None, location: Callable[[], str], book: Callable[[], Book]
    ) -> None:
        self._host, self._agent, self._location, self._book = host, agent, location, book
        self.guarding = True  # until it turns out that the event is no write

    def _refusal(self, paths: Callable[[str], list[str]]) -> list[str]:
        location = locate(self._location()).location
        try:
            book = self._book()
        except StoreError as error:
            if error.code == "book_not_found" and _was_never_made(location):
                return []  # with no book, nothing is leased
            raise
        return verdicts.refusal(book, self._host, identity.caller(self._agent), paths(location))

    def commit(self) -> int:
        return _say(self._refusal(Commit().paths), _FAILED)

    def _edit(self, event: dict[str, Any]) -> int:
        named = map(os.path.expanduser, edits.files(self._host, event))
        if not (files := [os.path.join(event["cwd"], file) for file in named]):
            return 0
        return _say(self._refusal(lambda book: files_from_root(files, ".", book)), _TO_THE_MODEL)

    def event(self) -> int:
        event = json.loads(sys.stdin.buffer.read())
        name, event["cwd"] = event["hook_event_name"], os.path.abspath(event.get("cwd", "."))
        self.guarding = name == "PreToolUse"
        if self._host == "claude":
            # Its shell may have moved, but the agent and the book are those of its server.
            os.chdir(os.environ.get("CLAUDE_PROJECT_DIR") or event["cwd"])
        if self.guarding:
            return self._edit(event)
        if name in ("PostToolUse", "Stop"):
            conversations.bind(self._book, self._host, identity.caller(self._agent), event)
        elif self._host == "claude" and name in ("SessionStart", "FileChanged"):
            if name == "FileChanged":
                return _say(claude_mail.take(event["session_id"]), _TO_THE_MODEL)
            wanted = {"hookEventName": name, "watchPaths": [str(claude_mail.watched_file())]}
            print(json.dumps({"hookSpecificOutput": wanted}))
        return 0


def run(host: str, agent: str | None, location: Callable[[], str], book: Callable[[], Book]) -> int:
    """The exit status. Whatever keeps a write from being checked refuses it."""
    hook = _Hook(host, agent, location, book)
    try:
        return hook.commit() if host == "git" else hook.event()
    except Exception as error:
        cause = str(error) if isinstance(error, (Error, OSError)) else f"bad input: {error!r}"
        if not hook.guarding:  # a 2 would keep the model from ending its turn
            return _say([f"leasebook: {cause}"], _FAILED)
        said = (
            f"leasebook: this is refused, because it can't be checked against the leases: {cause}"
        )
        return _say([said], _FAILED if host == "git" else _TO_THE_MODEL)
