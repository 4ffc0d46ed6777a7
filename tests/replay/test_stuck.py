"""What the report lists as stuck."""

import re
import time
from datetime import UTC, datetime

import pytest

import leasebook
from leasebook import replay

from ..support import A, B

THEN = round(time.time()) - 100_000


def at(seconds):
    return datetime.fromtimestamp(THEN + seconds, UTC)


def stuck(location, **filters):
    section = re.search('<section id="stuck">.*?</section>', replay.report(location, **filters))[0]
    return dict(re.findall("<tr><td>(.*?)</td><td>.*?</td><td>(.*?)</td>", section))


@pytest.fixture
def handoff(directory):
    """Leaves a book whose workers all died long ago. Returns the name of its handoff."""
    seconds = 0
    with leasebook.open(directory, clock=lambda: THEN + seconds) as book:
        book.register("a")
        book.register("b")
        book.acquire("early", **A, ttl=10)
        book.acquire("rescued", **A, ttl=10)
        book.acquire("long", **A, ttl=1000)
        seconds = 100
        book.acquire("rescued", **B, ttl=50)
        id = book.request(
            sender="b", receiver="a", key="r", brief="Work", lease=("rescued", B["key"])
        ).handoff.id
        seconds = 110
        book.adopt(id, agent="a", key="adopted", ttl=50)
    return f"handoff {id[:12]}"


def test_the_tasks_of_workers_that_all_died_are_stuck(directory, handoff):
    with leasebook.open(directory) as book:
        assert [lease.status for lease in book.leases()] == ["expired"] * 3
        found = stuck(directory)
        assert set(found) == {"task early", "task long", "task rescued", handoff}
        assert "without a report" in found[handoff]
        book.acquire("long", **B, ttl=3600)
    tomorrow = at(200_000)
    assert "task long" not in stuck(directory) | stuck(directory, until=tomorrow)


def test_until_shows_what_was_stuck_then(directory, handoff):
    assert stuck(directory, until=at(-5)) == stuck(directory, until=at(9)) == {}
    assert set(stuck(directory, until=at(50))) == {"task early", "task rescued"}
    assert stuck(directory, until=at(50))["task early"].startswith("expired 40 s earlier")
    assert stuck(directory, until=at(105))[handoff] == "was not answered"
    assert set(stuck(directory, until=at(500))) == {"task early", "task rescued", handoff}


def test_the_other_filters_select_what_is_stuck(directory, handoff):
    assert set(stuck(directory, since=at(50))) == {"task long", "task rescued", handoff}
    assert set(stuck(directory, since=at(120), until=at(500))) == {"task rescued", handoff}
    assert set(stuck(directory, since=at(500))) == {"task long"}
    assert stuck(directory, since=at(2000)) == stuck(directory, kind="register") == {}
    assert set(stuck(directory, key="adopted")) == {"task rescued", handoff}
    assert set(stuck(directory, task="long")) == {"task long"}


def test_a_backup_is_judged_as_it_stood(directory, handoff, place):
    leasebook.copy(directory, backup := place("files"))
    assert set(stuck(backup)) == {"task early"}
