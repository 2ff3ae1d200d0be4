"""What is new in a request. A request repeats the whole conversation, and the cost of a step must not grow with it."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..values import abridge
from .parsing import Message, RequestedCall, block_text, read_since_last_reply

_TAIL_LENGTH = 32_768
_MAX_DECODED = 131_072
_MAX_SEARCHED = 16_777_216
_START_OF_A_MESSAGE = 2000
_MAX_TRIES = 64
_DECODER = json.JSONDecoder()
_MESSAGE_START = re.compile(
    r'\{"(?:(?:role|content|parts|call_id|tool_call_id|lc)"|type": ?"(?:message|function_call|human"|ai"|tool"))'
)
_MESSAGE_KEYS = frozenset({"role", "call_id", "kwargs", "data"})
_COMMA = re.compile(r"\s*,\s*")
_ROLE = re.compile(r'"role": ?"(\w+)"')
_RESULT_KEY = re.compile(r'[^{}]{0,300}?"(?:response|result|output|content)": ?')


def read_request(value: object) -> list[Message]:
    """The last messages of a request. If it is too long to parse, the first of them has `unparsed` set."""
    if not isinstance(value, str) or len(value) <= _TAIL_LENGTH:
        return read_since_last_reply(value)
    text = value[-_MAX_SEARCHED:]
    messages = read_since_last_reply(_whole_messages(text[-_TAIL_LENGTH:]))
    if not messages:
        role = _ROLE.match(text, max(0, text.rfind('"role":')))
        messages = [Message(role[1], text[role.end() : role.end() + _START_OF_A_MESSAGE]) if role else Message()]
    messages[0].unparsed, messages[-1].position = text, len(value)
    return messages


def results_of(requested: Sequence[RequestedCall], request: Sequence[Message]) -> list[str | None]:
    """What each call returned, as the next request shows it. None where it does not."""
    results = [result for message in request for result in message.results]
    by_id = dict(results)
    unparsed = request[0].unparsed if request else ""
    found = []
    for index, call in enumerate(requested, -len(requested)):
        if call.id in by_id and call.id is not None:
            found.append(by_id[call.id])
        elif len(results) >= len(requested) and (not _has_call_id(call) or results[index][0] is None):
            found.append(results[index][1])
        else:
            found.append(_find_result(unparsed, call, requested))
    return found


def _has_call_id(call: RequestedCall) -> bool:
    """For the Responses API, OpenLLMetry records the id of the call's item, which no result names."""
    return call.id is not None and not call.id.startswith("fc_")


def _whole_messages(tail: str) -> list[Any]:
    """The messages that lie whole in the end of some JSON."""
    found: list[Any] = []
    position = 0
    for _ in range(_MAX_TRIES):
        if not (start := _MESSAGE_START.search(tail, position)):
            return found
        items, position = _decode_to_end_of_list(tail, start.start())
        if items and isinstance(items[-1], dict) and not _MESSAGE_KEYS.isdisjoint(items[-1]):
            found = items
    return []


def _decode_to_end_of_list(text: str, position: int) -> tuple[list[Any], int]:
    items = []
    while True:
        try:
            item, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError):
            return [], position + 1
        items.append(item)
        if not (comma := _COMMA.match(text, position)) or not text.startswith("{", comma.end()):
            return items, position
        position = comma.end()


def _find_result(text: str, call: RequestedCall, requested: Sequence[RequestedCall]) -> str | None:
    """A result, or text that is equal whenever the result is, found by its call's id or else the tool's name."""
    label = f'"{call.id or call.name}"'
    if call.id and not _has_call_id(call) and len(requested) == 1:
        label = '"tool_call_response"'
    is_ambiguous = call.id is None and sum(each.name == call.name for each in requested) > 1
    if is_ambiguous or (at := text.rfind(label)) < 0:
        return None
    other_labels = [f'"{each.id}"' for each in requested if each.id and each is not call]
    if key := _RESULT_KEY.match(text, at + len(label)):
        start = key.end()
        end = min((found for other in other_labels if (found := text.find(other, start)) >= 0), default=len(text))
        if end - start <= _MAX_DECODED:
            try:
                return block_text(_DECODER.raw_decode(text[start:end])[0])
            except (ValueError, RecursionError):
                return None
        return abridge(text[start:end])
    # The result comes before its id, so it lies between there and the call.
    if (start := text.rfind(label, 0, at)) < 0:
        return None
    between = text[start + len(label) : at]
    for other in other_labels:
        between = between.replace(other, "")
    return abridge(between)
