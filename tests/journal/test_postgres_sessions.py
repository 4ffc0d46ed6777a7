"""Connections: which server they reach, what they cost it, and how they end."""

import signal
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path

import pytest

import leasebook
from bench.servers import Missing, PgBouncer, Postgres, until
from leasebook.journal import locate
from leasebook.journal.base import origin
from leasebook.lifecycle import decide

from ..support import A, B, missing, records_of, trouble
from .test_postgres_schema import ID, append, stale, turn

psycopg = pytest.importorskip("psycopg")

STRIDE = 97  # instructions between two that are interrupted


@pytest.fixture
def named(place):
    """A store with an empty book, whose sessions `sessions` can find."""
    location = place("postgres")
    store = locate(f"{location}&application_name={location.rpartition('=')[2]}", timeout=60)
    store.create(ID)
    return store


def sessions(server, store, condition="true"):
    sql = f"SELECT pid FROM pg_stat_activity WHERE application_name = %s AND {condition}"
    return server.sql(sql, [store.name])


def listening(server):
    return server.sql("SELECT pid FROM pg_locks WHERE classid = 27747 AND mode = 'ShareLock'")


def test_a_client_that_has_stopped_waiting_stops_listening(postgres, named):
    def listens():
        return set(listening(postgres)) & set(sessions(postgres, named))

    with leasebook.open(named.location) as book:
        for task in "tu":  # the second wait needs a new listener
            book.acquire(task, **A)
            waiter = threading.Thread(target=book.acquire, args=[task], kwargs=B | {"wait": 60})
            waiter.start()
            until(listens, "the waiter to listen")
            book.release(task, **A)
            waiter.join()
            assert book.inspect(task).owner == "b"
            until(lambda: not listens(), "the listener to end", 15)


def test_a_waiter_leaves_no_listener_behind_in_a_pool(postgres):
    try:
        bouncer = PgBouncer(postgres)
    except Missing as what:
        missing(what)
    url = f"postgresql://bench@127.0.0.1:{bouncer.port}/postgres"
    with bouncer, psycopg.connect(url, autocommit=True, prepare_threshold=None) as neighbour:
        (store := locate(f"{url}?book=waited")).create(ID)
        with closing(store.open()) as journal:
            journal.pause(0)
        assert neighbour.execute("SELECT pg_listening_channels()").fetchall() == []


@pytest.mark.parametrize(
    "option",
    [
        "client_encoding=LATIN1",
        "client_encoding=auto",
        "target_session_attrs=any",
        "connect_timeout=30&keepalives=0&sslmode=disable&load_balance_hosts=random",
        "options=-cclient_encoding%3DSJIS%20-cbytea_output%3Descape%20-cbackslash_quote%3Doff",
        "options=-cstandard_conforming_strings%3Doff%20-cdefault_transaction_isolation%3Dserializable",
    ],
)
def test_libpq_options_are_taken(postgres, option):
    name = f"本'\\$1{option.encode().hex()[-60:]}"
    with leasebook.open(f"{postgres.url}?{option}&book={name}", create=True) as book:
        assert [book.acquire(f"任务{n}", **A).receipt.seq for n in range(5)] == [1, 2, 3, 4, 5]
    assert postgres.sql("SELECT seq FROM leasebook_books WHERE name = %s", [name]) == [(5,)]


def test_the_primary_is_found_among_several_hosts_before_and_after_a_switchover(postgres):
    with Postgres() as first, Postgres(standby_of=first) as second:
        hosts = f"127.0.0.1:{second.port},127.0.0.1:{first.port}"
        location = f"postgresql://bench@{hosts}/postgres?book=b"
        backwards = f"postgresql://bench@127.0.0.1:{first.port},127.0.0.1:{second.port}/postgres"
        second.sql("SELECT pg_wal_replay_pause()")
        with (
            leasebook.open(location, create=True) as book,
            leasebook.open(f"{backwards}?book=b&target_session_attrs=any") as other,
        ):
            book.acquire("t", **A)
            assert len(records_of(location)[1]) == 1
            second.sql("SELECT pg_wal_replay_resume()")
            until(lambda: first.sql("SELECT 1 FROM pg_stat_replication"), "the standby")
            first.restart_as_standby()
            with trouble("store_unavailable"):
                book.acquire("u", **A)
            assert leasebook.replay.verify(location).seq == 1
            second.sql("SELECT pg_promote()")
            assert other.acquire("u", **B).receipt.seq == 2
            assert book.inspect("u").owner == "b"


