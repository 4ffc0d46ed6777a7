"""Another process, which sends the intents that it is asked to and says what it learnt."""

import json
import subprocess
import sys

import leasebook

from ..client import send
from ..records import expect

TIMEOUT = 10  # for the lock: far longer than any commit, so reaching it means a lock was left taken


class Witness:
    def __init__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, location, intent, stay=False):
        """The answer, which has `error` after a `StoreError`. Closes the book unless `stay`."""
        print(json.dumps([location, intent, stay]), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        expect(line, "the other process died; its error is above")
        return json.loads(line)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self._process:
            self._process.kill()


def _serve():
    books = {}
    for location, intent, stay in map(json.loads, sys.stdin):
        try:
            if location not in books:
                books[location] = leasebook.open(location, timeout=TIMEOUT)
            if intent[0] == "leases":
                answer = {"statuses": {it.task: it.status for it in books[location].leases()}}
            else:
                answer = send(books[location], intent)
        except leasebook.StoreError as error:
            answer = {"outcome": error.code, "error": str(error)}
        if not stay and location in books:
            books.pop(location).close()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
