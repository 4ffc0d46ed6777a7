"""A task's history as tenures: one for each generation, with its renewals folded in."""

from attrs import define

from leasebook.lifecycle import Event
from leasebook.lifecycle.operations.custody import Activate
from leasebook.lifecycle.state.leases import LeaseRow

from . import entries

KEEPING = ("renew", "extend")
_BEGINNINGS = {
    "acquire": "acquired",
    "claim": "claimed",
    "transfer": "received by transfer",
    "adopt": "adopted with a handoff",
    "receive": "adopted with a handoff",
}


@define
class Tenure:
    """Times are book time; subtract `skew_us` for the clock as it was when the tenure began."""

    owner: str
    generation: int
    began: str
    start_us: int
    skew_us: int
    end_us: int  # its expiry, until something ends it sooner
    renewals: int = 0
    ended: str | None = None  # released, finished, transferred, revoked or expired
    why: str = ""
    waited_us: int | None = None  # in line, before it began

    @classmethod
    def of(cls, event: Event, lease: LeaseRow) -> Tenure:
        began = _BEGINNINGS.get(event.intent.kind, "already held")
        times = (event.now_us, event.skew_us, lease.expires_us)
        waited_us = event.now_us - event.waiter.since_us if event.waiter else None
        return cls(lease.owner, lease.generation, began, *times, waited_us=waited_us)

    @classmethod
    def as_found(cls, lease: LeaseRow, now_us: int) -> Tenure | None:
        """Of a lease whose earlier events are not at hand, unless it has ended."""
        if not lease.live(now_us):
            return None
        times = lease.granted_us, lease.skew_us, lease.expires_us
        return cls(lease.owner, lease.generation, "already held", *times)

    def lapse(self, now_us: int) -> None:
        if not self.ended and self.end_us <= now_us:
            self.ended = "expired"

    def restored(self, event: Event) -> None:
        self.lapse(event.now_us)
        if not self.ended:
            self.end_us, self.ended, self.why = event.now_us, "revoked", "by a restore of the book"

    def follow(self, event: Event, lease: LeaseRow) -> None:
        """Take in an event that changed this task's lease."""
        kind = event.intent.kind
        if kind in KEEPING:
            self.renewals, self.end_us = self.renewals + (kind == "renew"), lease.expires_us
            return
        self.lapse(event.now_us)
        if self.ended:
            if self.ended == "expired" and lease.status == "done":
                self.why = "and was finished late"
            return
        self.end_us = event.now_us
        said = f": {text!r}" if kind != "report" and (text := entries.text(event)) else ""
        if lease.generation != self.generation:
            self.ended, self.why = "transferred", f"to {lease.owner!r}"
        elif lease.status == "revoked":
            how = "cancelling its handoff" if kind == "cancel" else "an operator"
            self.ended, self.why = "revoked", f"by {entries.actor(event)!r} ({how}){said}"
        else:
            self.ended = "finished" if lease.status == "done" else "released"
            self.why = "with its report" if kind == "report" else said.replace(":", "with note", 1)
            if lease.again_us:
                self.why = (
                    f"until {span(lease.again_us - self.start_us)} after its grant {self.why}"
                )

    def outcome(self) -> str:
        return f"{self.ended} {self.why}".strip() if self.ended else "still held at the last event"


def ends_every_lease(event: Event) -> bool:
    return isinstance(event.intent, Activate) and event.intent.cause in ("restore", "repair")


def span(microseconds: int) -> str:
    seconds = microseconds / 1e6
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
