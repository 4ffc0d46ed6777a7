"""Serves an agent's tools over the Model Context Protocol."""

import asyncio
import inspect
from contextlib import closing
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from leasebook.book import Book
from leasebook.holds.holding import LeaseLost
from leasebook.journal import StoreError
from leasebook.json_output import json_line, plain
from leasebook.lifecycle import Refused

from .sending import Answer
from .tools import READ_ONLY, AgentTools

_INSTRUCTIONS = (
    "Acquire a task before you work on it, and release it afterwards. If any result has `lost`, "
    "stop working on those tasks at once. Check your inbox for requests from peers."
)
_USEFUL_FACTS = ("id", "state", "candidates", "changed_inputs", "changed_artifacts")
# An argument that was misspelt and then ignored could leave a scope unprotected.
_STRICT = ConfigDict(extra="forbid", strict=True)


def _arguments(name: str) -> type[BaseModel]:
    parameters = inspect.signature(getattr(AgentTools, name)).parameters.values()
    fields: dict[str, Any] = {
        p.name: (p.annotation, ... if p.default is p.empty else p.default)
        for p in parameters
        if p.name != "self"
    }
    return create_model(name, __config__=_STRICT, **fields)


_NAMES = sorted((name for name in vars(AgentTools) if name[0] != "_"), key=READ_ONLY.__contains__)
_ARGUMENTS = {name: _arguments(name) for name in _NAMES}


def _tool(name: str) -> types.Tool:
    schema = _ARGUMENTS[name].model_json_schema()
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)
    return types.Tool(
        name=name,
        description=" ".join(getattr(AgentTools, name).__doc__.split()),
        input_schema=schema,
        annotations=types.ToolAnnotations(
            read_only_hint=name in READ_ONLY,
            destructive_hint=name == "cancel",
            open_world_hint=False,
        ),
    )


def _answer(tools: AgentTools, name: str, given: dict[str, Any]) -> Answer:
    lost = tools.holds.losses()  # first, so that no tool acts on a lease that has gone
    try:
        if name not in _ARGUMENTS:
            raise Refused("invalid_argument", f"there is no tool {name!r}")
        answer = getattr(tools, name)(**dict(_ARGUMENTS[name].model_validate(given)))
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
        answer = {"code": "invalid_argument", "message": "; ".join(problems)}
    except (Refused, StoreError) as error:
        useful = {k: v for k, v in error.facts.items() if k in _USEFUL_FACTS}
        answer = {"code": error.code, "message": error.message, **useful}
    except LeaseLost as error:
        answer = {"code": error.code, "message": str(error)}
    lost += tools.holds.losses()
    return dict(plain(answer | ({"lost": lost} if lost else {})))


async def _serve(tools: AgentTools) -> None:
    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(map(_tool, _NAMES)))

    async def call_tool(context: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        answer = await asyncio.to_thread(_answer, tools, call.name, call.arguments or {})
        text = "empty" if answer == {"inbox": []} else json_line(answer)  # the commonest answer
        return types.CallToolResult(
            content=[types.TextContent(type="text", text=text)],
            structured_content=answer,
            is_error="code" in answer,
        )

    server: Server[Any] = Server(
        "leasebook",
        version=version("leasebook"),
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def serve(book: Book, agent: str, **options: Any) -> None:
    # The book closes first, which ends any tool that is still waiting.
    tools = AgentTools(book, agent, **options)
    with asyncio.Runner() as runner, book, closing(tools.holds):
        runner.run(_serve(tools))
