"""The `leasebook` command."""

import io
import os
import sys
from contextlib import suppress

from leasebook.journal import StoreError
from leasebook.lifecycle import Refused

from . import grammar
from .invocation import BAD_ARGUMENTS, REFUSED, STORE_TROUBLE, Invocation


def _dispatch(call: Invocation, words: list[str]) -> int:
    try:
        command = grammar.parse(words, call)
        call.root_scopes()
        with call.opened:
            call.show_warnings()
            return command.run(call) or 0
    except grammar.Help as wanted:
        call.write(str(wanted))
        return 0
    except Refused as refusal:
        facts = dict(refusal.facts)
        if refusal.code == "invalid_argument":
            mended = {"missing": [], "unsupported": [], "args": call.mended(facts.get("field", ""))}
            return call.fail(BAD_ARGUMENTS, refusal.code, refusal.message, mended | facts)
        task = facts.get("held_task") or facts.get("task") or call.values.get("task")
        if task or refusal.code in ("none_free", "all_done"):
            facts["inspect"] = call.inspect_arguments(task)
        return call.fail(call.failure_status or REFUSED, refusal.code, refusal.message, facts)
    except StoreError as error:
        facts = error.facts | (call.made_key if error.code == "outcome_unknown" else {})
        return call.fail(call.failure_status or STORE_TROUBLE, error.code, error.message, facts)
    except BrokenPipeError:
        return 0  # the reader has all that it wants
    except OSError as error:  # the working directory has gone, or the output's disk is full
        return call.fail(STORE_TROUBLE, "io_error", str(error), {})


def _flush() -> None:
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:  # or Python would report it once more on the way out
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(arguments: list[str] | None = None) -> int:
    try:
        try:
            for stream in (sys.stdout, sys.stderr):
                if isinstance(stream, io.TextIOWrapper):
                    stream.reconfigure(encoding="utf-8", errors="backslashreplace")
            return _dispatch(Invocation(), sys.argv[1:] if arguments is None else arguments)
        finally:
            _flush()
    except KeyboardInterrupt:
        import signal

        from .supervision.signals import die_of

        return die_of(signal.SIGINT)  # a status of 130 would let a calling script go on
