"""Turns scopes as they are typed in some directory into scopes from the project's root."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile

from leasebook.journal.local import paths
from leasebook.lifecycle import globs, limits, values
from leasebook.lifecycle.refusals import invalid

from .finding import scope_root
from .repositories import enclosing, upward, within


def from_root(scopes: Iterable[str], directory: str, location: str) -> list[str]:
    """The scopes to store in the book at `location`, for those given in `directory`."""
    typed = [values.line("scopes", scope, limits.PATH_CHARS) for scope in scopes]
    if not typed:
        return []
    here = os.path.realpath(paths.shown(directory))
    if not os.path.isdir(here):
        raise invalid("workspace", f"{here!r} is not a directory")
    if (root := scope_root(here, location)) is None:
        return [scope + "/" * _is_directory(here, scope) for scope in typed]
    start = here if within(here, root) else root  # as for Git, outside its work tree
    return [stored for scope in typed for stored in _stored(scope, start, root)]


def files_from_root(names: Iterable[str], directory: str, location: str) -> list[str]:
    """The paths by which scopes know these files. One that is outside the project has none.

    A file in another worktree of the repository has the same path as here, and a link has two.
    """
    here = os.path.realpath(paths.shown(directory))
    root, found = scope_root(here, location) or here, []
    for name in names:
        if "\0" in name:
            raise invalid("paths", f"has {name!r}, which is not a path")
        named = os.path.join(here, os.path.expanduser(name))
        parent, last = os.path.split(named)
        link = os.path.normpath(os.path.join(os.path.realpath(parent), last))
        for place in dict.fromkeys((link, os.path.realpath(named))):
            if top := _root_above(place, root, location):
                whole = name.endswith("/") or os.path.isdir(place)
                found.append(os.path.relpath(place, top).replace(os.sep, "/") + "/" * whole)
    return found


def paths_from_root(typed: Iterable[str], location: str) -> Iterator[str]:
    """As `files_from_root`, for paths that were typed here. One that is unclear is refused."""
    root = scope_root(here := os.path.realpath("."), location)
    for path in typed:
        if not path:
            raise invalid("path", "must not be empty")
        if root is None:
            yield path.rstrip("/" + os.sep) + "/" * (path.endswith("/") or os.path.isdir(path))
            continue
        start = here if within(here, root) else root
        _expect_one_reading("path", path, start, root)
        if not (names := files_from_root([path], start, location)):
            raise invalid("path", f"{path!r} is outside {root}, the root of scopes")
        yield from names


def _root_above(place: str, root: str, location: str) -> str | None:
    nearest = next(filter(os.path.isdir, upward(place)), root)
    if (other := scope_root(nearest, location)) and other != root:
        ours, theirs = (next(enclosing(top), None) for top in (root, other))
        if ours and theirs and ours.common_dir == theirs.common_dir:
            root = other
    return root if within(place, root) else None


def _is_directory(here: str, scope: str) -> bool:
    return os.path.isdir(os.path.join(here, scope.replace("\\", "/")))


def _stored(scope: str, here: str, root: str) -> Iterator[str]:
    path = scope.replace("\\", "/")
    path = os.path.expanduser(path).replace("\\", "/") if path.startswith("~/") else path
    drive, rest = os.path.splitdrive(path)
    if scope != scope.strip() or (not drive and re.match("[A-Za-z]:/", path)):
        yield scope  # the book refuses these, and a directory in front would hide why
        return
    if rest.startswith("/"):
        place = os.path.realpath(drive + "/")
    else:
        place = here
        _expect_one_reading("scopes", path, here, root)
    named = place
    patterns = set()  # the places whose last segment was typed, and so may hold wildcards
    for segment in rest.split("/"):
        if segment == "..":
            named = place = os.path.dirname(place)
        elif segment not in ("", "."):
            patterns.add(named := os.path.join(place, segment))
            place = os.path.realpath(named)
            if within(named, root) and not within(place, root):
                place = named  # what a link reaches outside the root has no other name in it
    if not within(place, root):
        raise invalid("scopes", f"has {scope!r}, which is outside {root}, the root of scopes")
    whole = path.endswith(("/", "/.")) or os.path.isdir(place)
    yield _spelled(place, root, patterns) + "/" * whole
    if not whole and os.path.islink(named) and named != place and within(named, root):
        yield _spelled(named, root, patterns)  # a write may go through the link, or replace it


def _spelled(place: str, root: str, patterns: set[str]) -> str:
    below_root = takewhile(lambda above: not within(root, above), upward(place))
    names = [(os.path.basename(above), above in patterns) for above in below_root]
    return "/".join([".", *(name if typed else globs.escaped(name) for name, typed in names[::-1])])


def _expect_one_reading(field: str, path: str, here: str, root: str) -> None:
    """Refuse a scope that looks as if it had been written from the root."""
    first = path.partition("/")[0]
    if first in (".", "..") or os.path.lexists(os.path.join(here, first)):
        return
    if os.path.lexists(os.path.join(root, first)):
        down = os.path.relpath(here, root).replace(os.sep, "/")
        up = os.path.relpath(root, here).replace(os.sep, "/")
        raise invalid(
            field,
            f"has {path!r}, but {first!r} is at the root and not here. Paths start from here: "
            f"for {path!r} at the root, write '{up}/{path}'; for '{down}/{path}', write './{path}'",
        )
