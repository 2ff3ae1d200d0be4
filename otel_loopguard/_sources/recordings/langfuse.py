"""Langfuse's download of a trace as spans, with the attributes that its SDK gives them."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from ..usage import first_amount
from ..values import parse_json, to_text
from .json_fields import Object, object_in, read_each, text_in, time_in
from .span import RecordedSpan

_PREFIX = "langfuse.observation."
_AS_TEXT = {
    "input": "input",
    "output": "output",
    "model": "model.name",
    "level": "level",
    "statusMessage": "status_message",
}
_IDENTITY = {"userId": "langfuse.user.id", "sessionId": "langfuse.session.id"}
_HEX = re.compile(r"[0-9a-fA-F]*")


def iterate_langfuse_trace(download: Object) -> Iterator[RecordedSpan]:
    """Of the UI's download, which has the trace under `trace`; or of the API's trace, which has its observations."""
    trace = object_in(download, "trace") or download
    return read_each(download, "observations", lambda observation: (read_observation(observation, trace),))


def read_observation(observation: Object, trace: Object) -> RecordedSpan:
    metadata = _object(observation.get("metadata"))
    # Langfuse keeps the attributes that it has no field for, and so those of loopguard.
    attributes = {key: _value(value) for key, value in _section(metadata, "attributes").items()}
    attributes |= _fields(observation)
    if not observation.get("parentObservationId"):
        named = {name: trace.get(key) or observation.get(key) for key, name in _IDENTITY.items()}
        attributes |= {name: value for name, value in named.items() if value and isinstance(value, str)}
    return RecordedSpan(
        text_in(observation, "name"),
        _id(text_in(observation, "traceId") or text_in(trace, "id"), 16),
        _id(text_in(observation, "id"), 8),
        _id(text_in(observation, "parentObservationId"), 8),
        time_in(observation, "startTime"),
        time_in(observation, "endTime"),
        attributes=attributes,
        error=text_in(observation, "statusMessage") if observation.get("level") == "ERROR" else None,
        scope=to_text(_section(metadata, "scope").get("name")) or "langfuse-download",
    )


def _fields(observation: Object) -> dict[str, Any]:
    fields = {name: _text(observation[key]) for key, name in _AS_TEXT.items() if observation.get(key) is not None}
    fields["type"] = text_in(observation, "type").lower() or "span"
    usage = _object(observation.get("usageDetails")) or _object(observation.get("usage"))
    for name, details in (("usage_details", usage), ("cost_details", _object(observation.get("costDetails")))):
        # A span that only wraps calls is given a total of 0.
        if amounts := {key: amount for key in details if (amount := first_amount(details, key))}:
            fields[name] = json.dumps(amounts)
    return {_PREFIX + name: value for name, value in fields.items()}


def _text(value: object) -> str | None:
    """The download has JSON text for each value, even for one that is text."""
    inner = parse_json(value) if isinstance(value, str) and value.startswith('"') else value
    return to_text(inner if isinstance(inner, str) else value)


def _object(value: object) -> Object:
    parsed = parse_json(value)
    return parsed if type(parsed) is dict else {}


def _section(metadata: Object, name: str) -> Object:
    """Version 3 has an object under the name. Version 4 has flat keys that begin with it."""
    prefix = f"{name}."
    flat = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return _object(metadata.get(name)) | flat


def _value(value: object) -> object:
    if isinstance(value, str) and value.startswith("["):  # version 4 keeps an attribute's list as JSON text
        items = parse_json(value)
        if isinstance(items, list) and not any(isinstance(each, dict | list) for each in items):
            value = items
    return tuple(value) if isinstance(value, list) else to_text(value) if isinstance(value, dict) else value


def _id(text: str, size: int) -> int:
    """SDKs before version 3 have UUIDs, or any text."""
    digits = text.replace("-", "") if len(text) > 2 * size else text
    if len(digits) <= 2 * size and _HEX.fullmatch(digits):
        return int(digits or "0", 16)
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=size).digest(), "big")
