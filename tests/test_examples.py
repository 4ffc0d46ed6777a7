"""The examples, and the code in the README and the docs, run as they stand."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.revisions import RELEASE
from leasebook import replay
from leasebook.cli import grammar

from .support import COMMAND, ROOT, missing, posix, program

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def output_of(example, *arguments):
    command = [sys.executable, ROOT / "examples" / example, *map(str, arguments)]
    return subprocess.check_output(command, text=True, timeout=120)


def test_the_demo():
    output = output_of("demo.py")
    total = sum(len(page.read_text("utf-8").split()) for page in PAGES[1:])
    assert f"the docs have {total:,} words" in output and "lapsed, succeeded" in output
    assert "KeyboardInterrupt" in output and "a disk that fails once" in output
    assert "again: replayed" in output and "verify: sound" in output


def test_eight_workers_killed_at_random_finish_500_tasks_exactly_once(tmp_path):
    assert output_of("worker_pool.py", tmp_path, 500).startswith("500 tasks done")
    finished = [entry for entry in replay.log(tmp_path) if entry.status == "done"]
    assert sorted(entry.task for entry in finished) == sorted(f"task-{n}" for n in range(500))
    assert any(entry.generation > 1 for entry in finished)
    assert replay.verify(tmp_path).ok


def test_the_fenced_table_rejects_the_stale_write(tmp_path):
    lines = output_of("fenced_table.py", tmp_path).splitlines()
    assert lines[1:] == ["generation 1 writes 'stale': rejected", "the table has fresh"]


def test_the_supervisor_gets_each_result(tmp_path):
    lines = sorted(output_of("supervisor.py", tmp_path).splitlines())
    assert [line.split()[1] for line in lines] == ["editor", "translator", "editor"]
    assert [handoff.state for handoff in replay.state(tmp_path).handoffs] == ["consumed"] * 3


def blocks(page, language):
    return blocks_in(page.read_text("utf-8"), language)


def blocks_in(text, language):
    return "\n".join(re.findall(rf"(?ms)^```{language}\n(.*?)^```", text))


def run_code(code, language, directory):
    path = f"{Path(COMMAND[0]).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-c", code] if language == "python" else ["bash", "-ec", code]
    environment = os.environ | {"PATH": path}
    return subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, timeout=60
    )


@posix
@pytest.mark.parametrize(
    ("page", "language"),
    [
        (page, language)
        for page in PAGES
        for language in ("python", "bash")
        if blocks(page, language)
    ],
    ids=lambda value: getattr(value, "stem", value),
)
def test_the_code_on_a_page_runs(page, language, tmp_path):
    done = run_code(blocks(page, language), language, tmp_path)
    assert done.returncode == 0, done.stderr


# By page and language: the refusal, the changelog's upgrade step, and that step as edits.
BREAKS = {
    ("docs/handoffs.md", "python"): (
        "lease_cas_mismatch",
        "Keep the key that adopted, and send it with every report.",
        {"key=secrets.token_hex())": "key=(mine := secrets.token_hex()))", '"result"': "mine"},
    ),
    ("docs/recovery.md", "bash"): (
        "source_active",
        "add `--fork` for a drill",
        {"--workers-stopped": "--workers-stopped --fork"},
    ),
}


def of_the_release(*words):
    done = subprocess.run([program("git"), *words], cwd=ROOT, capture_output=True, encoding="utf-8")
    return missing(f"this checkout lacks commit {RELEASE}") if done.returncode else done.stdout


@posix
@pytest.mark.parametrize(("language", "count"), [("python", 5), ("bash", 5)])
def test_the_code_in_the_released_docs_runs_but_for_the_breaks(language, count, tmp_path_factory):
    def run(code):
        return run_code(code, language, tmp_path_factory.mktemp("page"))

    listed = of_the_release("ls-tree", "--name-only", RELEASE, "README.md", "docs/").split()
    pages = {name: of_the_release("show", f"{RELEASE}:{name}") for name in listed if ".md" in name}
    programs = {name: code for name, text in pages.items() if (code := blocks_in(text, language))}
    assert len(programs) == count
    for name, code in programs.items():
        if known := BREAKS.get((name, language)):
            refusal, step, edits = known
            assert step in (ROOT / "CHANGELOG.md").read_text("utf-8")
            assert (done := run(code)).returncode and refusal in done.stderr
            for old, new in edits.items():
                code = code.replace(old, new)
        assert (done := run(code)).returncode == 0, (name, done.stderr)


def test_the_docs_name_every_command_and_their_links_lead_somewhere():
    manual = (ROOT / "docs/cli.md").read_text("utf-8")
    assert [name for name in grammar.every_command() if f"`{name}" not in manual] == []
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)