def test_a_reconnected_handle_checks_the_server_again(postgres):
    with Postgres() as server, ExitStack() as stack:
        (store := locate(f"{server.url}?book=b")).create(ID, [[b"one"], [b"two"]])
        writer, unsynced = (stack.enter_context(closing(store.open())) for _ in "ab")
        reader = stack.enter_context(closing(store.open(readonly=True)))
        append(writer, [])
        assert list(reader.scan()) == [[b"one", b"two"]]
        server.sql("TRUNCATE leasebook_books, leasebook_commits RESTART IDENTITY")
        store.create(ID, [[b"one"], [b"another"]])
        server.stop()
        server.start()
        for _ in range(2):
            with pytest.raises(leasebook.StoreError):
                writer.read(2, 1)
        with stale():
            reader.read(2, 1)
        server.stop()
        server.settings.append("fsync=off")
        server.start()
        with trouble("store_unavailable") as caught:
            unsynced.begin()
        assert "fsync" in caught.value.message


def test_each_kind_of_outage_has_a_code_that_waiters_retry_on(postgres):
    def unavailable(why):
        for call in (store.open, lambda: store.open(readonly=True), lambda: store.create(ID)):
            with trouble("store_unavailable") as caught:
                call()
            assert why in caught.value.message

    def opened():
        with suppress(leasebook.StoreError):
            return store.open()

    with Postgres("max_connections=5", "superuser_reserved_connections=0") as server:
        (store := locate(f"{server.url}?book=b")).create(ID)
        with ExitStack() as stack:
            journals = [stack.enter_context(closing(until(opened, "a slot"))) for _ in range(5)]
            unavailable("too many clients")
            server.process.send_signal(signal.SIGTERM)  # waits for its clients
            until(lambda: "shutdown" in (server.home / "log").read_text(), "the shutdown")
            unavailable("shutting down")
            append(journals[0], [], tentative=True)
            turn(journals[1], tentative=False)
            server.kill()
            with trouble("outcome_unknown"):
                journals[1].append([b"lost"])
            for call in (journals[0].begin, journals[1].begin, journals[2].latest) * 2:
                with trouble("store_unavailable"):
                    call()
        server.restart_as_standby()
        server.stop()
        (server.home / "log").unlink()
        options = "-chot_standby=off", "-clisten_addresses=127.0.0.1", "-k", "", f"-p{server.port}"
        server.spawn(server.bin / "postgres", "-D", server.data, *options)
        until(lambda: "standby mode" in (server.home / "log").read_text(), "the recovery")
        unavailable("the database system is")


class Interrupt(BaseException):
    pass


def at_instruction(number, action, work):
    """Run `work`, with `action` before that instruction of the store's code. False if it ended."""
    seen, home = count(), str(Path(leasebook.journal.__file__).parent)

    def trace(frame, event, argument):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(seen) == number:
            action()
        return trace if frame.f_code.co_filename.startswith(home) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return next(seen) > number


def life(store):
    with closing(store.open()) as journal:
        append(journal, [b"locked"])
        with journal.blobs.writing():
            journal.blobs.put("blob", b"")
        append(journal, [b"alone"], tentative=True)


@pytest.fixture
def fresh(postgres, named, monkeypatch):
    """Empties the book, so that each round runs the same instructions, however slowly."""
    monkeypatch.setattr("leasebook.journal.postgres.journal._LAG_US", 3_600_000_000)

    def empty():
        head = origin(ID)
        session.execute(f"UPDATE {named.name}.leasebook_books SET seq = %s, hash = %s", head)
        session.execute(f"DELETE FROM {named.name}.leasebook_commits")

    with psycopg.connect(postgres.url, autocommit=True) as session:
        yield empty


