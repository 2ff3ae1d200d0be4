"""Gemini CLI's tool calls, whose spans hold its own records of a call in the attributes for messages."""

import json
import re

from ...values import Attributes, parse_json

OPERATION = "tool_call"

_DECODER = json.JSONDecoder()
_RESPONSE = re.compile(r'"functionResponse":\{.{0,400}?"response":')
_PROCESS_GROUP = re.compile(r"\\nProcess Group PGID: \d+")


def read_call(attributes: Attributes) -> tuple[object, str | None, bool]:
    """The arguments, the result, and whether the call failed."""
    request, record = parse_json(attributes.get("gen_ai.input.messages")), attributes.get("gen_ai.output.messages")
    arguments = request.get("args") if isinstance(request, dict) else None
    if not isinstance(record, str):
        return arguments, None, False
    return arguments, _result(record), record.startswith('{"status":"error"')


def _result(record: str) -> str | None:
    """A record is cut at 10,000 characters, so it is searched and not parsed."""
    if not (start := _RESPONSE.search(record)):
        return None
    rest = _PROCESS_GROUP.sub("", record[start.end() :])
    try:
        response = _DECODER.raw_decode(rest)[0]
    except (ValueError, RecursionError):
        return rest  # it ends with the record's whole length, which tells most long results apart
    values = list(response.values()) if isinstance(response, dict) else []
    return values[0] if len(values) == 1 and isinstance(values[0], str) else json.dumps(response, ensure_ascii=False)
