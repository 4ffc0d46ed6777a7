"""A queue against a model that has no indexes and lets time pass second by second."""

import random
from types import SimpleNamespace

import pytest

import leasebook
from leasebook import replay
from leasebook.lifecycle.state.handoffs import STATES

from ..conftest import Clock
from ..support import eager

TTL = 4


class Model:
    def __init__(self):
        self.now, self.jobs = 0, {}

    def add(self, id, attempts, backoff, priority, delay, after, deadline):
        self.jobs[id] = SimpleNamespace(
            id=id, state="requested", left=attempts, backoff=backoff, first_backoff=backoff,
            priority=priority, ready=self.now + delay, after=after, endings=[], good=False,
            deadline=deadline and self.now + deadline, free_at=0,
        )  # fmt: skip

    def tick(self):
        self.now += 1
        for job in self.jobs.values():
            if job.deadline == self.now and job.state in ("requested", "adopted"):
                self.end(job, "expired", "expired")
            elif job.state == "adopted" and job.expires == self.now:
                self.interrupt(job, "lapsed", self.now, "abandoned")

    def end(self, job, state, ending):
        job.endings += [ending] * (job.state == "adopted")
        job.state = state

    def interrupt(self, job, ending, since, otherwise):
        self.end(job, "requested" if job.left else otherwise, ending)
        job.ready, job.backoff = since + job.backoff, job.backoff * 2

    def shown(self, job):
        causes = [self.jobs[id] for id in job.after if not self.jobs[id].good]
        ended = any(self.shown(cause) not in ("requested", "adopted") for cause in causes)
        return "blocked" if job.state == "requested" and ended else job.state

    def receive(self, key):
        ready = [
            job
            for job in self.jobs.values()
            if job.state == "requested" and job.ready <= self.now
            if all(self.jobs[id].good for id in job.after)
        ]
        if job := max(ready, key=lambda job: job.priority, default=None):
            job.state, job.left, job.key, job.expires = "adopted", job.left - 1, key, self.now + TTL
        return job


def step_of_an_attempt(rng, book, model, job, key):
    ours = {"agent": "q", "key": job.key}
    match rng.choice(["renew", "good", "good", "bad", "abort", "return", "release", "revoke"]):
        case "renew":
            book.renew(job.task, owner="q", key=job.key)
            job.expires = model.now + TTL
        case "good" | "bad" as verdict:
            book.report(job.id, **ours, text="", failed=verdict == "bad")
            job.good = verdict == "good"
            model.end(job, "reported", "succeeded" if job.good else "failed")
        case "abort":
            book.abort(job.id, **ours, reason="r")
            model.interrupt(job, "aborted", model.now, "reported")
        case "release":
            book.release(job.task, owner="q", key=job.key)
            model.interrupt(job, "aborted", model.now, "reported")
        case "return":
            book.abort(job.id, **ours, reason="r", counted=False)
            model.end(job, "requested", "returned")
            job.left += 1
        case "revoke":
            generation = book.inspect(job.task).generation
            book.revoke(job.task, by="op", key=key, generation=generation, reason="r")
            model.interrupt(job, "revoked", job.expires, "abandoned")
            job.free_at = job.expires


def step_of_the_sender(rng, book, model, job, key):
    state, op = model.shown(job), rng.choice(["retry", "retry", "retry", "consume", "cancel"])
    in_time = not job.deadline or model.now < job.deadline
    allowed = {
        "retry": state in ("reported", "abandoned") and not job.good and in_time,
        "consume": state == "reported",
        "cancel": state not in ("reported", "consumed", "cancelled"),
    }[op]
    more = {"retry": {"attempts": 2}, "consume": {}, "cancel": {"reason": "r"}}[op]
    (reply,) = book.submit([getattr(leasebook, op.title())(job.id, agent="s", key=key, **more)])
    assert isinstance(reply, leasebook.Refused) != allowed, (op, state, reply)
    if allowed and op == "retry":
        job.state, job.left, job.backoff, job.ready = "requested", 2, job.first_backoff, job.free_at
    elif allowed:
        model.end(job, "consumed" if op == "consume" else "cancelled", "cancelled")


@pytest.mark.parametrize("first_seed", [0, 100])
def test_a_queue_agrees_with_the_model(place, first_seed):
    reached = set()
    for rng in map(random.Random, range(first_seed, first_seed + 6)):
        leasebook.open(location := place("files"), create=True).close()
        clock, model = Clock(), Model()
        with eager(location, clock, 16) as one, eager(location, clock, 4096) as other:
            one.submit([leasebook.Register("s"), leasebook.Register("q")])
            for key in map(str, range(220)):
                book, roll, jobs = rng.choice((one, other)), rng.random(), [*model.jobs.values()]
                running = [job for job in jobs if job.state == "adopted"]
                if roll < 0.17 or not jobs:
                    terms = {
                        "attempts": rng.choice((1, 1, 3)),
                        "backoff": rng.choice((0, 2)),
                        "priority": rng.randrange(-1, 2),
                        "delay": rng.choice((0, 0, 3)),
                        "after": [job.id for job in jobs[-4:] if rng.random() < 0.2],
                        "deadline": rng.choice((None, None, 9)),
                    }
                    sent = book.request(sender="s", receiver="q", key=key, brief="Do", **terms)
                    model.add(sent.handoff.id, **terms)
                elif roll < 0.42:
                    (reply,) = book.submit([leasebook.Receive("q", key=key, ttl=TTL)])
                    if job := model.receive(key):
                        assert reply.handoff.id == job.id
                        job.task = reply.lease.task
                    else:
                        assert reply.code == "none_ready"
                elif roll < 0.62 and running:
                    step_of_an_attempt(rng, book, model, rng.choice(running), key)
                elif roll < 0.75:
                    step_of_the_sender(rng, book, model, rng.choice(jobs[-6:]), key)
                else:
                    clock.step(1)
                    model.tick()
                expected = [(job.id, model.shown(job), job.endings) for job in model.jobs.values()]
                listed = book.outbox("s", state=STATES)
                assert [
                    (h.id, h.state, [a.ending for a in h.attempts if a.ending]) for h in listed
                ] == expected
                wanted = rng.choice(STATES)
                assert [h.id for h in book.inbox("q", state=wanted)] == [
                    id for id, state, _ in expected if state == wanted
                ]
                reached.update(*([state, *endings] for _, state, endings in expected))
            assert one.leases() == []
        assert (verdict := replay.verify(location)).ok, verdict
    assert reached >= {*STATES, "lapsed", "revoked", "aborted", "returned"} - {
        "deferred",
        "declined",
    }
