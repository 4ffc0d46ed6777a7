"""A turn about one task skips, or on PostgreSQL passes, the commits about others."""

from contextlib import ExitStack

import pytest

import leasebook
from leasebook import replay
from leasebook.replay import fold

from ..support import A, B, refused, trouble


@pytest.fixture
def pair(location, clock):
    """Two handles that have been renewing a lease each, by turns."""
    with ExitStack() as stack:
        ours, theirs = (stack.enter_context(leasebook.open(location, clock=clock)) for _ in "ab")
        ours.acquire("ours", **A, ttl=60)
        theirs.acquire("theirs", **B, ttl=600)
        for _ in range(5):
            clock.step(1)
            ours.renew("ours", **A)
            theirs.renew("theirs", **B)
        clock.step(1)
        yield ours, theirs
    assert (verdict := replay.verify(location)).ok, verdict


def test_other_tasks_are_folded_only_when_they_are_needed(pair, monkeypatch):
    (ours, theirs), folded, decode = pair, [], fold.decode
    monkeypatch.setattr(fold, "decode", lambda *given: folded.append(given[1]) or decode(*given))
    seqs = [ours.renew("ours", **A).receipt.seq, theirs.renew("theirs", **B).receipt.seq]
    assert (seqs, folded) == ([13, 14], [])
    assert ours.inspect("theirs").version == 7 and 14 in folded


def test_a_commit_that_names_the_task_is_not_skipped(pair):
    ours, theirs = pair
    theirs.revoke("ours", by="b", key="k", generation=1, reason="stuck")
    theirs.renew("theirs", **B)
    with refused("lease_not_active"):
        ours.renew("ours", **A)


def test_a_seal_is_not_skipped(pair, location, place):
    leasebook.move(location, place("files"))
    with trouble("book_sealed"):
        pair[0].renew("ours", **A)


def test_a_lease_that_has_lapsed_meanwhile_is_not_renewed(pair, clock):
    clock.step(60)
    with refused("lease_not_active"):
        pair[0].renew("ours", **A)


def test_time_does_not_fall_behind_a_skipped_commit(pair, clock):
    ours, theirs = pair
    clock.step(10)
    later = theirs.renew("theirs", **B).receipt.at
    clock.step(-0.05)
    assert ours.renew("ours", **A).receipt.at == later


def test_a_grant_gets_the_fence_after_those_that_were_skipped(pair):
    ours, theirs = pair
    fences = [book.acquire(f"t{n}", **A).lease.fence for n, book in enumerate(pair * 3)]
    assert fences == [3, 4, 5, 6, 7, 8]
    assert ours.renew("ours", **A, expected_version=2).outcome == "replayed"
    assert theirs.inspect("t4").fence == 7


def test_each_renewal_of_a_long_run_replays_its_own_receipt(book):
    book.acquire("t", **A)
    renewals = [leasebook.Renew("t", **A, expected_version=version) for version in range(1, 71)]
    receipts = [reply.receipt for reply in book.submit(renewals)]
    book.transfer("t", **A, new_owner="b", new_key=B["key"])
    receipts.append(book.renew("t", **B, expected_version=72).receipt)
    replies = book.submit([*renewals, leasebook.Renew("t", **B, expected_version=72)])
    assert [(reply.outcome, reply.receipt) for reply in replies] == [
        ("replayed", r) for r in receipts
    ]
    strangers = [
        leasebook.Renew("t", **B, expected_version=70),
        leasebook.Renew("t", **A, expected_version=71),
    ]
    assert [refusal.code for refusal in book.submit(strangers)] == ["version_mismatch"] * 2


@pytest.mark.parametrize("meanwhile", ["nothing", "renew", "progress", "cancel"])
def test_a_report_skips_only_what_is_not_about_its_handoff_or_its_lease(pair, meanwhile):
    ours, theirs = pair
    ours.register("q")
    id = ours.request(sender="q", receiver="q", key="k", brief="Do").handoff.id
    task, step = ours.receive("q", key="k").lease.task, {"agent": "q", "key": "k"}
    {
        "nothing": lambda: theirs.renew("theirs", **B),
        "renew": lambda: theirs.renew(task, owner="q", key="k"),
        "progress": lambda: theirs.report(id, **step, text="Half", final=False),
        "cancel": lambda: theirs.cancel(id, **step, reason="r"),
    }[meanwhile]()
    if meanwhile == "cancel":
        with refused("wrong_state"):
            ours.report(id, **step, text="Good")
        return
    reply = ours.report(id, **step, text="Good")
    assert reply.lease.version == 1 + (meanwhile == "renew")
    assert bool(reply.handoff.progress) == (meanwhile == "progress")
    assert theirs.handoff(id) == reply.handoff
