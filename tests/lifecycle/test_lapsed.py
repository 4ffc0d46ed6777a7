"""What has lapsed costs nothing, and what is live is never missed."""

from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import leasebook
from leasebook import Acquire, Adopt, Request, handoff_id
from leasebook.lifecycle import limits
from leasebook.replay.index.parts import Reader

from ..conftest import Clock
from ..support import A, B, eager, refused

LAPSED = 1500


@pytest.fixture(scope="module")
def littered(tmp_path_factory):
    """A book in which nearly all has run out, with something live before and after that."""
    location, clock = tmp_path_factory.mktemp("lapsed"), Clock()
    leasebook.open(location, create=True).close()
    with eager(location, clock) as book:

        def adoptions(names, ttl):
            for intent in (
                lambda n: Acquire(n, **A, scopes=[f"src/{n}/"]),
                lambda n: Request(sender="a", receiver="b", key=n, brief=n, lease=(n, A["key"])),
                lambda n: Adopt(handoff_id("a", n), agent="b", key=B["key"], ttl=ttl),
            ):
                assert all(reply.held for reply in book.submit(map(intent, names)))

        for agent in "ab":
            book.register(agent)
        adoptions(["first"], 600)
        names = list(map(str, range(LAPSED)))
        adoptions(names, 10)
        book.submit(
            Request(sender="a", receiver="b", key=f"late {n}", brief=n, deadline=10) for n in names
        )
        book.request(sender="a", receiver="b", key="last", brief="last")
    clock.step(10)
    return location, clock


@pytest.fixture
def cold(littered):
    with leasebook.open(littered[0], clock=littered[1]) as book:
        yield book


@pytest.fixture
def reads(monkeypatch):
    """Counts the rows that are read from the index, one by one or in blocks."""
    counts, get, blocks = Counter(), Reader.get, Reader.blocks

    def counted_get(*arguments):
        counts["rows"] += 1
        return get(*arguments)

    def counted_blocks(*arguments):
        for block in blocks(*arguments):
            counts["rows"] += len(block[0])
            yield block

    monkeypatch.setattr(Reader, "get", counted_get)
    monkeypatch.setattr(Reader, "blocks", counted_blocks)
    return counts


def test_an_inbox_reads_few_rows(cold, reads):
    assert [handoff.brief for handoff in cold.inbox("b")] == ["first", "last"]
    assert 0 < reads["rows"] < 40


def test_a_list_of_active_leases_reads_few_rows(cold, reads):
    assert [lease.task for lease in cold.leases(status="active", owner="b")] == ["first"]
    assert 0 < reads["rows"] < 40


def test_an_acquire_reads_few_rows_and_compares_only_with_live_scopes(cold, reads, monkeypatch):
    monkeypatch.setattr(limits, "SCOPE_COMPARISONS", 5)
    with refused("write_scope_conflict") as caught:
        cold.acquire("wide", **A, scopes=["*/7/x", "src/*/y"])
    assert caught.value.held_task == "first"
    assert cold.acquire("wide", **A, scopes=["*/7/x", "src/[0-9]*/y", "*/8/z"]).held
    assert 0 < reads["rows"] < 60


@pytest.mark.parametrize("state", ["expired", "abandoned"])
def test_what_has_run_out_can_still_be_asked_for(cold, state):
    for found in (cold.inbox("b", state=state, limit=3), cold.outbox("a", state=state, limit=3)):
        assert [handoff.brief for handoff in found] == ["0", "1", "2"]


renewals = st.tuples(st.sampled_from([None, 2, 10, 100]), st.sampled_from([None, "x", "y"]))
clock_steps = st.sampled_from([1, 1, 9, 9, 99, -3600])


@given(st.lists(renewals | clock_steps, max_size=25))
@example([9, (None, None)] * 12)
@example([(100, None), (2, None), 1, (100, "y"), -3600, 99, (None, None), 99, (2, "x"), 1, 1])
@settings(max_examples=100)
def test_a_renewed_lease_is_found_for_exactly_as_long_as_it_is_live(steps):
    with leasebook.open(":memory:", clock=(clock := Clock())) as book:
        for agent in "ab":
            book.register(agent)
        book.acquire("t", **A, scopes=["src/x"])
        id = book.request(sender="a", receiver="b", key="k", brief="?", lease=("t", A["key"]))
        book.adopt(id.handoff.id, agent="b", key=B["key"], ttl=10)
        left, ttl, scope = 10, 10, "x"
        for number, step in enumerate(steps):
            if isinstance(step, int):
                clock.step(step)
                left -= max(step, 0)
            elif left > 0:
                book.renew("t", **B, ttl=step[0], scopes=step[1] and [f"src/{step[1]}"])
                left = ttl = step[0] or ttl
                scope = step[1] or scope
            book.register(f"witness {number}")  # time that no event has seen can be taken back
            assert len(book.leases(status="active")) == len(book.inbox("b")) == (left > 0)
            for name in "xy":
                for probe in (f"src/{name}", f"*/{name}"):
                    rival = {"task": "rival", "owner": "c", "key": f"{number} {probe}"}
                    reply, _ = book.submit(
                        [Acquire(**rival, scopes=[probe]), leasebook.Release(**rival)]
                    )
                    taken = left > 0 and name == scope
                    code = getattr(reply, "code", None)
                    assert code == ("write_scope_conflict" if taken else None)
