import json
import pickle
from datetime import UTC, datetime, timedelta
from enum import StrEnum

import pytest

import leasebook
from leasebook import Acquire, Release, Renew, Reopen, Revoke, Transfer, replay

from ..support import ROOT, START, A, B, eager, records_of, refused

SCENARIOS = json.loads((ROOT / "tests/cases/leases.json").read_text())
OPERATOR = {"by": "operator", "key": "op", "reason": "stuck"}
YEAR = 365 * 86_400
files_only = pytest.mark.parametrize("store", ["files"])


@pytest.mark.parametrize("name", SCENARIOS)
def test_recorded_scenario(book, clock, name):
    for step in SCENARIOS[name]:
        arguments = dict(step)
        op, expect = arguments.pop("op"), arguments.pop("expect", None)
        if op == "sleep":
            clock.step(arguments["seconds"])
        elif "refused" in expect:
            head = book.head
            with refused(expect["refused"]):
                getattr(book, op)(**arguments)
            assert book.head == head
        else:
            lease = reply = getattr(book, op)(**arguments)
            if op != "inspect":
                assert reply.outcome == expect["outcome"]
                lease = reply.lease if op == "acquire" else reply.receipt.lease
            assert (lease and {f: getattr(lease, f) for f in expect["lease"]}) == expect["lease"]
    assert replay.verify(book.location).ok


def test_a_reply_tells_the_lease_and_whether_it_is_held(book, clock):
    reply = book.acquire("t", **A, ttl=timedelta(minutes=1), scopes=["./README.md"])
    assert (reply.outcome, reply.held, reply.receipt.seq, book.head) == ("applied", True, 1, 1)
    assert reply.receipt.at == datetime.fromtimestamp(START, UTC)
    assert reply.lease.expires_at == reply.receipt.at + timedelta(minutes=1)
    assert reply.lease.scopes == ("README.md",)
    clock.step(59.999)
    assert book.check("t", generation=1) == reply.lease
    clock.step(0.001)
    with refused("stale_generation"):
        book.check("t", generation=1)


def test_a_stale_renew_replays_and_says_that_it_holds_nothing(book, clock):
    book.acquire("t", **A, ttl=5)
    first = book.renew("t", **A, expected_version=1)
    clock.step(6)
    book.acquire("t", **B)
    again = book.renew("t", **A, expected_version=1)
    assert (again.outcome, again.held, again.lease.owner) == ("replayed", False, "b")
    assert again.receipt == first.receipt
    with refused("version_mismatch") as caught:
        book.renew("t", **A, expected_version=2)
    assert "gone to 'b'" in caught.value.message


def test_no_duplicate_applies_again_however_old(location, clock):
    with eager(location, clock) as book:
        acquired = book.acquire("t", **A, scopes=["a"])
        renewed = book.renew("t", **A, expected_version=1)
        finished = book.release("t", **A, done=True)
        for number in range(80):
            book.acquire(f"other-{number}", **B)
        book.reopen("t", generation=1, **OPERATOR)
    clock.step(YEAR)
    with eager(location, clock) as book:
        with refused("idempotency_key_reuse") as caught:
            book.acquire("t", **A, scopes=["a"])
        assert caught.value.receipt == acquired.receipt
        assert book.renew("t", **A, expected_version=1).receipt == renewed.receipt
        assert book.release("t", **A, done=True).receipt == finished.receipt
        assert (book.head, book.inspect("t").status) == (84, "released")
        lease = book.acquire("t", **B).lease
        assert (lease.generation, lease.version, lease.fence) == (2, 3, 82)


def test_a_key_serves_one_generation_ever(book):
    book.acquire("t", **A)
    book.transfer("t", **A, new_owner="b", new_key=B["key"])
    with refused("idempotency_key_reuse"):
        book.transfer("t", **B, new_owner="c", new_key=A["key"])
    book.release("t", **B)
    for key in (A["key"], B["key"]):
        with refused("idempotency_key_reuse"):
            book.acquire("t", owner="c", key=key)


