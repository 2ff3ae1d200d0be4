"""An OpenAI-compatible server for docs/tutorial.md. Its models repeat one search: `stubborn` for ever,
and any other until it is advised.

python examples/scripted_model.py [PORT]
"""

import json
import sys
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def next_message(request: dict) -> dict:
    model, last = request["model"], request["messages"][-1].get("content") or ""
    if request.get("tool_choice") == "none":
        return {"role": "assistant", "content": "I searched the help pages, and could not find the refund policy."}
    if "14 days" in last:
        return {"role": "assistant", "content": "You will have your refund within 14 days."}
    query = "returns" if model != "stubborn" and "[loopguard]" in last else "refund policy"
    search = {"name": "search", "arguments": json.dumps({"query": query})}
    call = {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": search}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


class ChatCompletions(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = next_message(request)
        finish_reason = "tool_calls" if "tool_calls" in message else "stop"
        reply = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
            "usage": {"prompt_tokens": 900, "completion_tokens": 100, "total_tokens": 1000},
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8000), ChatCompletions) as server:
        print(f"http://127.0.0.1:{server.server_port}/v1", flush=True)
        server.serve_forever()
