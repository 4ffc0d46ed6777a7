"""Archives, on each store."""

import json
import os
import shutil
import threading
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest
from msgpack import packb, unpackb

import leasebook
from bench.crash import reader
from leasebook import Acquire, Release, Renew, replay
from leasebook.recovery import archiving
from leasebook.replay import archives, compression, snapshots

from ..conftest import Clock
from ..support import START, A, B, eager, files_of, flip, linux, python, refused, trouble
from .recovering import delete_index, format_1, sql

OPEN, TAKEN = (leasebook.handoff_id("a", key) for key in ("open", "taken"))


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(archiving, "KEPT_EVENTS", 10)
    monkeypatch.setattr(archives, "PIECE_BYTES", 2000)
    monkeypatch.setattr(snapshots, "_CHUNK_BYTES", 700)


@pytest.fixture
def to(tmp_path):
    return tmp_path / "archive"


def request(book, key, **more):
    return book.request(sender="a", receiver="b", key=key, brief=f"Do {key}", **more)


def churn(book, rounds=3):
    book.acquire("busy", **B, ttl=86_400)
    for _ in range(rounds):
        book.submit([Renew("busy", **B) for _ in range(20)])


@pytest.fixture
def used(book):
    """With old events of each kind that stays, and of each that goes."""
    book.submit([leasebook.Register(name) for name in "ab"])
    book.acquire("done", **A, scopes=["old/"])
    book.release("done", **A, done=True)
    book.acquire("live", **A, ttl=86_400, scopes=["src/"], reads=["lib/"])
    book.renew("live", **A, expected_version=1)
    book.renew("live", **A, expected_version=2)
    request(book, "taken", data=[1])
    book.adopt(TAKEN, agent="b", key="1")
    book.report(TAKEN, agent="b", key="1", text="Good")
    book.consume(TAKEN, agent="a", key="1")
    request(book, "open", attempts=3, backoff=0, priority=1)
    request(book, "next", after=[OPEN, TAKEN])
    book.adopt(OPEN, agent="b", key="1", ttl=600)
    book.report(OPEN, agent="b", key="1", text="Half", final=False)
    churn(book)
    return book


def archived(book, to, **more):
    return leasebook.archive(book.location, to=to, clock=book._session.engine.clock, **more)


def hurt_snapshot(location):
    if "://" in location:
        assert sql(location, f"DELETE FROM leasebook_commits WHERE seq < {-(2**42)}")
    else:
        flip(next(Path(location).glob("*.snapshot")), -5)


def answers(book):
    return book.leases(), book.outbox("a"), book.inbox("b"), book.agents(), book.who(["lib/x"])


@pytest.mark.parametrize("index", ["kept", "deleted"])
def test_what_is_live_stays_whole_and_nothing_old_applies_again(used, clock, to, index):
    before, latest = answers(used), used.renew("live", **A, expected_version=2).receipt
    whole, head = list(replay.log(used.location)), used.head
    result = archived(used, to)
    assert result.events == result.cut == head - 20 and result.archive == str(to)
    used.close()
    if index == "deleted":
        delete_index(used.location)
    with leasebook.open(used.location, clock=clock) as book:
        assert answers(book) == before
        assert book.renew("live", **A, expected_version=2).receipt == latest
        wish = {"ttl": 86_400, "scopes": ["src/"], "reads": ["lib/"]}
        assert book.acquire("live", **A, **wish).receipt.lease.scopes == ("src/",)
        assert book.adopt(OPEN, agent="b", key="1", ttl=600).outcome == "replayed"
        old = [
            Acquire("done", **A, scopes=["old/"]),
            Release("done", **A, done=True),
            leasebook.Request(sender="a", receiver="b", key="taken", brief="Again"),
            leasebook.Consume(TAKEN, agent="a", key="1"),
        ]
        assert {(one.code, one.archive) for one in book.submit(old)} == {
            ("receipt_archived", str(to))
        }
        (renewal,) = book.submit([Renew("live", **A, expected_version=1)])
        assert renewal.code in ("version_mismatch", "receipt_archived") and book.head == head + 1
        assert book.register("a").outcome == "replayed"
        taken = book.handoff(TAKEN)
        assert (taken.state, taken.archived, taken.result.failed) == ("consumed", True, False)
        assert taken.requested_at == datetime.fromtimestamp(START, UTC)
        with refused("write_scope_conflict"):
            book.acquire("other", **B, scopes=["lib/x"])
        clock.step(600)
        assert book.receive("b", key="2").handoff.attempts[0].ending == "lapsed"
        book.report(OPEN, agent="b", key="2", text="Good")
        assert book.receive("b", key="3").handoff.brief == "Do next"
    assert list(replay.log(used.location, archive=to))[:head] == whole
    assert next(replay.log(used.location)) == whole[result.cut]
    verdict = replay.verify(used.location)
    assert (verdict.ok, verdict.start, verdict.archive) == (True, result.cut, str(to))
    assert replay.verify(used.location, archive=to).head == verdict.head
    assert reader.read(used.location, to)[1].hex() == verdict.hash


