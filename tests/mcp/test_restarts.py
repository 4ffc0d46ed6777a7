"""What a server leaves when it ends or a call is cancelled, and what the next one is told."""

import asyncio
import json
import os
import signal
import stat
import time

import pytest

from leasebook import Refused
from leasebook.mcp import cancelling
from leasebook.mcp.tools import AgentTools

from ..support import files_of, git, in_a_loop, posix, refused
from .clients import agent

pytestmark = posix


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def news_of(tools):
    tools.before_a_call()
    tools.news.look()
    return tools.news.take()


def kill(tools):
    """Leave what a killed process would: its file, no lock, and leases that nobody renews."""
    tools.save()
    for held in tools.holds._kept:
        held._subject.end()
        held._subject._settled()
    tools._file._lock.release()


def ask(book, key="r", **more):
    book.register("lead")
    return book.request(sender="lead", receiver="a", key=key, brief="Work", **more).handoff.id


@in_a_loop
async def test_cancelled_calls_leave_the_line_take_nothing_and_lose_no_news(
    directory, tmp_path, live
):
    live.acquire("t", owner="b", key="k")
    async with agent("a", directory, tmp_path) as a:
        await a("acquire", task="mine")
        calls = [a("acquire", task="t", wait_seconds=50) for _ in range(40)]
        calls += [a("claim", tasks=["t"], wait_seconds=50), a("receive", wait_seconds=50)]
        waiting = list(map(asyncio.ensure_future, calls[::-1]))
        await until(lambda: len(live.waiting()) == 41)
        assert (await a("leases", task="t"))["waiting"][0] == {"owner": "a", "tasks": ["t"]}
        live.revoke("mine", by="op", key="k", generation=1, reason="r")
        for call in waiting:
            call.cancel()
        await until(lambda: not live.waiting())
        assert [loss["task"] for loss in (await a("inbox"))["news"]["lost"]] == ["mine"]
        live.release("t", owner="b", key="k")
        id = ask(live)
        assert (await a("leases"))["leases"] == []
        assert (live.inspect("t").generation, live.handoff(id).state) == (1, "requested")


def test_a_call_that_is_cancelled_as_it_succeeds_gives_back_what_it_took(live):
    tools, call = AgentTools(live, "a"), cancelling.Call()
    id, token = ask(live), cancelling.CURRENT.set(call)
    tools.acquire("t")
    tools.receive()
    cancelling.CURRENT.reset(token)
    call.finished.set()
    call.undo()
    assert live.inspect("t").status == "released"
    assert (live.handoff(id).state, live.handoff(id).attempts_left) == ("requested", 1)
    assert news_of(tools) == {"requests": [{"id": id, "sender": "lead"}]}


@in_a_loop
async def test_an_adoption_outlasts_signals_and_kills_and_its_key_stays_private(
    directory, tmp_path, live, state_home
):
    live.register("a")
    id, answers, keys, news = ask(live), [], set(), None
    for ending in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
        async with agent("a", directory, tmp_path) as a:
            answers += [await a("adopt", id=id), await a("acquire", task="t")]
            assert answers[-2].get("news") == news and "news" not in answers[-1]
            (saved,) = state_home.rglob("*.json")
            keys.update(hold["key"] for hold in json.loads(saved.read_text())["holds"])
            os.kill(a.pid, ending)
            await until(lambda: not is_running(a.pid))
        assert live.inspect("t").status == ("active" if ending == signal.SIGKILL else "released")
        released = {"task": "t", "generation": answers[-1]["generation"]}
        news = {"resumed": [{"id": id}], "released": [released]}
    async with agent("a", directory, tmp_path, ttl=3600) as a:
        assert live.inspect("t").expires_at.timestamp() > time.time() + 3000
        answers.append(await a("report", id=id, text="Done"))
        assert answers[-1]["news"] == {"resumed": [{"id": id}, {"task": "t"}]}
        for path in (state_home / "leasebook", *(state_home / "leasebook").rglob("*")):
            assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    assert [attempt.ending for attempt in live.handoff(id).attempts] == ["succeeded"]
    seen = json.dumps(answers).encode() + b"".join(files_of(directory).values())
    assert len(keys) == 4
    assert not [key for key in keys if key.encode() in seen or bytes.fromhex(key) in seen]


def test_a_server_that_starts_too_late_is_told_once_what_was_lost(book, clock):
    first = AgentTools(book, "a")
    first.adopt(id=(id := ask(book)))
    book.register("peer")
    for task in ("lapsed", "passed on"):
        first.acquire(task)
    offer = first.request(name="n", receiver="peer", brief="Take it", lease="passed on")["id"]
    news_of(first)
    kill(first)
    book.adopt(offer, agent="peer", key="k")
    clock.step(61)
    kill(AgentTools(book, "a"))  # one that was never called has told nobody
    lost = news_of(third := AgentTools(book, "a"))["lost"]
    assert [loss.get("id", loss["task"]) for loss in lost] == [id, "lapsed"]
    assert {loss["why"] for loss in lost} == {"this server found it expired as it started"}
    kill(third)
    assert news_of(AgentTools(book, "a")) == {}


