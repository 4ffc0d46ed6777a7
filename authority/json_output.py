"""Replies and views as JSON, for the command line, the MCP server and users' own programs."""

import json
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any

from leasebook.lifecycle.views import Receipt, Reply

if TYPE_CHECKING:
    from cattrs import BaseConverter

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def _time(value: datetime) -> str:
    return value.isoformat(timespec="microseconds").replace("+00:00", "Z")


def _receipt(receipt: Receipt) -> dict[str, Any]:
    fields = {"seq": receipt.seq, "at": _time(receipt.at), "lease": plain(receipt.lease)}
    if receipt.handoff:  # the reply has the rest of it
        fields["handoff"] = {"id": receipt.handoff.id, "state": receipt.handoff.state}
    return fields


@cache
def _converter() -> "BaseConverter":
    from cattrs import Converter

    converter = Converter(unstruct_collection_overrides={tuple: list})
    converter.register_unstructure_hook(datetime, _time)
    converter.register_unstructure_hook(Receipt, _receipt)
    converter.register_unstructure_hook(Reply, lambda reply: plain(vars(reply)))  # may lack a lease
    return converter


def plain(value: Any) -> Any:
    """A view, or a container of views, as dictionaries, lists and strings."""
    return _converter().unstructure(value)


def json_line(value: Any) -> str:
    """Plain values on one line, with nothing in it that a terminal would act on."""
    text = _encode(value)
    if text.isprintable():
        return text
    return text.translate({ord(c): json.dumps(c)[1:-1] for c in set(text) if not c.isprintable()})


def to_json(view: object) -> str:
    """A view, or a list of views, as the JSON text that the command line prints for it."""
    return json_line(plain(view))