def test_the_same_owner_with_another_key_is_another_execution(book):
    book.acquire("t", **A)
    with refused("lease_held") as caught:
        book.acquire("t", owner="a", key="second process")
    assert (caught.value.owner, caught.value.expires_at) == ("a", book.inspect("t").expires_at)


@pytest.mark.parametrize(
    ("holder", "mismatch"),
    [(A | {"key": "fresh"}, ["key"]), (A | {"owner": "b"}, ["owner"]), (B, ["owner", "key"])],
)
@files_only
def test_a_cas_mismatch_names_what_differs(book, holder, mismatch):
    book.acquire("t", **A)
    with refused("lease_cas_mismatch") as caught:
        book.renew("t", **holder, expected_version=1)
    assert caught.value.mismatch == mismatch
    assert "version" not in caught.value.message
    assert pickle.loads(pickle.dumps(caught.value)).mismatch == mismatch


_SENT = {
    "acquire": (A, {"ttl": 7, "scopes": ["x"], "expected_version": 0}),
    "renew": (A | {"expected_version": 1}, {"ttl": 7, "scopes": []}),
    "transfer": (
        A | {"new_owner": "b", "new_key": "n"},
        {"ttl": 7, "new_owner": "c", "new_key": "m"},
    ),
    "release": (A, {"done": True}),
    "revoke": (OPERATOR | {"generation": 1}, {"generation": 2, "reason": "other", "force": True}),
    "reopen": (OPERATOR | {"generation": 1}, {"generation": 2, "reason": "other"}),
}


@pytest.mark.parametrize("op", _SENT)
@files_only
def test_a_retry_with_any_field_changed_is_a_mismatch(book, op):
    sent, changes = _SENT[op]
    book.acquire("t", **A)
    getattr(book, op)("t", **sent)
    for field, value in changes.items():
        with refused("intent_mismatch") as caught:
            getattr(book, op)("t", **sent | {field: value})
        assert caught.value.fields == [field]
    assert getattr(book, op)("t", **sent).outcome == "replayed"


@files_only
def test_notes_waits_and_spellings_are_no_part_of_the_content(book):
    book.acquire("cafe\u0301", **A, ttl=60, scopes=["Src/", "b"], note="one")
    again = book.acquire("caf\xe9", **A, ttl=timedelta(minutes=1), scopes=["b", "src/**"], wait=1)
    assert again.outcome == "replayed"
    assert book.inspect("CAF\xc9") is None


def test_a_revoked_lease_stays_taken_until_released_or_forced(book, clock):
    for task in "tuv":
        book.acquire(task, **A, ttl=10, scopes=[task])
        assert book.revoke(task, generation=1, **OPERATOR).lease.status == "revoked"
    with refused("lease_not_active"):
        book.renew("t", **A, expected_version=1)
    with refused("lease_not_active"):
        book.release("t", **A, done=True)
    with refused("lease_held"):
        book.acquire("t", **B)
    with refused("write_scope_conflict"):
        book.acquire("other", **B, scopes=["t"])
    with refused("stale_generation"):
        book.revoke("t", generation=2, **OPERATOR | {"key": "2"})
    assert book.revoke("t", generation=1, **OPERATOR | {"key": "2"}).outcome == "no_change"
    book.release("t", **A)
    book.revoke("u", generation=1, force=True, **OPERATOR | {"key": "3"})
    assert all(book.acquire(task, **B, scopes=[task]).held for task in "tu")
    clock.step(10)
    assert book.acquire("v", **B, scopes=["v"]).lease.generation == 2


def test_a_finished_task_is_granted_only_after_reopening(book):
    book.acquire("t", **A)
    assert book.reopen("t", generation=1, **OPERATOR | {"key": "early"}).outcome == "no_change"
    book.release("t", **A, done=True)
    with refused("task_done"):
        book.acquire("t", **B)
    book.reopen("t", generation=1, **OPERATOR)
    assert book.acquire("t", **B).lease.generation == 2


