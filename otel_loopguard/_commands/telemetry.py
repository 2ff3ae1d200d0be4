"""The providers of a command. They export only where the standard OTLP variables say, and never wait long for it."""

import contextlib
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from .. import LoopGuardProcessor, Policy
from .._core.checks import InputError
from ..export import LangfuseExporter

_GRPC, _HTTP = "grpc", "http/protobuf"
_GRPC_PORT = 4317
_EXPORTERS = {"traces": ("trace_exporter", "OTLPSpanExporter"), "metrics": ("metric_exporter", "OTLPMetricExporter")}
_REQUEST_SECONDS = 3
# Older exporters retry for a minute, whatever their time-out.
_FLUSH_SECONDS = 5
_INTERVAL_MILLIS = 2000
_CURE = (
    "Check that a receiver there takes them, and that OTEL_EXPORTER_OTLP_PROTOCOL fits the port "
    "(usually grpc on 4317, http/protobuf on 4318)."
)


class _Destination:
    """An exporter, and whether all its exports were accepted. `name` has no credentials, path or query."""

    def __init__(self, exporter: Any, name: str) -> None:
        self.exporter, self.name = exporter, name
        self.exports = self.accepted = 0
        self._export, exporter.export = exporter.export, self._export_and_count

    def _export_and_count(self, *arguments: Any, **options: Any) -> Any:
        self.exports += 1
        result = self._export(*arguments, **options)
        self.accepted += result.name == "SUCCESS"
        return result


@contextlib.contextmanager
def guarded_provider(
    service: str, policy: Policy | None, journal: Path | None, say: Callable[[str], None], warn: Callable[[str], None]
) -> Iterator[TracerProvider]:
    """A tracer provider with a guard. At the end it exports what is left, and says whether each endpoint took it."""
    # With an id for each run, a second run adds to the first in Prometheus and does not replace it.
    service = os.environ.get("OTEL_SERVICE_NAME") or service
    resource = Resource.create({"service.name": service, "service.instance.id": str(uuid.uuid4())})
    try:
        traces, metrics = _destination("traces"), _destination("metrics")
        tracers = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        readers = [PeriodicExportingMetricReader(metrics.exporter, _INTERVAL_MILLIS)] if metrics else []
        meters = MeterProvider(readers, resource, shutdown_on_exit=False)
        if traces:
            tracers.add_span_processor(BatchSpanProcessor(traces.exporter, schedule_delay_millis=_INTERVAL_MILLIS))
        guard = LoopGuardProcessor(policy, tracer_provider=tracers, meter_provider=meters, journal=journal)
    except (ValueError, OSError, ImportError) as error:
        raise InputError(str(error)) from None
    tracers.add_span_processor(guard)
    if traces or metrics:  # the SDK logs every retry, where one line at the end is enough
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
    try:
        yield tracers
    finally:
        guard.force_flush()  # first, so that a dead endpoint cannot hold up the journal
        _shut_down_in_time(tracers, meters)
    signals: dict[tuple[bool, str], list[str]] = {}
    for signal, each in (("traces", traces), ("metrics", metrics)):
        if each:
            signals.setdefault((0 < each.accepted == each.exports, each.name), []).append(signal)
    for (is_delivered, where), names in signals.items():
        what = f"{' and '.join(names)} to {where}"
        say(f"Exported {what}.") if is_delivered else warn(f"Could not export {what}. {_CURE}")


def export_to_langfuse(provider: TracerProvider) -> None:
    try:
        provider.add_span_processor(BatchSpanProcessor(LangfuseExporter()))
    except ValueError as error:
        raise InputError(str(error)) from None


def _shut_down_in_time(*providers: TracerProvider | MeterProvider) -> None:
    threads = [threading.Thread(target=_shut_down, args=(each,), daemon=True) for each in providers]
    deadline = time.monotonic() + _FLUSH_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


def _shut_down(provider: TracerProvider | MeterProvider) -> None:
    with contextlib.suppress(Exception):  # a failed export is counted, and reported
        provider.shutdown()


def _setting(signal: str, name: str) -> tuple[str, str]:
    """The variable that applies to the signal, and its value."""
    own, shared = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    variable = own if os.environ.get(own) else shared
    return variable, os.environ.get(variable, "").strip()


def _destination(signal: str) -> _Destination | None:
    variable, endpoint = _setting(signal, "ENDPOINT")
    if not endpoint or os.environ.get(f"OTEL_{signal.upper()}_EXPORTER") == "none":
        return None
    not_a_url = InputError(f"{variable} must be a URL, such as http://localhost:4318.")
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        usual_protocol = _GRPC if url.port == _GRPC_PORT else _HTTP
    except ValueError:
        raise not_a_url from None
    protocol_variable, protocol = _setting(signal, "PROTOCOL")
    protocol = protocol or usual_protocol
    if protocol not in (_GRPC, _HTTP):
        raise InputError(f'{protocol_variable} must be "{_GRPC}" or "{_HTTP}", not {protocol!r}.')
    if not url.hostname or (protocol == _HTTP and url.scheme not in ("http", "https")):
        raise not_a_url
    module, name = _EXPORTERS[signal]
    package = "grpc" if protocol == _GRPC else "http"
    exporter_class = getattr(import_module(f"opentelemetry.exporter.otlp.proto.{package}.{module}"), name)
    return _Destination(exporter_class(timeout=_REQUEST_SECONDS), f"{url.netloc.rpartition('@')[2]} over {protocol}")