def test_nothing_is_taken_from_a_live_server_or_under_another_name(live, state_home):
    (first := AgentTools(live, "a")).acquire("t")
    first.save()
    twin = AgentTools(live, "a")
    assert [other["pid"] for other in news_of(twin)["other_servers"]] == [os.getpid()]
    kill(first)
    for tools in (twin, AgentTools(live, "b")):
        assert news_of(tools) == {}
        with refused("lease_held"):
            tools.acquire("t")
    twin.close()
    AgentTools(live, "a").close()  # as in a host's health check
    assert news_of(AgentTools(live, "a")) == {"resumed": [{"task": "t"}]}


def test_a_server_works_where_it_can_keep_nothing(live, state_home, caplog):
    state_home.write_text("not a directory")
    assert AgentTools(live, "a").acquire("t")["outcome"] == "applied"
    assert "a restart will lose" in caplog.text


def test_requests_results_and_cancellations_are_news_once(book, clock):
    tools = AgentTools(book, "a", ttl=3600)
    ids = [ask(book, str(n), deadline=100 if n == 1 else None) for n in range(12)]
    told = [[item["id"] for item in news_of(tools)["requests"]] for _ in range(2)]
    assert told == [ids[:10], ids[10:]] and news_of(tools) == {}

    tools.adopt(id=ids[0])
    book.cancel(ids[0], agent="lead", key="k", reason="Not needed")
    clock.step(101)
    news = news_of(tools)
    reasons = {item["id"]: item["why"] for item in news["cancelled"]}
    assert reasons == {ids[0]: "Not needed", ids[1]: "its deadline passed"}
    assert [loss["id"] for loss in news["lost"]] == [ids[0]]

    id = tools.request(name="n", receiver="lead", brief="Do")["id"]
    for key in "12":
        book.adopt(id, agent="lead", key=key, ttl=10)
        clock.step(11)
        assert news_of(tools) == {"results": [{"id": id, "receiver": "lead", "state": "abandoned"}]}
        assert news_of(tools) == {}
        tools.retry(id=id)


def test_an_agent_reads_adds_paths_asks_who_and_finishes_for_a_while(live, tmp_path):
    git(tmp_path, "init")
    tools = AgentTools(live, "a", workspace=str(tmp_path))
    live.acquire("other", owner="b", key="k", scopes=["b/"], reads=["shared"])
    tools.acquire("t", scopes=["x"], reads=["shared"])
    with refused("write_scope_conflict"):
        tools.acquire("t", scopes=["y", "b/z"])
    outcomes = [tools.acquire("t", scopes=["y"], reads=["x", "z"])["outcome"] for _ in range(2)]
    lease = live.inspect("t")
    assert outcomes == ["applied", "replayed"]
    assert (lease.generation, lease.scopes, lease.reads) == (1, ("x", "y"), ("shared", "z"))
    for path, tasks in {"shared": ["other", "t"], "b/[id]": ["other"], "free": []}.items():
        assert [row["task"] for row in tools.leases(paths=[path])["leases"]] == tasks
    tools.release(task="t", done=True, again_after_seconds=3600)
    assert tools.leases(task="t")["leases"][0]["again_at"] == live.inspect("t").again_at is not None


def test_a_peer_that_cannot_be_woken_still_gets_the_request(live):
    live.register("b")
    answer = AgentTools(live, "a").request(name="n", receiver="b", brief="Do", wake=True)
    assert not answer["woken"] and "bound to no thread" in answer["why"]
    assert [handoff.id for handoff in live.inbox("b")] == [answer["id"]]


def test_a_refusal_says_how_to_get_the_revision_that_has_a_pinned_file(live, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    git(tmp_path, "init", "one")
    (one / ".gitattributes").write_text("* text eol=crlf")
    git(one, "add", ".")
    git(one, "commit", "-m", "First")
    git(one, "worktree", "add", two)
    (one / "a b.py").write_bytes(b"new\r\n")
    git(one, "add", ".")
    git(one, "commit", "-m", "Second")
    git(one, "tag", "v2")
    (one / "never committed").write_text("new")
    live.register("a")

    def refusal(key, revision, inputs=("a b.py",)):
        id = ask(live, key, inputs=inputs, revision=revision, workspace=one)
        with pytest.raises(Refused, match="inputs_not_ready") as caught:
            live.adopt(id, agent="a", key="k", workspace=two)
        return id, caught.value.message

    assert "matches" not in refusal("1", "v2", ["never committed"])[1]
    assert "lacks the handoff's revision '--help'" in refusal("2", "--help")[1]
    id, message = refusal("3", "v2")
    assert "'a b.py' matches at the handoff's revision 'v2'" in message
    git(two, *message.split("`")[1].split()[1:])
    assert live.readiness(id, workspace=two).inputs == {"a b.py": "available"}
    (two / "a b.py").write_text("changed here")
    assert "restore --source" in refusal("4", "v2")[1]


def test_a_repeated_adopt_replays_in_a_server_with_another_ttl(live, tmp_path):
    first = AgentTools(live, "a", ttl=60, workspace=str(tmp_path))
    first.before_a_call()
    assert first.adopt(id := ask(live))["outcome"] == "applied"
    kill(first)
    second = AgentTools(live, "a", ttl=90, workspace=str(tmp_path))
    second.before_a_call()
    assert second.adopt(id)["outcome"] == "replayed"
    assert second.report(id, text="Good")["state"] == "reported"
    second.close()
