"""Replies and views as JSON values, for the command line and the MCP server."""

import json
from datetime import datetime
from typing import Any

from .lifecycle.routes import Route
from .lifecycle.views import Lease, Receipt


def plain(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, datetime):
        return value.isoformat(timespec="microseconds").replace("+00:00", "Z")
    if isinstance(value, dict):
        return {label: plain(item) for label, item in value.items()}
    if not hasattr(value, "_asdict"):
        return [plain(item) for item in value]
    fields = value._asdict()
    if isinstance(value, Lease):
        del fields["expires_at_us"]
        fields["expires_at"] = value.expires_at
    elif isinstance(value, Receipt):
        fields = {"seq": value.seq, "at": value.at, "lease": value.lease}
        if value.handoff:  # the reply has the rest of it
            fields["handoff"] = {"id": value.handoff.id, "state": value.handoff.state}
    elif isinstance(value, Route):
        fields["reason"] = value.reason
    return plain(fields)


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def to_json(value: Any) -> str:
    """One line, with nothing in it that a terminal would act on."""
    text = _encode(value)
    if text.isprintable():
        return text
    return text.translate({ord(c): json.dumps(c)[1:-1] for c in set(text) if not c.isprintable()})
