"""The Langfuse exporter: its settings, and the order in which things are sent."""

import gzip
import math
import os
import re
from collections.abc import Sequence

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import get_current_span

from .._core.webhook import is_http
from .._system.faults import logger
from ._langfuse_client import Client
from ._langfuse_mapping import Mapper, scores_of
from ._langfuse_scores import ScoreQueue

_CLOUD_URL = "https://cloud.langfuse.com"
_KEY = re.compile(r"[!-9;-~]+")  # printable, with no space and no colon
_HEADERS = {"Content-Type": "application/x-protobuf", "Content-Encoding": "gzip", "x-langfuse-ingestion-version": "4"}
_IN_THE_LOOP = (
    "LangfuseExporter is called as each span ends, so your loop waits for Langfuse. "
    "Use BatchSpanProcessor(LangfuseExporter()) in place of SimpleSpanProcessor."
)


class LangfuseExporter(SpanExporter):
    """Sends spans to Langfuse, with the guard's verdicts in the form that it shows.

    Wrap it in a `BatchSpanProcessor`, or pass it to the Langfuse SDK as `span_exporter`. The loop then never waits
    for the server.

    Args:
        public_key: Defaults to `LANGFUSE_PUBLIC_KEY`.
        secret_key: Defaults to `LANGFUSE_SECRET_KEY`.
        base_url: Defaults to `LANGFUSE_BASE_URL`, then `LANGFUSE_HOST`, then Langfuse Cloud.
        scores: Also post each loop's outcome and best value as scores. Posting one again replaces it.
        timeout_seconds: How long to try a request, retries included.

    Raises:
        ValueError: A key is missing, or a setting is wrong.
    """

    def __init__(
        self,
        *,
        public_key: str | None = None,
        secret_key: str | None = None,
        base_url: str | None = None,
        scores: bool = False,
        timeout_seconds: float = 5.0,
    ) -> None:
        keys = _key("public_key", public_key), _key("secret_key", secret_key)
        if not isinstance(timeout_seconds, int | float) or not 0 < timeout_seconds < math.inf:
            raise ValueError(f"timeout_seconds must be a number above 0, not {timeout_seconds!r}")
        url = _base_url(base_url)
        self._traces_url = f"{url}/api/public/otel/v1/traces"
        self._client = Client(keys, timeout_seconds)
        self._mapper = Mapper()
        self._scores = ScoreQueue(self._client, f"{url}/api/public/scores") if scores else None
        self._is_shut_down = self._has_warned = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """The result is that of the spans. A score that is refused is only logged."""
        if self._is_shut_down:
            return SpanExportResult.FAILURE
        if not self._has_warned and _is_called_inside_the_trace(spans):
            self._has_warned = True
            logger.warning(_IN_THE_LOOP)
        observations = self._mapper.observations_of(spans)
        # The OTLP exporter would add OTEL_EXPORTER_OTLP_HEADERS, which holds another back end's key.
        body = gzip.compress(encode_spans(observations).SerializeToString())
        if not self._client.post(self._traces_url, body, _HEADERS).is_success:
            return SpanExportResult.FAILURE
        if self._scores is not None:
            self._scores.send(scores_of(observations))
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Only scores are held back, while Langfuse's rate limit lasts."""
        return self._scores is None or self._scores.send([])

    def shutdown(self) -> None:
        if not self._is_shut_down:
            self._is_shut_down = True
            if self._scores is not None:
                self._scores.close()
            self._client.close()


def _is_called_inside_the_trace(spans: Sequence[ReadableSpan]) -> bool:
    """`SimpleSpanProcessor` exports each span alone as it ends, while its parent is the current span."""
    return len(spans) == 1 and spans[0].parent == get_current_span().get_span_context()


def _key(argument: str, given: str | None) -> str:
    """Its errors never quote the value."""
    variable = f"LANGFUSE_{argument.upper()}"
    key = given or os.environ.get(variable, "")
    if isinstance(key, str) and not (key := key.strip()):
        raise ValueError(f"LangfuseExporter needs a key from your Langfuse project: set {variable} or pass {argument}")
    if not isinstance(key, str) or not _KEY.fullmatch(key) or key[0] in "\"'":
        raise ValueError(f"{variable} (or {argument}) must be the key alone, with no quotes, spaces or colons")
    return key


def _base_url(given: str | None) -> str:
    url = given or os.environ.get("LANGFUSE_BASE_URL") or os.environ.get("LANGFUSE_HOST") or _CLOUD_URL
    url = str(url).strip().rstrip("/")
    if not is_http(url) or any(character in url for character in "@?# "):
        raise ValueError(
            f"LANGFUSE_BASE_URL (or LANGFUSE_HOST, or base_url) must be like {_CLOUD_URL}, with no credentials or query"
        )
    return url