def test_a_rebuild_from_the_snapshot_that_is_interrupted_is_taken_up(used, clock, to):
    def interrupt(done, total):
        if next(steps) == 3:
            raise KeyboardInterrupt

    used.submit([Acquire(f"task {n}", **A, scopes=[f"dir/{n}"]) for n in range(50)])
    churn(used)
    archived(used, to)
    before, steps = answers(used), count()
    used.close()
    delete_index(used.location)
    with eager(used.location, clock) as book, pytest.raises(KeyboardInterrupt):
        book._session.engine.progress = interrupt
        book.inspect("live")
    assert replay.verify(used.location).derived == "being rebuilt"
    with leasebook.open(used.location, readonly=True, clock=clock) as reading:
        assert answers(reading) == before
    with eager(used.location, clock) as book:
        assert answers(book) == before
    assert replay.verify(used.location).derived == "agrees"


def test_it_can_be_repeated_and_spread_over_directories(used, to, tmp_path):
    noted = replay.verify(used.location).head
    first = archived(used, to)
    assert (archived(used, to).events, used.head) == (0, first.cut + 21)
    used.cancel(OPEN, agent="a", key="1", reason="Stop")
    churn(used)
    second = archived(used, other := tmp_path / "other")
    assert second.events == second.cut - first.cut > 0
    verdict = replay.verify(used.location, archive=[to, other], head=noted)
    assert (verdict.ok, verdict.start, verdict.derived) == (True, 0, "agrees"), verdict
    assert "no piece has event 1" in replay.verify(used.location, archive=other).problem
    for early in ({"head": noted}, {"at": 3}):
        with refused("receipt_archived"):
            (replay.state if "at" in early else replay.verify)(used.location, **early)
    assert replay.state(used.location, at=3, archive=[to, other]).leases[0].task == "done"
    assert replay.state(used.location).leases == used.leases()


def test_before_keeps_later_events(used, clock, to):
    head = used.head
    clock.step(100)
    churn(used)
    assert archived(used, to, before=datetime.fromtimestamp(START, UTC)).cut == 0
    assert archived(used, to, before=datetime.fromtimestamp(START + 1, UTC)).cut == head


def test_handles_and_waiters_that_fell_behind_catch_up_and_a_watcher_is_told(used, clock, to):
    with (
        leasebook.open(used.location, clock=clock) as idle,
        leasebook.open(used.location, clock=clock, readonly=True) as reading,
    ):
        results, watching = idle.results("a", timeout=60), idle.watch(used.head - 1)
        used.cancel(leasebook.handoff_id("a", "next"), agent="a", key="1", reason="Stop")
        request(used, "declined")
        used.decline(leasebook.handoff_id("a", "declined"), agent="b", key="1", reason="No")
        assert next(results).state == "declined" and reading.inspect("live")
        used.report(OPEN, agent="b", key="1", text="Good")
        for _ in range(3):  # more than a segment
            used.submit([Acquire(os.urandom(200).hex(), **A, note="n" * 4000) for _ in range(200)])
        churn(used)
        cut = archived(used, to).cut
        assert next(results).result.text == "Good"
        assert idle.renew("live", **A).held and reading.head == used.head
        with refused("receipt_archived") as caught:
            next(watching)
        assert (caught.value.cut, next(idle.watch(cut)).seq) == (cut, cut + 1)


