"""Writes golden books that have every kind of event and end with leases and adoptions open.

Run with: python -m tests.golden.open_history DIRECTORY

It was run once, with the release of format 1, and uses that release's calls.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir, nullcontext
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import leasebook
from bench.servers import Postgres
from leasebook import copies, replay
from leasebook.journal import locate
from leasebook.journal.files import FileStore
from leasebook.lifecycle.commands import Seal
from leasebook.plain import plain

from ..conftest import Clock

HOST = SimpleNamespace(reachable=lambda thread: True, wake=lambda *_: nullcontext())
DAY = 86_400


def _leases(send, clock):
    a, b = {"owner": "a", "key": "ka"}, {"owner": "b", "key": "kb"}
    operator = {"by": "op", "key": "ko", "reason": "why"}
    version = send("acquire", task="tâche", **a, ttl=60, scopes=["lib/"], note="n").lease.version
    clock.step(1)
    send("renew", task="tâche", **a, expected_version=version)
    send("renew", task="tâche", **a, expected_version=version + 1, ttl=90, scopes=["*.md"])
    passed = send("transfer", task="tâche", **a, new_owner="b", new_key="kb", ttl=30).lease
    clock.step(-3600)
    send("release", task="tâche", **b, done=True, note="finished")
    send("reopen", task="tâche", **operator, generation=passed.generation)
    send("release", task="never", **a, expected_version=0)
    send("acquire", task="finished", **a)
    send("release", task="finished", **a, done=True)
    send("acquire", task="lapsed", **a, ttl=1, scopes=["old/"])
    clock.step(2)
    revoked = send("acquire", task="revoked", **a, ttl=DAY, scopes=["revoked/"]).lease
    send("revoke", task="revoked", **operator, generation=revoked.generation)
    send("claim", tasks=["finished", "claimed"], **a, ttl=DAY, note="c")
    # Format 1 took these two for different files.
    send("acquire", task="brackets", **a, ttl=DAY, scopes=["app/[id]/p"])
    send("acquire", task="escaped", **b, ttl=DAY, scopes=["app/[[]id]/p"])


def _handoffs(send, book):
    def request(key, **more):
        return send("request", sender="a", receiver="b", key=key, brief=key, **more).handoff.id

    def offer(task, ttl):
        send("acquire", task=task, owner="a", key="ka", ttl=DAY, scopes=[f"{task}/"])
        id = request(task, lease=[task, "ka"])
        if ttl:
            send("adopt", id=id, agent="b", key="kb", ttl=ttl)
        return id

    for agent in "ab":
        send("register", agent=agent)
    for thread in "xyz":
        send("bind", agent="b", key=thread, host="h", thread=thread)
    send("revoke_binding", agent="b", key="k", thread="y")
    send("archive_binding", agent="b", key="k", thread="z", host="h")
    b = {"agent": "b", "key": "kb"}
    id = request("consumed", data={"n": [1]}, inputs=["in.txt"], revision="r1", deadline=600)
    send("defer", id=id, **b, reason="later")
    send("adopt", id=id, **b)
    child = send("request", sender="b", receiver="a", key="part", brief="Part", parent=id)
    send("decline", id=child.handoff.id, agent="a", key="k", reason="no")
    send("report", id=id, agent="b", key="f", text="Done", data=2, artifacts=["in.txt"])
    send("consume", id=id, agent="a", key="k")
    send("cancel", id=offer("cancelled", DAY), agent="a", key="k", reason="enough")
    send("report", id=offer("reported", DAY), agent="b", key="result", text="No", failed=True)
    offer("abandoned", 1)
    request("expired", deadline=1)
    book.deliver(offer("offered", None))
    send("defer", id=request("deferred"), **b, reason="soon")
    for id in (offer("adopted", DAY), request("plain")):
        if book.handoff(id).state == "requested":
            send("adopt", id=id, **b)
        for key, text in (("p1", "Half"), ("p2", "Half"), ("p3", "Nearly")):
            send("report", id=id, agent="b", key=key, text=text, final=False)


def write(location, clock):
    """Returns each call with its receipt."""
    calls = []

    def send(op, **arguments):
        reply = getattr(book, op)(**arguments)
        calls.append({"op": op, "arguments": arguments, "receipt": plain(reply.receipt)})
        return reply

    locate(location).create(bytes(range(16, 32)))
    with leasebook.open(location, clock=clock, hosts={"h": HOST}) as book:
        send("acquire", task="before", owner="a", key="ka")
        copies._committed(book._core, Seal("backup", None))
        leasebook.restore(location, workers_stopped=True, clock=clock)
        _leases(send, clock)
        # Enough for a checkpoint.
        book.submit([leasebook.Acquire(f"n{n}", owner="n", key="k", ttl=1) for n in range(130)])
        with patch("leasebook.delivery.new_key", map(str, count()).__next__):
            _handoffs(send, book)
        clock.step(2)
        send("acquire", task="last", owner="a", key="ka", ttl=DAY)
    return calls


def _on_postgres(target):
    with Postgres() as server:
        leasebook.open(f"{server.url}?book=other", create=True).close()
        ((real,),) = server.sql("SELECT pg_get_functiondef('leasebook_now'::regproc)")
        define = "CREATE OR REPLACE FUNCTION leasebook_now() RETURNS bigint LANGUAGE sql AS"
        clock = Clock(lambda now: server.sql(f"{define} 'SELECT {round(now * 1e6)}'"))
        calls = write(f"{server.url}?book=golden", clock)
        server.sql(real)
        dump = subprocess.check_output([server.bin / "pg_dump", "-O", "--inserts", server.url])
    # Without psql's own commands, comments and the schema's name, it loads into any schema.
    text = re.sub(r"(?m)^(\\|--|SET |SELECT pg_catalog.set_config).*\n", "", dump.decode())
    target.write_text(re.sub(r"\n{3,}", "\n\n", text.replace("public.", "")).lstrip())
    return calls


def main(directory):
    (target := Path(directory).resolve()).mkdir()
    small = (*FileStore.__init__.__defaults__[:-1], 16_384)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("in.txt").write_bytes(b"in\r\n")
        with patch.object(FileStore.__init__, "__defaults__", small):
            calls = write("book", clock := Clock())
        assert calls == write(f"sqlite://{scratch}/book.sqlite", Clock())
        assert calls == _on_postgres(target / "book.sql")
        shutil.copytree("book", target / "book")
        shutil.copy("book.sqlite", target)
        expected = {"head": replay.verify("book").head, "clock": clock.now, "calls": calls}
        expected["state"] = plain(replay.state("book"))
    (target / "expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
