"""The log events in an OTLP request that say something about a span."""

from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData

from ..spans.log_events import content_event, event_of
from ..spans.outcomes import EVALUATION_EVENT
from .errors import RecordingError
from .json_fields import decode_object
from .otlp_json import to_message
from .otlp_protobuf import read_attributes, read_id, read_value


class LogEvent(NamedTuple):
    name: str
    trace_id: int
    span_id: int
    time_ns: int
    attributes: dict[str, Any]
    body: object


def events_from_protobuf(body: bytes) -> list[LogEvent]:
    """Of one `ExportLogsServiceRequest`. Raises `RecordingError`, and nothing else."""
    try:
        return _events_in(LogsData.FromString(body))
    except (DecodeError, RecursionError, UnicodeDecodeError):
        raise RecordingError("not OTLP protobuf of logs: it is cut short, damaged, or nested too deeply") from None


def events_from_json(body: bytes) -> list[LogEvent]:
    return _events_in(to_message(decode_object(body), LogsData()))


def _events_in(message: LogsData) -> list[LogEvent]:
    events = []
    scopes = (scoped for group in message.resource_logs for scoped in group.scope_logs)
    for record in (each for scoped in scopes for each in scoped.log_records):
        trace_id, span_id = read_id(record.trace_id, 16, "trace_id"), read_id(record.span_id, 8, "span_id")
        attributes = read_attributes(record.attributes) if trace_id and span_id else None
        name = event_of(getattr(record, "event_name", None), attributes)
        if attributes is not None and (name == EVALUATION_EVENT or content_event(name, attributes)):
            time_ns = record.time_unix_nano or record.observed_time_unix_nano
            events.append(LogEvent(str(name), trace_id, span_id, time_ns, attributes, read_value(record.body, 0)))
    return events
