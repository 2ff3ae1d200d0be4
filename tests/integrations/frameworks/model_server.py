"""A scripted model on loopback, behind the Chat Completions, Responses and Anthropic Messages APIs.

A task names its script, as in "[stuck:3]". Any other task is stuck.
"""

import itertools
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ADVICE = "[loopguard] You"
ANSWER = "All done."
LAST_CALL = "[loopguard] This run has been stopped."
GUIDANCE = "Look under returns."
STRUCTURED = {"days": 30}
SEARCH = ("search", {"query": "refund policy"})
GIVES_UP_AFTER = 9
LONG_RUN = 45
_OUTPUT_TOOLS = ("final_result", "Terms", "set_model_response")
_NOTE = re.compile(r"\[loopguard\] (?!Stopped)")
_TAG = re.compile(r"\[(\w+):(\d+)\]")
_CALL_ID = re.compile(r"\bcall_m\d+\b")
_ids = itertools.count(1)


def tool_calls(script, turn, job, is_advised, is_guided):
    """What the model asks for in this turn. Nothing means that it answers."""
    poll = ("get_job_status", {"job_id": job})
    if script == "polls":
        searches = [("search", {"query": "shipping times"}), ("search", {"query": "opening hours"})]
        return [[poll], [poll], searches, [poll], [poll], []][min(turn, 5)]
    if script == "long":
        return [("search", {"query": f"chapter {turn}"})] if turn < LONG_RUN else []
    if script == "recovers" and is_advised:
        return [("search", {"query": "returns"})] if turn == 3 else []
    refund, search = ("refund", {"order": job}), ("search", {"query": f"chapter {turn}"})
    refunds = {
        "refunds": [[refund], [search], [("refund", {"order": job, "currency": "EUR"})], [search]],
        "refunds_twice_at_once": [[refund, refund]],
        "refunds_after_a_failure": [[("refund", {"order": f"{job}, which fails once"})]] * 3,
        "refunds_after_a_time_out": [[("refund", {"order": f"{job}, which times out"})]] * 2,
        "refunds_across_a_pause": [[refund], *[[SEARCH]] * 7, [refund]],
    }
    if script in refunds:
        return refunds[script][turn] if turn < len(refunds[script]) else []
    if script == "parcel":
        return [("track_parcel", {"order": 8})]
    if script == "invents_a_tool":
        return [SEARCH] if turn < LONG_RUN else []
    if script == "insists":
        return [refund] if turn < LONG_RUN else []
    if is_guided:
        return []
    if script == "hands_off":
        return [("transfer", {})]
    calls = [SEARCH, ("search", {"query": "refund form"})] if script == "stuck_twice" else [SEARCH]
    return calls if turn < GIVES_UP_AFTER else []


@dataclass
class Conversation:
    script: str
    number: int
    requests: list = field(default_factory=list)
    input_tokens: int = 0
    output_tokens: int = 0
    tool_calls: int = 0
    in_step_with: threading.Barrier | None = None
    is_history_checked: bool = True
    fails_once_at: set = field(default_factory=set)

    @property
    def task(self):
        return f"What is our refund policy? [{self.script}:{self.number}]"

    @property
    def advice_counts(self):
        """How often the advice stands in each request."""
        return [json.dumps(request).count(ADVICE) for request in self.requests]

    def tools_offered(self, turn):
        return _offered(self.requests[turn])

    def tools_allowed(self, turn):
        choice = self.requests[turn].get("tool_choice")
        if isinstance(choice, dict):
            return [choice.get("function", choice)["name"]]
        return [] if choice == "none" else self.tools_offered(turn)

    def last_result(self, turn):
        """The text of the last tool result in that request."""
        request = self.requests[turn]
        items = request.get("messages") or request["input"]
        parts = [part for item in items for part in [item, *_blocks(item)]]
        results = [part for part in parts if _is_result(part)] or items  # smolagents gives them as user messages
        content = results[-1].get("output") or results[-1]["content"]
        return content if isinstance(content, str) else "".join(block["text"] for block in content)


class ModelServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.conversations, self.refusals, self.request_of_call = {}, [], {}
        self.untagged = self.begin("stuck")
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def begin(self, script, **options):
        conversation = Conversation(script, next(_ids), **options)
        self.conversations[conversation.number] = conversation
        return conversation

    def begin_together(self, *scripts):
        """Their first five turns are answered in step, so the runs are sure to overlap."""
        conversations, barrier = [self.begin(script) for script in scripts], threading.Barrier(len(scripts))
        for each in conversations:
            each.in_step_with = barrier
        return conversations


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        request = json.loads(body)
        problem = _misplaced_message(request) or _note_after_result(request) or self._changed_history(body, request)
        if problem:
            self.server.refusals.append(problem)
            return self._send(json.dumps({"error": {"message": problem}}), status=400)
        tags = _TAG.findall(body)
        talk = self.server.conversations.get(int(tags[-1][1])) if tags else self.server.untagged
        if talk is None:
            return self._send(json.dumps({"error": {"message": "the script has no such task"}}), status=404)
        turn = len(talk.requests)
        if turn in talk.fails_once_at:
            talk.fails_once_at.remove(turn)
            return self._send(json.dumps({"error": {"message": "Too many requests."}}), status=429)
        talk.requests.append(request)
        if talk.in_step_with and turn < 5:
            talk.in_step_with.wait(60)
        wanted = tool_calls(talk.script, turn, f"job-{talk.number}", any(talk.advice_counts), GUIDANCE in body)
        text, calls = _in_the_form_asked(body, request, wanted)
        if talk.script == "invents_a_tool" and calls:
            calls = [("look_up", SEARCH[1])]
        if LAST_CALL in _TAG.split(body)[-1]:  # in this turn
            if talk.script == "fails_at_last":
                return self._send(json.dumps({"error": {"message": "no answer"}}), status=400)
            text, calls = (None, [SEARCH]) if talk.script == "never_answers" else _answer(request)
        usage = 200 + 50 * turn, 20
        talk.input_tokens += usage[0]
        talk.output_tokens += usage[1]
        talk.tool_calls += len(calls)
        calls = [(f"call_m{next(_ids)}", name, arguments) for name, arguments in calls]
        if talk.is_history_checked:
            self.server.request_of_call.update({id_: request for id_, *_ in calls})
        reply = {"completions": _completion, "responses": _response, "messages": _message}[self.path.rpartition("/")[2]]
        answer = reply(request, text, calls, *usage)
        if not request.get("stream"):
            return self._send(json.dumps(answer))
        return self._send("".join(f"data: {json.dumps(event)}\n\n" for event in answer), "text/event-stream")

    def _changed_history(self, body, request):
        """Like Claude with signed thinking, take a call back only after all that stood before it when it was made.

        Some frameworks drop the tools at a limit of their own, so only a conversation with our words in it counts.
        """
        earlier = list(filter(None, map(self.server.request_of_call.get, _CALL_ID.findall(body))))
        if not _NOTE.search(body + json.dumps(earlier)):
            return None
        return next(filter(None, (change_between(each, request) for each in earlier)), None)

    def _send(self, text, content_type="application/json", status=200):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text.encode())))
        self.send_header("x-should-retry", "false")  # a framework's own retries are under test, not its client's
        self.end_headers()
        self.wfile.write(text.encode())


def _in_the_form_asked(body, request, calls):
    offered = _offered(request)
    if not offered and "<code>" in body:  # smolagents' CodeAgent
        lines = [f"print({name}(**{arguments!r}))" for name, arguments in calls] or [f"final_answer({ANSWER!r})"]
        return "<code>\n" + "\n".join(lines) + "\n</code>", []
    if not calls and "final_answer" in offered:
        return None, [("final_answer", {"answer": ANSWER})]
    calls = [(each, arguments) for name, arguments in calls for each in offered if each.startswith(name)]
    return (None, calls) if calls else _answer(request)


def _answer(request):
    if output_tools := [name for name in _offered(request) if name in _OUTPUT_TOOLS]:
        return None, [(output_tools[0], STRUCTURED)]
    wanted = request.get("response_format") or (request.get("text") or {}).get("format") or {}
    return json.dumps(STRUCTURED) if wanted.get("type", "text") != "text" else ANSWER, []


