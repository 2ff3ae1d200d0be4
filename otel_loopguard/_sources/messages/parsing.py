"""Chat messages in one form, from the shapes of the GenAI conventions and of the model providers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..values import Attributes, checksum, first_value, parse_json, to_arguments, to_content, to_label, to_text

_LISTS = (list, tuple)
_MAPPINGS = (dict, Mapping)  # a check against Mapping alone takes eight times as long
_MAX_MESSAGES = 128
MAX_REPLY = 16_777_216
_MAX_PARTS = 128
_MAX_NESTING = 6
_MEDIA_TYPES = ("blob", "file", "uri", "image", "image_url", "input_image", "input_audio", "input_file", "document")
_RESPONSES_CALLS = ("function_call", "custom_tool_call", "shell_call", "local_shell_call", "apply_patch_call")
_CALL_TYPES = ("tool_call", "tool-call", "tool_use", "function", *_RESPONSES_CALLS)
_RESULT_TYPES = ("tool_call_response", "tool-result", "tool_result", *(f"{kind}_output" for kind in _RESPONSES_CALLS))
# Some providers give a part no type, and put it under a key instead.
_CALL_KEYS = ("toolUse", "function_call", "functionCall", "tool_call")
_RESULT_KEYS = ("toolResult", "function_response", "functionResponse", "tool_call_result")
# Tools that the provider runs itself, whose results come in the same reply.
_SERVER_CALL_TYPES = ("server_tool_call", "server_tool_use", "mcp_tool_use")
_ID_KEYS = ("call_id", "tool_use_id", "toolUseId", "toolCallId", "id")
_BLOCK_KEYS = frozenset({"text", "type", "id", "annotations", "citations", "meta", "_meta", "cache_control"})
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
    failures: tuple[int, ...] = ()
    """The places in `results` of those that are marked as errors."""
    server_calls: list[RequestedCall] = field(default_factory=list)
    is_empty: bool = False
    """It was recorded, and holds nothing. A message can also lack text because that was left out."""
    position: int = 0
    """Of a request's last message: a number that grows with the conversation."""
    unparsed: str = ""
    """The JSON of a request that is too long to parse."""


def read_messages(value: object) -> list[Message]:
    """The messages of a reply."""
    return [read_message(item) for item in _items(value)[-_MAX_MESSAGES:] if isinstance(item, _MAPPINGS)]


def read_since_last_reply(value: object) -> list[Message]:
    """The last messages of a request that is short enough to parse."""
    items = _items(value)
    return _since_last_reply(reversed(items[-_MAX_MESSAGES:]), len(items))


def read_flattened(attributes: Attributes, prefix: str) -> list[Message]:
    """A reply that is spread over attributes such as `<prefix>0.message.tool_calls.0.tool_call.id`."""
    return [read_message(_unflatten(fields)) for fields in _by_message(attributes, prefix)[-_MAX_MESSAGES:]]


def read_flattened_request(attributes: Attributes, prefix: str) -> list[Message]:
    messages = _by_message(attributes, prefix)
    return _since_last_reply(map(_unflatten, reversed(messages)), len(messages))


def block_text(value: object) -> str | None:
    """A result as text, without the `[{"text": ...}]` blocks that some providers put around it."""
    blocks = value if isinstance(value, _LISTS) else ()
    if blocks and all(map(_is_text_block, blocks)):
        return to_content("\n".join(block["text"] for block in blocks))
    return to_content(value)


def _is_text_block(block: object) -> bool:
    """A record that merely has a field named `text`, such as an item of a to-do list, is none."""
    if not isinstance(block, Mapping) or not isinstance(block.get("text"), str):
        return False
    is_typed = block.get("type") in ("text", "input_text", "output_text")
    return len(block) == 1 or (is_typed and block.keys() <= _BLOCK_KEYS)


def _items(value: object) -> Sequence[object]:
    """The list of messages, out of whatever is around it."""
    parsed = parse_json(value, MAX_REPLY)
    for _ in range(_MAX_NESTING):
        if isinstance(parsed, _LISTS):
            if len(parsed) != 1 or not isinstance(parsed[0], _LISTS):
                return parsed
            parsed = parsed[0]
        elif isinstance(parsed, Mapping):
            inner = first_value(parsed, "messages", "choices", "generations", "contents")
            if inner is None and "role" not in parsed and "type" not in parsed:
                inner = first_value(parsed, "output", "input")
            parsed = [parsed] if inner is None else inner
    return ()


