"""The Codex host: JSON-RPC to `codex app-server`.

It reads none of Codex's files, never starts a thread, and declines whatever asks for approval.
"""

import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from typing import Any

from leasebook.host_process import HostProcess, Message

DECLINED = {
    "item/commandExecution/requestApproval": {"decision": "decline"},
    "item/fileChange/requestApproval": {"decision": "decline"},
    "mcpServer/elicitation/request": {"action": "decline"},
}
_INVALID_REQUEST, _NO_SUCH_METHOD = -32600, -32601
_OPEN_ELSEWHERE = "already has an active writer"
# Left to itself, a list has only the threads that a person began with the present provider.
_EVERY_ORIGIN = {
    "sourceKinds": ["cli", "vscode", "exec", "appServer", "subAgent", "unknown"],
    "modelProviders": [],
}


class CodexError(Exception):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class AppServer(HostProcess):
    """One `codex app-server` process."""

    def __init__(self, command: Sequence[str], timeout: float) -> None:
        super().__init__([*command, "app-server"])
        self._timeout, self._last_id = timeout, 0
        self.finished_turns: dict[str, Message] = {}
        try:
            client = {"name": "leasebook", "version": version("leasebook")}
            # The queue is among the methods that a client has to ask for.
            self.call("initialize", clientInfo=client, capabilities={"experimentalApi": True})
            self.send({"method": "initialized"})
        except BaseException:
            self.close()
            raise

    def until(self, wanted: Callable[[Message], bool], seconds: float, what: str) -> Message:
        messages = self.messages(seconds, what)
        while True:
            message = next(messages)
            method = message.get("method")
            if method and "id" in message:
                no = {"error": {"code": _NO_SUCH_METHOD, "message": "no user is here to ask"}}
                answer = {"result": DECLINED[method]} if method in DECLINED else no
                self.send({"id": message["id"], **answer})
                continue
            if method == "turn/completed":
                self.finished_turns[message["params"]["turn"]["id"]] = message["params"]["turn"]
            if wanted(message):
                return message

    def call(self, method: str, **params: Any) -> Any:
        self._last_id = id = self._last_id + 1
        self.send({"id": id, "method": method, "params": params})
        reply = self.until(lambda message: message.get("id") == id, self._timeout, method)
        if error := reply.get("error"):
            raise CodexError(f"{method}: {error.get('message')}", error.get("code"))
        return reply["result"]

    def await_turn(self, turn: str, seconds: float) -> Message:
        if turn not in self.finished_turns:
            self.until(lambda _: turn in self.finished_turns, seconds, "its turn")
        return self.finished_turns[turn]


def program() -> str:
    return os.environ.get("LEASEBOOK_CODEX") or "codex"


class CodexHost:
    """`command` defaults to $LEASEBOOK_CODEX, else `codex` on the path."""

    def __init__(
        self, command: Sequence[str] = (), timeout: float = 30, turn_timeout: float = 3600
    ) -> None:
        self._command = command or [program()]
        self._timeout, self._turn_timeout = timeout, turn_timeout

    def reachable(self, thread: str) -> bool:
        with closing(AppServer(self._command, self._timeout)) as server:
            try:
                found = server.call("thread/read", threadId=thread)["thread"]
            except CodexError as error:
                if error.code == _INVALID_REQUEST:  # its answer for a thread that it doesn't have
                    return False
                raise
            archived = server.call(
                "thread/list", archived=True, includedThreadIds=[found["id"]], **_EVERY_ORIGIN
            )
        is_archived = any(other["id"] == found["id"] for other in archived["data"])
        return not is_archived and found["status"]["type"] != "systemError"

    @contextmanager
    def wake(self, thread: str, message: str) -> Iterator[None]:
        with closing(AppServer(self._command, self._timeout)) as server:
            said = [{"type": "text", "text": message}]
            try:
                resumed = server.call("thread/resume", threadId=thread, excludeTurns=True)["thread"]
            except CodexError as error:
                if _OPEN_ELSEWHERE not in str(error):
                    raise
                # The process that has it open starts the turn, once the thread is idle.
                id = str(uuid.uuid4())
                server.call("thread/queue/add", threadId=thread, input=said, clientUserMessageId=id)
                yield
                return
            if resumed["id"] != thread:
                raise CodexError(f"Codex resumed thread {resumed['id']!r} instead")
            turn = server.call("turn/start", threadId=thread, input=said)["turn"]["id"]
            yield
            # The turn runs inside this server, so closing it now would cut the turn short.
            try:
                ended = server.await_turn(turn, self._turn_timeout)
            except TimeoutError, KeyboardInterrupt:
                with suppress(CodexError, OSError):
                    server.call("turn/interrupt", threadId=thread, turnId=turn)
                raise
            if ended["status"] != "completed":
                raise CodexError(f"the turn was {ended['status']}: {ended.get('error')}")