def test_renew_keeps_or_replaces_ttl_and_scopes(book, clock):
    book.acquire("t", **A, ttl=10, scopes=["a"])
    book.acquire("u", **B, scopes=["b"])
    clock.step(5)
    kept = book.renew("t", **A, expected_version=1).lease
    assert (kept.expires_at.timestamp(), kept.scopes) == (START + 15, ("a",))
    with refused("write_scope_conflict") as caught:
        book.renew("t", **A, expected_version=2, scopes=["*"])
    assert (caught.value.path, caught.value.owner, caught.value.held_task) == ("b", "b", "u")
    assert book.renew("t", **A, expected_version=2, scopes=["c"]).lease.scopes == ("c",)
    assert book.acquire("v", **B, scopes=["a"]).held


def test_a_batch_is_decided_in_order_and_committed_once(book):
    replies = book.submit(
        [
            Acquire("t", **A),
            Acquire("t", **B),
            Renew("t", **A, expected_version=True),
            "not an intent",
            Renew("t", **A, expected_version=1),
            Renew("t", **A, expected_version=1),
            Transfer("t", **A, new_owner="b", new_key=B["key"]),
            Release("t", **B, done=True),
            Reopen("t", generation=2, **OPERATOR),
            Revoke("t", generation=2, **OPERATOR),
        ]
    )
    assert [getattr(reply, "code", None) or reply.outcome for reply in replies] == [
        *("applied", "lease_held", "invalid_argument", "invalid_argument", "applied", "replayed"),
        *("applied", "applied", "applied", "no_change"),
    ]
    assert not replies[0].held
    assert (book.stats()["commits"], book.head, book.submit([])) == (1, 6, [])


def test_claim_takes_the_first_free_unfinished_task(book, clock):
    tasks = ["done", "held", "free", "later"]
    book.acquire("done", **B)
    book.release("done", **B, done=True)
    book.acquire("held", **B, ttl=5)
    first = book.claim(tasks, **A)
    assert first.lease.task == "free"
    assert book.claim(tasks, **A).receipt == first.receipt
    with refused("intent_mismatch"):
        book.claim(tasks[1:], **A)
    with refused("none_free"):
        book.claim(tasks[:3], owner="c", key="c")
    with refused("all_done"):
        book.claim(["done"], owner="c", key="c")
    clock.step(5)
    assert book.claim(tasks, owner="c", key="c").lease.task == "held"
    book.release("free", **A)
    with refused("idempotency_key_reuse") as caught:
        book.claim(tasks, **A)
    assert caught.value.receipt == first.receipt


def test_leases_are_filtered_and_paged(location, clock):
    with eager(location, clock) as book:
        for number in range(30):
            book.acquire(f"t{number:02}", **(B if number % 2 else A), ttl=number + 1)
        book.release("t29", **B, done=True)
        clock.step(10)

        def names(**filters):
            return [int(lease.task[1:]) for lease in book.leases(**filters)]

        assert names() == list(range(30))
        assert names(status="expired", owner="a") == [0, 2, 4, 6, 8]
        assert names(status=["active", "done"], prefix="t2", after="t26") == [27, 28, 29]
        assert names(status="active", limit=2) == [10, 11]


@pytest.mark.parametrize("size", [3600, YEAR])
def test_a_clock_put_right_does_not_freeze_expiry(book, clock, size):
    clock.step(size)
    first = book.acquire("t", **A, ttl=10)
    clock.step(-size)
    assert book.inspect("t").expires_at.timestamp() == START + 10
    assert book.head == 1
    with refused("lease_held"):
        book.acquire("t", **B)
    clock.step(9)
    assert book.acquire("t", **A, ttl=10).receipt == first.receipt
    clock.step(1)
    assert book.acquire("t", **B, ttl=10).lease.expires_at.timestamp() == START + 20
    assert replay.verify(book.location).ok


