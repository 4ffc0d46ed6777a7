import tempfile

from attrs import astuple
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import leasebook
from leasebook import replay
from leasebook.lifecycle.state.handoffs import OPEN, STATES

from ..conftest import Clock
from ..support import eager
from .model import Model, No

pick = st.sampled_from
TASKS, AGENTS = ("t", "u"), ("a", "b")
keys, ttls = st.integers(0, 40).map(str), pick([10, 100])
scopes = pick([[], [], ["x"], ["x", "y"]])
rarely = pick([False] * 5 + [True])
_CHANGES = {
    "ttl": 33,
    "done": True,
    "force": True,
    "reason": "?",
    "text": "?",
    "brief": "?",
    "new_key": "?",
}


REACHED = set()
moves = st.lists(
    pick(["wait", "adopt", "report", "consume", "defer", "decline", "cancel"]), max_size=3
)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.location = self.directory.name
        self.clock, self.model = Clock(), Model()
        leasebook.open(self.location, create=True).close()
        self.books = [eager(self.location, self.clock, flush) for flush in (3, 7)]
        self.sent, self.receipts, self.stood = [], {}, {}
        for agent in AGENTS:
            self.books[0].register(agent)

    def send(self, op, **arguments):
        self.sent.append((op, arguments))
        modelled = dict(arguments)
        if op == "request":
            modelled["id"] = leasebook.handoff_id(arguments["sender"], arguments["key"])
        try:
            expected = self.model.send(op, modelled)
        except No as no:
            expected = str(no)
        book = self.books[len(self.sent) % 3 % 2]
        before = book.head
        try:
            reply = getattr(book, op)(**arguments)
        except leasebook.Refused as refusal:
            assert refusal.code == expected
            REACHED.add(expected)
            assert book.head == before
            return
        assert reply.outcome == expected
        REACHED.add((op, expected))
        assert book.head == before + (expected != "replayed")
        assert self.receipts.setdefault((op, repr(arguments)), reply.receipt) == reply.receipt
        if expected != "replayed":
            self.note(book)

    def note(self, book):
        handoffs = [book.handoff(id) for id in self.model.handoffs]
        self.stood[book.head] = book.leases(), handoffs

    @initialize(ttl=ttls)
    def start_with_leases(self, ttl):
        for task, owner in zip(TASKS, AGENTS, strict=True):
            self.acquire(
                task=task, owner=owner, key="first", ttl=ttl, scopes=[], expected_version=None
            )

    def holder(self, data):
        """Mostly the true holder, since random ones would hardly ever get past the checks."""
        task = data.draw(pick(TASKS))
        lease = self.model.leases.get(task)
        true = (lease.owner, lease.key, lease.version) if lease else ("a", "0", 0)
        others = (pick(AGENTS), keys, st.integers(0, 4))
        owner, key, version = (
            data.draw(o) if data.draw(rarely) else t for t, o in zip(true, others, strict=True)
        )
        return {"task": task, "owner": owner, "key": key, "expected_version": version}

    @rule(
        task=pick(TASKS),
        owner=pick(AGENTS),
        key=keys,
        ttl=ttls,
        scopes=scopes,
        expected_version=pick([None] * 4 + [0, 1]),
    )
    def acquire(self, **arguments):
        self.send("acquire", **arguments)

    @rule(data=st.data(), ttl=st.none() | ttls, scopes=st.none() | scopes)
    def renew(self, data, **arguments):
        self.send("renew", **self.holder(data), **arguments)

    @rule(data=st.data(), new_owner=pick(AGENTS), new_key=keys, ttl=st.none() | ttls)
    def transfer(self, data, **arguments):
        self.send("transfer", **self.holder(data), **arguments)

    @rule(data=st.data(), done=st.booleans(), versioned=st.booleans())
    def release(self, data, done, versioned):
        holder = self.holder(data) | ({} if versioned else {"expected_version": None})
        self.send("release", **holder, done=done)

    @rule(task=pick(TASKS), key=keys, stale=rarely, force=pick([None, False, True]))
    def override(self, task, key, stale, force):
        lease = self.model.leases.get(task)
        common = {"task": task, "by": "op", "key": key, "reason": "r"}
        common["generation"] = (lease.generation if lease else 0) + stale
        if force is None:
            self.send("reopen", **common)
        else:
            self.send("revoke", **common, force=force)

    @rule(
        data=st.data(),
        key=keys,
        plain=rarely,
        deadline=pick([None, 5, 50]),
        adopt=st.booleans(),
        then=moves,
    )
    def request(self, data, key, plain, deadline, adopt, then):
        holder = self.holder(data)
        receiver = "b" if holder["owner"] == "a" else "a"
        self.send(
            "request", sender=holder["owner"], receiver=receiver, key=key,
            brief="do", lease=None if plain else (holder["task"], holder["key"]), deadline=deadline,
        )  # fmt: skip
        if self.model.handoffs:
            self.move(data=data, moves=["adopt"] * adopt + then)

    @rule(task=pick(TASKS), key=keys, then=pick(["lapse", "report", "cancel"]))
    def hand_over(self, task, key, then):
        """The long ways through a handoff, which the other rules seldom find."""
        lease = self.model.leases[task]
        receiver = "b" if lease.owner == "a" else "a"
        self.send(
            "request", sender=lease.owner, receiver=receiver, key=key,
            brief="do", lease=(task, lease.key), deadline=None,
        )  # fmt: skip
        if (id := leasebook.handoff_id(lease.owner, key)) not in self.model.handoffs:
            return
        self.send("adopt", id=id, agent=receiver, key=key, ttl=10)
        if then == "lapse":
            self.step_clock(seconds=10)
        elif then == "report":
            self.send("report", id=id, agent=receiver, key=key, text="done", final=True)
        else:
            self.send("cancel", id=id, agent=lease.owner, key=key, reason="r")

    @precondition(lambda self: self.model.handoffs)
    @rule(data=st.data(), moves=moves)
    def move(self, data, moves):
        id, handoff = data.draw(pick(list(self.model.handoffs.items())[::-1][:3]))
        for op in moves:
            if op == "wait":
                self.step_clock(seconds=data.draw(pick([6, 10])))
                continue
            by_sender = (op in ("consume", "cancel")) != data.draw(rarely)
            more = {
                "adopt": {"ttl": data.draw(ttls)},
                "report": {"text": "done", "final": not data.draw(rarely)},
                "consume": {},
            }.get(op, {"reason": "r"})
            agent = handoff.sender if by_sender else handoff.receiver
            adopted = op == "report" and hasattr(handoff, "key") and not data.draw(rarely)
            key = handoff.key if adopted else data.draw(keys)
            self.send(op, id=id, agent=agent, key=key, **more)

    @precondition(lambda self: self.sent)
    @rule(data=st.data(), changed=st.booleans())
    def send_again(self, data, changed):
        op, arguments = data.draw(pick(self.sent))
        if changed and (fields := sorted(_CHANGES.keys() & arguments)):
            field = data.draw(pick(fields))
            arguments = arguments | {field: _CHANGES[field]}
        self.send(op, **arguments)

    @rule(seconds=pick([1, 9, 10, 45, 100, -5, -3600]))
    def step_clock(self, seconds):
        self.clock.step(seconds)
        self.model.step_clock(seconds)
        if seconds < 0:  # the step takes hold at the next attempt to write, even a duplicate
            self.books[0].register("a")

    @rule(which=pick([0, 1]), flush=pick([2, 5, 4096]))
    def open_again(self, which, flush):
        self.books[which].close()
        self.books[which] = eager(self.location, self.clock, flush)

    @invariant()
    def both_handles_agree_with_the_model(self):
        model = self.model
        REACHED.update(map(model.state, model.handoffs.values()))
        for book in self.books:
            assert [astuple(lease)[:6] for lease in book.leases()] == [
                (task, m.owner, m.generation, m.fence, m.version, model.status(m))
                for task, m in sorted(model.leases.items())
            ]
            for agent in AGENTS:
                for box, role in ((book.inbox, "receiver"), (book.outbox, "sender")):
                    expected = [
                        (id, model.state(h))
                        for id, h in model.handoffs.items()
                        if getattr(h, role) == agent
                    ]
                    assert [(h.id, h.state) for h in box(agent, state=STATES)] == expected
                    # These come from the indexes of what is live.
                    assert [(h.id, h.state) for h in box(agent, state=OPEN)] == [
                        found for found in expected if found[1] in OPEN
                    ]

    def teardown(self):
        for book in self.books:
            book.close()
        verdict = replay.verify(self.location)
        assert verdict.ok, verdict
        for seq, stood in self.stood.items():
            snapshot = replay.state(self.location, seq)
            assert (snapshot.leases, snapshot.handoffs) == stood
        self.directory.cleanup()


def test_the_book_agrees_with_the_model():
    run_state_machine_as_test(Machine, settings=settings(max_examples=100, stateful_step_count=40))
    assert {"adopted", "reported", "cancelled", "expired", "abandoned"} <= REACHED
    assert {"lease_cas_mismatch", "intent_mismatch", ("renew", "replayed")} <= REACHED
