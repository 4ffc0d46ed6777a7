"""One contract for every store."""

from contextlib import closing

import pytest

import leasebook
from leasebook.journal import Position, locate
from leasebook.journal.base import origin

from ..support import A, B, eager, python, records_of, trouble

ID = bytes(range(16))
RECORDS = [b"", b"\r\n\x1a\0", b"\xc1\xff" * 20, bytes(300_000)]


def append(journal, records):
    while True:
        read = []
        while not (turn := journal.begin())[1]:
            read += turn[0]
        if journal.append(records):
            journal.confirm()
            return read + turn[0]


@pytest.fixture
def empty(store, place):
    made = locate(place(store), timeout=0.3)
    assert made.create(ID)
    return made


def test_records_come_back_byte_for_byte_on_the_same_chain(empty):
    with closing(empty.open()) as writer, closing(empty.open()) as reader:
        append(writer, RECORDS[:1])
        append(writer, RECORDS[1:])
        assert append(reader, []) == RECORDS
        assert reader.head == writer.head == origin(ID).after(RECORDS)
        assert reader.latest() == 4
    assert records_of(empty.location) == (ID, RECORDS)


def test_any_record_can_be_read_and_any_commit_sought(empty):
    records = [b"%d" % number * (number % 7 * 300) for number in range(1, 1501)]
    with closing(empty.open()) as journal:
        for start in range(0, 1500, 3):
            append(journal, records[start : start + 3])
    with closing(empty.open()) as journal:
        assert append(journal, []) == records
        for seq in (*range(1, 1500, 37), 1500):
            assert journal.read(seq, 2)[0] == records[seq - 1]
        middle = origin(ID).after(records[:900])
        assert not journal.seek(Position(900, bytes(32)))
        assert not journal.seek(Position(1501, middle.hash))
        assert journal.seek(middle)
        assert append(journal, []) == records[900:]


def test_large_records_are_caught_up_on_a_few_at_a_time(empty):
    with closing(empty.open()) as writer, closing(empty.open()) as reader:
        for _ in range(12):
            append(writer, [bytes(1 << 20)])
        records, ready = reader.begin()
        assert (len(records) <= 4, ready) == (True, False)
        assert len(records + append(reader, [])) == 12


def test_a_turn_excludes_other_writers_until_it_ends(empty):
    with closing(empty.open()) as first, closing(empty.open()) as second:
        first.begin()
        with trouble("book_busy"):
            second.begin()
        first.abort()
    with closing(empty.open()) as third:
        append(third, [b"in"])
        assert third.head.seq == 1


@pytest.mark.parametrize(
    ("commits", "records", "size"),
    [
        (3, 1, 9),
        (1, 512, 9),
        (1, 513, 9),
        (6, 100, 9),
        (513, 1, 9),
        (30, 100, 150),
        (6, 1, 1 << 20),
    ],
)
def test_however_far_behind_it_was_a_handle_has_the_turn_just_when_it_says_so(
    empty, commits, records, size
):
    with closing(empty.open()) as behind, closing(empty.open()) as other:
        append(behind, [b"first"])
        for _ in range(commits):
            append(other, [bytes(size)] * records)
        while not behind.begin()[1]:
            assert append(other, []) == []
        other.seek(other.head)  # so that it takes the lock before it decides
        with trouble("book_busy"):
            other.begin()
        assert behind.append([b"last"])
        behind.confirm()
    assert len(records_of(empty.location)[1]) == commits * records + 2


def test_creation_is_all_or_nothing_and_never_replaces(store, place):
    def interrupted():
        yield [bytes(1 << 20)]
        yield [b"two"]
        raise KeyboardInterrupt

    target = locate(place(store))
    with pytest.raises(KeyboardInterrupt):
        target.create(ID, interrupted())
    with trouble("book_not_found"):
        target.open()
    assert target.create(ID, [[b"one"]])
    assert not target.create(bytes(16), [[b"other"]])
    assert records_of(target.location) == (ID, [b"one"])


def test_the_blobs_keeps_blobs_for_one_writer_at_a_time(empty):
    with closing(empty.open()) as first, closing(empty.open()) as second:
        with first.blobs.writing() as ours:
            with second.blobs.writing() as theirs:
                assert (ours, theirs) == (True, False)
            first.blobs.put("kept", b"0123456789")
            first.blobs.put("gone", b"x")
            first.blobs.remove(["gone"])
        assert second.blobs.names() == ["kept"]
        assert (second.blobs.read("kept", 8, 5), second.blobs.read("gone", 0, 1)) == (b"89", b"")


def test_a_missing_book_is_not_made_by_opening_it(store, place, tmp_path):
    with trouble("book_not_found"):
        leasebook.open(place(store))
    assert list(tmp_path.iterdir()) == []


def race(location, code):
    start = "print(); input(); book = leasebook.open(sys.argv[1], create=True); me = sys.argv[2]\n"
    racers = [python(start + code, location, number) for number in range(8)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    return sorted(racer.communicate()[0].strip() for racer in racers)


def test_eight_processes_racing_to_create_and_acquire_have_one_winner(store, place):
    code = "reply = book.submit([leasebook.Acquire('t', owner='same', key=me)])[0]\n"
    outcomes = race(place(store), code + "print(getattr(reply, 'code', 'won'))")
    assert outcomes == ["lease_held"] * 7 + ["won"]


def test_eight_identical_intents_make_one_event(location):
    outcomes = race(
        location, "r = book.acquire('t', owner='o', key='k'); print(r.outcome, r.receipt)"
    )
    assert [line.split()[0] for line in outcomes] == ["applied"] + ["replayed"] * 7
    assert len({line.partition(" ")[2] for line in outcomes}) == len(records_of(location)[1]) == 1


def test_a_new_handle_starts_from_the_checkpoint(location, clock, monkeypatch):
    with eager(location, clock) as book:
        for number in range(100):
            book.acquire(f"t{number}", **A)
    monkeypatch.setattr("leasebook.replay.fold.evolve", None)  # folding anything would fail
    with leasebook.open(location, clock=clock) as book:
        assert (book.head, book.inspect("t0").owner) == (100, "a")


def test_a_handle_follows_an_index_that_another_keeps_replacing(location, clock):
    with eager(location, clock) as busy, eager(location, clock, 10_000) as idle:
        for round in range(6):
            for number in range(40):
                busy.acquire(f"t{round}.{number}", **A)
            with leasebook.open(location, clock=clock) as other:
                busy.submit([leasebook.Acquire(f"u{round}.{n}", **B) for n in range(20)])
                for number in range(20):
                    busy.acquire(f"v{round}.{number}", **B)
                assert other.renew(f"t{round}.0", **A, expected_version=1).outcome == "applied"
            assert idle.inspect(f"t{round}.0").version == 2
    assert leasebook.replay.verify(location).derived == "agrees"


def test_a_closed_book_says_so(book):
    book.close()
    with trouble("store_unavailable"):
        book.inspect("t")
