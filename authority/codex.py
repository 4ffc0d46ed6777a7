"""The Codex host: JSON-RPC to `codex app-server`.

It reads none of Codex's files, never starts a thread, and declines whatever asks for approval.
"""

import json
import os
import queue
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from typing import Any

Message = dict[str, Any]

DECLINED = {
    "item/commandExecution/requestApproval": {"decision": "decline"},
    "item/fileChange/requestApproval": {"decision": "decline"},
    "mcpServer/elicitation/request": {"action": "decline"},
}
_INVALID_REQUEST, _NO_SUCH_METHOD = -32600, -32601
_SHUTDOWN_SECONDS = 5


class CodexError(Exception):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class AppServer:
    """One `codex app-server` process."""

    def __init__(self, command: Sequence[str], timeout: float) -> None:
        self._timeout, self._last_id = timeout, 0
        self._incoming: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.finished_turns: dict[str, Message] = {}
        self._process = subprocess.Popen(
            [shutil.which(command[0]) or command[0], *command[1:], "app-server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        threading.Thread(target=self._read, name="leasebook-codex", daemon=True).start()
        try:
            client = {"name": "leasebook", "version": version("leasebook")}
            self.call("initialize", clientInfo=client)
            self._send({"method": "initialized"})
        except BaseException:
            self.close()
            raise

    def _read(self) -> None:
        with self._output as lines:
            for line in lines:
                self._incoming.put(line)
        self._incoming.put(b"")

    def _send(self, message: Message) -> None:
        self._input.write(json.dumps(message).encode() + b"\n")
        self._input.flush()

    def until(self, wanted: Callable[[Message], bool], seconds: float, what: str) -> Message:
        deadline = time.monotonic() + seconds
        while True:
            try:
                line = self._incoming.get(timeout=deadline - time.monotonic())
            except (queue.Empty, ValueError):  # the second is a deadline that has passed
                raise TimeoutError(f"Codex did not finish {what} in {seconds:g} s") from None
            if not line:
                self._incoming.put(line)
                raise CodexError(f"codex app-server ended during {what}")
            message: Message = json.loads(line)
            method = message.get("method")
            if method and "id" in message:
                no = {"error": {"code": _NO_SUCH_METHOD, "message": "no user is here to ask"}}
                answer = {"result": DECLINED[method]} if method in DECLINED else no
                self._send({"id": message["id"], **answer})
                continue
            if method == "turn/completed":
                self.finished_turns[message["params"]["turn"]["id"]] = message["params"]["turn"]
            if wanted(message):
                return message

    def call(self, method: str, **params: Any) -> Any:
        self._last_id = id = self._last_id + 1
        self._send({"id": id, "method": method, "params": params})
        reply = self.until(lambda message: message.get("id") == id, self._timeout, method)
        if error := reply.get("error"):
            raise CodexError(f"{method}: {error.get('message')}", error.get("code"))
        return reply["result"]

    def await_turn(self, turn: str, seconds: float) -> Message:
        if turn not in self.finished_turns:
            self.until(lambda _: turn in self.finished_turns, seconds, "its turn")
        return self.finished_turns[turn]

    def close(self) -> None:
        for ask in (self._input.close, self._process.terminate, self._process.kill):
            with suppress(OSError):
                ask()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SHUTDOWN_SECONDS)
                return


class CodexHost:
    """`command` defaults to $LEASEBOOK_CODEX, else `codex` on the path."""

    def __init__(
        self, command: Sequence[str] = (), timeout: float = 30, turn_timeout: float = 3600
    ) -> None:
        self._command = command or [os.environ.get("LEASEBOOK_CODEX") or "codex"]
        self._timeout, self._turn_timeout = timeout, turn_timeout

    def reachable(self, thread: str) -> bool:
        with closing(AppServer(self._command, self._timeout)) as server:
            try:
                found = server.call("thread/read", threadId=thread)["thread"]
            except CodexError as error:
                if error.code == _INVALID_REQUEST:  # its answer for a thread that it doesn't have
                    return False
                raise
        return bool(found["status"]["type"] != "systemError")

    @contextmanager
    def wake(self, thread: str, message: str) -> Iterator[None]:
        with closing(AppServer(self._command, self._timeout)) as server:
            resumed = server.call("thread/resume", threadId=thread, excludeTurns=True)["thread"]
            if resumed["id"] != thread:
                raise CodexError(f"Codex resumed thread {resumed['id']!r} instead")
            said = [{"type": "text", "text": message}]
            turn = server.call("turn/start", threadId=thread, input=said)["turn"]["id"]
            yield
            # The turn runs inside this server, so closing it now would cut the turn short.
            try:
                ended = server.await_turn(turn, self._turn_timeout)
            except (TimeoutError, KeyboardInterrupt):
                with suppress(CodexError, OSError):
                    server.call("turn/interrupt", threadId=thread, turnId=turn)
                raise
            if ended["status"] != "completed":
                raise CodexError(f"the turn was {ended['status']}: {ended.get('error')}")