def test_results_gives_those_that_came_and_went_behind_the_cut(used, clock, to):
    with leasebook.open(used.location, clock=clock) as idle:
        request(used, "declined")
        used.decline(leasebook.handoff_id("a", "declined"), agent="b", key="1", reason="No")
        assert next(results := idle.results("a", timeout=5)).state == "declined"
        brief = request(used, "brief").handoff.id
        used.cancel(brief, agent="a", key="1", reason="Stop")
        for _ in range(3):  # more than a segment
            used.submit([Acquire(os.urandom(200).hex(), **A, note="n" * 4000) for _ in range(200)])
        churn(used)
        archived(used, to)
        used.cancel(OPEN, agent="a", key="1", reason="Stop")
        assert {one.id for one in results} == {brief, OPEN, leasebook.handoff_id("a", "next")}


def test_a_follow_up_that_was_sent_before_the_cut_does_not_fail_its_report(used, clock, to):
    archived(used, to)
    with leasebook.open(used.location, clock=clock) as book:
        old = leasebook.Request(sender="a", receiver="b", key="taken", brief="Do taken", data=[1])
        new = leasebook.Request(sender="b", receiver="a", key="new", brief="Do")
        reply = book.report(OPEN, agent="b", key="1", text="Good", then=[old, new])
        assert reply.handoff.state == "reported" and book.head == reply.receipt.seq + 1
        assert book.handoff(TAKEN).archived and book.handoff(new.id).state == "requested"


@pytest.mark.parametrize("kept", ["request", "report"])
def test_a_view_is_the_outcome_if_only_some_of_its_events_are_still_at_hand(used, clock, to, kept):
    (seq,) = (entry.seq for entry in replay.log(used.location, handoff=TAKEN, kind=kept))
    event = used._session.engine._fold.event(seq)
    archived(used, to)
    with leasebook.open(used.location, clock=clock) as book:
        outcome = book.handoff(TAKEN)
        book._session.engine._fold._remember(event)  # as a read before the archiving leaves it
        assert book.handoff(TAKEN) == outcome and outcome.archived and outcome.result


def test_workers_see_nothing_of_two_archivers_at_once(location, to):
    code = """
        from leasebook.recovery import archiving
        archiving.KEPT_EVENTS = 10
        print(sum(leasebook.archive(sys.argv[1], sys.argv[2]).events for _ in range(3)))
        """
    with leasebook.open(location) as book, book.hold("held", owner="a", ttl=5) as held:
        churn(book)
        with python(code, location, to) as one, python(code, location, to) as other:
            while one.poll() is None or other.poll() is None:
                book.submit([Renew("busy", **B) for _ in range(50)])
                held.check()
                threading.Event().wait(0.01)
            moved = int(one.stdout.read()) + int(other.stdout.read())
    assert replay.verify(location).start == moved > 50
    assert replay.verify(location, archive=to).ok


