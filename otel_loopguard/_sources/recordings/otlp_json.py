"""OTLP JSON, and Tempo's JSON, which is the same under older names. Protobuf's own parser reads it."""

import base64
import json
import math
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from ..values import to_text
from .errors import TOO_DEEP, RecordingError
from .json_fields import Object, decode_object, id_in
from .otlp_protobuf import iterate_message
from .span import RecordedSpan

_TEMPO_NAMES = {
    "batches": "resourceSpans",
    "instrumentationLibrarySpans": "scopeSpans",
    "instrumentationLibrary": "scope",
}
_ID_BYTES = {"traceId": 16, "spanId": 8, "parentSpanId": 8}
_MAX_CAUSE = 300

MessageT = TypeVar("MessageT", bound=Message)


def spans_from_json(body: bytes) -> list[RecordedSpan]:
    """The spans of one `ExportTraceServiceRequest`. Raises `RecordingError`, and nothing else."""
    return read_otlp(decode_object(body))


def read_otlp(request: Object) -> list[RecordedSpan]:
    if "resource_spans" in request:
        raise RecordingError("OTLP JSON has its keys in lowerCamelCase: write resourceSpans, not resource_spans")
    return list(iterate_message(to_message(request, TracesData())))


def to_message(request: Object, message: MessageT) -> MessageT:
    try:
        return json_format.ParseDict(_to_protobuf_json(request), message, ignore_unknown_fields=True)
    except RecursionError:
        raise RecordingError(TOO_DEEP) from None
    except (json_format.ParseError, OverflowError) as error:
        # Each level wraps the message of the one inside, and only the innermost has the cause.
        cause = str(error).rpartition("Failed to parse ")[2].rstrip(".")[:_MAX_CAUSE]
        raise RecordingError(TOO_DEEP if "too deep" in cause else f"not OTLP JSON: {cause}") from None


def _to_protobuf_json(value: Any) -> Any:
    if type(value) is str:
        # JavaScript cuts text in the middle of a character, and protobuf refuses the half.
        return value if value.isascii() else value.encode(errors="replace").decode()
    if type(value) is list:
        return [_to_protobuf_json(each) for each in value]
    return dict(_field(value, key) for key in value) if type(value) is dict else value


def _field(parent: Object, key: str) -> tuple[str, Any]:
    value = parent[key]
    if size := _ID_BYTES.get(key):
        return key, base64.urlsafe_b64encode(id_in(parent, key, size).to_bytes(size, "big")).decode()
    if key == "bytesValue" and type(value) is str:
        return key, value.replace("+", "-").replace("/", "_")  # protobuf's decoder warns of these on Python 3.15
    if key == "stringValue" and type(value) is dict:  # Grafana's download
        value = to_text(value)
    elif key == "intValue" and type(value) in (int, float) and not (type(value) is int and abs(value) < 2**63):
        key = "doubleValue"  # JavaScript takes any number without a fraction for an integer
    if type(value) is float and not math.isfinite(value):
        value = json.dumps(value)
    return _TEMPO_NAMES.get(key, key), _to_protobuf_json(value)
