"""A model that asks for a search at every call, behind three APIs, and a collector. Both are on loopback."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INPUT_TOKENS, OUTPUT_TOKENS = 900, 100
USAGE = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.exported = f"http://127.0.0.1:{self.server_port}", b""
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        reply = _APIS.get(self.path.rpartition("/")[2])
        if reply is None:
            self.server.exported += body
            return self._send("")
        request = json.loads(body)
        if request["model"] == "overloaded":
            return self._send('{"error": {"message": "overloaded"}}', status=503)
        whole, events = reply(uuid.uuid4().hex, request["model"])
        if not request.get("stream"):
            return self._send(json.dumps(whole))
        names = [f"event: {event['type']}\n" if "type" in event else "" for event in events]
        lines = [f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events, strict=True)]
        return self._send("".join(lines), "text/event-stream")

    def _send(self, text, content_type="application/json", status=200):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


_SEARCH = {"name": "search", "arguments": '{"query": "refunds"}'}


def _completion(id_, model):
    message = {"role": "assistant", "tool_calls": [{"index": 0, "id": id_, "type": "function", "function": _SEARCH}]}
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS, "total_tokens": sum(USAGE.values())}
    head = {"id": id_, "created": 1, "model": model, "usage": usage}
    choice = {"index": 0, "finish_reason": "tool_calls"}
    whole = {**head, "object": "chat.completion", "choices": [{**choice, "message": message}]}
    return whole, [{**head, "object": "chat.completion.chunk", "choices": [{**choice, "delta": message}]}]


def _response(id_, model):
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    whole = {
        "id": f"resp_{id_}",
        "object": "response",
        "created_at": 1,
        "model": model,
        "status": "completed",
        "output": [{"type": "function_call", "id": f"fc_{id_}", "call_id": f"call_{id_}", **_SEARCH}],
        "usage": {**USAGE, "total_tokens": sum(USAGE.values()), **details},
    }
    return whole, [
        {"type": "response.created", "sequence_number": 0, "response": {**whole, "output": [], "usage": None}},
        {"type": "response.completed", "sequence_number": 1, "response": whole},
    ]


def _message(id_, model):
    head = {"id": id_, "type": "message", "role": "assistant", "model": model}
    call = {"type": "tool_use", "id": f"toolu_{id_}", "name": "search", "input": {}}
    content = [{**call, "input": json.loads(_SEARCH["arguments"])}]
    arguments = {"type": "input_json_delta", "partial_json": _SEARCH["arguments"]}
    return {**head, "content": content, "stop_reason": "tool_use", "usage": USAGE}, [
        {"type": "message_start", "message": {**head, "content": [], "usage": {**USAGE, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": call},
        {"type": "content_block_delta", "index": 0, "delta": arguments},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": OUTPUT_TOKENS}},
        {"type": "message_stop"},
    ]


_APIS = {"completions": _completion, "responses": _response, "messages": _message}
