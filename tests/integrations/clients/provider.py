"""A scripted model on loopback that streams as the providers do, and refuses a history that has changed.

The last task in a conversation names its script, as in "[stuck]". The model keeps no state but its stored responses.
"""

import gzip
import hashlib
import json
import re
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, zip_longest

from tests.integrations.frameworks.model_server import _completion, _message, _misplaced_message, _response

ADVICE, LAST_CALL, ANSWER = "[loopguard] You", "[loopguard] This run has been stopped.", "All done."
BETA = "thinking-binding-controls-2026-08-01"
TOPICS = ["tides", "comets", "moss", "jazz", "granite", "sonnets"]
SEARCH, REFUND = ("search", {"query": "refund policy"}), ("refund", {"order": "7"})


def calls_for(script, step, text, choice=0):
    if LAST_CALL in text and script != "never_answers":
        return []
    if script == "healthy":
        return [("search", {"query": TOPICS[step]})] if step < len(TOPICS) else []
    if script == "refunds_again":
        return [[REFUND], [SEARCH], [REFUND], []][step]
    if script == "refunds_twice_at_once":
        return [] if step else [REFUND, REFUND, SEARCH]
    if script == "refunds_in_other_choices":
        return [[SEARCH], [], [REFUND], [REFUND, SEARCH], [REFUND]][choice] if not step else []
    return [] if step >= 12 or (script == "recovers" and ADVICE in text) else [SEARCH]


