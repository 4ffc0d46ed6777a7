"""A PostgreSQL connection on which every wait is bounded and no error shows the password.

It uses psycopg's libpq layer, because the cursor layer can't stop waiting for a silent server.
Only `prepare` relies on the session, so a pooler may change that between transactions.
"""

import errno
import os
import select
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from leasebook.journal.base import (
    Stale,
    StoreError,
    Unusable,
    busy,
    outcome_unknown,
    raise_if_interrupt,
    unavailable,
)

try:
    import psycopg
    from psycopg import pq
except ImportError as missing:
    raise unavailable("PostgreSQL", "install leasebook with its `postgres` extra") from missing

Statement = tuple[str, *tuple[int | str | bytes, ...]]  # SQL, then the values of $1, $2 and so on

BEGIN: Statement = ("BEGIN ISOLATION LEVEL READ COMMITTED",)
COMMIT: Statement = ("COMMIT",)

NO_TABLE, NOT_ALLOWED, SERIALIZATION = "42P01", "42501", "40001"
_NO_FUNCTION, _NO_STATEMENT, _READ_ONLY, _LOCK_TIMEOUT = "42883", "26000", "25006", "55P03"

_integer = partial(int.from_bytes, signed=True)
# By type oid: boolean, bytea and the three integers. The rest that we select are text.
_LOADERS: dict[int, Callable[[bytes], Any]] = {
    16: any,
    17: bytes,
    **dict.fromkeys((20, 21, 23), _integer),
}
_DEFAULTS = {
    "fallback_application_name": "leasebook",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
_PREPARE = "PREPARE "
_BINARY = int(pq.Format.BINARY)
_FAILED, _SYNCED = pq.ExecStatus.FATAL_ERROR, pq.ExecStatus.PIPELINE_SYNC


class Dropped(Unusable):
    """The connection is gone, and nothing was committed on it."""


def parameters(url: str, location: str, timeout: float) -> dict[str, Any]:
    """The URL's libpq options, over our defaults."""
    try:
        settings = _DEFAULTS | psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.Error, UnicodeError:
        # libpq quotes the text that it could not parse, which may be the password.
        problem = "it is not a valid connection URL (percent-encode special characters)"
        raise unavailable(location, problem) from None
    if "PGCONNECT_TIMEOUT" not in os.environ:
        settings.setdefault("connect_timeout", max(round(timeout), 2))
    # The encoding concerns only this client, which sends and expects UTF-8.
    return settings | {"client_encoding": "UTF8"}


def milliseconds(seconds: float) -> int:
    """As the server's time-outs take it, to which 0 would mean for ever."""
    return min(max(round(seconds * 1000), 1), 2**31 - 1)


class Wire:
    """A `Connection`. It takes no lock of its own, so an exception can't leave one taken."""

    _raw: pq.abc.PGconn

    def __init__(
        self, settings: dict[str, Any], location: str, timeout: float, readonly: bool = False
    ) -> None:
        self.location, self.timeout, self.readonly = location, timeout, readonly
        self._settings = settings
        # Statements wait for a lock for `timeout`, so the server has the first word.
        self._patience = timeout + max(timeout / 2, 1)
        self._connection: psycopg.Connection[Any] | None = None
        # A copy of libpq's descriptor, which libpq may close at any time and so free its number.
        self._socket: socket.SocketType | None = None
        self._severed = self._unreplicated = False

    def another(self) -> Wire:
        """One to the same place, not yet connected."""
        return Wire(self._settings, self.location, self.timeout, self.readonly)

    def connect(self) -> None:
        """Start a session, in place of any earlier one. A writer's is on the primary."""
        self._close()
        self._check_not_severed()
        self._connection = self._first_that_answers()
        self._raw = self._connection.pgconn
        self._prepared: dict[str, bytes] = {}
        self._raw.notice_handler = self._noticed
        self.announced_pid = self._raw.backend_pid  # a pooler makes up a number
        try:
            # In one step, so that no signal can come between the descriptor and its owner.
            owner = partial(socket.SocketType, -1, -1, -1)
            self._socket = next(map(owner, map(socket.dup, [self._raw.socket])))
        except OSError as error:
            raise_if_interrupt(error)
            raise unavailable(self.location, error) from error
        self._check_not_severed()

    def _first_that_answers(self) -> psycopg.Connection[Any]:
        asked = self._settings.get("target_session_attrs") or os.getenv("PGTARGETSESSIONATTRS")
        for_reading = [asked] if asked else ["primary", "any"]
        for kind in for_reading if self.readonly else ["read-write"]:
            settings: dict[str, Any] = self._settings | {"target_session_attrs": kind}
            try:
                return psycopg.connect(**settings)
            except (psycopg.Error, UnicodeError, OSError) as error:
                raise_if_interrupt(error)
                failure = self._said(error)
        # Raised out here, so that the original is not even its context.
        raise unavailable(self.location, failure)

    def _check_not_severed(self) -> None:
        if self._severed:
            raise unavailable(self.location, "this connection was closed")

    def sever(self) -> None:
        """End the session without touching libpq, which the interrupted thread may be using."""
        self._severed = True
        self._shut_down()

    def _shut_down(self) -> None:
        if ours := self._socket:
            with suppress(OSError):
                ours.shutdown(socket.SHUT_RDWR)

    def disconnect(self) -> None:
        self._severed = True
        self._close()

    def _close(self) -> None:
        if self._connection:
            self._connection.pgconn.finish()
        self._shut_down()  # a child process may have a copy of the descriptor
        if self._socket:
            self._socket.close()

    @property
    def in_transaction(self) -> bool:
        """Also true once the session has ended, since a transaction may have ended with it."""
        return self._raw.transaction_status != pq.TransactionStatus.IDLE

    def _said(self, error: object) -> str:
        text = str(error)
        for option in ("password", "sslpassword"):
            if secret := self._settings.get(option):
                text = text.replace(secret, "…")
        return " ".join(text.split())

    def _noticed(self, notice: pq.abc.PGresult) -> None:
        # A commit whose wait for the standby was cancelled reports success, with a warning.
        if notice.error_field(pq.DiagnosticField.SOURCE_FILE) == b"syncrep.c":
            self._unreplicated = True

    def ready(self, seconds: float, to_write: bool = False) -> bool:
        """Wait until there is something to read, or if asked, room to write."""
        if not self._socket or (descriptor := self._socket.fileno()) < 0:
            return True  # the next call meets the error
        if sys.platform == "win32":
            return any(select.select([descriptor], [descriptor] * to_write, [], max(seconds, 0)))
        poll = select.poll()
        poll.register(descriptor, select.POLLIN | select.POLLOUT * to_write)
        return bool(poll.poll(max(seconds, 0) * 1000))

    def await_notice(self, seconds: float) -> bool:
        """Read all notifications, and say whether any came in that time."""
        try:
            if not self.ready(seconds):
                return False
            self._raw.consume_input()
            return bool(list(iter(self._raw.notifies, None)))
        except psycopg.Error as error:
            raise unavailable(self.location, self._said(error)) from None

    def run(self, *statements: Statement, commits: bool = False) -> list[list[Any]]:
        """Run statements in one round trip, and return the rows of all of them.

        With `commits`, a lost answer is `outcome_unknown`.
        """
        self._check_not_severed()
        try:
            results = self._exchange(statements)
        except (psycopg.Error, OSError) as error:
            self._close()
            raise_if_interrupt(error)
            if isinstance(error, TimeoutError) and not commits:
                raise unavailable(self.location, error) from None
            raise self._lost(self._said(error), commits) from None
        except BaseException:
            self._close()  # or the next statement would get this one's answer
            raise
        rows = []
        for result in results:
            if result.status == _FAILED:
                failure = self._failure(result, commits)
                if commits and any(done.command_status == b"COMMIT" for done in results):
                    raise outcome_unknown(
                        self.location, "the wait for the disk failed"
                    ) from failure
                raise failure
            if count := result.ntuples:
                rows += _decoded(result, count)
        if self._unreplicated:
            self._unreplicated = False
            raise outcome_unknown(self.location, "the wait for the standby was cancelled")
        return rows

    def prepare(self, *statements: str) -> None:
        """Spare the server parsing these again, on a session that no pooler shares."""
        self.run(*((_PREPARE + sql,) for sql in statements))
        self._prepared = {sql: sql[:40].encode() for sql in statements}

    def _send(self, statements: Sequence[Statement], pipelined: bool) -> None:
        raw = self._raw
        if pipelined:
            raw.enter_pipeline_mode()
        elif statements[0] is COMMIT:  # every read under the lock ends so, and this is quicker
            return raw.send_query(b"COMMIT")
        for sql, *values in statements:
            sent = [value if type(value) is bytes else str(value).encode() for value in values]
            formats = [type(value) is not int for value in values]  # numbers go as text
            if name := self._prepared.get(sql):
                raw.send_query_prepared(name, sent, formats, _BINARY)
            elif sql.startswith(_PREPARE):  # by the protocol, since SQL can't prepare a CALL
                text = sql.removeprefix(_PREPARE)
                raw.send_prepare(text[:40].encode(), text.encode())
            else:
                raw.send_query_params(sql.encode(), sent, None, formats, _BINARY)
        if pipelined:
            raw.pipeline_sync()

    def _exchange(self, statements: Sequence[Statement]) -> list[pq.abc.PGresult]:
        raw, deadline = self._raw, time.monotonic() + self._patience
        pipelined = len(statements) > 1
        self._send(statements, pipelined)
        results: list[pq.abc.PGresult] = []
        while True:
            while (unsent := raw.flush()) or raw.is_busy():
                if not self.ready(deadline - time.monotonic(), bool(unsent)):
                    silence = f"the server gave no answer in {self._patience:g} s"
                    raise TimeoutError(errno.ETIMEDOUT, silence)
                raw.consume_input()
            if (result := raw.get_result()) is None:
                if not pipelined:
                    return results
                if raw.status:
                    raise ConnectionError("the server closed the connection")
            elif pipelined and result.status == _SYNCED:
                raw.exit_pipeline_mode()
                return results
            else:
                results.append(result)

    def _lost(self, cause: str, commits: bool) -> StoreError:
        return (outcome_unknown if commits else Dropped)(self.location, cause)

    def _failure(self, result: pq.abc.PGresult, commits: bool) -> StoreError:
        state = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"").decode()
        message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        said = self._said(message.decode(errors="replace"))
        if state == _LOCK_TIMEOUT:
            return busy(self.location, self.timeout)
        if result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) != b"ERROR":
            return self._lost(said, commits)
        # Opening again finds the new tables, adds the functions, or reaches the new primary.
        outdated = state in (NO_TABLE, _NO_FUNCTION, _NO_STATEMENT, _READ_ONLY)
        error = (Stale if outdated else unavailable)(self.location, said)
        error.facts["sqlstate"] = state
        return error

    def rollback(self) -> None:
        with suppress(StoreError):  # a connection that has gone has rolled back
            if self.in_transaction:
                self.run(("ROLLBACK",))


def _decoded(result: pq.abc.PGresult, count: int) -> list[list[Any]]:
    loaders = [_LOADERS.get(result.ftype(at), bytes.decode) for at in range(result.nfields)]
    value = result.get_value
    return [
        [None if (raw := value(row, at)) is None else load(raw) for at, load in enumerate(loaders)]
        for row in range(count)
    ]
