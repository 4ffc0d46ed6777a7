"""Databases of other releases, and books that are replaced or dropped under an open handle."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

import leasebook
from bench.servers import until
from leasebook.journal import locate

from ..support import ROOT, A, B, records_of, trouble

psycopg = pytest.importorskip("psycopg")

ID = bytes(range(16))
RELEASED = (ROOT / "tests/golden/format-1-open/book.sql").read_text("utf-8")
FUNCTIONS = (
    "SELECT proname, xmin::text FROM pg_proc WHERE pronamespace = current_schema()::regnamespace"
)


class Database:
    """A schema of its own, and a session that is not leasebook's."""

    def __init__(self, location, session):
        self.url, _, self.schema = location.rpartition("&book=")
        self.session = session

    def book(self, name):
        return f"{self.url}&book={name}"

    def sql(self, statement, values=None):
        cursor = self.session.execute(statement, values)
        return cursor.fetchall() if cursor.description else None

    def formats(self):
        return dict(self.sql("SELECT name, format FROM leasebook_books"))

    def append_as_version_1(self, number, previous):
        call = "SELECT leasebook_append(%s, %s, 0, 9e18::bigint, '1000', 1000, 'hash', 'body')"
        return self.sql(call, [number, previous])[0][0]


@pytest.fixture
def database(place):
    location = place("postgres")
    with psycopg.connect(location.rpartition("&")[0], autocommit=True) as session:
        yield Database(location, session)


@pytest.fixture
def released(database):
    database.sql(RELEASED)
    return database


def turn(journal, tentative):
    """Take a turn on the given path."""
    for _ in range(1000):
        if journal.begin()[1]:
            if journal.tentative == tentative:
                return
            journal.append([])
    raise AssertionError("the handle never took that path")


def append(journal, records, tentative=False):
    turn(journal, tentative)
    while not journal.append(records):
        turn(journal, tentative)


@contextmanager
def stale():
    with trouble("store_unavailable") as caught:
        yield
    assert type(caught.value).__name__ == "Stale"


@pytest.mark.parametrize("tentative", [False, True])
def test_the_first_commit_raises_the_format_of_that_book_alone(released, tentative):
    with closing(locate(released.book("golden")).open()) as journal:
        append(journal, [], tentative)
        assert (journal.format, released.formats()) == (1, {"golden": 1, "other": 1})
        append(journal, [b"new"], tentative)
        assert (journal.format, released.formats()) == (2, {"golden": 2, "other": 1})


@pytest.mark.parametrize("tentative", [False, True])
def test_an_open_handle_writes_nothing_into_a_newer_format(released, tentative):
    with closing(locate(location := released.book("golden")).open()) as journal:
        append(journal, [], tentative)
        released.sql("UPDATE leasebook_books SET format = 99")
        with stale():
            append(journal, [b"old"], tentative)
    assert released.sql("SELECT max(seq) FROM leasebook_commits") == [(193,)]
    with trouble("format_too_new"):
        leasebook.open(location)


def test_functions_are_added_once_beside_a_client_that_has_the_turn(released):
    before = released.sql(FUNCTIONS)
    assert leasebook.replay.verify(released.book("golden")).ok
    assert released.sql(FUNCTIONS) == before
    stores = [locate(released.book("golden"), timeout=60) for _ in range(6)]
    with released.session.transaction(), ThreadPoolExecutor(6) as pool:
        ((*_, link), _) = released.sql("SELECT * FROM leasebook_turn(1, 0, 1, 1, '0', '0')")
        list(pool.map(lambda store: store.open().close(), stores))
        assert released.append_as_version_1(1, link)
    after = released.sql(FUNCTIONS)
    assert set(before) < set(after)
    leasebook.open(released.book("third"), create=True).close()
    assert released.sql(FUNCTIONS) == after


def test_functions_are_added_where_the_tables_are(released):
    released.sql(f"CREATE SCHEMA {released.schema}_first")
    location = released.book("golden").replace("%3D", f"%3D{released.schema}_first,")
    leasebook.open(location).close()
    assert "leasebook_version" in dict(released.sql(FUNCTIONS))


def test_a_role_that_cannot_migrate_is_told_what_to_do_and_can_still_audit(released):
    role = released.schema
    released.sql(
        f"CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA {role} TO {role}; "
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {role} TO {role}"
    )
    worker = released.book("golden").replace("bench@", f"{role}@")
    with trouble("store_unavailable") as caught:
        leasebook.open(worker)
    assert "`leasebook init` once as a role that has CREATE" in caught.value.message
    assert leasebook.replay.verify(worker).ok
    leasebook.open(released.book("golden"), create=True).close()
    for location in (worker, worker.replace("=golden", "=new")):
        with leasebook.open(location, create=True) as book:
            assert book.acquire("a new task", **A).outcome == "applied"


def test_a_newer_schema_is_refused_and_left_alone(database):
    leasebook.open(database.book("b"), create=True).close()
    database.sql(
        "CREATE OR REPLACE FUNCTION leasebook_version() RETURNS integer LANGUAGE sql AS 'SELECT 99'"
    )
    for name in "bc":
        with trouble("format_too_new"):
            leasebook.open(database.book(name), create=True)
    assert database.sql("SELECT leasebook_version(), count(*) FROM leasebook_books") == [(99, 1)]


