"""Which book a command finds, and where its scopes start, compared with the real Git."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

import leasebook
from leasebook.cli import main

from ..support import COMMAND, WINDOWS, git, posix, program


@pytest.fixture
def at(tmp_path, monkeypatch, capsys):
    """Runs a command in a directory under `tmp_path`, and returns its JSON."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)

    def run(directory, line, *more):
        monkeypatch.chdir(tmp_path / directory)
        main([*line.split(), *map(str, more), "--format", "json"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def stored(at):
    """The scopes that an acquire stores, or its refusal."""

    def run(directory, scope, *more):
        reply = at(directory, "acquire t --owner a --scope", scope, *more)
        if not reply["ok"]:
            return reply
        at(directory, "release t --owner a --key", reply["key"], *more)
        return reply["lease"]["scopes"]

    return run


def repository(path, *directories):
    for directory in (".", *directories):
        (path / directory).mkdir(parents=True, exist_ok=True)
    git(path, "init")
    git(path, "commit", "--allow-empty", "-m", "First")
    return path


@pytest.fixture
def main_tree(tmp_path, at):
    path = repository(tmp_path / "main", "src/deep", "docs", "app/[id]", "a*/{x,y}")
    at("main", "init")
    return path


def add_submodule(tmp_path, outer, path):
    source = repository(tmp_path / "source")
    git(outer, "-c", "protocol.file.allow=always", "submodule", "add", source, path)


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    top = tmp_path_factory.mktemp("layouts")
    first = repository(top / "main", "src/deep", "hollow/.git", "dangling", "garbled", "nested")
    git(first, "worktree", "add", "../linked")
    git(first / "nested", "init")
    git(top, "clone", "--bare", "main", "bare.git")
    git(top / "bare.git", "worktree", "add", "../of-bare")
    git(top, "clone", "--bare", "main", "main/inner.git")
    git(top, "init", "--separate-git-dir", "apart.git", "apart")
    add_submodule(top, first, "lib/sub")
    git(
        repository(top / "moved", 'the "tree" #1/src'),
        "config",
        "core.worktree",
        '../the "tree" #1',
    )
    git(repository(top / "each", "tree/src"), "config", "extensions.worktreeConfig", "true")
    git(top / "each", "config", "--worktree", "core.worktree", "../tree")
    git(repository(top / "unchecked", "src"), "config", "core.bare", "true")
    (first / "dangling/.git").write_text("gitdir: ../../nowhere\n")
    (first / "garbled/.git").write_text("../.git\n")
    for directory in ("linked/src", "of-bare/src", "apart/src", "plain/src", "main/lib/sub/src"):
        (top / directory).mkdir(parents=True)
    return top


def git_says(directory, question):
    words = [program("git"), "rev-parse", question]
    done = subprocess.run(words, cwd=directory, capture_output=True, text=True)
    return None if done.returncode else (directory / done.stdout.rstrip("\n")).resolve()


@posix
@pytest.mark.parametrize(
    ("directory", "environment"),
    [
        *(
            (directory, "")
            for directory in (
                *("main/src/deep", "main/.git", "main/.git/refs/heads", "main/hollow"),
                *("main/nested", "main/lib/sub/src", "main/inner.git/refs", "linked/src"),
                *("main/.git/worktrees/linked", "bare.git", "bare.git/hooks", "of-bare/src"),
                *("apart/src", 'moved/the "tree" #1/src', "moved", "each/tree/src"),
                *("unchecked/src", "plain/src"),
            )
        ),
        ("plain/src", "GIT_DIR={}/main/.git"),
        ("main/src", "GIT_DIR={}/bare.git"),
        ("plain", "GIT_DIR=../linked/.git"),
        ("bare.git", "GIT_DIR=."),
        ("plain/src", "GIT_DIR={}/bare.git GIT_WORK_TREE=.."),
        ("main/src/deep", "GIT_WORK_TREE={}/main/src"),
        ("plain/src", "GIT_DIR={}/main/.git GIT_WORK_TREE={}/main"),
        ("plain", "GIT_DIR={}/main/.git GIT_COMMON_DIR={}/bare.git"),
        ("main/src", "GIT_COMMON_DIR={}/apart.git"),
        ("main/src/deep", "GIT_CEILING_DIRECTORIES={}/main"),
        ("main/src/deep", "GIT_CEILING_DIRECTORIES=relative::{}/main/src/"),
        ("main/src", "GIT_CEILING_DIRECTORIES={}/main/src:{}"),
    ],
)
def test_the_book_and_the_root_are_where_git_says(
    layouts, at, stored, monkeypatch, directory, environment
):
    for setting in environment.split():
        monkeypatch.setenv(*setting.replace("{}", str(layouts)).split("="))
    here = layouts / directory
    common, top = git_says(here, "--git-common-dir"), git_says(here, "--show-toplevel")
    book = at(here, "init")["book"]
    try:
        assert book == str(common / "leasebook" if common else here / ".leasebook")
        below = here.relative_to(top) if top and here.is_relative_to(top) else "."
        assert stored(here, "x") == [os.path.normpath(f"{below}/x")]
    finally:
        shutil.rmtree(book)


@posix
@pytest.mark.parametrize(
    ("directory", "git_dir"), [("main/dangling", ""), ("main/garbled", ""), ("main/src", ".git")]
)
def test_what_git_refuses_gives_no_book(layouts, at, monkeypatch, directory, git_dir):
    if git_dir:
        monkeypatch.setenv("GIT_DIR", git_dir)
    assert git_says(layouts / directory, "--git-common-dir") is None
    before = set(layouts.rglob("*"))
    for command in ("init", "acquire t --owner a --scope x"):
        error = at(layouts / directory, command)
        assert error.get("code") == "book_not_found" and "Git repository" in error["message"]
    assert set(layouts.rglob("*")) == before


@posix
def test_a_worktree_without_its_repository_can_name_a_book(tmp_path, directory, stored):
    (tmp_path / "mounted/src").mkdir(parents=True)
    (tmp_path / "mounted/.git").write_text("gitdir: /on/the/host\n")
    assert stored("mounted/src", "a.py", "--book", directory) == ["src/a.py"]


@posix
def test_a_hook_that_changes_directory_keeps_its_book_and_root(main_tree, tmp_path, at):
    git(main_tree, "worktree", "add", "../linked")
    (tmp_path / "linked/src").mkdir()
    (hook := main_tree / ".git/hooks/pre-commit").parent.mkdir(exist_ok=True)
    hook.write_text(
        f"#!/bin/sh\ncd src && {shlex.join(COMMAND)} acquire t --owner a --scope a.py\n"
    )
    hook.chmod(0o755)
    git(tmp_path / "linked", "commit", "--allow-empty", "-m", "Second")
    assert at("main", "inspect t")["lease"]["scopes"] == ["src/a.py"]


def test_finding_the_book_and_the_root_starts_no_process(main_tree):
    code = """if True:
        import sys
        from leasebook.cli import main
        starting = ("subprocess.Popen", "os.posix_spawn", "os.fork", "os.exec", "os.system")
        sys.addaudithook(lambda event, _: event in starting and sys.exit(9))
        sys.exit(main("acquire t --owner a --scope a.py".split()))
    """
    subprocess.run([sys.executable, "-c", code], cwd=main_tree / "src", check=True)


def test_one_file_has_one_name_in_every_directory_and_worktree(main_tree, tmp_path, at):
    git(main_tree, "worktree", "add", "inner")
    (main_tree / "inner/src").mkdir()
    first = at("main", "acquire a --owner a --key k --scope src/a.py")
    at("main", "acquire b --owner b --key k")
    assert first["lease"]["scopes"] == ["src/a.py"]
    for directory in ("main/src", "main/inner/src"):
        for command in ("acquire c", "renew b --key k", "run c true"):
            refusal = at(directory, f"{command} --owner b --scope a.py")
            assert refusal.get("code") == "write_scope_conflict"


@posix
def test_scopes_are_stored_from_the_root(main_tree, tmp_path, stored):
    (main_tree / "link").symlink_to("src/deep")
    (main_tree / "id").symlink_to("app/[id]")
    (main_tree / "data").symlink_to(tmp_path)
    (main_tree / "NOTES").symlink_to("docs/notes")
    (tmp_path / "alias").symlink_to(main_tree)
    cases = {
        ("main", "."): ["**"],
        ("main/src", "."): ["src/"],
        ("main/src", ".."): ["**"],
        ("main/src", "deep"): ["src/deep/"],
        ("main/src", "new/"): ["src/new/"],
        ("main/src", "**/*.py"): ["src/**/*.py"],
        ("main/src", "..\\docs\\*.md"): ["docs/*.md"],
        ("main/src", "./docs/x"): ["src/docs/x"],
        ("main/src", "../../main/x"): ["x"],
        ("main/src", f"{main_tree}/docs/[ab]*"): ["docs/[ab]*"],
        ("main/src", f"{tmp_path}/alias/docs"): ["docs/"],
        ("alias/src", "x"): ["src/x"],
        ("main", "link/x"): ["src/deep/x"],
        ("main", "link/../x"): ["src/x"],
        ("main/link", "x"): ["src/deep/x"],
        ("main", "data/x"): ["data/x"],
        ("main", "NOTES"): ["NOTES", "docs/notes"],
        ("main", "id/p"): ["app/[[]id]/p"],
        ("main/app", "[id]/p"): ["app/[id]/p"],
        ("main/app/[id]", "p"): ["app/[[]id]/p"],
        ("main/a*/{x,y}", "*"): ["a[*]/[{]x,y}/*"],
    }
    assert {case: stored(*case) for case in cases} == cases


def test_a_directory_with_brackets_is_the_same_from_inside_and_outside(main_tree, at):
    at("main", "acquire a --owner a --scope app/[id]/p")
    assert (
        at("main/app/[id]", "acquire b --owner b --scope p").get("code") == "write_scope_conflict"
    )


def test_a_scope_that_could_mislead_is_refused(main_tree, tmp_path, stored):
    refusal = stored("main/src/deep", "docs/a.md")
    assert "'../../docs/a.md'" in refusal["message"]
    assert "'src/deep/docs/a.md'" in refusal["message"]
    for scope in ("../..", "../../main2/x", tmp_path / "x", "~/x"):
        assert "outside" in stored("main/src", scope)["message"]
    for scope in ("", " a", "a\n", "{a,b}", "C:/x", "a\udcff"):
        assert stored("main/src", scope)["field"] == "scopes"


def test_without_git_the_root_holds_the_book(tmp_path, directory, at, stored):
    (tmp_path / "project/src/inner").mkdir(parents=True)
    assert stored("project/src", "a.py", "--book", directory) == ["a.py"]
    assert stored("project/src", "../a.py", "--book", directory)["field"] == "scopes"
    outer = at("project", "init")["book"]
    assert stored("project/src", "a.py") == ["src/a.py"]
    assert stored("project/src", "a.py", "--book", directory) == ["src/a.py"]
    at("project/src/inner", "init")
    assert stored("project/src/inner", "a.py") == ["a.py"]
    assert stored("project/src/inner", "a.py", "--book", outer) == ["src/inner/a.py"]


def test_a_book_from_before_git_init_is_still_the_one(tmp_path, at, stored):
    (tmp_path / "project/src").mkdir(parents=True)
    book = at("project", "init")["book"]
    git(tmp_path / "project", "init")
    assert at("project/src", "init")["book"] == at("project/.git", "init")["book"] == book
    assert stored("project/src", "a.py") == ["src/a.py"]


def test_a_book_elsewhere_leaves_the_root_with_the_work_tree(main_tree, location, stored):
    assert stored("main/src", "a.py", "--book", location) == ["src/a.py"]


@pytest.mark.skipif(WINDOWS, reason="submodules need Git's shell")
def test_in_a_submodule_the_root_is_the_work_tree_that_owns_the_book(
    main_tree, tmp_path, directory, at, stored
):
    add_submodule(tmp_path, main_tree, "lib/my sub")
    sub, outer_book = "main/lib/my sub", main_tree / ".git/leasebook"
    assert stored(sub, "a.py") == stored(sub, "a.py", "--book", directory) == ["lib/my sub/a.py"]
    assert at(sub, "init")["book"] == str(main_tree / ".git/modules/lib/my sub/leasebook")
    assert stored(sub, "a.py") == ["a.py"]
    assert stored(sub, "a.py", "--book", outer_book) == ["lib/my sub/a.py"]
    leasebook.open(inside := tmp_path / sub / "tasks.book", create=True).close()
    assert stored(sub, "a.py", "--book", inside) == ["a.py"]


def test_a_repository_inside_another_does_not_borrow_its_book(main_tree, stored):
    repository(main_tree / "clone")
    assert stored("main/clone", "a.py")["code"] == "book_not_found"
    assert stored("main/clone", "a.py", "--book", main_tree / ".git/leasebook") == ["clone/a.py"]
