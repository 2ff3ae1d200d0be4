"""Hand-written agent loops, which run after a recipe has set tracing up. Each returns what the guard made of it."""

import contextlib
import json

import anthropic
import openai
from opentelemetry import trace

from otel_loopguard import Budget, Policy, decision, loop, should_stop

RESULTS = ["Ask sales.", "See page nine.", "Form B is needed.", "Closed on Sundays.", "Allow a week.", "Keep receipts."]
RESULTS += ["Gifts are exempt.", "Postage is free."]
OPENAI, ANTHROPIC = openai.OpenAI(max_retries=0), anthropic.Anthropic(max_retries=0)


def chat(messages, result, *, model, stream):
    reply = OPENAI.chat.completions.create(model=model, messages=messages, stream=stream)
    message = [*reply][-1].choices[0].delta if stream else reply.choices[0].message
    call = message.tool_calls[0].model_dump(exclude={"index"})
    answer = {"role": "tool", "tool_call_id": call["id"], "content": result}
    return [*messages, {"role": "assistant", "tool_calls": [call]}, answer]


def _respond(result, stream, **request):
    reply = OPENAI.responses.create(stream=stream, **request)
    response = [*reply][-1].response if stream else reply
    return response, {"type": "function_call_output", "call_id": response.output[0].call_id, "output": result}


def responses(messages, result, *, model, stream):
    response, answer = _respond(result, stream, model=model, input=messages)
    return [*messages, response.output[0].model_dump(exclude_none=True), answer]


def stored_responses(state, result, *, model, stream):
    request = state if isinstance(state, dict) else {"input": state}
    response, answer = _respond(result, stream, model=model, **request)
    return {"input": [answer], "previous_response_id": response.id}


def claude(messages, result, *, model, stream):
    reply = ANTHROPIC.messages.create(model=model, messages=messages, max_tokens=200, stream=stream)
    id_ = ([*reply][1].content_block if stream else reply.content[0]).id
    call = {"type": "tool_use", "id": id_, "name": "search", "input": {"query": "refunds"}}
    answer = {"type": "tool_result", "tool_use_id": id_, "content": result}
    return [*messages, {"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]


APIS = {api.__name__: api for api in (chat, responses, stored_responses, claude)}


def run(api, mode, kind):
    ask, stream = APIS[api], mode == "streamed"
    earlier = 71 if kind == "long" else 1
    state = [{"role": ["user", "assistant"][n % 2], "content": f"Message {n}"} for n in range(earlier)]
    calls = 0
    with trace.get_tracer("app").start_as_current_span("support-agent"):
        while not should_stop() and calls < len(RESULTS):
            if kind == "retried":
                with contextlib.suppress(openai.APIError, anthropic.APIError):
                    ask(state, "", model="overloaded", stream=stream)
            state = ask(state, RESULTS[calls] if kind == "healthy" else "No results.", model="m", stream=stream)
            calls += 1
        return _outcome(calls, decision())


def in_loop():
    messages = [{"role": "user", "content": "What is the refund policy?"}]
    with loop("support", policy=Policy(budget=Budget(max_tokens=3000))) as attempts:
        for _, result in zip(attempts, RESULTS, strict=False):
            messages = chat(messages, result, model="m", stream=False)
        return _outcome(len(messages) // 2, decision())


def _outcome(calls, verdict):
    counts = {"calls": calls, "steps": verdict.totals.steps, "tokens": verdict.totals.tokens}
    return {**counts, "reason": verdict.reason, "blind_spots": verdict.blind_spots}


def show(value):
    trace.get_tracer_provider().force_flush()
    print(json.dumps(value))
