"""What `observe` costs for a step, and what the guardrail adds to the LiteLLM proxy.

    python benchmarks/observe.py                                   # needs the group `peers`
    .envs/clients/bin/python -m benchmarks.observe gateway         # after tests/integrations/clients/run

Each figure is CPU time: the median ratio of short, interleaved rounds.
"""

import itertools
import json
import logging
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from overhead import UNLIMITED, cpu, invented_steps, longguard_run, median

from otel_loopguard import Guard

_ids = itertools.count(10**12)


def as_messages(steps):
    """Two messages for each step, with ids that no earlier conversation had."""
    for thought, arguments, result, _ in steps:
        call = {"id": f"call_{next(_ids)}", "type": "function", "function": {"name": "shell", "arguments": arguments}}
        yield [
            {"role": "assistant", "content": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]


def observing(guard, history, steps):
    new, start = list(as_messages(steps)), time.process_time()
    for messages in new:
        history += messages
        guard.observe(history)
    return time.process_time() - start


def late_against_early(guard, steps):
    early, late = [], []
    observing(guard, early, steps[:5])
    observing(guard, late, steps[:495])
    return observing(guard, late, steps[495:505]) / observing(guard, early, steps[5:15])


def observe():
    guard = Guard(UNLIMITED, meter_provider=MeterProvider([InMemoryMetricReader()], shutdown_on_exit=False))
    steps, many = invented_steps(30), invented_steps(505)
    yield "observe, milliseconds for a step", median(lambda: observing(guard, [], steps)) / len(steps) * 1e3
    yield "observe / LongGuard's check", median(lambda: observing(guard, [], steps) / cpu(longguard_run, steps))
    yield "observe at 1,000 messages / at 20", median(lambda: late_against_early(guard, many), 21)


def gateway():
    """The CPU time of two proxies, one with the guardrail and one with none, for the same conversations."""
    from tests.integrations.clients import provider as scripted
    from tests.integrations.clients.proxy import KEY, proxies, write_config

    def proxy_seconds(proxy):
        tasks = Path(f"/proc/{proxy.process.pid}/task").glob("*/schedstat")
        return sum(int(each.read_text().split()[0]) for each in tasks) / 1e9

    def conversation(proxy):
        history, start = [{"role": "user", "content": "Fix the build. [healthy]"}], proxy_seconds(proxy)
        for _, _, result, _ in steps:
            body = json.dumps({"model": "gpt-4o-mini", "messages": history}).encode()
            headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
            with urllib.request.urlopen(urllib.request.Request(f"{proxy.url}/chat/completions", body, headers)) as sent:
                reply = json.load(sent)["choices"][0]["message"]
            history += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": result}]
        return (proxy_seconds(proxy) - start) / len(steps)

    steps = invented_steps(20)
    scripted.calls_for = lambda script, step, text: [("shell", json.loads(steps[step][1]))]
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second, scripted.Provider() as model:
        guardrails = {Path(first): {"loopguard": {"default_on": True}}, Path(second): {}}
        with proxies(Path(first), *(write_config(each, model.url, own) for each, own in guardrails.items())) as started:
            guarded, bare = started
            conversation(guarded)
            yield "LiteLLM alone, milliseconds for a request", median(lambda: conversation(bare), 5) * 1e3
            yield (
                "added by the guardrail / LiteLLM alone",
                median(lambda: conversation(guarded) / conversation(bare), 21) - 1,
            )


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    for label, figure in gateway() if sys.argv[1:] == ["gateway"] else observe():
        print(f"{label:50} {figure:8.2f}", flush=True)