def test_a_replaced_book_is_kept_aside_to_be_read_and_takes_no_commit(released):
    location = released.book("golden").replace("bench@", "bench:hunter2@")
    store, (book_id, records) = locate(location), records_of(location)
    with closing(store.open()) as alone, closing(store.open()) as locking:
        append(alone, [], tentative=True)

        def batches():
            with closing(locate(location, timeout=0.05).open()) as writer, trouble("book_busy"):
                writer.begin()
            yield records_of(location)[1][:100]

        aside = store.replace(book_id, batches())
        with stale():
            append(alone, [b"late"], tentative=True)
        for call in (locking.begin, locking.latest, lambda: locking.read(1, 1)):
            with stale():
                call()
        assert not released.append_as_version_1(2, alone.head.hash)
    assert "hunter2" not in aside
    assert (records_of(location), records_of(aside)) == (
        (book_id, records[:100]),
        (book_id, records),
    )
    assert leasebook.replay.verify(aside).ok
    assert locate(aside).salvage().durable == 193
    for call in (lambda: leasebook.open(aside), lambda: locate(aside).replace(book_id, [])):
        with trouble("book_sealed"):
            call()


def test_replacing_is_all_or_nothing_and_mends_a_damaged_book(database):
    def interrupted():
        yield [b"new"]
        raise KeyboardInterrupt

    store = locate(location := database.book("é" * 200))
    with trouble("book_not_found"):
        store.replace(ID, [])
    store.create(ID, [[b"old"]])
    with pytest.raises(KeyboardInterrupt):
        store.replace(ID, interrupted())
    assert (records_of(location), len(database.formats())) == ((ID, [b"old"]), 1)
    database.sql("UPDATE leasebook_books SET format = 0, hash = ''; DROP TABLE leasebook_commits")
    first, second = store.replace(ID, [[b"first"]]), store.replace(ID, [[b"second"]])
    assert (records_of(second)[1], records_of(location)[1]) == ([b"first"], [b"second"])
    assert first != second


WIPES = {
    "schema": "DROP SCHEMA {0} CASCADE; CREATE SCHEMA {0}",
    "tables": "DROP TABLE leasebook_books, leasebook_commits, leasebook_blobs",
    "books": "DROP TABLE leasebook_books",
    "rows": "TRUNCATE leasebook_books, leasebook_commits RESTART IDENTITY",
    "row": "DELETE FROM leasebook_books",
}


@pytest.mark.parametrize("wipe", WIPES)
def test_a_book_that_was_dropped_and_made_again_has_one_holder(database, wipe):
    with leasebook.open(location := database.book("b"), create=True) as old:
        old.acquire("before", **A)
        database.sql(WIPES[wipe].format(database.schema))
        with leasebook.open(location, create=True) as new:
            with pytest.raises(leasebook.StoreError):
                old.acquire("t", **A)
            assert new.acquire("t", **B).receipt.seq == 1
    assert leasebook.replay.verify(location).ok


@pytest.mark.parametrize("reconnects", [False, True])
@pytest.mark.parametrize("name, book_id", [("copy", ID), ("b", bytes(16))], ids=["copy", "new"])
def test_a_handle_never_uses_another_book_that_got_its_number(database, name, book_id, reconnects):
    def checkpoint(journal):
        with journal.blobs.writing():
            journal.blobs.put("blob", b"")

    calls = [
        lambda journal: append(journal, [b"mine"], tentative=True),
        lambda journal: journal.read(1, 1),
        lambda journal: journal.latest(),
        lambda journal: journal.begin(),
        checkpoint,
    ]
    store = locate(f"{database.book('b')}&application_name={database.schema}")
    store.create(ID, [[b"one"]])
    journals = [store.open() for _ in calls]
    append(journals[0], [], tentative=True)
    database.sql(WIPES["rows"])
    locate(database.book(name)).create(book_id, [[b"one"]])
    if reconnects:
        sessions = "FROM pg_stat_activity WHERE application_name = current_schema()"
        database.sql(f"SELECT pg_terminate_backend(pid) {sessions}")
        until(lambda: not database.sql(f"SELECT 1 {sessions}"), "the sessions to end")
    for call, journal in zip(calls, journals, strict=True):
        with closing(journal), pytest.raises(leasebook.StoreError):
            call(journal)
    assert records_of(database.book(name)) == (book_id, [b"one"])


def test_an_older_dump_is_refused_by_a_handle_that_saw_more(released):
    with leasebook.open(location := released.book("golden")) as witness:
        witness.acquire("a new task", **A)
        released.sql(WIPES["schema"].format(released.schema))
        released.sql(RELEASED)
        with pytest.raises(leasebook.StoreError):
            witness.acquire("u", **A)
        with leasebook.open(location) as newcomer:
            newcomer.acquire("a new task", **B)
        with trouble("book_damaged"):
            witness.acquire("u", **A)
