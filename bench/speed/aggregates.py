"""The lease as an aggregate of the `eventsourcing` library."""

from eventsourcing.domain import Aggregate, event


class Lease(Aggregate):
    def __init__(self, task, owner, key, expires):
        self.task, self.owner, self.key, self.expires = task, owner, key, expires

    @event("Renewed")
    def renew(self, expires):
        self.expires = expires
