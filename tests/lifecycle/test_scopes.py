from fnmatch import fnmatchcase
from functools import cache
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leasebook.lifecycle import globs

from ..support import A, B, refused


def overlap(first, second):
    return globs.overlap(globs.checked([first]), globs.checked([second]))


@pytest.mark.parametrize(
    ("first", "second", "path"),
    [
        ("my dir/**", "my dir/**", "my dir"),
        ("./a.py", "a.py", "a.py"),
        ("src\\a.py", "SRC//A.py", "src/a.py"),
        ("src", "src/a.py", "src/a.py"),
        ("src/", "src", "src"),
        (".", "deep/down", "deep/down"),
        ("**/test_*.py", "pkg/*_a.py", "pkg/test_a.py"),
        ("[A-C]x", "b?", "bx"),
        ("app/[[]id]/", "app/*/page", "app/[id]/page"),
        ("app/[id]/p", "app/[[]id]/p", "app/[id]/p"),
        ("app/[id]/*.tsx", "app/????/page.tsx", "app/[id]/page.tsx"),
        ("app/[user-id]", "app/[[]user-id]/p", "app/[user-id]/p"),
        ("app/[[...Slug]]/", "app/[[][[]...slug]]/p", "app/[[...slug]]/p"),
        (globs.escaped("{a,b}/*?[x]"), "*/*", "{a,b}/*?[x]"),
        (globs.escaped("a*"), "ab", None),
        ("app/[id]/p", "app/[no]/p", None),
        ("ΟΔΟΣ", "οδος", "οδοσ"),
        ("*.py", "*.md", None),
        ("*.py", "src/a.py", None),
        ("src", "*/a.py", None),
        ("src", "srcx/a", None),
        ("[!a]", "A", None),
        (".?", "?.", None),
    ],
)
def test_overlap(first, second, path):
    assert overlap(first, second) == overlap(second, first) == path


@pytest.mark.parametrize(
    "scope",
    [
        "/etc",
        "C:\\x",
        "\\\\host\\x",
        "~/x",
        "../x",
        "a/../b",
        "{a,b}",
        "",
        " a",
        "a[",
        "**.py",
        "a/" * 65,
        "*a" * 17,
    ],
)
def test_a_scope_that_cannot_be_honoured_is_refused_not_dropped(scope):
    with refused("invalid_argument"):
        globs.checked([scope])


def test_more_comparisons_than_the_limit_are_refused_before_any_is_made(live, monkeypatch):
    live.acquire("t", **A, scopes=[f"src/{number}.py" for number in range(1000)])
    assert live.acquire("u", **B, scopes=[f"src/{number}.md" for number in range(1000)]).held
    monkeypatch.setattr(globs, "_shared_path", None)
    with refused("invalid_argument"):
        live.acquire("v", **B, scopes=[f"**/{number}.c" for number in range(102)])


def matches(pattern, path):
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(matches(pattern[1:], path[skip:]) for skip in range(len(path) + 1))
    if not path or not (path[0] == pattern[0] or fnmatchcase(path[0], pattern[0].lower())):
        return False
    return matches(pattern[1:], path[1:])


# Long enough that two of the patterns below share a path only if they share one of these.
NAMES = ["a", "b", "c", "aa", "ab", "ba", "bb", "ca", "cb", "ac", "aba", "[ab]", "[!a]"]
PATHS = [path for depth in range(1, 5) for path in product(NAMES, repeat=depth)]
segments = st.sampled_from(
    ["a", "b", "A", "ab", "*", "?", "a*", "*a", "*b", "[ab]", "[!a]", "?b", "**"]
)
patterns = (
    st.lists(segments, min_size=1, max_size=3).filter(lambda p: len(p) < 3 or "**" in p).map(tuple)
)


@cache
def matched(pattern):
    return {path for path in PATHS if matches(pattern, path)}


def beneath(upper, lower):
    plain = not set("*?") & set("".join(upper))
    return plain and [s.lower() for s in lower[: len(upper)]] == [s.lower() for s in upper]


@given(patterns, patterns)
@settings(max_examples=150)
def test_overlap_agrees_with_brute_force(first, second):
    path = overlap("/".join(first), "/".join(second))
    nested = beneath(first, second) or beneath(second, first)
    assert (path is not None) == (nested or bool(matched(first) & matched(second)))
    if path:
        hits = [matches(pattern, path.split("/")) for pattern in (first, second)]
        assert any(hits) if nested else all(hits)


@given(st.lists(patterns.map("/".join), min_size=2, max_size=8))
@settings(max_examples=60)
def test_the_book_finds_every_conflict_that_comparing_all_pairs_does(live, scopes):
    for lease in live.leases(status="active"):
        live.release(lease.task, **A)
    granted = []
    for scope in scopes:
        if any(overlap(scope, other) for other in granted):
            with refused("write_scope_conflict"):
                live.acquire("loser", **B, scopes=[scope])
        else:
            granted += live.acquire(f"t{live.head}", **A, scopes=[scope]).lease.scopes


@pytest.mark.parametrize(
    "scope", ["**/*.md", "**/*d", "*/docs/**", "**/a?.MD", "**/test_*", "*/*/ss"]
)
def test_the_sieve_passes_every_scope_that_overlaps(scope):
    names = [
        "a.md",
        "A1.MD",
        "docs",
        "test_x",
        "*",
        "*.py",
        "*d",
        "?.m[cd]",
        "[id]",
        "md",
        "ß",
        "ſs",
    ]
    others = [f"src/{a}{b}" for a in names for b in ("", "/", *(f"/{name}" for name in names))]
    passed = {other for other in others if globs.sieve(scope)(other.casefold())}
    assert {other for other in others if globs.overlap(scope, other)} <= passed < set(others)
