"""Lease calls as values, for `Book.submit`. Each takes the arguments of the call it is named for.

They are checked when submitted, so that one bad intent is one refusal and not a failed batch.
"""

from collections.abc import Iterable

from attrs import define, field

from . import checks, commands
from .limits import DEFAULT_TTL_SECONDS
from .values import Duration


@define(kw_only=True)
class Acquire:
    task: str = field(kw_only=False)
    owner: str
    key: str = field(repr=False)
    ttl: Duration = DEFAULT_TTL_SECONDS
    scopes: Iterable[str] = ()
    expected_version: int | None = None
    note: str | None = None

    def checked(self) -> commands.Command:
        return checks.acquire(
            self.task, self.owner, self.key, self.ttl, self.scopes, self.expected_version, self.note
        )


@define(kw_only=True)
class Renew:
    task: str = field(kw_only=False)
    owner: str
    key: str = field(repr=False)
    expected_version: int | None = None
    ttl: Duration | None = None
    scopes: Iterable[str] | None = None

    def checked(self) -> commands.Command:
        return checks.renew(
            self.task, self.owner, self.key, self.expected_version, self.ttl, self.scopes
        )


@define(kw_only=True)
class Transfer:
    task: str = field(kw_only=False)
    owner: str
    key: str = field(repr=False)
    new_owner: str
    new_key: str = field(repr=False)
    expected_version: int | None = None
    ttl: Duration | None = None

    def checked(self) -> commands.Command:
        holder = (self.task, self.owner, self.key)
        return checks.transfer(
            *holder, self.new_owner, self.new_key, self.expected_version, self.ttl
        )


@define(kw_only=True)
class Release:
    task: str = field(kw_only=False)
    owner: str
    key: str = field(repr=False)
    expected_version: int | None = None
    done: bool = False
    note: str | None = None

    def checked(self) -> commands.Command:
        return checks.release(
            self.task, self.owner, self.key, self.expected_version, self.done, self.note
        )


@define(kw_only=True)
class Revoke:
    task: str = field(kw_only=False)
    by: str
    key: str = field(repr=False)
    generation: int
    reason: str
    force: bool = False

    def checked(self) -> commands.Command:
        return checks.override(
            commands.Revoke, self.task, self.by, self.key, self.generation, self.reason, self.force
        )


@define(kw_only=True)
class Reopen:
    task: str = field(kw_only=False)
    by: str
    key: str = field(repr=False)
    generation: int
    reason: str

    def checked(self) -> commands.Command:
        return checks.override(
            commands.Reopen, self.task, self.by, self.key, self.generation, self.reason
        )


Intent = Acquire | Renew | Transfer | Release | Revoke | Reopen
