"""Bugs planted in the running product, to show that the bench can fail."""

import inspect
import textwrap
from contextlib import ExitStack, contextmanager

from leasebook.calls import sending
from leasebook.commit.turns import Turn
from leasebook.journal import base
from leasebook.journal.files import fencing, segments, trimming
from leasebook.journal.files.journal import FileJournal
from leasebook.journal.files.mark import MarkFile
from leasebook.journal.files.store import FileStore
from leasebook.journal.local.disk import Disk
from leasebook.journal.sql import SqlJournal
from leasebook.lifecycle import globs, queries, rules
from leasebook.lifecycle.operations import attempts, leases, scopes
from leasebook.lifecycle.state import snapshot
from leasebook.lifecycle.state.handoffs import HandoffRow
from leasebook.lifecycle.state.leases import LeaseRow
from leasebook.lifecycle.state.paths import PathIndex
from leasebook.replay.archives import Archive
from leasebook.replay.fold import Fold
from leasebook.replay.index import parts

from . import archiving, archiving_sql, damage
from .records import Violation
from .simulation import Simulation

_NAMES = "disk.sync_directory(self._store.directory)  #"
_BEHIND = "if self._mark.position.seq < self.head.seq:"
_UNLOOKED = FileJournal._expect_in_place, "if not self._in_place():", "if False:"

# name: the edits, each a function with text to find in it and the text to put there
_OF_STORAGE = {
    "no sync": [(FileJournal._make_durable, "disk.sync(reader.segment.fd)", "pass")],
    "reply before sync": [(FileJournal.confirm, _BEHIND, "if not self._written:")],
    "a reader answers from unsynced bytes": [(FileJournal.confirm, _BEHIND, "if self._written:")],
    "no directory sync for a new segment": [
        (Disk.publish_draft, "self.sync_directory(os.path.dirname(path))", "pass"),
        (FileJournal._catch_up, _NAMES, "pass  #"),
    ],
    "no directory sync for a new book": [(FileStore._create, "disk.sync_directory(above)", "pass")],
    "a second sync is trusted": [(FileJournal._catch_up, "if unconfirmed and", "if False and")],
    "a short write is taken for whole": [
        (Disk.write_all, "while done < len(content):", "if False:")
    ],
    "no lock": [
        (FileJournal._lock, "if not disk.try_lock(fd)", "if False"),
        (Disk.expect_exclusion, "if granted:", "if False:"),
    ],
    "an answer before another's sync has ended": [
        (fencing.Standstill.look, "and mark.read().seq >= self._seq", "")
    ],
    "a stale checkpoint is trusted": [
        (segments.Reader.seek, "frame.chain == position[1][:8]", "True")
    ],
    "a torn tail is called damage": [
        (segments.judge_tail, "vouched > head", "vouched > head or debris")
    ],
}
# These need many stops, and hardly any crashes.
_OF_STOPS = {
    "no fence check": [(MarkFile.read, "content.startswith(FENCE) and", "False and"), _UNLOOKED],
    "files are copied without a fence": [(MarkFile.fence, "self._disk.write_all(", "(")],
    "a late copy can take a live segment's name": [
        (fencing.remove_copies, "return remove_drafts", "return False and remove_drafts")
    ],
    "a stopped process is waited for": [(fencing.Standstill.look, ">= _STILL_LOOKS", "> 99")],
    "a late draft can become a segment": [
        (fencing._take_over, "remove_drafts(disk, store, NEXT_SEGMENT,", "("),
        (FileJournal._roll, "fencing.remove_drafts(disk, store, NEXT_SEGMENT,", "("),
    ],
}
# These need long histories more than they need crashes.
_OF_LOGIC = {
    "no duplicate look-up": [(rules.duplicate, "if (event :=", "if (event := None) and (event :=")],
    "a generation restarts after release": [
        (
            leases._next,
            "last.generation if last else",
            "last.generation if last and last.ttl_us < 0 else",
        )
    ],
    "adoption leaves the lease behind": [
        (attempts._begun, "if not (offered :=", "if True or not (offered :=")
    ],
    "a batch takes two commits": [
        (sending.submit, "job = Job(", "yield from answered(Job(batch[:1])); job = Job(")
    ],
    "scopes are not compared": [(scopes.expect_free, "if other.task != task", "if False")],
    "reads are not compared": [(PathIndex.searches, "if paths.scopes and", "if False and")],
    "brackets are only a pattern": [(globs.overlap, "= as_spelled and", "= False and")],
    "a report takes any key": [
        (attempts.Step._running, "handoff.key not in (None, self.key)", "False")
    ],
    "progress is told apart by its key": [(attempts.Report.identity, "if self.final:", "if True:")],
    "the chain starts from another hash": [(base.origin, 'b"leasebook"', 'b"other"')],
    "an upgrade leaves room in its segment": [(FileJournal.padding, "return ", "return 0 * ")],
    "a batch commits before its observation": [(Turn._decide, "ready := ", "ready := True or ")],
    "the index forgets a renewed lease": [(LeaseRow.store, "if still_filed and", "if")],
    "the index forgets the scopes that a renewal sets": [
        (LeaseRow.store, " and self.scopes_seq == before.scopes_seq", "")
    ],
    "the index forgets a renewed lease's scopes": [
        (LeaseRow._entries, "if self.scopes_seq:", "if self.version < 2:")
    ],
    "no conflict check": [(Fold.take, "if named or", "if")],
    "a grant is numbered without the skipped ones": [(Fold.apply, "self.complete()", "pass")],
    "a job does not wait for those it follows": [
        (HandoffRow.store, "else len(self.after)", "else 0")
    ],
    "a last attempt is tried again": [(HandoffRow.interrupted, "if self.retries:", "if True:")],
    "a fence is skipped": [(LeaseRow.store, "state.fence + 1", "state.fence + 2")],
    "a grant stores a later fence": [
        (leases._next, "generation, OWN,", "generation, state.fence + 2,")
    ],
    "fences start again after an upgrade": [
        (Turn._outcome, "event.seq += 1", "event.seq += 1; state.fence = 0")
    ],
    "an inbox lacks what came with a lease": [(queries.box, "if boxes is INBOXES", "if False")],
    "a box drops what has expired": [(queries.box, "*OPEN}, -1)", "*OPEN}, now.book_us)")],
    "a handoff that moves is not filed again": [
        (HandoffRow.store, "refile(state, old, new)", "refile(state, old, new * (not before))")
    ],
}
_OF_ARCHIVES = {
    "an archive's names are not synced": [(Archive.sync, "self._disk.sync_directory(", "(")],
    "segments go before the snapshot's name is synced": [
        (trimming.trim, "disk.sync_directory(store.directory)  #", "pass  #")
    ],
    "a snapshot forgets identities": [(snapshot.restore, "if state.indexed:", "if False:")],
    "a snapshot drops open handoffs' events": [(snapshot.stays, "if any(", "if False and any(")],
}
_OF_SQL_ARCHIVES = {
    "a snapshot counts before its pages are stored": [
        (SqlJournal.set_base, "= _snapshot_rows(base)", "= reversed([*_snapshot_rows(base)])")
    ],
}
_OF_DAMAGE = {
    "damage is cut off as a torn tail": [(segments.judge_tail, "vouched > head", "False")],
    "index blocks are not checked": [(parts.Reader._read, "or crc32(content) != checksum", "")],
}
MUTANTS = _OF_STORAGE | _OF_STOPS | _OF_LOGIC | _OF_ARCHIVES | _OF_SQL_ARCHIVES | _OF_DAMAGE


