import io
import json
import shutil
import sys

import pytest

from leasebook import cli
from leasebook.setup import worktrees

from ..support import first_segment, flip, linux, posix

pytestmark = posix


@pytest.fixture(autouse=True)
def leased(project):
    worktrees.install("git", "me", project.book)
    project.book.register("them")
    project.book.acquire("t", owner="them", key="k", scopes=["theirs/", "*.lock"], reads=["spec"])
    project.book.acquire("m", owner="me", key="k", scopes=["mine/"])


@pytest.fixture
def hook(project, monkeypatch, capsys):
    """Runs a hook in this process. Gives its status, and what it said on standard error."""

    def run(host, *options, raw=None, **event):
        event = {"hook_event_name": "PreToolUse", "cwd": str(project.top)} | event
        given = json.dumps(event).encode() if raw is None else raw
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(given)))
        status, said = cli.main(["hook", host, *options]), capsys.readouterr()
        assert said.out == ""
        return status, said.err

    return run


def writing(path, **more):
    return {"tool_name": "Write", "tool_input": {"file_path": str(path)}, **more}


def test_a_commit_is_refused_with_whose_until_when_and_how_to_ask(project):
    project.write({"theirs/a": "new", "spec": "new", "mine/a": "new"})
    until = project.book.inspect("t").expires_at.isoformat(timespec="seconds")
    said = project.refusal("-a", cwd=project.top / "mine")
    assert f"'theirs/a': 'them' holds 'theirs/' for task 't', until {until}" in said
    assert "leasebook handoff request --from me --to them" in said and "mine/a" not in said
    assert project.refusal("a", cwd=project.top / "mine") is None


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ("mv theirs/a mine/moved", "theirs/a"),
        ("mv mine/a theirs/moved", "theirs/moved"),
        ("rm theirs/b", "theirs/b"),
        ("mv mine/a spec", "spec"),
    ],
)
def test_renames_count_at_both_ends_and_so_do_deletions_and_reads(
    project, hook, monkeypatch, change, path
):
    project.git("config", "diff.relative", "true")
    project.git(*change.split())
    (below := project.top / "empty").mkdir()
    monkeypatch.chdir(below)
    status, said = hook("git")
    assert status == 1 and f"- {path!r}: 'them'" in said


@linux
def test_odd_file_names_are_judged_as_they_are_and_shown_as_text(project, hook):
    names = ["a b", "-x", "new\nline", "é語", "\x1b[2J", "[id]", "*", "{a,b}", "\udcff", '"q"']
    names += ["back\\slash", "..\\..", "C:\\x", "\\", " ", "~"]
    project.commit({"free/x": ""})
    project.write(dict.fromkeys(names, ""))
    project.git("add", "-A")
    assert hook("git") == (0, "")
    project.write({f"theirs/{name}": "" for name in names})
    project.git("add", "-A")
    status, said = hook("git")
    assert status == 1 and f"and {len(names) - 3} more" in said and "\x1b" not in said


def test_the_caller_is_the_option_then_the_variable_then_the_worktrees_name(
    project, hook, monkeypatch
):
    project.write({"theirs/a": "new"}, other := project.worktree("other"))
    assert "You have no name here" in project.refusal("-a", cwd=other)
    monkeypatch.chdir(other)
    worktrees.install("git", "them", project.book)
    project.git("add", "-A", cwd=other)
    monkeypatch.setenv("LEASEBOOK_AGENT", "me")
    assert [hook("git")[0], hook("git", "--agent", "them")[0]] == [1, 0]
    monkeypatch.delenv("LEASEBOOK_AGENT")
    assert project.refusal(cwd=other) is None


def test_a_merge_may_bring_anothers_work_but_not_change_it(project):
    other = project.worktree("other")
    project.commit(
        {"theirs/a": "top\n" + "a\n" * 9, "theirs/b": "theirs\n", "mine/a": "1\n"}, other
    )
    project.commit({"theirs/a": "a\n" * 9 + "end\n", "mine/a": "2\n"})
    assert "CONFLICT" in project.git("merge", "other", check=False).stdout
    project.write({"mine/a": "3\n", "theirs/b": "b\n"})
    assert "- 'theirs/b': " in project.refusal("-a")
    project.write({"theirs/b": "theirs\n"})
    assert project.refusal("-a") is None
    project.commit({"theirs/c": "more"}, other)
    project.git("merge", "--no-edit", "other")


