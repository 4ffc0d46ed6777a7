"""Books of format 1, and the real release that wrote them."""

import os
from contextlib import closing
from pathlib import Path

import pytest

import leasebook
from bench.revisions import install_revision
from bench.servers import Missing
from leasebook import replay
from leasebook.journal import locate
from leasebook.json_output import plain

from ..golden.books import Golden
from ..support import (
    A,
    B,
    as_far_as,
    files_of,
    first_segment,
    missing,
    posix,
    python,
    records_of,
    refused,
)

GOLDEN = Golden("format-1-open")
EXPECTED = GOLDEN.expected
LAST = int(EXPECTED["head"].partition(":")[0])
AS_B = {"agent": "b", "key": "kb"}


@pytest.fixture
def location(store, place, tmp_path):
    return GOLDEN.copied(store, place, tmp_path)


@pytest.fixture
def clock(clock):
    return GOLDEN.set(clock)


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Starts a process that runs some code with the released package."""
    top = tmp_path_factory.mktemp("released")
    try:
        install_revision(top)
    except Missing as reason:
        missing(reason)
    environment = os.environ | {"PYTHONPATH": str(top)}
    return lambda code, *arguments: python(code, *arguments, env=environment, cwd=top)


def test_every_receipt_replays_and_that_upgrades_nothing(book, location):
    for call in EXPECTED["calls"]:
        try:
            reply = getattr(book, call["op"])(**call["arguments"])
            assert reply.outcome == "replayed"
            receipt = reply.receipt
        except leasebook.Refused as refusal:
            assert refusal.code == "idempotency_key_reuse"
            receipt = refusal.receipt
        assert as_far_as(plain(receipt), call["receipt"]) == call["receipt"]
    with refused("lease_held"):
        book.acquire("last", **B)
    assert replay.verify(location).head == EXPECTED["head"]
    assert as_far_as(plain(replay.state(location)), EXPECTED["state"]) == EXPECTED["state"]
    with closing(locate(location).open(readonly=True)) as journal:
        list(journal.scan())
        assert journal.format == 1


def test_what_was_open_goes_on_and_verifies_across_the_change(book, location):
    before = records_of(location)[1]
    assert book.renew("last", owner="a", key="ka").receipt.seq == LAST + 2
    assert book.renew("brackets", owner="a", key="ka", scopes=["app/[id]/p"]).held
    assert book.renew("escaped", owner="b", key="kb").held
    book.release("escaped", owner="b", key="kb")
    with refused("write_scope_conflict"):
        book.acquire("escaped", **B, scopes=["app/[[]id]/p"])
    for name in ("adopted", "plain"):  # under any key, as their receivers were told
        reply = book.report(leasebook.handoff_id("a", name), agent="b", key="any", text="Done")
        assert reply.handoff.state == "reported"
    offered = leasebook.handoff_id("a", "offered")
    assert book.adopt(offered, **AS_B).held
    with refused("lease_cas_mismatch"):
        book.report(offered, agent="b", key="any", text="Done")
    assert book.consume(leasebook.handoff_id("a", "reported"), agent="a", key="k").handoff.result
    assert replay.verify(location, head=EXPECTED["head"]).ok
    assert records_of(location)[1][:LAST] == before
    assert [entry.seq for entry in replay.log(location, kind="upgrade")] == [LAST + 1]


def test_log_and_watch_give_each_lease_its_fence_across_an_upgrade_and_a_restore(
    book, location, clock, place
):
    def use(book, task):
        return [
            book.acquire(task, **A).receipt,
            book.renew("last", owner="a", key="ka").receipt if task == "before" else None,
            book.transfer(task, **A, new_owner="b", new_key=B["key"]).receipt,
            book.renew(task, **B).receipt,
            book.claim([task, f"{task} too"], owner="c", key=task).receipt,
            book.release(task, **B).receipt,
        ]

    highest = max(lease.fence for lease in book.leases())
    receipts = use(book, "before")
    leasebook.copy(location, restored := place("files"))
    clock.step(10**6)  # the numbers jump to the time
    leasebook.restore(restored, source_gone=True, workers_stopped=True, clock=clock)
    with leasebook.open(restored, clock=clock) as after:
        receipts += use(after, "after")
        fences = {r.seq: r.lease.fence for r in receipts if r}
        assert receipts[0].lease.fence == highest + 1 and receipts[6].lease.fence > highest + 1000
        for call in EXPECTED["calls"]:
            if lease := call["receipt"]["lease"]:
                fences[call["receipt"]["seq"]] = lease["fence"]
        logged = list(replay.log(restored))
        assert {entry.seq: entry.fence for entry in logged if entry.seq in fences} == fences
        for since in (0, LAST, receipts[2].seq - 1, receipts[-2].seq - 1):
            assert list(after.watch(since, timeout=0)) == logged[since:]
    assert [entry.fence for entry in replay.log(restored, kind="claim", owner="c")][-2:] == [
        fences[receipt.seq] for receipt in receipts[4::6]
    ]


OLD_WORKER = """
    assert leasebook.journal.FORMAT_VERSION == 1
    book, count, seen = leasebook.open(sys.argv[1], create=True), 0, set()
    print()
    while input() != "stop":
        for handle in (lambda: book, lambda: leasebook.open(sys.argv[1])):
            try:
                count += 1
                seen.add(handle().acquire(f"old {count}", owner="o", key="k").outcome)
            except leasebook.StoreError as error:
                seen.add(error.code)
        print(*sorted(seen))
        seen.clear()
