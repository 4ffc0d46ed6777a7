"""Judges what clients saw against the journal's raw records.

It is written from docs/format.md and imports nothing from leasebook.
"""

from base64 import b64encode
from collections import namedtuple
from hashlib import sha256

import msgpack


class Violation(Exception):
    pass


Lease = namedtuple("Lease", "task owner key generation fence version status expires skew ttl s h")
Handoff = namedtuple("Handoff", "seq id sender receiver state deadline task generation")
Event = namedtuple("Event", "seq op now skew changed intent lease handoffs")

# tag: operation, number of fields, how many of them are its identity, which of them is its key
_TAGS = {
    1: ("acquire", 7, 3, 2),
    2: ("renew", 6, 4, 2),
    3: ("transfer", 7, 4, 2),
    4: ("release", 6, 4, 2),
    5: ("revoke", 6, 3, 2),
    6: ("reopen", 6, 3, 2),
    7: ("claim", 5, 2, 1),
    10: ("register", 1, 1, None),
    20: ("request", 17, 1, 2),
    21: ("adopt", 6, 3, 2),
    23: ("decline", 4, 3, 2),
    24: ("report", 10, 3, 2),
    25: ("consume", 4, 3, 2),
    26: ("cancel", 4, 3, 2),
    30: ("clock_step", 0, None, None),
}
_OPS = {op: (identity, key) for op, _, identity, key in _TAGS.values()}


def _expect(truth, problem, *facts):
    if not truth:
        raise Violation(" ".join(map(str, (problem, *facts))))


def parse(records):
    events = []
    for seq, record in enumerate(records, 1):
        tag, _, now, skew, changed, handoffs, *rest = msgpack.unpackb(record, use_list=False)
        op, count, _, _ = _TAGS[tag]
        intent, lease = tuple(rest[:count]), tuple(rest[count:])
        lease = Lease(*(intent[:3] if len(lease) == 9 else ()), *lease) if lease else None
        moved = [Handoff(*handoff[:8]) for handoff in handoffs or ()]
        events.append(Event(seq, op, now, skew, changed, intent, lease, moved))
    return events


def _check_leases(events):
    leases, fence = {}, 0
    for event in events:
        if not (event.changed and (lease := event.lease)):
            continue
        before, leases[lease.task] = leases.get(lease.task), lease
        live = before and before.status == "active" and event.now < before.expires
        if event.op in ("acquire", "claim", "transfer", "adopt"):
            rises = lease.fence > fence and lease.generation > (before.generation if before else 0)
            _expect(rises, "a generation or a fence was granted twice:", event)
            fence = lease.fence
        else:
            _expect(before and before[:5] == lease[:5], "a lease changed hands ungranted:", event)
        if event.op in ("acquire", "claim") and before:
            taken = before.status in ("active", "revoked") and event.now < before.expires
            _expect(not taken, "two holders at once:", before, event)
            _expect(before.status != "done", "a finished task was granted:", event)
        if event.op in ("renew", "transfer", "adopt"):
            _expect(live, "a lease that had ended was used:", before, event)
        if event.op in ("renew", "transfer", "release"):
            _expect(event.intent[:3] == before[:3], "someone else used the lease:", event)
        if event.op == "adopt":
            _expect(event.handoffs[0].task == lease.task, "a lease moved unoffered:", event)
    return leases


def _check_handoffs(events):
    reached = set()
    for event in events:
        if event.op in ("adopt", "consume"):
            handoff = event.handoffs[0]
            _expect((event.op, handoff.id) not in reached, f"a second {event.op}:", event)
            reached.add((event.op, handoff.id))
            if event.op == "adopt" and handoff.task:
                moved = event.lease and event.lease[:3] == (handoff.task, *event.intent[1:3])
                _expect(moved, "a handoff was adopted without its lease:", event)


def _check_seen(events, seen):
    applied = set()
    stood = {(e.lease.task, e.lease.version, e.lease.status) for e in events if e.lease}
    for (op, arguments), answer in seen:
        if view := answer.get("lease"):
            task, version, status = view
            found = (task, version, "active" if status == "expired" else status) in stood
            _expect(found, "a client saw a lease that the journal lacks:", op, answer)
        if not (receipt := answer.get("receipt")):
            continue
        seq, at, lease = receipt
        _expect(seq <= len(events), "an acknowledged event was lost:", op, arguments, answer)
        event, key = events[seq - 1], arguments.get("key")
        digest = key and b64encode(sha256(key.encode()).digest()[:15]).decode()
        stored = event.lease and [*event.lease[:2], *event.lease[3:6]]
        same = (event.op, event.now - event.skew, stored) == (op, at, lease)
        same = same and (not key or event.intent[_OPS[op][1]] == digest)
        _expect(same, "an acknowledged event was changed:", op, arguments, answer, event)
        if answer["outcome"] == "applied":
            _expect(seq not in applied, "an intent was applied twice:", op, arguments)
            applied.add(seq)


def check(records, seen):
    """Raises `Violation`. Returns each task's last lease, to compare with the book's answers."""
    events = parse(records)
    identities = [(e.op, e.intent[: _OPS[e.op][0]]) for e in events if e.op != "clock_step"]
    _expect(len(set(identities)) == len(identities), "an intent has two events")
    _check_handoffs(events)
    leases = _check_leases(events)
    _check_seen(events, seen)
    return leases
