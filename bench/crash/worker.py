"""A real client process.

It writes each intent to its diary before sending it, and each answer after. Started again, it
first sends the intent that has no answer.
"""

import json
import multiprocessing
import os
import random
import time

import leasebook

from .client import Client, send

TTL = 0.3
# Enough that some are free, since those of a killed worker stay taken until they lapse.
TASKS = [f"task-{number}" for number in range(40)]


def read_diary(path, last_bytes=None):
    """The pairs of intent and answer, and the intent that has no answer."""
    seen, pending = [], None
    with open(path, "rb") as diary:
        if last_bytes:
            diary.seek(max(os.path.getsize(path) - last_bytes, 0))
            diary.readline()
        for line in filter(lambda line: line.endswith(b"!\n"), diary):
            entry = json.loads(line[:-2])
            if isinstance(entry, list):
                pending = entry
            elif pending:
                seen.append((pending, entry))
                pending = None
    return seen, pending


def work(location, name, peers, path, seed, offset):
    diary = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    seen, intent = read_diary(path, last_bytes=20_000)
    client = Client(name, peers.split(","), random.Random(seed), TTL, TASKS)
    for pair in seen[-20:]:
        client.learn(*pair)
    book, parent = None, multiprocessing.parent_process()
    while parent.is_alive():
        if intent is None:
            intent = client.next_intent()
            os.write(diary, f"\n{json.dumps(intent)}!\n".encode())
        try:
            book = book or leasebook.open(location, clock=lambda: time.time() + offset, timeout=2)
            answer = send(book, intent)
        except leasebook.StoreError as error:
            if error.code not in ("store_unavailable", "outcome_unknown", "book_busy"):
                raise
            time.sleep(0.01)
            continue
        os.write(diary, f"\n{json.dumps(answer)}!\n".encode())
        client.learn(intent, answer)
        intent = None
