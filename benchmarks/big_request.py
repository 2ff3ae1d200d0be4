"""The worst span end: a model call whose request ends in a tool result of 1 MB, against a bare span.

    python benchmarks/big_request.py

No tool span comes between the model calls, so the guard has to find each result in the next request. Each figure is
CPU time: the median ratio of interleaved rounds.
"""

import json
import logging
import statistics
import time

from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from otel_loopguard import Budget, LoopGuardProcessor, Policy, decision

ROUNDS, BARE_SPANS, SIZE = 21, 200, 1_000_000


def rows(step):
    row = {"type": "order", "role": "buyer", "status": "shipped", "note": "Left at the front desk.", "step": step}
    return [{"id": number, **row} for number in range(SIZE // len(json.dumps({"id": 1000, **row})))]


def genai(call_id, result):
    call = {"type": "tool_call", "id": call_id, "name": "orders", "arguments": {}}
    answer = {"type": "tool_call_response", "id": call_id, "response": result}
    return {"role": "assistant", "parts": [call]}, {"role": "tool", "parts": [answer]}


def openai(call_id, result):
    call = {"id": call_id, "function": {"name": "orders", "arguments": "{}"}}
    answer = {"role": "tool", "content": json.dumps(result), "tool_call_id": call_id}
    return {"role": "assistant", "tool_calls": [call]}, answer


SHAPES = {
    "GenAI, the result as objects": genai,
    "GenAI, the result as JSON text": lambda call_id, result: genai(call_id, json.dumps(result)),
    "OpenAI, the result before its id": openai,
}


def tracer_with(processor):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(processor)
    return provider.get_tracer("benchmark")


def cpu_of_spans(tracer, attributes, count):
    start = time.process_time()
    for _ in range(count):
        tracer.start_span("chat", attributes=attributes).end()
    return (time.process_time() - start) / count


def measure(shape, bare, guarded):
    ratios, messages = [], [{"role": "user", "content": "List the orders."}]
    with guarded.start_as_current_span("agent"):
        for step in range(ROUNDS + 1):
            reply, answer = shape(f"call_{step}", rows(step))
            attributes = {
                "gen_ai.operation.name": "chat",
                "gen_ai.input.messages": json.dumps(messages),
                "gen_ai.output.messages": json.dumps([reply]),
            }
            ratios.append(cpu_of_spans(guarded, attributes, 1) / cpu_of_spans(bare, attributes, BARE_SPANS))
            messages = [messages[0], *messages[1:][-4:], reply, answer]
        seen = decision()
    assert (seen.totals.tool_calls, seen.blind_spots) == (ROUNDS, ()), "the results must really have been read"
    return statistics.median(ratios[1:])


def main():
    logging.disable(logging.WARNING)
    bare = tracer_with(SpanProcessor())
    guarded = tracer_with(LoopGuardProcessor(Policy(budget=Budget(max_steps=None))))
    for name, shape in SHAPES.items():
        print(f"{name}: {measure(shape, bare, guarded):.0f} times a bare span")


if __name__ == "__main__":
    main()
