"""Chat messages in one form, from the shapes of the GenAI conventions and of the model providers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .values import Attributes, checksum, first_value, parse_json, to_arguments, to_content, to_label, to_text

_TAIL_MESSAGES = 64
_MAX_REPLY = 16_777_216
_MAX_PARTS = 128
_MAX_NESTING = 6
_MEDIA_TYPES = ("blob", "file", "uri", "image", "image_url", "input_image", "input_audio", "input_file", "document")
_CALL_TYPES = ("tool_call", "tool_use", "function_call", "function")
_RESULT_TYPES = ("tool_call_response", "tool_result", "function_call_output")
_ROLES = {"human": "user", "ai": "assistant", "model": "assistant"}


@dataclass(slots=True)
class RequestedCall:
    id: str | None
    name: str
    arguments: str | None


@dataclass(slots=True)
class Message:
    role: str = ""
    text: str = ""
    calls: list[RequestedCall] = field(default_factory=list)
    results: list[tuple[str | None, str | None]] = field(default_factory=list)
    """The id of a call, and what it returned."""
    unparsed: str = ""
    """The JSON of a request that is too long to parse."""


def read_messages(value: object) -> list[Message]:
    """The messages of a reply, or the last of a short request."""
    parsed = parse_json(value, _MAX_REPLY)
    if type(parsed) is list and len(parsed) == 1 and type(parsed[0]) is dict:
        return [_message(parsed[0])]
    for _ in range(_MAX_NESTING):
        if isinstance(parsed, Mapping):
            inner = first_value(parsed, "messages", "choices", "generations", "contents")
            if inner is None and "role" not in parsed and "type" not in parsed:
                inner = first_value(parsed, "output", "input")
            parsed = [parsed] if inner is None else inner
        elif isinstance(parsed, list | tuple) and len(parsed) == 1 and isinstance(parsed[0], list | tuple):
            parsed = parsed[0]
        else:
            break
    if not isinstance(parsed, list | tuple):
        return []
    return [_message(item) for item in parsed[-_TAIL_MESSAGES:] if isinstance(item, Mapping)]


def read_flattened(attributes: Attributes, prefix: str) -> list[Message]:
    """Messages spread over attributes such as `<prefix>0.message.tool_calls.0.tool_call.id`."""
    by_index: dict[str, dict[str, Any]] = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            index, _, rest = key[len(prefix) :].partition(".")
            by_index.setdefault(index, {})[rest.removeprefix("message.")] = value
    indexes = sorted(by_index, key=lambda index: (len(index), index))
    return [_message(_unflatten(by_index[index])) for index in indexes[-_TAIL_MESSAGES:]]


def block_text(value: object) -> str | None:
    """A result as text, without the `[{"text": ...}]` blocks that some providers put around it."""
    blocks = value if isinstance(value, list | tuple) else ()
    texts = [block.get("text") if isinstance(block, Mapping) else None for block in blocks]
    if texts and all(isinstance(text, str) for text in texts):
        return to_content("\n".join(map(str, texts)))
    return to_content(value)


def _unflatten(fields: dict[str, Any]) -> dict[str, Any]:
    calls: dict[str, dict[str, Any]] = {}
    texts = []
    for key, value in fields.items():
        if key.startswith("tool_calls."):
            calls.setdefault(key.split(".")[1], {})[key.rpartition(".")[2]] = value
        elif key.endswith("message_content.text"):
            texts.append(value)
    return {"content": texts or None, **fields, "tool_calls": list(calls.values())}


def _message(item: Mapping[str, Any]) -> Message:
    if type(item.get("parts")) is list:
        role = to_label(item.get("role")) or ""
        message = Message(_ROLES.get(role, role), "", [], [])
        for part in item["parts"][:_MAX_PARTS]:
            _add_part(message, part)
        return message
    for wrapper in ("message", "kwargs", "data"):
        if isinstance(item.get(wrapper), Mapping):
            item = item[wrapper]
    role = to_label(first_value(item, "role", "type")) or ""
    message = Message(_ROLES.get(role, role))
    content = first_value(item, "parts", "content")
    if role in _CALL_TYPES or role in _RESULT_TYPES:
        _add_part(message, item)
    elif role == "tool" and "parts" not in item:
        message.results.append((to_text(item.get("tool_call_id")), block_text(content)))
    else:
        for part in content[:_MAX_PARTS] if isinstance(content, list | tuple) else [content]:
            _add_part(message, part)
    calls = item.get("tool_calls")
    for call in calls if isinstance(calls, list | tuple) and not message.calls else ():
        if isinstance(call, Mapping):
            _add_call(message, call)
    return message


def _add_part(message: Message, part: object) -> None:
    if type(part) is not dict and not isinstance(part, Mapping):
        _add_text(message, part)
        return
    kind = part.get("type")
    if kind == "text":
        _add_text(message, part.get("content") or part.get("text"))
        return
    call = part if kind in _CALL_TYPES else first_value(part, "toolUse", "function_call")
    result = part if kind in _RESULT_TYPES else first_value(part, "toolResult", "function_response")
    if isinstance(call, Mapping):
        _add_call(message, call)
    elif isinstance(result, Mapping):
        call_id = first_value(result, "call_id", "tool_use_id", "toolUseId", "id")
        returned = first_value(result, "response", "result", "output", "content")
        message.results.append((to_text(call_id), block_text(returned)))
    elif kind in _MEDIA_TYPES or first_value(part, "inline_data", "inlineData") is not None:
        # A message that is only a photo still says something, and something else than the next photo.
        _add_text(message, f"[{checksum(to_text(part) or '')}]")
    else:
        _add_text(message, first_value(part, "content", "text"))


def _add_text(message: Message, value: object) -> None:
    if isinstance(value, str) and (text := to_content(value)):
        message.text = f"{message.text}\n{text}" if message.text else text


def _add_call(message: Message, call: Mapping[str, Any]) -> None:
    function = call["function"] if isinstance(call.get("function"), Mapping) else call
    message.calls.append(
        RequestedCall(
            to_text(first_value(call, "call_id", "toolUseId", "id")),
            to_label(function.get("name")) or "tool",
            to_arguments(first_value(function, "arguments", "input", "args")),
        )
    )
