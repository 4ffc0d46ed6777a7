import os
import shutil
import subprocess
import sys

import pytest

from . import journeys
from .support import ROOT, Cli, git, posix
from .test_examples import blocks

_NOT_SOURCE = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")


@posix
@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_works_beside_a_users_own_modules(source, tmp_path):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    checkout, project = tmp_path / "checkout", tmp_path / "project"
    shutil.copytree(ROOT, checkout, ignore=_NOT_SOURCE)
    pip, python = (
        (sys.executable, "-m", "pip", "--disable-pip-version-check"),
        tmp_path / "venv/bin/python",
    )
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", checkout)
        (wanted,) = tmp_path.glob("*.whl")
    else:
        for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
            git(checkout, *words)
        wanted = f"git+{checkout.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(*pip, "--python", python, "install", "--no-compile", wanted)
    shutil.rmtree(checkout)
    project.mkdir()
    for module in ("journal", "replay", "lifecycle", "authority"):
        (project / f"{module}.py").write_text("MINE = True\n")
    cli = Cli(command=[str(python.with_name("leasebook"))], cwd=project, PYTHONPATH=str(project))
    cli("init")
    for op in ("renew", "transfer", "release") if source == "wheel" else ("renew",):
        journeys.wrong_key(cli, op)
    assert "extra" in cli("list --book postgresql:///x?book=b", status=4)["message"]
    code = "import replay, leasebook.replay as r; print(replay.MINE, r.report('.leasebook')[:9])"
    assert run(python, "-c", code, cwd=project) == "True <!doctype\n"
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    (examples := tmp_path / "examples").mkdir()
    run(python, "-c", blocks(ROOT / "README.md", "python"), cwd=examples)
    run("env", f"PATH={path}", "bash", "-ec", blocks(ROOT / "README.md", "bash"), cwd=examples)