@pytest.mark.parametrize("size", [3600, YEAR])
def test_a_clock_stepped_back_revives_no_lease(book, clock, size):
    book.acquire("t", **A, ttl=10, scopes=["src/"])
    clock.step(size)
    book.acquire("u", **B, ttl=10, scopes=["src/a.py"])
    clock.step(-size)
    assert (book.inspect("t").status, book.inspect("u").status) == ("expired", "active")
    with refused("lease_not_active"):
        book.renew("t", **A, expected_version=1)


_BAD_NAMES = ["", " a", "a ", "a\u00a0", "a\nb", "a\0", "\x1b[0m", "a\u2028b", "\ud800", "\ufeffa"]
_BAD = [
    *(
        (field, bad)
        for field in ("task", "owner", "key")
        for bad in (*_BAD_NAMES, "x" * 513, 1, None)
    ),
    *(
        ("ttl", bad)
        for bad in (0, -1, 86_401, True, "9", None, float("nan"), float("inf"), 10**400)
    ),
    *(("expected_version", bad) for bad in (True, -1, 1.0, "1", 2**63)),
    *(("scopes", bad) for bad in ("src", None, [1], {"a": 1}, [f"f{n}" for n in range(1001)])),
    *(("note", bad) for bad in (1, "\udc80", "n" * 4097)),
    *(("wait", bad) for bad in (-1, "1", float("nan"))),
]


@files_only
def test_bad_input_names_its_field_and_changes_nothing(book):
    for field, value in _BAD:
        with refused("invalid_argument") as caught:
            book.acquire(**{"task": "t", **A, field: value})
        assert caught.value.field == field
    with refused("invalid_argument"):
        book.submit(Acquire(str(n), **A) for n in range(10**9))
    assert book.head == 0


@files_only
def test_a_batch_past_the_size_limit_leaves_no_trace_even_in_the_index(
    location, clock, monkeypatch
):
    book = eager(location, clock, flush_events=1)
    monkeypatch.setattr("leasebook.lifecycle.limits.BATCH_BYTES", 10_000)
    with refused("invalid_argument"):
        book.submit([Acquire(str(n), **A, note="n" * 4000) for n in range(3)])
    assert (book.head, book.inspect("0")) == (0, None)


def test_names_of_any_script_and_subclass_come_back(book):
    for task in ("語" * 512, "👩‍💻 می‌خواهم", "a' OR 1=1; --", StrEnum("Task", ["deploy"]).deploy):
        assert book.acquire(task, owner=task, key=task).lease.task == task


def test_no_view_or_record_holds_a_key(book):
    shown = [book.acquire("t", **A), book.transfer("t", **A, new_owner="b", new_key=B["key"])]
    shown += [
        book.leases(),
        list(replay.log(book.location)),
        records_of(book.location),
        Acquire("t", **A),
    ]
    assert "key-of" not in repr(shown)


def test_a_clock_that_is_not_epoch_seconds_is_refused(directory):
    for value in (float("nan"), -1, 1.8e15):
        with refused("invalid_argument"):
            leasebook.open(directory, clock=lambda value=value: value)


def test_each_renew_without_a_version_is_a_new_intent(book, clock):
    book.acquire("t", **A, ttl=10)
    for version in (2, 3):
        clock.step(9)
        reply = book.renew("t", **A)
        assert (reply.outcome, reply.lease.version, reply.held) == ("applied", version, True)
    assert book.renew("t", **A, expected_version=2).receipt == reply.receipt
    assert [r.lease.version for r in book.submit([leasebook.Renew("t", **A)] * 2)] == [5, 5]
    with refused("lease_cas_mismatch"):
        book.renew("t", **B)
    with refused("lease_not_active"):
        book.renew("never", **A)


def test_a_release_says_whether_the_lease_had_lapsed(book, clock):
    for task, ttl in (("in time", 11), ("late", 10)):
        book.acquire(task, **A, ttl=ttl)
    clock.step(10)
    for version in (None, None, 1):  # applied, replayed, and no change
        replies = [book.release(t, **A, expected_version=version) for t in ("in time", "late")]
        assert [reply.lapsed for reply in replies] == [False, True]
        clock.step(100)
