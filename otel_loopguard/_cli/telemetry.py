"""The providers of a command. They export only where the standard OTLP variables say, and never wait long for it."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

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


class SettingError(ValueError):
    """An OTLP variable is wrong."""


@dataclass(slots=True)
class _Destination:
    signal: str
    address: str
    """Without any credentials, path or query."""
    protocol: str
    exporter: Any
    exports: int = 0
    accepted: int = 0

    def __post_init__(self) -> None:
        export = self.exporter.export

        def counted(*arguments: Any, **options: Any) -> Any:
            self.exports += 1
            result = export(*arguments, **options)
            self.accepted += result.name == "SUCCESS"
            return result

        self.exporter.export = counted

    @property
    def is_delivered(self) -> bool:
        return 0 < self.accepted == self.exports


class Telemetry:
    def __init__(self, service_name: str) -> None:
        traces, metrics = _destination("traces"), _destination("metrics")
        self._destinations = [each for each in (traces, metrics) if each]
        # With an id for each run, a second run adds to the first in Prometheus and does not replace it.
        service = os.environ.get("OTEL_SERVICE_NAME") or service_name
        resource = Resource.create({"service.name": service, "service.instance.id": str(uuid.uuid4())})
        self.tracer_provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        readers = [PeriodicExportingMetricReader(metrics.exporter, _INTERVAL_MILLIS)] if metrics else []
        self.meter_provider = MeterProvider(readers, resource, shutdown_on_exit=False)
        if traces:
            batches = BatchSpanProcessor(traces.exporter, schedule_delay_millis=_INTERVAL_MILLIS)
            self.tracer_provider.add_span_processor(batches)
        if self._destinations:  # the SDK logs every retry, where `reports` gives one line
            logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)

    def close(self) -> None:
        """Export what is left, or give up on it."""
        providers = (self.tracer_provider, self.meter_provider)
        threads = [threading.Thread(target=_shut_down, args=(each,), daemon=True) for each in providers]
        deadline = time.monotonic() + _FLUSH_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def reports(self) -> Iterator[tuple[bool, str]]:
        """After `close`: whether each endpoint took everything, and a line that says so."""
        signals: dict[tuple[bool, str], list[str]] = {}
        for each in self._destinations:
            signals.setdefault((each.is_delivered, f"{each.address} over {each.protocol}"), []).append(each.signal)
        for (is_delivered, where), names in signals.items():
            what = f"{' and '.join(names)} to {where}"
            yield is_delivered, f"Exported {what}." if is_delivered else f"Could not export {what}. {_CURE}"


def _shut_down(provider: TracerProvider | MeterProvider) -> None:
    with contextlib.suppress(Exception):  # a failed export shows in its report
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
    not_a_url = SettingError(f"{variable} must be a URL, such as http://localhost:4318.")
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        usual_protocol = _GRPC if url.port == _GRPC_PORT else _HTTP
    except ValueError:
        raise not_a_url from None
    protocol_variable, protocol = _setting(signal, "PROTOCOL")
    protocol = protocol or usual_protocol
    if protocol not in (_GRPC, _HTTP):
        raise SettingError(f'{protocol_variable} must be "{_GRPC}" or "{_HTTP}", not {protocol!r}.')
    if not url.hostname or (protocol == _HTTP and url.scheme not in ("http", "https")):
        raise not_a_url
    module, name = _EXPORTERS[signal]
    package = "grpc" if protocol == _GRPC else "http"
    exporter_class = getattr(import_module(f"opentelemetry.exporter.otlp.proto.{package}.{module}"), name)
    return _Destination(signal, url.netloc.rpartition("@")[2], protocol, exporter_class(timeout=_REQUEST_SECONDS))
