import asyncio
import json
import os
import signal
from contextlib import asynccontextmanager

import pytest

from leasebook import replay

from .support import COMMAND, posix
from .test_aio import in_a_loop

mcp = pytest.importorskip("mcp")
pytestmark = posix


@asynccontextmanager
async def agent(name, directory, workspace, ttl=60, **options):
    """The SDK's client on a real server. Gives a function that calls a tool."""
    pid_file = workspace / f"{name}.pid"
    noting = 'echo $$ > "$0"; exec "$@"'
    words = [
        "-c",
        noting,
        str(pid_file),
        *COMMAND,
        "mcp",
        "--agent",
        name,
        "--book",
        directory,
        "--ttl",
        str(ttl),
    ]
    server = mcp.StdioServerParameters(command="sh", args=words, cwd=workspace)
    async with mcp.Client(server, **options) as client:

        async def call(tool, /, **arguments):
            result = await client.call_tool(tool, arguments)
            answer, (text,) = result.structured_content, result.content
            assert answer == ({"inbox": []} if text.text == "empty" else json.loads(text.text))
            assert result.is_error == ("code" in answer)
            sent = {"content", "structured_content", "is_error"}
            call.bytes = len(result.model_dump_json(include=sent, by_alias=True, exclude_none=True))
            return answer

        call.client, call.pid = client, int(pid_file.read_text())
        yield call


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@in_a_loop
async def test_tools_are_described_and_none_takes_an_identity_or_a_key(directory, tmp_path, mode):
    async with agent("a", directory, tmp_path, mode=mode) as a:
        tools = (await a.client.list_tools()).tools
        readers = {tool.name for tool in tools if tool.annotations.read_only_hint}
        assert readers == {"leases", "directory", "route", "inbox", "outbox", "show"}
        taken = {name for tool in tools for name in tool.input_schema["properties"]}
        assert not taken & {"owner", "sender", "key", "expected_version"}
        assert all(len(tool.description) > 50 for tool in tools)
        for arguments in (
            {"task": "t", "owner": "b"},
            {"task": "t", "scope": "x"},
            {"task": 1},
            {},
        ):
            assert (await a("acquire", **arguments))["code"] == "invalid_argument"
        assert await a("inbox") == {"inbox": []}
        assert a.bytes < 100


@in_a_loop
async def test_two_servers_contend_and_hand_work_over(directory, tmp_path, live):
    (tmp_path / "src").mkdir()
    (tmp_path / "spec.md").write_text("the spec")
    asking = {
        "name": "review",
        "receiver": "b",
        "brief": "Review",
        "lease": "t",
        "inputs": ["spec.md"],
    }
    async with agent("b", directory, tmp_path) as b:
        async with agent("a", directory, tmp_path) as a:
            assert (await a("acquire", task="t", scopes=["src"]))["generation"] == 1
            assert a.bytes < 400
            assert (await a("acquire", task="t", scopes=["src/"]))["outcome"] == "replayed"
            assert (await b("acquire", task="t"))["code"] == "lease_held"
            assert b.bytes < 400
            assert (await b("acquire", task="u", scopes=["*/x"]))["code"] == "write_scope_conflict"
            assert (await b("release", task="t"))["code"] == "lease_not_active"
            assert (await a("claim", tasks=["t", "spare"]))["task"] == "spare"
            assert (await a("route", agent="b"))["status"] == "no_binding"
            id = (await a("request", **asking))["id"]
            assert (await a("adopt", id=id))["code"] == "not_your_handoff"
            assert [row["id"] for row in (await b("inbox"))["inbox"]] == [id]
            assert (await b("show", id=id[:8]))["readiness"]["inputs"] == {"spec.md": "available"}
            assert (await b("answer", id=id, decision="defer", reason="soon"))[
                "state"
            ] == "deferred"
            for outcome in ("applied", "replayed"):
                adopted = await b("adopt", id=id)
                assert (adopted["outcome"], adopted["generation"]) == (outcome, 2)
            assert "lost" not in await a("directory")
        assert live.inspect("spare").status == "released"
        assert [row.get("mine") for row in (await b("leases"))["leases"]] == [True]
        assert await b("report", id=id, text="Good", revision="r2") == {
            "outcome": "applied",
            "id": id,
            "state": "reported",
        }
    async with agent("a", directory, tmp_path) as restarted:
        assert await restarted("request", **asking) == {
            "outcome": "replayed",
            "id": id,
            "state": "reported",
        }
        assert (await restarted("request", **asking | {"brief": "?"}))["code"] == "intent_mismatch"
        assert (await restarted("consume", id=id))["result"]["revision"] == "r2"
        assert await restarted("outbox") == {"outbox": []}
    assert len(list(replay.log(directory, kind="request"))) == 1


@in_a_loop
async def test_a_lease_lasts_as_long_as_its_server_and_a_loss_is_reported_once(
    directory, tmp_path, live
):
    async with agent("a", directory, tmp_path, ttl=2.5) as a, agent("b", directory, tmp_path) as b:
        await a("acquire", task="t")
        await asyncio.sleep(3)
        assert (await b("acquire", task="t"))["code"] == "lease_held"
        os.kill(a.pid, signal.SIGKILL)
        assert (await b("acquire", task="t", wait_seconds=30))["generation"] == 2
        live.revoke("t", by="op", key="k", generation=2, reason="r")
        assert [(loss["task"], loss["generation"]) for loss in (await b("inbox"))["lost"]] == [
            ("t", 2)
        ]
        assert "lost" not in await b("inbox")