@pytest.mark.parametrize("use", ["verify", "state", "report", "copy", "log", "explain"])
def test_a_reader_that_an_archiving_overtakes_starts_again(book, to, place, use):
    def overtake(done, total):
        if not cuts:
            cuts.append(archived(book, to).cut)

    book.acquire("first", **A)
    book.release("first", **A)
    book.acquire("first", **B)
    for _ in range(4):  # more than a segment, and than a page
        book.submit([Acquire(os.urandom(200).hex(), **A, note="n" * 4000) for _ in range(150)])
    churn(book)
    cuts, location, whole = [], book.location, list(replay.log(book.location))
    to.mkdir()
    if use == "log":
        assert list(replay.log(location, archive=iter([to]), progress=overtake))[:-1] == whole
    elif use == "explain":
        story = list(replay.explain(location, "first", archive=to, progress=overtake))
        assert story == list(replay.explain(location, "first", archive=to)) and len(story) == 2
    elif use == "copy":
        assert leasebook.copy(location, place("files"), progress=overtake).start == cuts[0]
    else:
        found = getattr(replay, use)(location, progress=overtake)
        assert "begins at event" in found if use == "report" else found.seq == book.head
    assert cuts[0] > 600


def test_a_destination_that_is_missing_or_foreign_removes_nothing(used, to, place, tmp_path):
    with trouble("store_unavailable"):
        archived(used, tmp_path / "unmounted" / "archive")
    for bad in ("", "s3://bucket", 7):
        with refused("invalid_argument"):
            archived(used, bad)
    assert replay.verify(used.location).start == 0
    cut = archived(used, to).cut
    churn(used)
    to.rename(moved := tmp_path / "moved")
    with trouble("store_unavailable"):
        archived(used, to)
    to.mkdir()
    with refused("invalid_argument"):
        archived(used, to)
    with leasebook.open(place("files"), create=True) as stranger:
        churn(stranger)
        with refused("destination_exists"):
            archived(stranger, moved)
        with refused("invalid_argument"):
            archived(stranger, Path(stranger.location, "inside"))
    assert replay.verify(used.location).start == cut < archived(used, moved).cut


@linux
def test_a_destination_that_is_full_or_loses_bytes_removes_nothing(live, to):
    churn(live)
    before = files_of(live.location)
    code = """
        import resource, signal
        from leasebook.recovery import archiving
        archiving.KEPT_EVENTS = 10
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        try:
            leasebook.archive(*sys.argv[1:])
        except leasebook.StoreError as error:
            print(error)
        """
    with python(code, live.location, to) as process:
        assert f"store_unavailable: can't use the archive {to}" in process.stdout.read()
    assert not files_of(to)
    losing = patch.object(archives, "compressed", lambda content: compression.compressed(b"\x90"))
    with losing, trouble("book_damaged"):
        archived(live, to)
    assert files_of(live.location) == before


def test_a_hurt_snapshot_is_damage_and_the_archive_repairs_it(used, clock, to, place):
    archived(used, to)
    before, location, head = used.leases(status="done"), used.location, used.head
    used.close()
    hurt_snapshot(location)
    assert "snapshot" in replay.verify(location).problem
    delete_index(location)
    with trouble("book_damaged"):
        leasebook.open(location)
    with trouble("book_damaged") as caught:
        leasebook.copy(location, copy := place("files"))
    assert copy not in caught.value.message and not Path(copy, "mark").exists()
    assert leasebook.repair(location).needs_archive
    with refused("invalid_argument"):
        leasebook.repair(location, replace=location)
    assert leasebook.repair(location, replace=location, archive=to, clock=clock).kept == head
    with leasebook.open(location, clock=clock) as book:
        assert book.leases(status="done") == before and book.handoff(TAKEN).brief == "Do taken"


