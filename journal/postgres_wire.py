"""A PostgreSQL connection on which every wait is bounded and no error shows the password.

It uses psycopg's libpq layer, because the cursor layer can't stop waiting for a silent server.
No commit relies on the session, so a pooler may change that between transactions.
"""

import select
import sys
import time
from binascii import a2b_hex
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import pq

from .base import StoreError, busy, outcome_unknown, unavailable

_BYTEA, _INTEGERS = 17, (20, 21, 23)
_DEFAULTS = {
    "application_name": "leasebook",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}


class Dropped(StoreError):
    """The connection is gone, and nothing was committed on it."""


def parameters(url: str, location: str) -> dict[str, Any]:
    try:
        return _DEFAULTS | psycopg.conninfo.conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        # libpq quotes the text that it could not parse, which may be the password.
        problem = "it is not a valid connection URL (percent-encode special characters)"
        raise unavailable(location, problem) from None


class Wire:
    def __init__(self, settings: dict[str, Any], location: str, timeout: float) -> None:
        self.location, self.timeout = location, timeout
        self._password = str(settings.get("password") or "")
        # Statements wait for a lock for `timeout`, so the server has the first word.
        self._patience = timeout + max(timeout / 2, 1)
        self._unreplicated = False
        failure = None
        try:
            self._connection = psycopg.connect(
                **{"connect_timeout": max(round(timeout), 2), **settings},
                client_encoding="UTF8",
                autocommit=True,
            )
        except (psycopg.Error, UnicodeError) as error:
            failure = self._said(error)
        if failure:  # raised out here, so that the original is not even its context
            raise unavailable(location, failure)
        self._raw = self._connection.pgconn
        self._raw.notice_handler = self._noticed

    def close(self) -> None:
        self._connection.close()

    @property
    def in_transaction(self) -> bool:
        return self._raw.transaction_status != pq.TransactionStatus.IDLE

    def _said(self, error: object) -> str:
        text = " ".join(str(error).split())
        return text.replace(self._password, "…") if self._password else text

    def _noticed(self, notice: pq.abc.PGresult) -> None:
        # A commit whose wait for the standby was cancelled reports success, with a warning.
        if notice.error_field(pq.DiagnosticField.SOURCE_FILE) == b"syncrep.c":
            self._unreplicated = True

    def ready(self, seconds: float, to_write: bool = False) -> bool:
        """Wait until there is something to read, or if asked, room to write."""
        socket = self._raw.socket
        if sys.platform == "win32":
            return any(select.select([socket], [socket] * to_write, [], max(seconds, 0)))
        poll = select.poll()
        poll.register(socket, select.POLLIN | select.POLLOUT * to_write)
        return bool(poll.poll(max(seconds, 0) * 1000))

    def await_notice(self, seconds: float) -> None:
        try:
            if self.ready(seconds):
                self._raw.consume_input()
                while self._raw.notifies():
                    pass
        except psycopg.Error as error:
            raise unavailable(self.location, self._said(error)) from None

    def text(self, value: str) -> str:
        return pq.Escaping(self._raw).escape_literal(value.encode()).decode()

    def run(
        self, sql: str, parameter: bytes | None = None, *, commits: bool = False
    ) -> list[list[Any]]:
        """Run statements in one round trip, and return the rows of all of them."""
        raw, deadline = self._raw, time.monotonic() + self._patience
        results = []
        try:
            if parameter is None:
                raw.send_query(sql.encode())
            else:
                raw.send_query_params(sql.encode(), [parameter], [_BYTEA], [pq.Format.BINARY])
            while True:
                while (unsent := raw.flush()) or raw.is_busy():
                    if not self.ready(deadline - time.monotonic(), bool(unsent)):
                        raise TimeoutError(f"the server gave no answer in {self._patience:g} s")
                    raw.consume_input()
                if (result := raw.get_result()) is None:
                    break
                results.append(result)
        except (psycopg.Error, OSError) as error:
            said = self._said(error)
            self.close()
            if commits:
                raise outcome_unknown(self.location, said) from None
            kind = StoreError if isinstance(error, TimeoutError) else Dropped
            raise kind("store_unavailable", unavailable(self.location, said).message) from None
        rows = []
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise self._failure(result, commits)
            if count := result.ntuples:
                rows += _decoded(result, count)
        if self._unreplicated:
            self._unreplicated = False
            raise outcome_unknown(self.location, "the wait for the standby was cancelled")
        return rows

    def _failure(self, result: pq.abc.PGresult, commits: bool) -> StoreError:
        state = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"").decode()
        message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        said = self._said(message.decode(errors="replace"))
        if state == "55P03":
            return busy(self.location, self.timeout)
        if result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) != b"ERROR":
            if commits:
                return outcome_unknown(self.location, said)
            return Dropped("store_unavailable", unavailable(self.location, said).message)
        error = unavailable(self.location, said)
        error.facts["sqlstate"] = state
        return error

    def rollback(self) -> None:
        with suppress(StoreError):  # a connection that has gone has rolled back
            if not self._connection.closed and self.in_transaction:
                self.run("ROLLBACK")


def blob(content: bytes) -> str:
    return f"decode('{content.hex()}','hex')"


def _bytes(value: bytes) -> bytes:
    return a2b_hex(value[2:]) if value[:2] == b"\\x" else pq.Escaping().unescape_bytea(value)


def _decoded(result: pq.abc.PGresult, count: int) -> list[list[Any]]:
    kinds = map(result.ftype, range(result.nfields))
    loaders: list[Any] = [
        _bytes if kind == _BYTEA else int if kind in _INTEGERS else bytes.decode for kind in kinds
    ]
    value = result.get_value
    return [
        [None if (raw := value(row, at)) is None else load(raw) for at, load in enumerate(loaders)]
        for row in range(count)
    ]