@contextmanager
def _edited(function, old, new):
    function = inspect.unwrap(function)
    source, original = textwrap.dedent(inspect.getsource(function)), function.__code__
    if old not in source:
        raise LookupError(f"{function.__qualname__} no longer has {old!r}")
    scope = {}
    exec(source.replace(old, new), function.__globals__, scope)
    function.__code__ = inspect.unwrap(scope[function.__name__]).__code__
    try:
        yield
    finally:
        function.__code__ = original


def caught(name, seed, tries=200):
    """The violation that the bug leads to, or None if the bench misses it."""
    intents, crash_chance = (40, 0.005) if name in _OF_LOGIC else (12, 0.1)
    crash_chance *= name not in _OF_STOPS
    with ExitStack() as edits:
        for edit in MUTANTS[name]:
            edits.enter_context(_edited(*edit))
        try:
            if name in _OF_DAMAGE:
                damage.sweep(seed, share=0.3)
            elif name in _OF_ARCHIVES:
                for attempt in range(20):
                    archiving.sweep(seed + attempt, 1, archiving.FAULTS[:1])
            elif name in _OF_SQL_ARCHIVES:
                archiving_sql.sweep(None, seed, 1, ["errors"])
            else:
                for attempt in range(tries):
                    Simulation(seed + attempt, intents, crash_chance).run()
        except Violation as violation:
            return violation
    return None