def _since_last_reply(newest_first: Iterable[object], count: int) -> list[Message]:
    found: list[Message] = []
    for item in newest_first:
        if isinstance(item, Mapping):
            found.append(read_message(item))
            if found[-1].role == "assistant" or found[-1].calls:
                break
    if found:
        found[0].position = count
    return found[::-1]


def _by_message(attributes: Attributes, prefix: str) -> list[dict[str, Any]]:
    by_index: dict[str, dict[str, Any]] = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            index, _, rest = key[len(prefix) :].partition(".")
            by_index.setdefault(index, {})[rest.removeprefix("message.")] = value
    return [by_index[index] for index in sorted(by_index, key=lambda index: (len(index), index))]


def _unflatten(fields: dict[str, Any]) -> dict[str, Any]:
    calls: dict[str, dict[str, Any]] = {}
    texts = []
    for key, value in fields.items():
        if key.startswith("tool_calls."):
            calls.setdefault(key.split(".")[1], {})[key.rpartition(".")[2]] = value
        elif key.endswith("message_content.text"):
            texts.append(value)
    return {"content": texts or None, **fields, "tool_calls": list(calls.values())}


def read_message(item: Mapping[str, Any]) -> Message:
    for wrapper in ("message", "kwargs", "data"):
        if wrapper in item and isinstance(item[wrapper], Mapping):
            item = item[wrapper]
    role = to_label(first_value(item, "role", "type")) or ""
    message = Message(_ROLES.get(role, role))
    content = first_value(item, "parts", "content")
    if role in _CALL_TYPES or role in _RESULT_TYPES:
        _add_part(message, item)
    elif role == "tool" and "parts" not in item and not _holds_results(content):
        message.results.append((to_text(item.get("tool_call_id")), block_text(content)))
    else:
        parts = content[:_MAX_PARTS] if isinstance(content, _LISTS) else [content]
        for part in parts:
            _add_part(message, part)
        message.is_empty = not message.text and all(map(_is_empty_text, parts))
    calls = item.get("tool_calls")
    for call in calls if isinstance(calls, _LISTS) and not message.calls else ():
        if isinstance(call, Mapping):
            message.calls.append(_requested_call(call))
    return message


def _is_empty_text(part: object) -> bool:
    return (first_value(part, "content", "text") if isinstance(part, Mapping) else part) == ""


def _holds_results(content: object) -> bool:
    """Whether a tool's message is a list of results, and not itself one."""
    first = content[0] if isinstance(content, _LISTS) and content else None
    return isinstance(first, Mapping) and (first.get("type") in _RESULT_TYPES or "tool_call_result" in first)


def _add_part(message: Message, part: object) -> None:
    if not isinstance(part, _MAPPINGS):
        _add_text(message, part)
        return
    kind = part.get("type")
    if kind == "text":
        _add_text(message, part.get("content") or part.get("text"))
        return
    is_result = kind in _RESULT_TYPES or str(kind).endswith(("_tool_result", "_tool_call_response"))
    call = part if kind in _CALL_TYPES else first_value(part, *_CALL_KEYS)
    result = part if is_result else first_value(part, *_RESULT_KEYS)
    if kind in _SERVER_CALL_TYPES:
        message.server_calls.append(_requested_call(part))
    elif isinstance(call, Mapping):
        message.calls.append(_requested_call(call))
    elif isinstance(result, Mapping):
        returned = first_value(result, "response", "result", "output", "content", "server_tool_call_response")
        if result.get("is_error") is True:
            message.failures += (len(message.results),)
        message.results.append((to_text(first_value(result, *_ID_KEYS)), block_text(returned)))
    elif kind in _MEDIA_TYPES or first_value(part, "inline_data", "inlineData") is not None:
        # A message that is only a photo still says something, and something else than the next photo.
        _add_text(message, f"[{checksum(to_text(part) or '')}]")
    else:
        _add_text(message, first_value(part, "content", "text"))


def _add_text(message: Message, value: object) -> None:
    if isinstance(value, str) and (text := to_content(value)):
        message.text = f"{message.text}\n{text}" if message.text else text


def _requested_call(call: Mapping[str, Any]) -> RequestedCall:
    function = call.get("function") or call.get("custom")
    function = function if isinstance(function, _MAPPINGS) else call
    return RequestedCall(
        to_text(first_value(call, *_ID_KEYS)),
        to_label(first_value(function, "name", "toolName", "tool_name")) or "tool",
        to_arguments(first_value(function, "arguments", "input", "args", "action", "operation", "server_tool_call")),
    )
