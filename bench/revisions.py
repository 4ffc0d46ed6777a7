"""The package as a Git revision or the working tree has it, in a directory for `PYTHONPATH`."""

import compileall
import io
import shutil
import subprocess
import tempfile
import tomllib
import zipfile
from pathlib import Path

from .servers import Missing

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "c383086"


def install_tree(destination, source=ROOT):
    """Copies the packages to where an installer would put them, and compiles them as it would."""
    project = tomllib.loads((source / "pyproject.toml").read_text("utf-8"))
    for package, folder in sorted(project["tool"]["setuptools"]["package-dir"].items()):
        target = Path(destination, *package.split("."))
        shutil.copytree(source / folder, target, ignore=shutil.ignore_patterns("__pycache__"))
    if not compileall.compile_dir(Path(destination, "leasebook"), quiet=1):
        raise SyntaxError(f"the source in {source} does not compile")


def install_revision(destination, revision=RELEASE):
    """As `install_tree`, from a commit. Raises `Missing` if Git can't provide it."""
    if not (git := shutil.which("git")):
        raise Missing("git was not found")
    command = [git, "archive", "--format=zip", "--end-of-options", revision]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise Missing(f"this checkout lacks commit {revision} ({reason})")
    with tempfile.TemporaryDirectory() as source:
        with zipfile.ZipFile(io.BytesIO(done.stdout)) as archive:
            archive.extractall(source)
        install_tree(destination, Path(source))
