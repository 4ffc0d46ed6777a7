"""Whatever the bytes, a reader gives an answer, `book_damaged` or `format_too_new`."""

import ast
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leasebook
from leasebook import replay
from leasebook.journal import locate
from leasebook.journal.base import origin
from leasebook.journal.files import frames
from leasebook.replay.audit.entries import entry
from leasebook.replay.records.codec import decode

from ..support import ROOT, first_segment, records_of

GOLDEN = ROOT / "tests/golden/format-1"
BOOK_ID, RECORDS = records_of(GOLDEN / "book")
TRANSCRIPT = (ROOT / "tests/lifecycle/rules-2.txt").read_text("ascii").splitlines()
OF_FORMAT_2 = [
    msgpack.packb(ast.literal_eval(line.split(None, 1)[1])) for line in TRANSCRIPT if line[0] == " "
]
each_format = pytest.mark.parametrize("records", [RECORDS, OF_FORMAT_2], ids=["1", "2"])
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.integers(0, 40)
    | st.text(max_size=4)
    | st.floats()
    | st.binary(max_size=4)
)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=4), max_leaves=6)
bombs = st.sampled_from(
    [
        b"\xdd\xff\xff\xff\xff",
        b"\xc6\xff\xff\xff\xff",
        b"\x91" * 5000,
        b"\xdf\x7f\xff\xff\xff",
        b"\x81\x90\x00",
    ]
)


@contextmanager
def only_known_trouble():
    try:
        yield
    except leasebook.StoreError as error:
        assert error.code in ("book_damaged", "format_too_new")


def spliced(draw, content):
    at = draw(st.integers(0, len(content)))
    return (
        content[:at] + draw(st.binary(max_size=8) | bombs) + content[at + draw(st.integers(0, 8)) :]
    )


@st.composite
def mutated(draw, records):
    """The place of a sound record, and that record with bytes or one value changed."""
    at = draw(st.integers(0, len(records) - 1))
    if draw(st.integers(0, 3)) == 0:
        return at, spliced(draw, records[at])
    inner = row = msgpack.unpackb(records[at])
    while (
        isinstance(inner[spot := draw(st.integers(0, len(inner) - 1))], list)
        and inner[spot]
        and draw(st.booleans())
    ):
        inner = inner[spot]
    inner[spot] = draw(values)
    return at, msgpack.packb(row)


@each_format
@given(st.data())
@settings(max_examples=500)
def test_the_record_reader(records, data):
    record = data.draw(st.binary(max_size=40) | bombs | mutated(records).map(lambda pair: pair[1]))
    with only_known_trouble():
        assert entry(decode(record, 1)).seq == 1


@each_format
@given(st.data())
@settings(max_examples=120)
def test_a_book_with_a_forged_record(records, data):
    at, record = data.draw(mutated(records))
    with tempfile.TemporaryDirectory() as location:
        locate(location).create(BOOK_ID, [[*records[:at], record, *records[at + 1 :]]])
        with only_known_trouble():
            assert replay.verify(location).seq >= at
        for read in (replay.state, replay.report):
            with only_known_trouble():
                read(location)


@given(st.binary(max_size=30) | bombs | values.map(msgpack.packb))
def test_a_frame_with_a_valid_checksum_around_anything(body):
    content = frames.frame(body, 1, 0, bytes(8), 100)
    assert frames.follow(content, 100, origin(BOOK_ID), 9, 1000)[0] == []
    frame = frames.parse_frame(content, 100)
    assert frame is None or all(type(record) is bytes for record in frame.records)


@given(st.data())
@settings(max_examples=150)
def test_the_frame_reader(data):
    with tempfile.TemporaryDirectory() as top:
        shutil.copytree(GOLDEN / "book", book := Path(top, "book"))
        path = data.draw(st.sampled_from([first_segment(book), first_segment(book), book / "mark"]))
        path.write_bytes(spliced(data.draw, path.read_bytes()))
        with only_known_trouble():
            assert records_of(book)[1] == RECORDS
        with only_known_trouble(), leasebook.open(book) as opened:
            assert opened.head == len(RECORDS)
        assert leasebook.repair(book).kept <= len(RECORDS)
