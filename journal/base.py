"""What every store promises, and the hash chain that is the same on all of them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from hashlib import sha256
from struct import Struct
from typing import Any, Literal, NamedTuple, Protocol, Self

from msgpack import unpackb

from leasebook.errors import Error

FORMAT_VERSION = 2
BOOK_ID_BYTES = 16
LOCK_TIMEOUT_SECONDS = 10.0


Batches = Iterable[list[bytes]]
StoreCode = Literal[
    "book_not_found",
    "book_busy",
    "store_unavailable",
    "outcome_unknown",
    "book_damaged",
    "book_sealed",
    "format_too_new",
]

UNSOUND_ARCHIVE = "the archive is not sound"  # begins a `book_damaged` that no repair would mend


class StoreError(Error):
    """Trouble with the store, as opposed to a refusal by the rules."""

    code: StoreCode

    def __init__(self, code: StoreCode, message: str, **facts: Any) -> None:
        super().__init__(code, message, **facts)


class Unusable(StoreError):
    """A handle or its connection has ended. Each subclass says what may be done next."""

    def __init__(self, location: str, cause: str = "this Book was closed") -> None:
        super().__init__("store_unavailable", unavailable(location, cause).message)
        self.args = location, cause


class Closed(Unusable):
    """The handle can never be used again, so there is no point in waiting."""


class Stale(Unusable):
    """What the handle has open is no longer the book. It wrote nothing; another may succeed."""


class Overtaken(Stale):
    """The events that a handle was about to read have been archived."""


def is_outage(error: object) -> bool:
    """Whether trying again later may help."""
    passing = ("store_unavailable", "book_busy", "outcome_unknown")
    return isinstance(error, StoreError) and error.code in passing and type(error) is not Closed


def raise_if_interrupt(error: BaseException | None) -> None:
    """A `TimeoutError` with no errno is a signal handler's, and says nothing of the store."""
    if isinstance(error, TimeoutError) and error.errno is None:
        raise error from None


def not_found(location: str, why: str = "there is nothing there") -> StoreError:
    return StoreError(
        "book_not_found",
        f"no book at {location}: {why}. Check the spelling, or make one with `leasebook init`",
    )


def damaged(where: str, problem: str, seq: int | None = None) -> StoreError:
    """`seq` is the first event that can't be trusted, if that is known."""
    return StoreError(
        "book_damaged",
        f"{where}: {problem}. Nothing was changed; `leasebook repair` says what can be saved",
        seq=seq,
    )


def too_new(where: str, what: str) -> StoreError:
    return StoreError("format_too_new", f"{where} has {what}; upgrade leasebook to read it")


def busy(location: str, seconds: float) -> StoreError:
    return StoreError(
        "book_busy",
        f"{location} stayed locked for {seconds:g} s; a process may be stopped in mid-commit. "
        "Nothing was written",
    )


def unavailable(location: str, cause: object) -> StoreError:
    return StoreError("store_unavailable", f"can't use {location}: {cause}. Nothing was written")


def archived_meanwhile(location: str) -> Overtaken:
    return Overtaken(location, "its old events were archived meanwhile; try again")


def kept_aside(
    location: str, cause: str = "was replaced, and is kept only to be read"
) -> StoreError:
    return StoreError("book_sealed", f"{location} {cause}", moved_to=None)


def outcome_unknown(location: str, cause: object) -> StoreError:
    return StoreError(
        "outcome_unknown",
        f"a commit to {location} may or may not have happened: {cause}. "
        "Send the same intent again to learn the answer",
    )


class Position(NamedTuple):
    """A point in one history: after event `seq`, whose chain hash is `hash`."""

    seq: int
    hash: bytes

    def after(self, records: Collection[bytes]) -> Position:
        link = self.hash
        for record in records:
            link = sha256(link + record).digest()
        return tuple.__new__(Position, (self.seq + len(records), link))


def origin(book_id: bytes) -> Position:
    return Position(0, sha256(b"leasebook" + book_id).digest())


def unpacked_body(body: bytes) -> list[bytes]:
    """A body's records; none if it is not an array of byte strings."""
    try:
        records = unpackb(body)
    except ValueError, TypeError:
        return []
    return records if type(records) is list and set(map(type, records)) == {bytes} else []