"""


def attempt(worker):
    print("go", file=worker.stdin, flush=True)
    return worker.stdout.readline().strip()


@posix
@pytest.mark.parametrize("events", ["none", "some"])
def test_the_released_code_is_shut_out_by_the_first_write_and_not_before(
    released, store, place, events
):
    location = place(store)
    with released(OLD_WORKER, location) as worker:
        worker.stdout.readline()
        with leasebook.open(location) as book:
            if events == "some":
                assert book.leases() == []
                assert attempt(worker) == "applied"
            assert book.acquire("new", **A).held
            before = files_of(location) if store == "files" else records_of(location)
            assert attempt(worker) == attempt(worker) == "format_too_new"
            assert before == (files_of(location) if store == "files" else records_of(location))
            assert book.renew("new", **A).held
            assert attempt(worker) == "format_too_new"
        print("stop", file=worker.stdin, flush=True)
    assert replay.verify(location).ok


@posix
def test_the_released_code_retrying_beside_a_busy_writer_harms_nothing(released, store, place):
    code = """
        import itertools, select
        book, receipts = leasebook.open(sys.argv[1], create=True), []
        book.submit([leasebook.Acquire(f"first {n}", owner="o", key="k") for n in range(5000)])
        print()
        for number in itertools.count():
            if select.select([0], [], [], 0)[0]:
                break
            try:
                receipts.append(book.acquire(f"old {number}", owner="o", key="k").receipt.seq)
            except leasebook.StoreError as error:
                assert error.code == "format_too_new", error
        print(max(receipts, default=0), number - len(receipts))
    """
    with released(code, location := place(store)) as worker:
        worker.stdout.readline()
        with leasebook.open(location) as book:
            batches = ([leasebook.Acquire(f"{r}.{n}", **A) for n in range(60)] for r in range(150))
            seqs = [reply.receipt.seq for batch in batches for reply in book.submit(batch)]
            last_old, refusals = map(int, worker.communicate("\n")[0].split())
            assert book.stats()["index_reloads"] == 0
    (upgrade,) = replay.log(location, kind="upgrade")
    assert last_old < upgrade.seq and refusals > 0
    assert seqs == list(range(upgrade.seq + 1, upgrade.seq + 9001))
    verdict = replay.verify(location)
    assert (verdict.ok, verdict.seq) == (True, seqs[-1])
    assert not list(Path(location).glob("torn-*"))


@posix
def test_the_released_code_finds_an_archived_book_too_new_and_not_damaged(
    released, place, tmp_path
):
    code = """
        for location in sys.argv[1:]:
            for use in (leasebook.open, leasebook.repair):
                try:
                    print(use(location))
                except leasebook.StoreError as error:
                    print(error.code)
        """
    with leasebook.open(location := GOLDEN.copied("files", place, tmp_path)) as book:
        book.acquire("new", **A)
        for _ in range(2):
            book.submit([leasebook.Renew("new", **A)] * 1000)
    assert leasebook.archive(location, tmp_path / "archive").cut > LAST
    assert first_segment(location).stat().st_size == 76
    leasebook.copy(location, copy := place("files"))
    with released(code, location, copy) as process:
        assert process.stdout.read().split() == ["format_too_new"] * 4


@posix
def test_a_name_that_is_reserved_now_was_sound_then(released, place, tmp_path):
    code = """
        book, task = leasebook.open(sys.argv[1], create=True), "leasebook:handoff:x"
        book.acquire(task, owner="a", key="1")
        book.transfer(task, owner="a", key="1", new_owner="a", new_key="2")
        book.release(task, owner="a", key="2", done=True)
        book.claim([task, task + "y"], owner="a", key="3")
        """
    with released(code, location := place("files")) as process:
        assert process.wait() == 0
    moved = leasebook.move(location, place("sqlite")).location
    with leasebook.open(moved) as book:
        assert book.inspect("leasebook:handoff:x").status == "done"
        assert book.renew("leasebook:handoff:xy", owner="a", key="3").held
    assert replay.verify(moved).ok
