"""Agents whose steps the rules are in doubt about, and judges with fixed opinions."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from otel_loopguard import Judge, Policy

REASON, ADVICE = "It keeps guessing hunter2.", "Ask for the password, as hunter2 is wrong."
WORDS = ["apple", "birch", "cedar", "delta", "ember", "fjord", "grove", "heron", "inlet", "joule", "kayak", "lemon"]


def opinion(stuck):
    return json.dumps({"stuck": stuck, "reason": REASON, "advice": ADVICE})


STUCK, NOT_STUCK = opinion(0.95), opinion(0.02)


class Asked(list):
    """A judge that keeps its prompts. It gives its replies in turn, and then the last for ever."""

    def __init__(self, *replies):
        self.replies = replies

    def __call__(self, prompt):
        self.append(prompt)
        return self.replies[min(len(self), len(self.replies)) - 1]


def judged_by(ask=None, mode="enforce", **settings):
    return Policy(mode=mode, judge=Judge(ask=ask, **{"wait_seconds": 60, **settings}))


def guess(rig, number):
    """Another request each time, with the same failure."""
    password = WORDS[number % 12] + WORDS[number // 12 % 12]
    rig.step("log_in", {"password": password}, "Error: permission denied.", is_error=True)


def learn(rig, number):
    word = WORDS[number % 12]
    rig.step("read", {"page": word}, " ".join(word + other for other in WORDS))


def run(rig, step=guess, steps=60):
    """The decision after each step, until a stop."""
    decisions = []
    with rig.agent():
        while len(decisions) < steps and not (decisions and decisions[-1].should_stop):
            step(rig, len(decisions))
            decisions.append(rig.guard.decision())
    return decisions


@contextlib.contextmanager
def endpoint(respond):
    """Gives the base URL and the requests. `respond` turns a request's body into a status and a body."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers.get("Authorization"), body))
            status, reply = respond(body)
            with contextlib.suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(reply.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def completion(text):
    usage = {"prompt_tokens": 1000, "completion_tokens": 50}
    return 200, json.dumps({"choices": [{"message": {"content": text}}], "usage": usage})