class Blobs(ABC):
    """Write-once named blobs beside a journal, for derived data. Any of them may be lost."""

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def read(self, name: str, offset: int, size: int) -> bytes:
        """Up to `size` bytes; none if the blob is missing."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[bool]:
        """Try to become the only writer, without waiting."""

    @abstractmethod
    def put(self, name: str, content: bytes) -> None:
        """Store a blob so that it is durable no later than any that is put after it."""

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None: ...


class Beats(ABC):
    """Signs of life beside a journal: for an event, when its sender was last there.

    They are neither durable nor locked, and one may displace another, so any can be missing.
    """

    SLOTS = 1 << 14
    ENTRY = Struct("<QQ")  # a seq and a time
    _EVERY_US = 150_000

    def __init__(self) -> None:
        self._written: dict[int, int] = {}  # by slot, when this handle last wrote there

    def give(self, seqs: Iterable[int], now_us: int) -> None:
        last, entries = self._written.get, {}
        for seq in seqs:
            if now_us - last(slot := seq % self.SLOTS, 0) >= self._EVERY_US:
                self._written[slot], entries[slot] = now_us, self.ENTRY.pack(seq, now_us)
        if entries:
            self._write(entries)

    def latest(self, seqs: Collection[int]) -> dict[int, int]:
        """By seq, the time of the last one. It may have other seqs too."""
        found = self._read({seq % self.SLOTS for seq in seqs}) if seqs else ()
        return dict(self.ENTRY.unpack(entry) for entry in found if len(entry) == self.ENTRY.size)

    @abstractmethod
    def _write(self, entries: dict[int, bytes]) -> None: ...

    @abstractmethod
    def _read(self, slots: set[int]) -> list[bytes]: ...


class Passing(NamedTuple):
    """The terms on which a record may follow commits that its writer has not seen."""

    unless: bytes  # none of them has these bytes
    until_us: int  # the store's clock has not reached this
    time_bytes: slice  # where the store puts its time into the record, as 8 big-endian bytes
    skew_us: int  # which it adds to that time


class Base(NamedTuple):
    """What a journal starts from when its first events have gone: a position and a snapshot."""

    cut: Position  # the end of a commit
    content: Iterable[bytes]  # opaque, in pieces of any size
    serial: int = 0  # tells apart those for one journal; a higher one never has a lower cut


class Journal(ABC):
    """One handle on a store, for one thread at a time. `head` is as far as it has read.

    A writer calls `begin` until it is ready, then `append` or `abort`. It may answer from what it
    has read only after `append` and `confirm`. After a `StoreError`, close the handle and open
    another. A reader calls `follow` instead.
    """

    location: str
    book_id: bytes
    head: Position
    blobs: Blobs
    beats: Beats
    # After `begin`: no lock is held, so `append` may find that another writer came first.
    tentative = False
    # After `begin` or `follow`: the time, on a store that keeps it for all its clients.
    now_us: int | None = None
    # After `follow`: why something that was acknowledged may lie beyond `head`, if it may.
    doubt: StoreError | None = None
    # After `follow`: that is a commit in the book, which a writer may be about to confirm.
    unconfirmed = False
    # For `scan`: events past this one are readable but not known to be durable.
    confirmed = 0
    # For `scan`: the size of a torn write that follows the last event.
    torn_bytes = 0

    @property
    @abstractmethod
    def format(self) -> int:
        """Appending to an older format makes it the current one, and shuts its release out."""

    @abstractmethod
    def seek(self, position: Position) -> bool:
        """Move `head` to the end of a commit, if this journal's history has that position."""

    def preview(self) -> list[bytes]:
        """Records that can be had before `begin`, to shorten the turn. They may not be durable."""
        return []

    @abstractmethod
    def begin(self, passing: bool = False) -> tuple[list[bytes], bool]:
        """Some records after `head`, and whether they are the last and the turn is ours.

        Records that come with False are durable, and no lock is held. With `passing`, the
        caller expects to be able to use `append_passing`.
        """

    def keep_turn(self) -> None:  # noqa: B027
        """During a long turn: show a store that ends silent ones that this one is at work."""

    def padding(self) -> int:
        """After `begin`: the least size of a commit that ends the older format."""
        return 0

    @abstractmethod
    def append(self, records: list[bytes], passable: bool = False) -> bool:
        """Append all or none, and end the turn. False if a tentative turn has to be taken again.

        Others may follow a `passable` commit unseen, if they are no earlier than `now_us`.
        """

    def append_passing(self, record: bytes, terms: Passing) -> list[bytes] | None:
        """End a tentative turn. Returns the records that it passed and then its own, or None."""
        return [record] if self.append([record], True) else None

    def confirm(self) -> None:  # noqa: B027
        """Return once everything up to `head` is durable, where `append` does not see to that."""

    @abstractmethod
    def abort(self) -> None:
        """End the turn, if there is one, without writing."""

    @abstractmethod
    def read(self, first: int, count: int) -> list[bytes]:
        """From 1 to `count` records, starting at event `first`, which must exist."""

    @abstractmethod
    def follow(self) -> tuple[list[bytes], bool]:
        """The next records that are known to be durable, and whether they are the last.

        It takes no lock, and writes nothing.
        """

    @abstractmethod
    def scan(self) -> Iterator[list[bytes]]:
        """Every record after `head`, checked against the chain. Takes no lock, writes nothing."""

    @abstractmethod
    def latest(self) -> int:
        """The seq of the last durable event, as cheaply as the store can tell."""

    @abstractmethod
    def cut(self) -> int:
        """The last event for which a snapshot stands as of now, or 0. Earlier ones may be gone."""

    @abstractmethod
    def read_snapshot(self, cut: int, offset: int, size: int) -> bytes:
        """Up to `size` bytes of that snapshot; none if it is missing."""

    @abstractmethod
    def commit_before(self, seq: int) -> int:
        """The end of the last commit that ends at or before an event, which is not the last."""

    @abstractmethod
    def set_base(self, base: Base) -> None:
        """Durably start from that snapshot, all or nothing, unless there is a later one."""

    @abstractmethod
    def trim(self, cut: int) -> None:
        """Remove the events and the snapshots that the snapshot at `cut` has made needless."""

    def pause(self, seconds: float) -> None:
        """Wait this long, and on a store that tells of commits, until it does.

        Another thread may be using the handle.
        """
        time.sleep(seconds)

    @abstractmethod
    def close(self) -> None: ...


