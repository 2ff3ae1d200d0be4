"""Runs Gemini CLI and Claude Code against a scripted model on loopback, with an empty environment and home."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

INPUT_TOKENS, OUTPUT_TOKENS = 900, 40


class _Model(BaseHTTPRequestHandler):
    """Asks for each of the server's `commands` in turn, and then answers. It keeps what is exported to it."""

    def do_POST(self):
        body = self._read_body()
        if self.path.startswith(("/v1/traces", "/v1/logs", "/v1/metrics")):
            self.server.exported.append((self.path, body))
            self._reply("application/json", "{}")
        elif "streamGenerateContent" in self.path:
            self._reply("text/event-stream", _gemini_reply(next(self.server.commands, None)))
        elif self.path.split("?")[0] == "/v1/messages":
            request = json.loads(body)
            command = next(self.server.commands, None) if request.get("tools") else None
            self._reply("text/event-stream", _claude_reply(request, command))
        else:
            self.send_error(404)

    def log_message(self, *_):
        pass

    def _read_body(self):
        if "content-length" in self.headers:
            return self.rfile.read(int(self.headers["content-length"]))
        chunks = iter(lambda: self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2], b"")
        return b"".join(chunks)

    def _reply(self, content_type, text):
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())


def _gemini_reply(command):
    part = (
        {"functionCall": {"name": "run_shell_command", "args": {"command": command}}} if command else {"text": "Done."}
    )
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS}
    return f"data: {json.dumps({'candidates': [candidate], 'usageMetadata': usage})}\n\n"


def _claude_reply(request, command):
    number = len(request["messages"])
    if command:
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": "Bash", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": command})}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": request["model"], "content": []}
    events = {
        "message_start": {"message": message | {"usage": usage}},
        "content_block_start": {"index": 0, "content_block": block},
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": "tool_use" if command else "end_turn"}, "usage": usage},
        "message_stop": {},
    }
    return "".join(f"event: {name}\ndata: {json.dumps({'type': name, **data})}\n\n" for name, data in events.items())


@contextmanager
def scripted_model(commands):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Model) as server:
        server.commands, server.exported = iter(commands), []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run_gemini(home, model_url, otlp_url):
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "model": {"disableLoopDetection": True},
        "tools": {"useRipgrep": False},
    }
    (home / ".gemini").mkdir()
    (home / ".gemini" / "settings.json").write_text(json.dumps(settings))
    variables = {
        "GEMINI_API_KEY": "none",
        "GOOGLE_GEMINI_BASE_URL": model_url,
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
        "GEMINI_TELEMETRY_ENABLED": "true",
        "GEMINI_TELEMETRY_TRACES_ENABLED": "true",
        "GEMINI_TELEMETRY_OTLP_PROTOCOL": "http",
        "GEMINI_TELEMETRY_OTLP_ENDPOINT": otlp_url,
    }
    arguments = ["gemini", "--model", "gemini-2.5-pro", "--allowed-tools", "run_shell_command", "--prompt", "Find it."]
    return _run(arguments, home, model_url, variables)


def run_claude(home, model_url, otlp_url):
    variables = {
        "ANTHROPIC_API_KEY": "none",
        "ANTHROPIC_BASE_URL": model_url,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
        "CLAUDE_CODE_ENHANCED_TELEMETRY_BETA": "1",
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
        "OTEL_EXPORTER_OTLP_ENDPOINT": otlp_url,
        "OTEL_LOG_TOOL_DETAILS": "1",
        "OTEL_LOG_TOOL_CONTENT": "1",
    }
    return _run(
        ["claude", "--allowedTools", "Bash(echo:*),Bash(ls:*)", "--print", "Find it."], home, model_url, variables
    )


def _run(arguments, home, model_url, variables):
    (work := home / "work").mkdir()
    isolated = {
        "HOME": str(home),
        "PATH": os.pathsep.join([str(Path(shutil.which("node")).parent), "/usr/bin", "/bin"]),
        # Anything else that it might fetch goes to the scripted model, which refuses it.
        **dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), model_url),
        "NO_PROXY": "127.0.0.1",
        "METADATA_SERVER_DETECTION": "none",
    }
    program = Path(os.environ["AGENT_CLIS"]) / arguments[0]
    options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL, "timeout": 300}
    return subprocess.run([program, *arguments[1:]], cwd=work, env=isolated | variables, **options)
