"""The contract, as plainly as it can be written. It shares nothing with the product."""

from types import SimpleNamespace as Row


class No(Exception):
    pass


def need(truth, code):
    if not truth:
        raise No(code)


class Model:
    def __init__(self):
        self.now = self.last_write = self.fence = 0
        self.leases, self.handoffs, self.receipts, self.used = {}, {}, {}, set()
        self.parted = []

    def step_clock(self, seconds):
        """Time that no event has seen can be taken back; the rest can't."""
        self.now = max(self.now + seconds, self.last_write)

    def status(self, lease):
        return "expired" if lease.status == "active" and self.now >= lease.expires else lease.status

    def taken(self, lease):
        return lease.status in ("active", "revoked") and self.now < lease.expires

    def state(self, handoff):
        if handoff.state not in ("requested", "deferred", "adopted"):
            return handoff.state
        lapses = handoff.lease.expires if handoff.in_step else float("inf")
        if min(lapses, handoff.deadline) > self.now:
            return "abandoned" if self.offer_ended(handoff) else handoff.state
        return "abandoned" if lapses < handoff.deadline else "expired"

    def offer_ended(self, handoff):
        lease = handoff.state in ("requested", "deferred") and handoff.lease
        return lease and not (self.leases[lease.task] is lease and self.status(lease) == "active")

    def send(self, op, a):
        named = ("task", "owner", "by", "key", "id", "agent", "sender")
        identity = (op, *map(a.get, named), None if op == "acquire" else a.get("expected_version"))
        if op == "report" and not a["final"]:
            identity += (a["text"],)
        if identity in self.receipts:
            need(self.receipts[identity] == a, "intent_mismatch")
            if op == "acquire":
                lease = self.leases[a["task"]]
                need(
                    lease.key == a["key"] and self.status(lease) == "active",
                    "idempotency_key_reuse",
                )
            return "replayed"
        lease = self.leases.get(a.get("task"))
        if a.get("expected_version") is not None:
            need(a["expected_version"] == (lease.version if lease else 0), "version_mismatch")
        outcome = getattr(self, op)(lease, **a) or "applied"
        while self.parted:
            self.own_lease(*self.parted.pop())
        self.receipts[identity], self.last_write = a, self.now
        return outcome

    def part(self, lease, by_holder):
        for handoff in self.handoffs.values():
            if handoff.in_step and handoff.lease is lease:
                state = self.state(handoff)
                handoff.state = "abandoned" if state == "adopted" and not by_holder else state
                handoff.in_step = False
                if handoff.state == "adopted":
                    self.parted.append((handoff, lease.ttl))

    def own_lease(self, handoff, ttl):
        self.fence += 1
        handoff.lease, handoff.in_step = Row(expires=self.now + ttl, status="active"), True

    def grant(self, task, owner, key, ttl, scopes, by_holder):
        last = self.leases.get(task, Row(generation=0, version=0))
        self.part(last, by_holder)
        self.used.add((task, key))
        self.fence += 1
        numbers = {
            "generation": last.generation + 1,
            "version": last.version + 1,
            "fence": self.fence,
        }
        self.leases[task] = Row(
            task=task,
            owner=owner,
            key=key,
            ttl=ttl,
            scopes=scopes,
            expires=self.now + ttl,
            status="active",
            **numbers,
        )

    def free(self, task, scopes):
        others = [
            other for other in self.leases.values() if other.task != task and self.taken(other)
        ]
        need(not any(set(scopes) & set(other.scopes) for other in others), "write_scope_conflict")

    def held(self, lease, owner, key):
        need(lease and self.status(lease) == "active", "lease_not_active")
        need((lease.owner, lease.key) == (owner, key), "lease_cas_mismatch")

    def acquire(self, lease, task, owner, key, ttl, scopes, expected_version):
        need(not lease or lease.status != "done", "task_done")
        need(not lease or not self.taken(lease), "lease_held")
        need((task, key) not in self.used, "idempotency_key_reuse")
        self.free(task, scopes)
        self.grant(task, owner, key, ttl, scopes, False)

    def renew(self, lease, task, owner, key, ttl, scopes, expected_version):
        self.held(lease, owner, key)
        if scopes is not None:
            self.free(task, scopes)
            lease.scopes = scopes
        lease.ttl = ttl or lease.ttl
        lease.version, lease.expires = lease.version + 1, self.now + lease.ttl

    def transfer(self, lease, task, owner, key, new_owner, new_key, ttl, expected_version):
        self.held(lease, owner, key)
        need((task, new_key) not in self.used, "idempotency_key_reuse")
        self.grant(task, new_owner, new_key, ttl or lease.ttl, lease.scopes, True)

    def release(self, lease, task, owner, key, done, expected_version):
        if not lease:
            need(expected_version == 0, "lease_not_active")
            return "no_change"
        need((lease.owner, lease.key) == (owner, key), "lease_cas_mismatch")
        if lease.status in ("released", "done"):
            return "no_change"
        need(not done or lease.status != "revoked", "lease_not_active")
        self.part(lease, True)
        lease.status = "done" if done else "released"

    def revoke(self, lease, task, by, key, generation, reason, force):
        need(lease and lease.generation == generation, "stale_generation")
        if not self.taken(lease) or (lease.status == "revoked" and not force):
            return "no_change"
        self.part(lease, False)
        lease.status, lease.expires = "revoked", self.now if force else lease.expires

    def reopen(self, lease, task, by, key, generation, reason):
        need(lease and lease.generation == generation, "stale_generation")
        if lease.status != "done":
            return "no_change"
        lease.status = "released"

    def request(self, _, /, id, sender, receiver, key, brief, lease, deadline):
        offered = lease and self.leases.get(lease[0])
        if lease:
            self.held(offered, sender, lease[1])
        self.handoffs[id] = Row(
            sender=sender, receiver=receiver, state="requested", lease=offered, in_step=False,
            deadline=self.now + (deadline or float("inf")),
        )  # fmt: skip

    def movable(self, id, agent, role, *states):
        handoff = self.handoffs[id]
        need(getattr(handoff, role) == agent, "not_your_handoff")
        need(self.state(handoff) in states, "wrong_state")
        return handoff

    def adopt(self, _, id, agent, key, ttl):
        handoff = self.movable(id, agent, "receiver", "requested", "deferred", "abandoned")
        need(self.state(handoff) != "abandoned" or self.offer_ended(handoff), "wrong_state")
        need(not self.offer_ended(handoff), "lease_not_active")
        if lease := handoff.lease:
            need((lease.task, key) not in self.used, "idempotency_key_reuse")
            self.grant(lease.task, agent, key, ttl, lease.scopes, True)
            handoff.lease, handoff.in_step = self.leases[lease.task], True
        else:
            self.own_lease(handoff, ttl)
        handoff.state, handoff.key = "adopted", key

    def defer(self, _, id, agent, key, reason):
        self.movable(id, agent, "receiver", "requested", "deferred").state = "deferred"

    def decline(self, _, id, agent, key, reason):
        self.movable(id, agent, "receiver", "requested", "deferred").state = "declined"

    def end(self, handoff, state, lease_status):
        if handoff.in_step:
            handoff.lease.status = lease_status
        handoff.state, handoff.in_step = state, False

    def report(self, _, id, agent, key, text, final):
        handoff = self.movable(id, agent, "receiver", "adopted")
        need(key == handoff.key, "lease_cas_mismatch")
        if final:
            self.end(handoff, "reported", "released")

    def consume(self, _, id, agent, key):
        self.movable(id, agent, "sender", "reported").state = "consumed"

    def cancel(self, _, id, agent, key, reason):
        states = ("requested", "deferred", "adopted", "expired", "declined", "abandoned")
        self.end(self.movable(id, agent, "sender", *states), "cancelled", "revoked")
