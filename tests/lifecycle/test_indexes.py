"""The ordered sets, against a plain dictionary."""

from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from leasebook.lifecycle.state import indexes
from leasebook.lifecycle.state.indexes import FOREVER, Index, refile
from leasebook.lifecycle.state.tables import State

INDEX = Index("test")
keys, times = st.integers(0, 80), st.integers(0, 9) | st.just(FOREVER)
# A run of keys in a group, and their new time; None takes them out.
runs = st.tuples(st.sampled_from("gh"), keys, st.integers(1, 30), st.none() | times)


def empty():
    return State(lambda table: None, None)


def file(state, model, group, key, until):
    old = [(INDEX, group, key, model.pop((group, key), 0))]
    refile(state, old, [] if until is None else [(INDEX, group, key, until)])
    if until is not None:
        model[group, key] = until


@given(st.integers(3, 5), st.lists(st.tuples(runs, st.integers(-1, 9), keys), max_size=25))
@settings(max_examples=150)
def test_an_index_agrees_with_a_sorted_model_and_leaves_no_page_behind(page_entries, steps):
    state, model = empty(), {}
    with patch.object(indexes, "_PAGE_ENTRIES", page_entries):
        for (group, first, length, until), now, after in steps:
            for key in range(first, first + length):
                file(state, model, group, key, until)
            for name in "gh":
                live = sorted(key for (g, key), until in model.items() if g == name and until > now)
                assert list(INDEX.walk(state, name, now)) == live
                assert list(INDEX.walk(state, name, now, after)) == [k for k in live if k > after]
            pages = [page for _, page in state[indexes._PAGES].scan() if type(page) is tuple]
            assert all(0 < len(page[0]) <= page_entries for page in pages)
        for group, key in list(model):
            file(state, model, group, key, None)
    assert {name for name, _ in state[indexes._PAGES].scan()} <= {indexes._LAST_NUMBER}


class Counted:
    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __getitem__(self, key):
        self.reads += 1
        return self.rows[key]


def test_a_walk_reads_only_the_pages_above_what_is_live(monkeypatch):
    monkeypatch.setattr(indexes, "_PAGE_ENTRIES", 8)
    state, model, live = empty(), {}, [7, 2000, 3999]
    for key in range(4000):
        file(state, model, "g", key, 100)
    for key in set(range(4000)) - set(live):  # so that times have to fall in the pages above
        file(state, model, "g", key, 10)

    def walked(now):
        pages = Counted(state[indexes._PAGES])
        return list(INDEX.walk(State(lambda table: pages, None), "g", now)), pages.reads

    (everything, all_pages), (found, pages) = walked(9), walked(10)
    assert (everything, found) == (list(range(4000)), live)
    assert all_pages > 500 and pages <= 6 * len(live)
    assert walked(100) == ([], 1)