def test_copy_restore_and_move_keep_the_snapshot(used, clock, to, place, store):
    cut, boxes = archived(used, to).cut, used.outbox("a")
    leasebook.copy(used.location, backup := place("sqlite"))
    fork = leasebook.restore(backup, place("files"), fork=True, clock=clock).location
    moved = leasebook.move(used.location, place("files"), clock=clock).location
    with leasebook.open(moved, clock=clock) as book:
        assert book.outbox("a") == boxes
    with trouble("book_sealed"):
        leasebook.archive(backup, to)
    kept_aside = leasebook.restore(backup, replace=moved, clock=clock).kept_aside
    again = leasebook.restore(backup, place(store), fork=True).location
    for location in (backup, fork, moved, kept_aside, again):
        assert replay.verify(location).start == cut
        assert (verdict := replay.verify(location, archive=to)).ok, verdict
    with leasebook.open(moved, clock=clock) as book:
        book.register("after the restore")
        book.submit([leasebook.Register(str(n)) for n in range(20)])
        ended = book.handoff(OPEN)
        assert archived(book, to).cut > cut and ended.attempts[0].ending == "revoked"
        assert ended in replay.state(moved).handoffs and book.handoff(OPEN) == ended
    assert ended in replay.state(moved, archive=to).handoffs


def test_events_that_a_restore_dropped_stay_out_of_the_history(used, clock, to, place, tmp_path):
    leasebook.copy(location := used.location, backup := place("files"))
    used.acquire("dropped", **A)
    churn(used, 6)
    archived(used, to)
    used.close()
    restored = leasebook.restore(backup, replace=location, workers_stopped=True, clock=clock)
    with leasebook.open(location, clock=clock) as book:
        assert archived(book, to).cut  # what both histories have
        book.acquire("real", **A)
        book.submit([leasebook.Register(str(n)) for n in range(30)])
        book.submit([leasebook.Register(f"and {n}") for n in range(20)])
        with refused("destination_exists"):
            archived(book, to)
        archived(book, other := tmp_path / "other")
        head = book.head
    for both in ([to, other], [other, to]):
        for where, task in ((location, "real"), (restored.kept_aside, "dropped")):
            assert (verdict := replay.verify(where, archive=both)).ok, verdict
            tasks = {entry.task for entry in replay.log(where, archive=both)}
            assert tasks & {"real", "dropped"} == {task}
    assert "another history" in replay.verify(location, archive=to).problem
    with trouble("book_damaged"):
        next(replay.log(location, archive=to))
    hurt_snapshot(location)
    assert leasebook.repair(location, archive=other).needs_archive
    assert leasebook.repair(location, replace=location, archive=both, clock=clock).kept == head
    assert {entry.task for entry in replay.log(location)} & {"real", "dropped"} == {"real"}


def test_a_fork_verifies_with_the_archive_that_its_parent_goes_on_using(used, clock, to, place):
    archived(used, to)
    leasebook.copy(used.location, backup := place("files"))
    fork = leasebook.restore(backup, place("files"), fork=True, clock=clock).location
    churn(used)
    archived(used, to)
    assert (verdict := replay.verify(fork, archive=to)).ok, verdict


def test_a_repair_that_loses_the_archive_event_vouches_for_the_snapshot_again(live, to, place):
    churn(live, 4)
    cut = archived(live, to).cut
    live.renew("busy", **B)
    live.close()
    (segment,) = Path(live.location).glob("*.seg")
    flip(segment, segment.read_bytes().index(str(to).encode()))
    found = leasebook.repair(live.location, repaired := place("files"), source_gone=True)
    assert (found.kept, found.lost) == (cut + 20, 2)
    assert replay.verify(repaired).start == cut and replay.verify(repaired, archive=to).ok


def _altered(path):
    *header, records = unpackb(compression.decompressed(path.read_bytes()))
    records[3] = records[3].replace(b"busy", b"bust")
    header[-1] = leasebook.journal.Position(*header[2:4]).after(records).hash
    path.write_bytes(compression.compressed(packb([*header, records])))


def _swapped(one, other):
    first = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(first)


