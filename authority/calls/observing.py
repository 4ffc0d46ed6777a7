"""Looks at files and hosts for the rules. What that needs is imported only when it is used."""

from collections.abc import Iterable, Mapping

from leasebook import hosts
from leasebook.commit.threads import log
from leasebook.lifecycle.refusals import files_not_ready
from leasebook.lifecycle.views import Availability, Binding, Pin, Reachability
lazy from leasebook.workspace import pins, revisions


class LocalObserver:
    def __init__(self, adapters: Mapping[str, hosts.Host] | None, max_file_bytes: int) -> None:
        self._adapters, self._limit = adapters, max_file_bytes
        self._warned: set[str] = set()

    def paths(self, given: Iterable[str], workspace: str) -> tuple[str, ...]:
        return pins.relative(given, workspace)

    def pins(self, field: str, paths: tuple[str, ...], workspace: str) -> tuple[Pin, ...]:
        return pins.pin(field, workspace, paths, self._limit)

    def readiness(self, pinned: tuple[Pin, ...], workspace: str) -> dict[str, Availability]:
        return pins.readiness(workspace, pinned, self._limit)

    def at_revision(self, differing: list[Pin], workspace: str, revision: str) -> str | None:
        return revisions.advice(workspace, revision, differing)

    def passed_over(self, id: str, readiness: dict[str, Availability]) -> None:
        if id not in self._warned:
            self._warned.add(id)
            unready = files_not_ready("inputs", readiness, "it is left for another worker")
            log.warning("passing over handoff %s: %s", id[:12], unready.message)

    def adapter(self, name: str) -> hosts.Host | None:
        return hosts.installed(name) if self._adapters is None else self._adapters.get(name)

    def reachability(self, binding: Binding) -> Reachability:
        try:
            if host := self.adapter(binding.host):
                return "reachable" if host.reachable(binding.thread) else "unreachable"
        except Exception:  # an adapter that fails has seen nothing
            log.warning("host %r could not be asked about a thread", binding.host, exc_info=True)
        return "not_observed"
