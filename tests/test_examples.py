"""The examples, and the code in the README and the docs, run as they stand."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from leasebook import replay
from leasebook.cli import grammar

from .support import COMMAND, ROOT, posix

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def output_of(example, *arguments):
    command = [sys.executable, ROOT / "examples" / example, *map(str, arguments)]
    return subprocess.check_output(command, text=True, timeout=120)


def test_the_demo():
    output = output_of("demo.py")
    assert "finished 'build' at generation 2" in output
    assert "worker-1 was interrupted" in output and output.count(" finished '") == 4
    assert "late retry: replayed, held=False, 0 events written" in output
    assert "'Ship it'" in output and "verify: sound" in output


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
    return "\n".join(re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8")))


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
    path = f"{Path(COMMAND[0]).parent}{os.pathsep}{os.environ['PATH']}"
    program = [sys.executable] if language == "python" else ["bash", "-e"]
    command, environment = [*program, "-c", blocks(page, language)], os.environ | {"PATH": path}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()


def test_the_docs_name_every_command_and_their_links_lead_somewhere():
    manual = (ROOT / "docs/cli.md").read_text("utf-8")
    assert [name for name in grammar.every_command() if f"`{name}" not in manual] == []
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)