@pytest.mark.parametrize(
    "harm",
    [
        lambda ours, theirs: ours[0].unlink(),
        lambda ours, theirs: ours[1].unlink(),
        lambda ours, theirs: ours[-1].unlink(),
        lambda ours, theirs: flip(ours[1], 40),
        lambda ours, theirs: ours[1].write_bytes(ours[1].read_bytes()[:-1]),
        lambda ours, theirs: _altered(ours[-1]),
        lambda ours, theirs: _swapped(*ours[:2]),
        lambda ours, theirs: shutil.copy(theirs[1], ours[1]),
        lambda ours, theirs: shutil.copy(theirs[-1], ours[0].parent),
        lambda ours, theirs: [shutil.copy(one, ours[0].parent) for one in theirs[:3]],
    ],
)
def test_verify_notices_a_missing_altered_reordered_or_foreign_piece(place, tmp_path, harm):
    def pieces(name, runs):
        with leasebook.open(place("files"), True, Clock()) as book:
            for _ in range(runs):
                churn(book)
                archived(book, tmp_path / name)
        return book.location, sorted((tmp_path / name).glob("*.zst"))

    location, ours = pieces("ours", 3)
    assert replay.verify(location, archive=tmp_path / "ours").ok
    harm(ours, pieces("them", 4)[1])
    assert "the archive is not sound" in replay.verify(location, archive=tmp_path / "ours").problem


@pytest.mark.parametrize("part", [0, 1])
def test_verify_notices_a_snapshot_that_is_not_the_fold_of_the_archive(live, to, part):
    def lossy(*arguments):
        parts = list(condensed(*arguments))
        next(parts[part])
        return parts

    churn(live)
    condensed = archiving.condensed
    with patch.object(archiving, "condensed", lossy):
        archived(live, to)
    assert "differs from the fold" in replay.verify(live.location, archive=to).problem


@pytest.mark.parametrize("kind", ["files", "sqlite"])
def test_a_book_of_format_1_is_archived_whole(tmp_path, to, kind):
    location = format_1(tmp_path, kind)
    before, log = replay.state(location), list(replay.log(location))
    assert leasebook.archive(location, to, clock=before.at.timestamp).cut > 150
    delete_index(location)
    assert replay.state(location, at=before.seq).leases == before.leases
    assert list(replay.log(location, archive=to))[: len(log)] == log
    assert (verdict := replay.verify(location, archive=to)).ok, verdict


def test_the_commands(cli, live, to):
    churn(live, 60)
    assert cli("archive --to", to)["cut"] == 201
    assert cli("verify")["start"] == 201 and cli("verify --archive", to)["start"] == 0
    part = cli.run("log --format json")
    assert json.loads(part.stdout.splitlines()[0])["seq"] == 202 and "event 202" in part.stderr
    assert cli.run("log --archive", to).stdout.count("\n") == live.head
    assert cli("state --at 1 --archive", to)["leases"][0]["version"] == 1
    assert "event 202" in cli("explain busy")["story"][0]
    assert "renewed 1200 times" in cli("explain busy --archive", to)["story"][0]
    for more, begins in (((), True), (("--archive", to), False)):
        cli("report -o page.html", *more)
        assert ("begins at event 202" in (cli.cwd / "page.html").read_text("utf-8")) == begins


def test_the_commands_say_what_has_gone_and_how_to_get_it(cli, live, to, tmp_path):
    live.register("a")
    id = live.request(sender="a", receiver="a", key="k", brief="Do").handoff.id
    live.adopt(id, agent="a", key="k")
    live.report(id, agent="a", key="k", text="Good")
    live.consume(id, agent="a", key="k")
    for directory in (to, other := tmp_path / "other"):
        churn(live, 60)
        cut = cli("archive --to", directory)["cut"]
    for command in ("handoff show", "handoff wait"):
        assert "Archived" in (said := cli.run(command, id).stdout) and "no text" not in said
    assert "Good" in cli.run("explain --archive", to, "--archive", other, id).stdout
    assert f"try: leasebook watch --since {cut}" in cli.run("watch --format text").stderr
    for command in ("verify", "log"):
        said = " ".join(cli.run(f"{command} --archive", other).stderr.split())
        assert "another directory" in said and "repair" not in said
    hurt_snapshot(live.location)
    assert "add --archive" in cli("repair", status=4)["message"]
