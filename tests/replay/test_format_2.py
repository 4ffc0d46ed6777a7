"""The golden book of format 2: one history on each store, of which the start is in an archive."""

import shutil

import pytest

import leasebook
from bench.crash import reader
from leasebook import replay
from leasebook.json_output import plain
from leasebook.lifecycle.operations import OPERATIONS

from ..golden.books import Golden
from ..recovery.recovering import delete_index
from ..support import A, B, as_far_as, refused

GOLDEN = Golden("format-2")
EXPECTED, ARCHIVE = GOLDEN.expected, GOLDEN.path / "archive"
_LAST_TAG = 34
_GONE = ("receipt_archived", "version_mismatch")


@pytest.fixture(params=["as it was left", "without its index"])
def location(request, store, place, tmp_path):
    location = GOLDEN.copied(store, place, tmp_path)
    if request.param == "without its index":
        delete_index(location)
    return location


@pytest.fixture
def clock(clock):
    return GOLDEN.set(clock)


def has(found, expected):
    return as_far_as(plain(found), expected) == expected


def test_it_opens_whole(book, location):
    alone, whole = replay.verify(location), replay.verify(location, archive=ARCHIVE)
    assert (alone.ok, alone.start, whole.ok, whole.start) == (True, EXPECTED["cut"], True, 0)
    assert alone.head == whole.head == EXPECTED["head"]
    assert reader.read(location, ARCHIVE)[1].hex() == whole.hash
    assert has(replay.state(location), EXPECTED["state"])
    assert has(list(replay.log(location, archive=ARCHIVE)), EXPECTED["log"])
    assert has(book.leases(), EXPECTED["state"]["leases"])
    for handoff in EXPECTED["state"]["handoffs"]:
        assert has(book.handoff(handoff["id"]), handoff)
    for call in EXPECTED["calls"]:
        try:
            answer = getattr(book, call["op"])(*call["words"], **call["named"]).receipt
        except leasebook.Refused as refusal:
            answer = refusal.code
        # An old renew is refused in either way, by what the index still has.
        was_gone = call["answer"] in _GONE
        assert answer in _GONE if was_gone else has(answer, call["answer"]), call
    assert book.head == whole.seq


def test_what_was_open_goes_on_and_can_be_archived_again(book, location, clock, tmp_path):
    def id_of(key):
        return leasebook.handoff_id("a", key)

    assert [waiter.owner for waiter in replay.state(location).waiting] == ["c"]
    with refused("write_scope_conflict"):
        book.acquire("other", **B, scopes=["golden/lib/x"])
    with refused("task_done"):
        book.acquire("nightly", **A)
    assert book.consume(id_of("reported"), agent="a", key="1").handoff.result.text == "Unread"
    assert book.report(id_of("running"), agent="jobs", key="4", text="Good").handoff.attempts[1]
    assert [book.receive("jobs", key=key).handoff.id for key in "56"] == [
        id_of("follows"),
        id_of("after the cut"),
    ]
    assert all(reply.held for reply in book.submit([leasebook.Renew("tâche", **A)] * 1000))
    later = tmp_path / "later"
    assert leasebook.archive(location, later, clock=clock).events
    verdict = replay.verify(location, archive=[ARCHIVE, later], head=EXPECTED["head"])
    assert verdict.ok, verdict


def test_a_book_that_it_upgraded_opens_whole(tmp_path):
    location = tmp_path / "book"
    shutil.copytree(GOLDEN.path / "upgraded", location, copy_function=shutil.copyfile)
    assert replay.verify(location).head == EXPECTED["upgraded"]
    with leasebook.open(location) as book:
        assert book.renew("tâche", owner="a", key="ka", expected_version=1).receipt.seq == 2
        assert book.inspect("new").reads == ("golden/",)
    kinds = {entry["kind"] for entry in EXPECTED["log"]} | {e.kind for e in replay.log(location)}
    assert kinds == {kind.kind for tag, kind in OPERATIONS.items() if tag <= _LAST_TAG}
