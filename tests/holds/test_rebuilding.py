"""Holds go on renewing while the index of their book is rebuilt."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

import leasebook
from bench.servers import until
from leasebook import Acquire, LeaseLost, replay
from leasebook.calls.plans import commit, drive
from leasebook.commit import engine
from leasebook.journal import locate
from leasebook.lifecycle.operations.custody import Seal
from leasebook.replay.fold import Fold

from ..support import B, eager, refused, trouble

TTL, FLUSH_EVENTS, OLD = 600, 200, 1800


@pytest.fixture
def book(location, clock, monkeypatch):
    """It has an index, and takes several steps to read without one."""
    monkeypatch.setattr(engine, "_FAR_EVENTS", 50)
    with eager(location, clock) as writer:
        for start in range(0, OLD, 300):
            writer.submit(Acquire(f"old {start + n}", **B, note="n" * 900) for n in range(300))
    with eager(location, clock, FLUSH_EVENTS) as opened:
        yield opened


@pytest.fixture
def holds(book):
    with suppress(LeaseLost, leasebook.StoreError), ExitStack() as stack:
        yield [
            stack.enter_context(book.hold(task, owner="a", ttl=TTL, scopes=[f"{task}/"]))
            for task in "tu"
        ]


@pytest.fixture
def other(location, clock, book):
    """A second handle. It leaves no checkpoint, which would cut the rebuild short."""
    with eager(location, clock, 10**9) as opened:
        yield opened


class Rebuild:
    """One that stays at its first step for as long as `meanwhile` takes."""

    def __init__(self, book, monkeypatch):
        self._book, self._stalled, self._over = book, False, False
        begin = Fold.begin

        def slow_begin(fold, task=None):
            if self._over or fold is not book._session.engine._fold:
                return begin(fold, task)
            if self._stalled:
                time.sleep(0.005)
                return False
            self._stalled = not begin(fold)
            return not self._stalled

        monkeypatch.setattr(Fold, "begin", slow_begin)

    def _spoil_the_index(self, how):
        with closing(locate(self._book.location).open()) as journal:
            blobs = journal.blobs
            with blobs.writing() as ours:
                assert ours
                parts = [name for name in blobs.names() if "checkpoint" not in name]
                blobs.remove(blobs.names() if how == "deleted" else parts)
                for name in parts if how == "damaged" else ():
                    blobs.put(name, bytes(1000))

    def run(self, meanwhile, how="deleted", by="another thread"):
        def rebuild():
            self._book.submit(Acquire(f"new {n}", **B) for n in range(FLUSH_EVENTS))
            assert self._book.inspect("old 1000").fence == 1001

        def beside_it():
            try:
                until(lambda: self._stalled, "the rebuild to begin")
                meanwhile()
            finally:
                self._over = True

        self._spoil_the_index(how)
        here, there = (beside_it, rebuild) if by == "another thread" else (rebuild, beside_it)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(there)
            here()
            running.result()


@pytest.fixture
def rebuild(book, holds, monkeypatch):
    return Rebuild(book, monkeypatch)


def renew(holds, clock):
    """Let more than a third of the ttl pass, and wait for each hold's renewal."""
    versions = {held: held.lease.version for held in holds}
    clock.step(TTL * 0.4)
    until(lambda: all(h.lease.version > v for h, v in versions.items()), "the renewals")
    assert all(held.lease.scopes == (f"{held.task}/",) for held in holds)


@pytest.mark.parametrize(
    ("how", "by"),
    [
        ("deleted", "another thread"),
        ("deleted", "the holder's thread"),
        ("damaged", "another thread"),
        ("damaged", "the holder's thread"),
    ],
)
def test_holds_outlast_a_rebuild_that_is_longer_than_their_ttl(
    book, holds, rebuild, clock, how, by
):
    rebuild.run(lambda: [renew(holds, clock) for _ in range(3)], how, by)
    renew(holds, clock)
    for fence, held in enumerate(holds, OLD + 1):
        held.check()
        for lease in (held.lease, book.inspect(held.task)):
            assert (lease.fence, lease.scopes, lease.version) == (fence, (f"{held.task}/",), 5)
        with refused("write_scope_conflict"):
            book.acquire("rival", **B, scopes=[f"{held.task}/x"])
    assert book.acquire("next", **B).lease.fence == OLD + FLUSH_EVENTS + 3
    assert book.stats()["holds_lost"] == 0
    verdict = replay.verify(book.location)
    assert (verdict.ok, verdict.derived) == (True, "agrees")


def test_a_revocation_during_a_rebuild_is_noticed(book, holds, other, rebuild, clock):
    revoked, kept = holds

    def meanwhile():
        renew(holds, clock)
        other.revoke(revoked.task, by="op", key="k", generation=1, reason="r")
        renew([kept], clock)
        assert revoked.lost.wait(30)

    rebuild.run(meanwhile)
    with pytest.raises(LeaseLost, match="revoked"):
        revoked.check()
    kept.check()
    assert replay.verify(book.location).ok


def test_a_seal_during_a_rebuild_stops_the_renewals(book, holds, other, rebuild, clock, caplog):
    def meanwhile():
        renew(holds, clock)
        drive(other._session, commit(Seal("backup", "here")))
        clock.step(TTL * 0.4)
        until(lambda: "book_sealed" in caplog.text, "a renewal to be turned down")
        clock.step(TTL * 0.55)
        assert all(held.lost.wait(30) for held in holds)

    with trouble("book_sealed"):  # for the call that began the rebuild, or else for the next
        rebuild.run(meanwhile)
        book.acquire("next", **B)
    assert list(replay.log(book.location))[-1].kind == "seal"
    assert replay.verify(book.location).ok
