"""A history with every kind of event. The golden books were written by it, and never change."""

from contextlib import nullcontext
from datetime import UTC, datetime
from types import SimpleNamespace

import leasebook
from leasebook.journal.files import FileStore

HOST = SimpleNamespace(reachable=lambda thread: True, wake=lambda *_: nullcontext())


def write(location, workspace, clock):
    FileStore(location, segment_bytes=2048).create(bytes(range(16)))
    (workspace / "in.txt").write_bytes(b"in\r\n")
    a, b, files = {"owner": "a", "key": "ka"}, {"owner": "b", "key": "kb"}, {"workspace": workspace}
    operator = {"by": "op", "key": "ko", "reason": "why", "generation": 2}
    with leasebook.open(location, clock=clock, hosts={"h": HOST}) as book:
        book.acquire("tâche", **a, ttl=60, scopes=["src/", "*.md"], expected_version=0, note="n")
        clock.step(1)
        book.renew("tâche", **a, expected_version=1)
        book.renew("tâche", **a, expected_version=2, ttl=90, scopes=["src/"])
        book.transfer("tâche", **a, new_owner="b", new_key="kb", expected_version=3, ttl=30)
        clock.step(-3600)
        book.release("tâche", **b, done=True, note="finished")
        book.reopen("tâche", **operator)
        book.release("never", **a, expected_version=0)
        book.claim(["u", "v"], **a, ttl=600, note="c")
        for agent in "ab":
            book.register(agent)
        for thread in "xyz":
            book.bind("b", key=thread, host="h", thread=thread)
        book.revoke_binding("b", key="k", thread="y")
        book.archive_binding("b", key="k", thread="z", host="h")
        ask = {"sender": "a", "receiver": "b", "brief": "Do it"}
        id = book.request(
            **ask, **files, key="1", data={"n": [1]}, inputs=["in.txt"], revision="r1",
            lease=("u", "ka"), deadline=600, thread="x", host="h",
        ).handoff.id  # fmt: skip
        book.defer(id, agent="b", key="k", reason="later")
        book.adopt(id, agent="b", key="kb", ttl=60, **files)
        book.report(id, agent="b", key="p", text="Half", final=False)
        child = book.request(
            sender="b", receiver="a", key="2", brief="Part", parent=id,
            deadline=datetime(2030, 1, 1, tzinfo=UTC),
        ).handoff.id  # fmt: skip
        book.decline(child, agent="a", key="k", reason="no")
        book.report(
            id,
            agent="b",
            key="f",
            text="Done",
            data=2,
            artifacts=["in.txt"],
            revision="r2",
            failed=True,
            **files,
        )
        book.consume(id, agent="a", key="k")
        book.revoke("u", **operator, force=True)
        id = book.request(**ask, key="3").handoff.id
        book.deliver(id)
        book.cancel(id, agent="a", key="k", reason="enough")
    leasebook.copy(location, location + "-backup")
    leasebook.restore(location + "-backup", workers_stopped=True, clock=clock)
    return location + "-backup"
