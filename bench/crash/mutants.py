"""Bugs planted in the running product, to show that the bench can fail."""

import inspect
import textwrap
from contextlib import ExitStack, contextmanager

from leasebook.calls import lease_calls
from leasebook.journal import base
from leasebook.journal.files import segments
from leasebook.journal.files.journal import FileJournal
from leasebook.journal.files.store import FileStore
from leasebook.journal.local.disk import Disk
from leasebook.lifecycle import commands, globs, handoffs, leases, rules
from leasebook.replay.index import parts

from . import damage
from .checker import Violation
from .simulation import Simulation

_NAMES = "disk.sync_directory(self._store.directory)  #"
_BEHIND = "if self._mark.position.seq < self.head.seq:"

# name: the edits, each a function with text to find in it and the text to put there
MUTANTS = {
    "no sync": [(FileJournal._make_durable, "disk.sync(reader.segment.fd)", "pass")],
    "reply before sync": [(FileJournal.confirm, _BEHIND, "if not self._written:")],
    "a reader answers from unsynced bytes": [(FileJournal.confirm, _BEHIND, "if self._written:")],
    "no directory sync for a new segment": [
        (FileJournal._roll, "disk.sync_directory(store.directory)", "pass"),
        (FileJournal._catch_up, _NAMES, "pass  #"),
    ],
    "no directory sync for a new book": [(FileStore._create, "disk.sync_directory(above)", "pass")],
    "a second sync is trusted": [(FileJournal._catch_up, "if unconfirmed and", "if False and")],
    "a short write is taken for whole": [
        (Disk.write_all, "while done < len(content):", "if False:")
    ],
    "no lock": [(Disk.lock, "self.try_lock(fd)", "True")],
    "no duplicate look-up": [(rules.duplicate, "if identity is None or", "if True or")],
    "a stale checkpoint is trusted": [
        (segments.Reader.seek, "frame.chain == position[1][:8]", "True")
    ],
    "a torn tail is called damage": [
        (segments.judge_tail, "vouched > head", "vouched > head or debris")
    ],
    "a generation restarts after release": [
        (
            leases._next,
            "last.generation if last else",
            "last.generation if last and last.ttl_us < 0 else",
        )
    ],
    "adoption leaves the lease behind": [
        (handoffs.adopt, "    if lease:", "    if lease := None:")
    ],
    "a batch takes two commits": [
        (lease_calls.submit, "job = Job(", "yield from answered(Job(checked[:1])); job = Job(")
    ],
    "scopes are not compared": [(leases._free_scopes, "if found :=", "if found := False and")],
    "brackets are only a pattern": [(globs.overlap, "= as_spelled and", "= False and")],
    "a report takes any key": [(handoffs.report, "handoff.key not in (None, intent.key)", "False")],
    "progress is told apart by its key": [(commands.Report.identity, "if self.final:", "if True:")],
    "the chain starts from another hash": [(base.origin, 'b"leasebook"', 'b"other"')],
    "an upgrade leaves room in its segment": [(FileJournal.padding, "return ", "return 0 * ")],
    "damage is cut off as a torn tail": [(segments.judge_tail, "vouched > head", "False")],
    "index blocks are not checked": [(parts.Reader._read, "or crc32(content) != checksum", "")],
}
_FOUND_BY_DAMAGE = ("damage is cut off as a torn tail", "index blocks are not checked")


@contextmanager
def _edited(function, old, new):
    source, original = textwrap.dedent(inspect.getsource(function)), function.__code__
    if old not in source:
        raise LookupError(f"{function.__qualname__} no longer has {old!r}")
    scope = {}
    exec(source.replace(old, new), function.__globals__, scope)
    function.__code__ = scope[function.__name__].__code__
    try:
        yield
    finally:
        function.__code__ = original


def caught(name, seed, tries=200):
    """The violation that the bug leads to, or None if the bench misses it."""
    with ExitStack() as edits:
        for edit in MUTANTS[name]:
            edits.enter_context(_edited(*edit))
        try:
            if name in _FOUND_BY_DAMAGE:
                damage.sweep(seed, share=0.3)
            else:
                for attempt in range(tries):
                    Simulation(seed + attempt, crash_chance=0.1).run()
        except Violation as violation:
            return violation
    return None