def _offered(request):
    return [tool.get("function", tool)["name"] for tool in request.get("tools") or ()]


def _blocks(item):
    return item["content"] if isinstance(item.get("content"), list) else []


def _is_result(part):
    return part.get("role") == "tool" or part.get("type") in ("function_call_output", "tool_result")


def change_between(earlier, later):
    """What the later request does not send as the earlier one did."""
    for key in ("tools", "system", "instructions"):
        if earlier.get(key) != later.get(key):
            return f"{key} changed"
    # Agent Framework gives an earlier turn's messages the name of their agent.
    before, now = (
        [{**item, "name": None} if "role" in item else item for item in each.get("messages") or each["input"]]
        for each in (earlier, later)
    )
    changes = (f"{old} became {new}" for old, new in zip(before, [*now, None], strict=False) if old != new)
    return next(changes, None)


def _misplaced_message(request):
    """Like the providers, refuse anything between a tool call and its result."""
    items = request.get("messages") or request.get("input")
    waiting = set()
    for item in items if isinstance(items, list) else ():
        blocks = _blocks(item)
        for part in [item, *blocks] if not blocks or item.get("role") in ("tool", "assistant") else blocks:
            if _is_result(part):
                waiting.discard(part.get("tool_call_id") or part.get("call_id") or part.get("tool_use_id"))
            elif part.get("type") in ("function_call", "tool_use"):
                waiting.add(part.get("call_id") or part["id"])
            elif waiting and (part is item or item.get("role") == "user"):
                return f"a message stands before the results of {sorted(waiting)}"
            waiting.update(call["id"] for call in part.get("tool_calls") or ())
    return f"no results for {sorted(waiting)}" if waiting else None


def _note_after_result(request):
    """Mistral's chat templates refuse a user message there. Some frameworks add their own, so only ours counts."""
    items = request.get("messages") or request.get("input")
    for before, item in itertools.pairwise(items if isinstance(items, list) else ()):
        if _is_result(before) and item.get("role") == "user" and _NOTE.search(json.dumps(item)):
            return "roles must alternate"
    return None


def _completion(request, text, calls, input_tokens, output_tokens):
    message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"index": index, "id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
            for index, (id_, name, given) in enumerate(calls)
        ]
    head = {"id": f"chatcmpl-{next(_ids)}", "created": 1, "model": request["model"]}
    choice = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    total = input_tokens + output_tokens
    usage = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens, "total_tokens": total}
    if not request.get("stream"):
        return {**head, "object": "chat.completion", "choices": [{**choice, "message": message}], "usage": usage}
    head["object"] = "chat.completion.chunk"
    chunks = [{**head, "choices": [{"index": 0, "delta": message}]}, {**head, "choices": [{**choice, "delta": {}}]}]
    wants_usage = (request.get("stream_options") or {}).get("include_usage")
    return [*chunks, {**head, "choices": [], "usage": usage}] if wants_usage else chunks


def _response(request, text, calls, input_tokens, output_tokens):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    output = [
        {"type": "function_call", "id": f"fc_{id_}", "call_id": id_, "name": name, "arguments": json.dumps(given)}
        for id_, name, given in calls
    ] or [
        {"type": "message", "id": f"msg_{next(_ids)}", "role": "assistant", "status": "completed", "content": content}
    ]
    response = {
        "id": f"resp_{next(_ids)}",
        "object": "response",
        "created_at": 1,
        "model": request["model"],
        "status": "completed",
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }
    events = [{"type": "response.completed", "sequence_number": 0, "response": response}]
    return events if request.get("stream") else response


def _message(request, text, calls, input_tokens, output_tokens):
    blocks = [{"type": "tool_use", "id": id_, "name": name, "input": given} for id_, name, given in calls]
    return {
        "id": f"msg_{next(_ids)}",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": blocks or [{"type": "text", "text": text}],
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": input_tokens, "output_tokens": output_tokens},
    }