def test_a_commit_in_a_submodule_is_judged_from_the_outer_root(project, hook, monkeypatch):
    project.git("-c", "protocol.file.allow=always", "submodule", "add", project.top, "theirs/sub")
    project.write({"free": "new"}, inner := project.top / "theirs/sub")
    project.git("add", "-A", cwd=inner)
    monkeypatch.chdir(inner)
    assert "- 'theirs/sub/free': " in hook("git")[1]


def test_an_edit_is_refused_by_whichever_name_leads_to_the_file(project, hook, monkeypatch):
    top, other = project.top, project.worktree("other")
    (top / "link").symlink_to("theirs")
    (top / "theirs/out").symlink_to(top.parent / "outside")
    for path in ("theirs/new/x", "THEIRS/a", "mine/../x.lock", "link/a", "theirs/out", "spec"):
        assert hook("claude", **writing(top / path))[0] == 2, path
    assert hook("claude", **writing(other / "theirs/a"))[0] == 2
    assert hook("claude", tool_name="NotebookEdit", tool_input={"notebook_path": "spec"})[0] == 2
    for path in (top / "mine/a", top / "free", top.parent / "theirs/a"):
        assert hook("claude", **writing(path)) == (0, "")
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(top))
    assert hook("claude", **writing(top / "spec", cwd="/"))[0] == 2
    project.book.release("t", owner="them", key="k")
    assert hook("claude", **writing(top / "spec")) == (0, "")


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        ("*** Delete File: ../theirs/a", 2),
        ("*** Update File: a\r\n*** Move to: ../theirs/moved\r", 2),
        ("*** Add File: b\n+x\n  *** Add File: ../x.lock ", 2),
        ("*** Update File: a\n@@\n *** Add File: ../spec\n+*** Add File: ../spec", 0),
    ],
)
def test_each_file_of_a_patch_is_checked(project, hook, lines, status):
    patch = {"command": f"*** Begin Patch\n{lines}\n*** End Patch"}
    where = str(project.top / "mine")
    assert hook("codex", tool_name="apply_patch", tool_input=patch, cwd=where)[0] == status


def test_what_cannot_be_checked_is_refused_unless_there_is_no_book(project, hook, monkeypatch):
    for raw in (b"", b"[]", b"\xff", b'{"hook_event_name": "PreToolUse", "tool_name": "Edit"}'):
        status, said = hook("claude", raw=raw)
        assert status == 2 and "bad input" in said
    for named in ("nowhere", "mine"):
        assert hook("claude", "--book", named, **writing("free"))[0] == 2
    flip(first_segment(project.book.location), 100)
    for host, status in (("git", 1), ("claude", 2)):
        found, said = hook(host, **writing("free"))
        assert found == status and "can't be checked" in said
    shutil.rmtree(project.book.location)
    assert hook("claude", **writing("spec")) == hook("git") == (0, "")


def test_an_agent_is_bound_to_its_latest_conversation_unless_a_user_has_bound_it(project, hook):
    def stop(thread, **more):
        event = {"hook_event_name": "Stop", "session_id": thread, "transcript_path": __file__}
        assert hook("codex", **event | more) == (0, "")
        (me,) = (agent for agent in project.book.agents() if agent.name == "me")
        return [binding.thread for binding in me.bindings if binding.status == "active"]

    assert [stop("1"), stop("2"), stop("1")] == [["1"], ["2"], ["1"]]
    assert stop("unsaved", transcript_path=None) == stop("child", agent_id="x") == ["1"]
    worktrees.remove("git")
    worktrees.install("git", "me", project.book)
    assert stop("2") == ["2"]
    project.book.revoke_binding("me", key="k", thread="2")
    assert stop("2") == []
    project.book.bind("me", key="k", host="codex", thread="chosen")
    assert stop("3") == ["chosen"]
    assert hook("codex", hook_event_name="Stop")[0] == 1  # not 2, which would prolong the turn
