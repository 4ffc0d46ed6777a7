import pickle

import pytest

import leasebook
from leasebook import replay

from ..support import A, B, posix, python, refused, trouble


def test_a_book_in_memory_is_private_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with leasebook.open(":memory:") as one, leasebook.open(":memory:", create=True) as other:
        first = one.acquire("t", **A)
        assert other.acquire("t", **B).held
        for round in range(3):  # through several checkpoints
            one.submit([leasebook.Acquire(f"{round}.{n}", **A) for n in range(5000)])
        assert one.acquire("t", **A).receipt == first.receipt
        with refused("lease_held"):
            one.acquire("0.0", **B)
        with one.hold("u", owner="a", wait=1) as held:
            held.finish()
        assert [event.seq for event in one.watch(timeout=0)] == list(range(1, 15_004))
        with pytest.raises(TypeError):
            pickle.dumps(one)
    with trouble("book_not_found"):
        replay.verify(":memory:")
    assert list(tmp_path.iterdir()) == []


@posix
def test_it_stays_with_the_parent_of_a_fork():
    code = """
        import os
        book = leasebook.open(":memory:")
        book.acquire("t", owner="a", key="k")
        if not os.fork():
            try:
                book.acquire("u", owner="a", key="k", wait=600)
            except leasebook.StoreError as error:
                sys.exit(print(error.message))
        os.wait()
        print(book.renew("t", owner="a", key="k").receipt.seq)
    """
    child, parent = python(code).communicate(timeout=60)[0].splitlines()
    assert "forked" in child and parent == "2"