def test_an_exception_at_any_instruction_leaves_no_session(postgres, named, fresh):
    def interrupt():
        raise Interrupt

    caught = []  # their frames keep the connections from being collected
    for number in count(0, STRIDE):
        fresh()
        try:
            if not at_instruction(number, interrupt, lambda: life(named)):
                break
        except Interrupt as error:
            caught.append(error)
        named.disconnect_all()
    assert len(caught) > 20
    idle = "state = 'idle' AND query = ''"  # interrupted within `connect`, before any statement
    until(lambda: not sessions(postgres, named, f"NOT ({idle})"), "the sessions to end")


def test_after_a_sever_at_any_instruction_a_twin_commits_and_the_handle_does_not(named, fresh):
    twin, severed = named.twin(), 0

    def handler():
        named.sever()
        with closing(twin.open()) as journal:
            append(journal, [b"handler"])

    for number in count(0, STRIDE):
        fresh()
        with closing(named.open()) as journal:

            def work(journal=journal):
                with suppress(leasebook.StoreError):
                    append(journal, [b"locked"])
                    append(journal, [b"alone"], tentative=True)

            if not at_instruction(number, handler, work):
                break
            with pytest.raises(leasebook.StoreError):
                append(journal, [b"late"])
        assert records_of(named.location)[1][-1] == b"handler"
        severed += 1
    assert severed > 20


@pytest.mark.parametrize("tentative", [False, True])
def test_a_signal_handler_severs_a_call_that_waits_for_the_server(postgres, named, tentative):
    def signal_once_blocked():
        until(lambda: sessions(postgres, named, "wait_event_type = 'Lock'"), "the call to wait")
        time.sleep(0.02)  # longer than a decision stays good
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, lambda *_: named.sever())
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGUSR1, previous)
        journal, blocker = (stack.enter_context(closing(s.open())) for s in (named, named.twin()))
        append(journal, [], tentative)
        blocker.begin()
        threading.Thread(target=signal_once_blocked).start()
        with pytest.raises(leasebook.StoreError):
            while True:
                journal.begin()
                journal.append([b"severed"])
    until(lambda: not sessions(postgres, named), "the sessions to end")
    assert records_of(named.location) == (ID, [])


def test_a_commit_that_waited_for_a_reader_is_not_stored_with_its_old_time(postgres, named):
    def abort_once_blocked():
        until(lambda: sessions(postgres, named, "wait_event_type = 'Lock'"), "the commit to wait")
        postgres.sql("SELECT setval(%s, 3600000000)", [clock])
        reader.abort()

    clock = f"{named.name}.clock"  # a statement that is already running sees a sequence move
    postgres.sql(
        f"CREATE SEQUENCE {clock}; CREATE OR REPLACE FUNCTION {named.name}.leasebook_now() "
        f"RETURNS bigint LANGUAGE sql AS 'SELECT last_value FROM {clock}'"
    )
    with closing(named.open()) as writer, closing(named.open()) as reader:
        turn(writer, tentative=True)
        writer.now_us = 1
        reader.begin()
        (thread := threading.Thread(target=abort_once_blocked)).start()
        assert not writer.append([b"decided an hour ago"])
        thread.join()


def test_a_batch_that_is_slow_to_decide_keeps_its_turn(place, monkeypatch):
    def slowly(*arguments):
        time.sleep(0.01)
        return decide(*arguments)

    monkeypatch.setattr("leasebook.journal.postgres.journal._IDLE_SECONDS", 1)
    monkeypatch.setattr("leasebook.commit.turns.decide", slowly)
    with leasebook.open(place("postgres"), create=True) as book:
        replies = book.submit([leasebook.Acquire(str(number), **A) for number in range(130)])
    assert all(reply.held for reply in replies)