class Provider(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.stored, self.prefixes = {}, {}
        self.clear()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def clear(self):
        self.requests, self.headers, self.refusals, self.failures = [], [], [], []
        self.may_go_on = self.in_step = None

    @property
    def advice_counts(self):
        return [json.dumps(request).count(ADVICE) for request in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api, server = self.path.partition("?")[0].rpartition("/")[2], self.server
        if server.failures and (status := server.failures.pop(0)):
            return self._refuse("scripted failure", status)
        conversation = request.get("conversation")
        if previous := request.get("previous_response_id") or (conversation in server.stored and conversation):
            if previous not in server.stored:
                return self._refuse("no such response")
            request = {**request, "input": [*server.stored[previous], *request["input"]]}
        if previous := (request.get("thread") or {}).get("previous_message_id"):
            if previous not in server.stored:
                return self._refuse("no such thread", 404, error_code="thread_not_found")
            earlier = server.stored[previous]
            request = {**request, "tools": earlier["tools"], "messages": [*earlier["messages"], *request["messages"]]}
        history = request.get("messages") or request["input"]
        if problem := _misplaced_message(request) or self._changed_history(request, history):
            return self._refuse(problem)
        server.requests.append(request)
        if server.in_step:
            server.in_step.wait(60)
        server.headers.append(self.headers)
        *_, script, turn = re.split(r"\[([a-z_]+)\](?=\")", json.dumps(history))
        if script == "fails_at_last" and LAST_CALL in turn:
            return self._refuse("no answer")
        step = len(set(re.findall(r"call_(\w{8})_\d", turn)))
        name = uuid.uuid4().hex[:8]
        calls = [(f"call_{name}_{number}", *call) for number, call in enumerate(calls_for(script, step, turn))]
        server.prefixes[name] = _digest(request, history)
        build, stream = {"completions": CHAT, "responses": RESPONSES, "messages": MESSAGES}[api]
        reply = build({**request, "stream": False}, None if calls else ANSWER, calls, 100, 10)
        others = (_choice(index, name, calls_for(script, step, turn, index)) for index in range(1, request.get("n", 1)))
        reply.get("choices", []).extend(others)
        if api == "messages":
            reply["content"].insert(0, {"type": "thinking", "thinking": "Hm.", "signature": f"signed_{name}_"})
            server.stored[reply["id"]] = {
                **request,
                "messages": [*history, {"role": "assistant", "content": reply["content"]}],
            }
        if api == "responses":
            server.stored[conversation or reply["id"]] = [*history, *reply["output"]]
        if not request.get("stream"):
            return self._send(200, "application/json", [gzip.compress(json.dumps(reply).encode())], "gzip")
        events = [
            f"event: {each.get('type')}\n" * ("type" in each) + f"data: {json.dumps(each)}\n\n"
            for each in stream(reply, request)
        ]
        events += ["data: [DONE]\n\n"] * (api == "completions")
        return self._send(200, "text/event-stream", [each.encode() for each in events])

    def _changed_history(self, request, history):
        """Like Claude, take a reply back only after all that stood before it when it was made."""
        binding = (request.get("thinking") or {}).get("block_binding")
        if binding == {"prefix_mismatch_behavior": "drop_block"} and BETA in self.headers.get("anthropic-beta", ""):
            return None
        seen = set()
        for index, message in enumerate(history):
            for name in set(re.findall(r"(?:call|signed)_(\w{8})_", json.dumps(message))) - seen:
                seen.add(name)
                if self.server.prefixes[name] != _digest(request, history[:index]):
                    return "The block is bound to a different conversation."
        return None

    def _refuse(self, message, status=400, **details):
        self.server.refusals.append(message)
        error = {"type": "error", "error": {"type": "invalid_request_error", "message": message, "details": details}}
        self._send(status, "application/json", [json.dumps(error).encode()])

    def _send(self, status, content_type, pieces, encoding="identity"):
        self.send_response(status)
        for header in {"Content-Type": content_type, "Content-Encoding": encoding, "retry-after-ms": "1"}.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):  # the client may have gone
            for piece in pieces:
                self.wfile.write(piece[:20])
                self.wfile.write(piece[20:])
                if self.server.may_go_on is not None and b"All" in piece:
                    self.server.may_go_on.wait()


def _choice(index, name, calls):
    calls = [(f"call_{name}_{index}{number}", *call) for number, call in enumerate(calls)]
    [choice] = _completion({"model": "m"}, None if calls else ANSWER, calls, 0, 0)["choices"]
    return {**choice, "index": index}


def _digest(request, history):
    return hashlib.sha256(json.dumps([request.get("tools"), history], sort_keys=True).encode()).digest()


def _halves(text):
    return text[:4], text[4:]


def _chat_events(reply, request):
    head = {**reply, "object": "chat.completion.chunk", "usage": None}
    in_turn = chain.from_iterable(zip_longest(*map(_choice_events, reply["choices"])))
    yield from ({**head, "choices": [each]} for each in in_turn if each)
    if (request.get("stream_options") or {}).get("include_usage"):
        yield {**head, "choices": [], "usage": reply["usage"]}


def _choice_events(choice):
    message, deltas = choice["message"], [{"role": "assistant"}]
    deltas += [{"content": half} for half in _halves(message["content"])] if message["content"] else []
    for call in message.get("tool_calls", ()):
        deltas.append({"tool_calls": [{**call, "function": {**call["function"], "arguments": ""}}]})
        for half in _halves(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": call["index"], "function": {"arguments": half}}]})
    yield from ({"index": choice["index"], "delta": delta} for delta in deltas)
    yield {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}


def _responses_events(reply, request):
    yield {"type": "response.created", "response": {**reply, "output": [], "usage": None, "status": "in_progress"}}
    for index, item in enumerate(reply["output"]):
        place, is_call = {"output_index": index, "item_id": item["id"]}, "arguments" in item
        yield {
            "type": "response.output_item.added",
            **place,
            "item": {**item, **({"arguments": ""} if is_call else {"content": []})},
        }
        if is_call:
            for half in _halves(item["arguments"]):
                yield {"type": "response.function_call_arguments.delta", **place, "delta": half}
        else:
            place["content_index"] = 0
            yield {"type": "response.content_part.added", **place, "part": {**item["content"][0], "text": ""}}
            for half in _halves(ANSWER):
                yield {"type": "response.output_text.delta", **place, "delta": half, "logprobs": []}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": reply}


def _messages_events(reply, request):
    usage = reply["usage"]
    yield {
        "type": "message_start",
        "message": {**reply, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}},
    }
    for index, block in enumerate(reply["content"]):
        if block["type"] == "tool_use":
            empty, deltas = (
                {"input": {}},
                [("input_json", "partial_json", half) for half in _halves(json.dumps(block["input"]))],
            )
        elif block["type"] == "text":
            empty, deltas = {"text": ""}, [("text", "text", half) for half in _halves(block["text"])]
        else:
            empty, deltas = (
                {"thinking": "", "signature": ""},
                [(key, key, block[key]) for key in ("thinking", "signature")],
            )
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
        for kind, key, value in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", key: value}}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": usage["output_tokens"]}}
    yield {"type": "message_stop"}


CHAT, RESPONSES, MESSAGES = (_completion, _chat_events), (_response, _responses_events), (_message, _messages_events)