class Piece(NamedTuple):
    """Consecutive records found in a damaged store."""

    first: int
    records: list[bytes]
    chain: bytes  # how the chain hash after them is said to begin


class Salvage(NamedTuple):
    book_id: bytes | None
    durable: int  # the last event that is known to have existed
    pieces: Iterator[Piece]
    cut: int = 0
    read_snapshot: Callable[[int, int, int], bytes] = lambda cut, offset, size: b""


class Connection(Protocol):
    """Descriptors or a session, through which a handle takes locks and writes."""

    def disconnect(self) -> None:
        """Close it, whatever state an exception has left it in. This can be repeated."""

    def sever(self) -> None:
        """Free its locks, and make each later write through it fail.

        A signal handler calls this, at any instruction of the thread that is using the connection.
        That thread goes on afterwards, so its descriptors' numbers must not become free.
        """


class Store(ABC):
    """A place where a journal is, or can be made.

    It knows each connection that it has made from before that takes any lock. So the locks can be
    freed even if an exception has left a handle half opened or half closed.
    """

    location: str  # absolute, and without any password
    changing_file: str | None = None  # one that is written whenever a commit has become durable

    def __init__(self) -> None:
        self._connections: set[Connection] = set()

    def twin(self) -> Self:
        """The same place, with connections of its own."""
        twin = copy(self)
        Store.__init__(twin)
        return twin

    def track[C: Connection](self, connection: C) -> C:
        self._connections.add(connection)
        return connection

    @contextmanager
    def using[C: Connection](self, connection: C, *, keep: bool = False) -> Iterator[C]:
        """Track a connection, and close it after the block; with `keep`, only if that fails."""
        kept = False
        try:
            yield self.track(connection)
            kept = keep
        finally:
            if not kept:
                self.disconnect(connection)

    def disconnect(self, connection: Connection) -> None:
        connection.disconnect()
        self._connections.discard(connection)

    def disconnect_all(self) -> None:
        for connection in list(self._connections):
            self.disconnect(connection)

    def sever(self) -> None:
        for connection in list(self._connections):
            connection.sever()

    @abstractmethod
    def open(self, *, readonly: bool = False) -> Journal: ...

    def open_follower(self) -> Journal:
        """A handle for `follow`, whose owner opens another if this one turns out `Stale`."""
        return self.open(readonly=True)

    @abstractmethod
    def create(self, book_id: bytes, batches: Batches = (), start: Base | None = None) -> bool:
        """Make a journal that holds `batches`, all or nothing. False if there is one already."""

    @abstractmethod
    def replace(self, book_id: bytes, batches: Batches, start: Base | None = None) -> str:
        """Put a journal that holds `batches` in place of this one, which may be damaged.

        Returns the location at which the old one is kept. That takes no further commit, and can be
        opened only for reading. At no moment, even after a crash, could `create` make a book here.
        """

    @abstractmethod
    def salvage(self) -> Salvage:
        """All that can still be read, in order, gaps or not. Writes nothing."""
