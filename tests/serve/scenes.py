"""Recorded spans on a clock of their own, and a receiver to send them to."""

import contextlib
import itertools
import json

from starlette.testclient import TestClient

from otel_loopguard import Policy
from otel_loopguard._server.receiver_app import Bounds, receiver_app
from otel_loopguard._sources.recordings.span import RecordedSpan
from tests.replay.recordings import T0, protobuf

TICK = 10_000_000
STALL = [4] * 6
"""The default policy stops these errors at the last."""
AGENT = {"gen_ai.operation.name": "invoke_agent"}
PROTOBUF = {"content-type": "application/x-protobuf"}
JSON = {"content-type": "application/json"}


class Scene:
    """`spans` are in the order of their ends, as an SDK exports them."""

    def __init__(self, trace_id=1, clock=T0):
        self.trace_id, self.clock, self.spans = trace_id, clock, []
        self._ids, self._open = itertools.count(1), [0]

    def new_id(self):
        return self.trace_id << 20 & 2**64 - 1 | next(self._ids)

    @contextlib.contextmanager
    def span(self, attributes=None, *, parent=None, span_id=None, is_remote=False, **ours):
        span_id, parent, start = span_id or self.new_id(), self._open[-1] if parent is None else parent, self._tick()
        self._open.append(span_id)
        yield span_id
        self._open.pop()
        given = {**(attributes or {}), **{f"loopguard.{key}": value for key, value in ours.items()}}
        times = start, self._tick()
        self.spans.append(
            RecordedSpan("span", self.trace_id, span_id, parent, *times, attributes=given, has_remote_parent=is_remote)
        )

    def leaf(self, attributes=None, **options):
        with self.span(attributes, **options):
            pass
        return self.spans[-1]

    def errors(self, *values, **options):
        return [self.leaf(error_signal=value, **options) for value in values]

    def chat(self, **options):
        reply = json.dumps([{"role": "assistant", "parts": [{"type": "text", "content": "Next."}]}])
        usage = {"gen_ai.usage.input_tokens": 90, "gen_ai.usage.output_tokens": 10}
        return self.leaf({"gen_ai.operation.name": "chat", "gen_ai.output.messages": reply, **usage}, **options)

    def tool(self, argument="secret", **options):
        call = {"gen_ai.tool.call.arguments": json.dumps({"q": argument}), "gen_ai.tool.call.result": f"on {argument}"}
        return self.leaf({"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search", **call}, **options)

    def _tick(self):
        self.clock += TICK
        return self.clock


class Server:
    """`loopguard serve` in this process. It ends with the test."""

    running = contextlib.ExitStack()

    def __init__(self, policy=None, *, bounds=None, **options):
        app = receiver_app(policy or Policy(), bounds or Bounds(), max_body_bytes=2**20, host="127.0.0.1", **options)
        self.http = self.running.enter_context(TestClient(app, base_url="http://127.0.0.1"))

    def send(self, spans):
        reply = self.http.post("/v1/traces", content=protobuf(spans), headers=PROTOBUF)
        assert (reply.status_code, reply.content) == (200, b"")

    def ask(self, key=1):
        path = f"/{key:032x}" if isinstance(key, int) else f"?loop_id={key}"
        return self.http.get(f"/v1/decisions{path}").json()

    def one_by_one(self, spans, key=1):
        """The decision after each span."""
        return [self.send([span]) or self.ask(key) for span in spans]


def lines_of(journal):
    """Ends the servers, so that the journal is complete."""
    Server.running.close()
    return [json.loads(line) for line in journal.read_text().splitlines()]
