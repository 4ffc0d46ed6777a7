import sys

import pytest

import leasebook
from leasebook.codex import CodexHost

from ..support import linux
from .programs import run_offline


@linux
@pytest.mark.slow
def test_delivery_to_a_closed_an_open_and_an_archived_thread_of_the_real_binary(tmp_path):
    assert run_offline("codex_journey", tmp_path, "codex") == "delivered\n"


@pytest.mark.parametrize("program", ["import sys; sys.stdin.read()", "pass", "print('not JSON')"])
def test_a_codex_that_hangs_or_fails_is_not_observed_and_delivers_nothing(directory, program):
    host = CodexHost([sys.executable, "-c", program], timeout=0.3)
    with leasebook.open(directory, hosts={"codex": host}) as book:
        for agent in "ab":
            book.register(agent)
        id = book.request(sender="a", receiver="b", key="k", brief="Do").handoff.id
        book.bind("b", key="k", host="codex", thread="one")
        assert book.route("b").selected.reachability == "not_observed"
        with pytest.raises(leasebook.Refused, match="delivery_failed"):
            book.deliver(id)
        assert book.handoff(id).delivery == "failed"
