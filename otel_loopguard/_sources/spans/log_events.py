"""Content that comes as log events, turned into the attributes that its model call's span would have had."""

from collections.abc import Mapping
from typing import Any

from ..values import Attributes

_REQUEST, _REPLY = "gen_ai.input.messages", "gen_ai.output.messages"
_DETAILS = "gen_ai.client.inference.operation.details"
# Before the conventions had one event for a call, they had one for each message.
_CHOICE = "gen_ai.choice"
_ROLES = {"gen_ai.user.message": "user", "gen_ai.assistant.message": "assistant", "gen_ai.tool.message": "tool"}
_EVENTS = frozenset({_DETAILS, _CHOICE, *_ROLES})
_KEPT_MESSAGES = 128


def event_of(event_name: str | None, attributes: Mapping[str, Any] | None) -> str | None:
    """The name of a log record's event, which older SDKs keep in an attribute."""
    name = event_name or (attributes.get("event.name") if attributes else None)
    return name if isinstance(name, str) else None


def content_event(event_name: str | None, attributes: Mapping[str, Any] | None) -> str | None:
    """The same, if the event is one that can hold content."""
    name = event_of(event_name, attributes)
    return name if name in _EVENTS else None


def add_content(found: Attributes, event: str, attributes: Mapping[str, Any] | None, body: object) -> None:
    """Add a content event to `found`, the extra attributes of its span. Give a span's events in their order."""
    fields = body if isinstance(body, Mapping) else {}
    if event == _DETAILS:
        for key in (_REQUEST, _REPLY):
            if value := (attributes or {}).get(key) or fields.get(key):
                found[key] = value
    elif event == _CHOICE:
        _append(found, _REPLY, _message("assistant", fields.get("message", fields)))
    else:
        _append(found, _REQUEST, _message(_ROLES[event], fields))


def _message(role: str, fields: object) -> dict[str, Any]:
    if not isinstance(fields, Mapping):
        return {"role": role}
    # Google's content is a whole message, with a role and parts.
    if isinstance(content := fields.get("content"), Mapping) and "parts" in content:
        return {"role": role, **content}
    return {"role": role, "tool_call_id": fields.get("id"), **fields}


def _append(found: Attributes, key: str, message: dict[str, Any]) -> None:
    before = found.get(key)
    found[key] = [*before[1 - _KEPT_MESSAGES :], message] if isinstance(before, list) else [message]
