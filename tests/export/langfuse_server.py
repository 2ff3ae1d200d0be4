"""Stands in for the Langfuse server, which cannot run here. It reads requests by the rules of that server's source."""

import base64
import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

PUBLIC_KEY, SECRET_KEY = "pk-lf-test-public", "sk-lf-test-secret"
TOKEN = base64.b64encode(f"{PUBLIC_KEY}:{SECRET_KEY}".encode()).decode()
TRACES, SCORES = "/api/public/otel/v1/traces", "/api/public/scores"
LEVELS = ("DEBUG", "DEFAULT", "WARNING", "ERROR")
ERROR_STATUS = 2


def metadata(attributes, kind):
    prefix = f"langfuse.{kind}.metadata."
    return {key.removeprefix(prefix): value for key, value in attributes.items() if key.startswith(prefix)}


def observation(span):
    """Events are not kept."""
    attributes = {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}
    level = attributes.get("langfuse.observation.level", "ERROR" if span.status.code == ERROR_STATUS else "DEFAULT")
    assert level in LEVELS
    return SimpleNamespace(
        id=span.span_id.hex(),
        trace_id=span.trace_id.hex(),
        parent_id=span.parent_span_id.hex() or None,
        name=span.name,
        type=attributes.get("langfuse.observation.type", "span"),
        level=level,
        status_message=attributes.get("langfuse.observation.status_message", span.status.message),
        metadata=metadata(attributes, "observation") | metadata(attributes, "trace"),
        trace_metadata=metadata(attributes, "trace"),
        span=span,
    )


def is_a_score(score):
    if not isinstance(score, dict) or not {"name", "traceId", "value"} <= score.keys():
        return False
    return isinstance(score["value"], {"NUMERIC": int | float, "CATEGORICAL": str}[score["dataType"]])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        server = self.server
        server.requests.append(SimpleNamespace(path=self.path, headers=self.headers))
        server.is_awake.wait()
        status = self.refusal() or (self.take_spans if self.path == TRACES else self.take_score)(body)
        # As a careless proxy might, it quotes the credentials when it refuses.
        quoted = "" if status == 200 else f"{self.headers['Authorization']} {SECRET_KEY}"
        with contextlib.suppress(ConnectionError):
            self.send_response(status, quoted or None)
            for name, value in {**server.reply_headers, "Content-Length": len(quoted)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(quoted.encode())

    def refusal(self):
        if self.path not in (TRACES, SCORES):
            return 404
        if self.headers["Authorization"] != f"Basic {TOKEN}":
            return 401
        return next(self.server.refusals.get(self.path, iter(())), None)

    def take_spans(self, body):
        version = int(self.headers.get("x-langfuse-ingestion-version", 0))
        if self.headers["Content-Type"] != "application/x-protobuf" or version > 4:
            return 400
        request = ExportTraceServiceRequest.FromString(
            gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        )
        spans = [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]
        self.server.observations += map(observation, spans)
        return 200

    def take_score(self, body):
        sent = json.loads(body)
        if len(body) > 1_000_000:
            return 413
        scores = sent if isinstance(sent, list) and self.server.takes_lists else [sent]
        if not all(map(is_a_score, scores)):
            return 400
        for score in scores:
            identity = score.get("id", object()), score.get("timestamp", object())
            self.server.scores.setdefault(identity, {}).update(score)
        return 200

    def log_message(self, *arguments):
        pass


class LangfuseServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.observations, self.scores = [], [], {}
        self.refusals, self.reply_headers = {}, {}
        self.takes_lists = True
        self.is_awake = threading.Event()
        self.is_awake.set()
        self.environment = {
            "LANGFUSE_PUBLIC_KEY": PUBLIC_KEY,
            "LANGFUSE_SECRET_KEY": SECRET_KEY,
            "LANGFUSE_BASE_URL": self.url,
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.is_awake.set()
        self.shutdown()
        super().server_close()

    @property
    def guardrails(self):
        return [each for each in self.observations if each.type == "guardrail"]

    @property
    def root(self):
        (root,) = (each for each in self.observations if each.parent_id is None)
        return root
