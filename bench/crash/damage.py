"""Damages a small closed book in every simple way. Each answer must be the same, or an error."""

import random
from collections import Counter
from itertools import count, permutations

from leasebook import StoreError

from .client import TASKS, Client, send
from .machine import Directory, File, Process
from .records import Violation
from .simulation import PATH, open_book

_END = 1.8e9 + 1000


def _small_book(seed):
    rng, root, ticks = random.Random(seed), Directory(), count()
    clients = [Client(name, [peer], rng, ttl=20) for name, peer in ("ab", "ba")]
    book = open_book(Process(root), lambda: 1.8e9 + next(ticks), rng.randbytes(16))
    acknowledged = []
    with book:
        while book.head < 24:
            client = rng.choice(clients)
            answer = send(book, intent := client.next_intent())
            client.learn(intent, answer)
            acknowledged += [intent] * (answer["outcome"] == "applied")
    directory = root.cache["book"]
    files = {name: bytes(node.cache) for name, node in directory.cache.items() if name != "index"}
    index = directory.cache["index"].cache["2"]
    files |= {f"index/2/{name}": bytes(node.cache) for name, node in index.cache.items()}
    grants = [("acquire", {"task": task, "owner": "z", "key": "z"}) for task in TASKS]
    reads = [("inspect", {"task": task}) for task in TASKS]
    return files, [*reads, ("outbox", {"agent": "a"}), *acknowledged, *grants]


def _answers(files, questions):
    root = Directory({"book": Directory({"index": Directory({"2": Directory()})})})
    disk = Process(root)
    for name, content in files.items():
        parent, _, last = f"{PATH}/{name}".rpartition("/")
        disk.node(parent).change({last: File(content)})
    book = open_book(disk, lambda: _END)
    with book:
        for question in questions:
            yield send(book, question)


def _damages(files, rng):
    for name, content in files.items():
        for at in range(len(content)):
            flipped = bytearray(content)
            flipped[at] ^= 1 << rng.randrange(8)
            yield f"flip byte {at} of {name}", files | {name: bytes(flipped)}
            yield f"cut {name} at {at}", files | {name: content[:at]}


def _rearrangements(files):
    for name, content in files.items():
        yield f"delete {name}", {other: files[other] for other in files if other != name}
        yield f"duplicate {name}", files | {f"{name} copy": content}
        if name.endswith(".seg"):
            for first in range(1, 30):
                yield f"copy {name} to event {first}", files | {f"{first:020}.seg": content}
    for one, other in permutations(files, 2):
        yield f"copy {one} over {other}", files | {other: files[one]}
        if one < other:
            yield f"swap {one} and {other}", files | {one: files[other], other: files[one]}


def sweep(seed, share=1.0):
    rng, counts = random.Random(seed), Counter()
    files, questions = _small_book(seed)
    expected = list(_answers(files, questions))
    sample = (damage for damage in _damages(files, rng) if rng.random() < share)
    for source in (_rearrangements(files), sample):
        for what, damaged in source:
            try:
                for question, right, found in zip(
                    questions, expected, _answers(damaged, questions), strict=True
                ):
                    if found != right:
                        raise Violation(f"{what}: {question} gives {found}, not {right}")
                counts["same answers"] += 1
            except StoreError as error:
                only_derived = ".seg" not in what and "mark" not in what
                if error.code != "book_damaged" or only_derived:
                    raise Violation(f"{what}: {error}") from error
                counts["book_damaged"] += 1
            except (ValueError, TypeError, LookupError) as error:
                raise Violation(f"{what}: {error!r}") from error
    return counts
