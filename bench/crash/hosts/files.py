"""A book's files are deleted, replaced and copied while a process has it open."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import leasebook

from ..checker import check
from ..client import send
from ..reader import read
from ..records import expect
from .stage import LONG_TTL


def _files(home):
    return sorted(path for path in home.rglob("*") if path.is_file())


# Each takes the directory that holds the book, an earlier copy of it, and the name of one file.


def copy_all(home, earlier, name):
    shutil.copytree(home, earlier.with_name("copy"))


def copy_one(home, earlier, name):
    shutil.copy(home / name, earlier.with_name("copy"))


def rename_and_back(home, earlier, name):
    home.rename(earlier.with_name("aside")).rename(home)


def delete_all(home, earlier, name):
    shutil.rmtree(home)


def empty(home, earlier, name):
    for path in home.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def delete_one(home, earlier, name):
    (home / name).unlink()


def unpack_over(home, earlier, name):
    """With tar itself, which unlinks each file before it writes it."""
    with tarfile.open(archive := earlier.with_name("earlier.tar"), "w") as packing:
        packing.add(earlier, ".")
    subprocess.run(["tar", "-xf", archive, "-C", home], check=True)


def copy_all_over(home, earlier, name):
    shutil.copytree(earlier, home, dirs_exist_ok=True)


def copy_one_over(home, earlier, name):
    shutil.copyfile(earlier / name, home / name)


def rename_one_over(home, earlier, name):
    (earlier / name).replace(home / name)


def rename_all_over(home, earlier, name):
    home.rename(earlier.with_name("aside"))
    earlier.rename(home)


_HARMLESS = (copy_all, copy_one, rename_and_back)
_REMOVALS = (delete_all, empty)
_REPLACEMENTS = (unpack_over, copy_all_over, copy_one_over, rename_one_over, rename_all_over)
CHANGES = (*_HARMLESS, *_REMOVALS, delete_one, *_REPLACEMENTS)


def _elsewhere(change, *arguments):
    subprocess.run([sys.executable, "-m", __name__, change.__name__, *arguments], check=True)


def _attempt(book, intent):
    try:
        return send(book, intent)
    except leasebook.StoreError as error:
        return {"outcome": error.code, "error": str(error)}


def _still_held(held):
    with suppress(leasebook.LeaseLost, leasebook.StoreError):
        held.check()
        return True
    return False


def _contend(stage, book, held):
    """The old handle and new ones ask for the same tasks. Returns the intents and answers."""
    location, witness, seen = stage.location, stage.witness, []
    if stage.rng.random() < 0.7:
        witness.send(location, ("inspect", {"task": "any"}))  # its closing may remove SQLite's log
    askers = [lambda intent: _attempt(book, intent), lambda intent: witness.send(location, intent)]
    for task in ("first", "second"):
        for ask in stage.rng.sample(askers, 2):
            seen.append((intent := stage.grant("asker", task), ask(intent)))
        answers = [answer for _, answer in seen[-2:]]
        expect(not all(it.get("held") for it in answers), "two holders at once:", task, answers)
        if any(answer.get("held") for answer in answers):
            found = witness.send(location, ("inspect", {"task": task}))
            expect(found.get("lease"), "a new process can't see a receipt:", answers, found)
    seen.append((intent := stage.grant("asker", held.task), witness.send(location, intent)))
    expect(not (seen[-1][1].get("held") and _still_held(held)), "two holders at once:", held)
    return seen


def _trial(stage, change, scratch):
    rng = stage.rng
    stage.new_book()
    home, earlier = stage.home, Path(scratch, "earlier")
    book = stage.open()
    for _ in range(rng.choice((1, 5, 150))):  # enough, sometimes, for an index
        stage.send(book, stage.grant("before"), "a call failed")
    if rng.random() < 0.5:
        book.close()  # which moves SQLite's log into the database
        book = stage.open()
    inside, anew = rng.random() < 0.7, change in _REMOVALS and rng.random() < 0.7
    where = "in the holder's process" if inside else "in another process"
    harmless = change in _HARMLESS
    ending = nullcontext() if harmless else suppress(leasebook.LeaseLost, leasebook.StoreError)
    back_up = partial(subprocess.run, ["cp", "-R", home, earlier], check=True)
    if behind := rng.random() < 0.6:
        back_up()
    with book, ending, book.hold("held", owner="holder", ttl=LONG_TTL) as held:
        if not behind:
            back_up()
        name = str(rng.choice(_files(earlier)).relative_to(earlier))
        sequel = ", with a copy that is behind" * behind + ", then a new book" * anew
        stage.begin(f"{change.__name__} ({name}) {where}{sequel}")
        change(home, earlier, name) if inside else _elsewhere(change, home, earlier, name)
        if anew:
            home.mkdir(exist_ok=True)
            leasebook.open(stage.location, create=True).close()
        after = _contend(stage, book, held)
        errors = [answer for _, answer in after if "error" in answer]
        stage.counts["store errors"] += len(errors)
        expect(not (harmless and errors), "a handle is wedged:", errors)
    if harmless:
        stage.seen += after
        stage.judge()
    elif any("receipt" in answer for _, answer in after):
        check(read(stage.location)[0], after)  # what came before may have gone with the files
    shutil.rmtree(home, ignore_errors=True)
    stage.counts["changes to files"] += 1


def run(stage, trials):
    for number in range(trials):
        with tempfile.TemporaryDirectory(dir=stage.directory) as scratch:
            _trial(stage, CHANGES[number % len(CHANGES)], scratch)


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:4]), sys.argv[4])
