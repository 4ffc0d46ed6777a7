"""Delivery to the real Codex binary, with a scripted model. Run it with only loopback up.

python -m tests.mcp.codex_journey SCRATCH_DIRECTORY
"""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import closing
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jsonschema

from leasebook import codex, replay

from ..support import COMMAND, Cli

CODEX = os.environ.get("LEASEBOOK_CODEX", "codex")
REQUESTS = []


def script(request):
    """The model's next move: on a delivery it tries an escalation, adopts, reports and stops."""
    items = request["input"]
    told = [at for at, item in enumerate(items) if "sent you leasebook handoff" in json.dumps(item)]
    moves = []
    if told:
        id = re.search("[0-9a-f]{64}", json.dumps(items[told[-1]]))[0]
        escalation = {
            "cmd": "touch approved",
            "sandbox_permissions": "require_escalated",
            "justification": "?",
        }
        result = {"id": id, "text": "Reviewed", "revision": "77b0e3d", "artifacts": ["review.md"]}
        ours = {"namespace": "mcp__leasebook"}
        moves = [
            ({"name": "exec_command"}, escalation),
            (ours | {"name": "adopt"}, {"id": id}),
            (ours | {"name": "report"}, result),
        ]
        moves = moves[sum(item["type"] == "function_call_output" for item in items[told[-1] :]) :]
    if moves:
        tool, arguments = moves[0]
        return {
            "type": "function_call",
            "call_id": f"call{len(REQUESTS)}",
            "arguments": json.dumps(arguments),
            **tool,
        }
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "OK"}],
    }


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        REQUESTS.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        response = {"id": f"response{len(REQUESTS)}"}
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in (
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": script(request)},
            {"type": "response.completed", "response": response},
        ):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


def configure(scratch, book):
    model = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=model.serve_forever, daemon=True).start()
    (home := scratch / "codex-home").mkdir()
    os.environ["CODEX_HOME"] = str(home)
    (home / "config.toml").write_text(f"""
model = "scripted"
model_provider = "loopback"
approval_policy = "on-request"
sandbox_mode = "read-only"
[model_providers.loopback]
name = "loopback"
base_url = "http://127.0.0.1:{model.server_port}/v1"
wire_api = "responses"
[mcp_servers.leasebook]
command = "{COMMAND[0]}"
args = ["mcp", "--agent", "reviewer", "--book", "{book}"]
default_tools_approval_mode = "approve"
required = true
""")


def spy(scratch):
    """Have the adapter run Codex through a script that keeps a copy of all that it is sent."""
    (wrapper := scratch / "codex-spy").write_text(
        f'#!/bin/sh\ntee -a "{scratch}/sent" | "{CODEX}" "$@"\n'
    )
    wrapper.chmod(0o755)
    return str(wrapper)


def check_against_the_schema(scratch):
    generate = [CODEX, "app-server", "generate-json-schema", "--out", scratch / "schema"]
    subprocess.run(generate, check=True, capture_output=True)

    def validate(value, name):
        jsonschema.validate(value, json.loads((scratch / f"schema/{name}.json").read_text()))

    sent = [json.loads(line) for line in (scratch / "sent").read_text().splitlines()]
    for message in sent:
        if "method" in message:
            validate(message, "ClientRequest" if "id" in message else "ClientNotification")
    answers = (
        "CommandExecutionRequestApproval",
        "FileChangeRequestApproval",
        "McpServerElicitationRequest",
    )
    for answer, name in zip(codex.DECLINED.values(), answers, strict=True):
        validate(answer, f"{name}Response")
    methods = [message.get("method") for message in sent]
    assert set(methods) == {
        "initialize",
        "initialized",
        "thread/read",
        "thread/resume",
        "turn/start",
        None,
    }
    assert methods.count("turn/start") == 1
    assert [message["result"] for message in sent if "method" not in message] == [
        {"decision": "decline"}
    ]


def turns_by_thread():
    with closing(codex.AppServer([CODEX], 60)) as server:
        ids = [thread["id"] for thread in server.call("thread/list")["data"]]
        return {
            id: len(server.call("thread/read", threadId=id, includeTurns=True)["thread"]["turns"])
            for id in ids
        }


def main(scratch):
    (workspace := scratch / "workspace").mkdir()
    (workspace / "spec.md").write_bytes(b"the spec\r\n")
    (workspace / "review.md").write_bytes(b"the review\r\n")
    cli = Cli(book := scratch / "book", cwd=workspace)
    cli("init")
    configure(scratch, book)
    cli.environment |= {"CODEX_HOME": os.environ["CODEX_HOME"], "LEASEBOOK_CODEX": spy(scratch)}
    threads = []
    with closing(codex.AppServer([CODEX], 60)) as server:  # the user's own, made beforehand
        for _ in range(2):
            threads.append(id := server.call("thread/start", cwd=str(workspace))["thread"]["id"])
            turn = server.call("turn/start", threadId=id, input=[{"type": "text", "text": "Hello"}])
            assert server.await_turn(turn["turn"]["id"], 60)["status"] == "completed"

    cli("agent register lead")
    cli("acquire t --owner lead --key held")
    request = (
        "handoff request --sender lead --receiver reviewer --key review --brief Review "
        "--revision 4f2a9c1 --input spec.md --lease t --lease-key held"
    )
    id = cli(request)["handoff"]["id"]
    for thread in (*threads, "01890000-0000-7000-8000-000000000000"):
        cli(f"agent bind reviewer --key {thread} --host codex --thread {thread}")
    refusal = cli(f"handoff deliver {id}", status=1)
    assert refusal["code"] == "ambiguous", refusal
    assert [found["reachability"] for found in refusal["candidates"]] == [
        "reachable",
        "reachable",
        "unreachable",
    ], refusal
    assert len(REQUESTS) == 2

    delivered = cli(f"handoff deliver {id} --thread {threads[1]}")
    assert delivered["handoff"]["state"] == "reported", (delivered, REQUESTS[-1]["input"][-6:])
    assert cli(f"handoff deliver {id} --thread {threads[0]}")["outcome"] == "replayed"
    assert cli(request)["outcome"] == "replayed"
    handoff = cli(f"handoff consume {id} --agent lead --key once")["handoff"]
    assert (handoff["revision"], handoff["result"]["revision"]) == ("4f2a9c1", "77b0e3d")
    assert handoff["inputs"][0]["sha256"] == sha256(b"the spec\r\n").hexdigest()
    assert handoff["result"]["artifacts"][0]["sha256"] == sha256(b"the review\r\n").hexdigest()
    kinds = [entry.kind for entry in replay.log(book, handoff=id)]
    assert kinds == ["request", "deliver", "deliver", "adopt", "report", "consume"], kinds
    assert turns_by_thread() == {threads[0]: 1, threads[1]: 2}
    assert not (workspace / "approved").exists()
    check_against_the_schema(scratch)
    print("delivered")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
