import re

import msgpack
import pytest

import leasebook
from leasebook import replay
from leasebook.journal import locate
from leasebook.json_output import plain
from leasebook.lifecycle.operations import OPERATIONS
from leasebook.lifecycle.state.rows import ROWS
from leasebook.replay.records.format1 import LAYOUTS

from ..golden.books import Golden
from ..golden.plain_reader import read_book
from ..support import ROOT, as_far_as, trouble

GOLDEN = Golden("format-1")
EXPECTED = GOLDEN.expected


@pytest.mark.parametrize("store", ["files", "sqlite"])
def test_the_golden_book_opens_whole(store, place, tmp_path):
    location = GOLDEN.copied(store, place, tmp_path)
    assert replay.verify(location).head == EXPECTED["head"]
    assert as_far_as(plain(replay.state(location)), EXPECTED["state"]) == EXPECTED["state"]
    assert as_far_as(plain(list(replay.log(location))), EXPECTED["log"]) == EXPECTED["log"]
    with leasebook.open(location) as book:
        assert book.renew("tâche", owner="a", key="ka", expected_version=1).receipt.seq == 2
        assert book.acquire("u", owner="c", key="c").lease.generation > 10**15


def test_a_reader_written_from_the_format_page_reads_it():
    events, link = read_book(GOLDEN.path / "book")
    assert f"{len(events)}:{link.hex()}" == EXPECTED["head"]
    assert {event[0] for event in events} == set(LAYOUTS)
    assert len(list((GOLDEN.path / "book").glob("*.seg"))) > 1


def documented(heading):
    """By tag, the cells of the table of tags in that section of the format page."""
    page = (ROOT / "docs/format.md").read_text("utf-8")
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| (\d+) \| (.*) \|$", section)
    return {int(tag): cells.split(" | ") for tag, cells in rows}


def test_the_format_page_lists_every_intent_and_row_as_it_is_stored():
    assert documented("Records") == {
        tag: [kind.kind, ", ".join(kind.layout) or "none"] for tag, kind in OPERATIONS.items()
    }
    assert documented("Rows") == {
        tag: [kind.__name__.removesuffix("Row").lower(), ", ".join(kind.layout)]
        for tag, kind in ROWS.items()
    }
    assert documented("Format 1") == {
        tag: [", ".join(fields.split())]
        for tag, fields in LAYOUTS.items()
        if fields.split() != OPERATIONS[tag].layout
    }


def test_an_unknown_tag_is_too_new_not_damage(place):
    locate(location := place("files")).create(
        bytes(16), [[msgpack.packb([99, 1, 0, 0, True, None])]]
    )
    for read in (leasebook.open, replay.verify):
        with trouble("format_too_new"):
            read(location)
