"""A model on loopback that speaks the APIs of Claude Code, Codex and Gemini CLI."""

import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INPUT_TOKENS, OUTPUT_TOKENS = 900, 40


class _Model(BaseHTTPRequestHandler):
    """Asks for each of the server's `calls`: a shell command, or a tool and its arguments. None is an answer."""

    def do_POST(self):
        replies = {"messages": _claude_reply, "responses": _codex_reply, "streamGenerateContent": _gemini_reply}
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        reply = replies.get(self.path.split("?")[0].replace(":", "/").rpartition("/")[2])
        if reply is None:
            self.send_error(404)
            return
        request, call = json.loads(body), None
        if request.get("tools"):
            self.server.requests.append(body.decode())
            _, prompt = min((body.find(each.encode()), each) for each in self.server.calls if each.encode() in body)
            call = next(self.server.calls[prompt], None)
        data = reply(request, call).encode()
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def _gemini_reply(request, call):
    name, arguments = call if isinstance(call, tuple) else ("run_shell_command", {"command": call})
    part = {"functionCall": {"name": name, "args": arguments}} if call else {"text": "Done."}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS}
    return f"data: {json.dumps({'candidates': [candidate], 'usageMetadata': usage})}\n\n"


def _claude_reply(request, call):
    number = uuid.uuid4().hex
    name, arguments = call if isinstance(call, tuple) else ("Bash", {"command": call})
    if call:
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": request["model"], "content": []}
    return _stream(
        {
            "message_start": {"message": message | {"usage": usage}},
            "content_block_start": {"index": 0, "content_block": block},
            "content_block_delta": {"index": 0, "delta": delta},
            "content_block_stop": {"index": 0},
            "message_delta": {"delta": {"stop_reason": "tool_use" if call else "end_turn"}, "usage": usage},
            "message_stop": {},
        }
    )


def _codex_reply(request, call):
    number = uuid.uuid4().hex
    name, arguments = call if isinstance(call, tuple) else ("exec_command", {"cmd": call})
    if call:
        item = {"type": "function_call", "call_id": f"call_{number}", "name": name, "arguments": json.dumps(arguments)}
        item |= {"namespace": "multi_agent_v1"} if name == "spawn_agent" else {}
    else:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}
    return _stream(
        {
            "response.created": {"response": {"id": f"resp_{number}"}},
            "response.output_item.done": {"item": item | {"id": f"item_{number}"}},
            "response.completed": {"response": {"id": f"resp_{number}", "usage": usage}},
        }
    )


def _stream(events):
    return "".join(f"event: {name}\ndata: {json.dumps({'type': name, **data})}\n\n" for name, data in events.items())


@contextmanager
def scripted_model(calls):
    """For sub-agents, `calls` may be a dict from each one's prompt to its calls."""
    by_prompt = calls if isinstance(calls, dict) else {"": calls}
    with ThreadingHTTPServer(("127.0.0.1", 0), _Model) as server:
        server.calls, server.requests = {prompt: iter(each) for prompt, each in by_prompt.items()}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
