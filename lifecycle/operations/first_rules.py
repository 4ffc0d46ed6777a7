"""Where version 1 of the rules differs. Only the audit decides by these."""

from functools import partial
from typing import Any

from leasebook.lifecycle import globs
from leasebook.lifecycle.refusals import Refused
from leasebook.lifecycle.state.handoffs import WAITING, find
from leasebook.lifecycle.state.rows import OWN
from leasebook.lifecycle.state.tables import State

from . import leases
from .attempts import Adopt
from .handoffs import MOVES, Decline, Defer, Deliver
from .intents import Effects, Intent


def decide(intent: Intent[Any], state: State, now_us: int) -> Effects:
    if isinstance(intent, (leases.Acquire, leases.Renew)):
        # Brackets were only ever a pattern, and never the name that they spell.
        return intent.decide(state, now_us, partial(globs.overlap, as_spelled=False))
    if isinstance(intent, Adopt):
        return _adopted(intent, state, now_us)
    try:
        return intent.decide(state, now_us)
    except Refused as refusal:
        # A request whose offered lease had ended was still waiting.
        if refusal.facts.get("state") != "abandoned" or not isinstance(
            intent, (Defer, Decline, Deliver)
        ):
            raise
        if (handoff := find(state, intent.id)).state not in WAITING:
            raise
        if isinstance(intent, Deliver):
            return (handoff.but(delivery_seq=OWN),)
        return (handoff.but(state=MOVES[intent.kind][2], reason_seq=OWN),)


def _adopted(intent: Adopt, state: State, now_us: int) -> Effects:
    """An adoption kept no key, had no lease but an offered one, and was no attempt."""
    handoff = intent.adoptable(state, now_us).but(state="adopted", reason_seq=0)
    if not (offered := handoff.offered(state, now_us)):
        return (handoff,)
    lease = leases.passed_on(state, offered, intent.agent, intent.key, intent.ttl_us)
    lease.handoff_seq, handoff.generation, handoff.in_step = handoff.seq, lease.generation, True
    return leases.replacing(state, lease, now_us, handoff)
