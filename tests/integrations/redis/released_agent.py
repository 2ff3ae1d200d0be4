"""Runs under the release that wrote version 1 of the keys, and under today's code. It uses the public API only.

To write released_keys.json again: run `write` with that release first on PYTHONPATH, and LOOPGUARD_REDIS_URL set to
an empty server.
"""

import json
import os
import sys
import time

import redis
from opentelemetry import propagate
from opentelemetry.sdk.trace import TracerProvider

from otel_loopguard import Budget, Convergence, LoopGuardProcessor, Policy

POLICY = Policy(budget=Budget(max_iterations=None, max_tokens=10_000), convergence=Convergence(patience=7))
CALL = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 10}
AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "helper"}

provider, announced = TracerProvider(), []
guard = LoopGuardProcessor(POLICY, tracer_provider=provider, on_decision=announced.append)
provider.add_span_processor(guard)
span = provider.get_tracer("released").start_as_current_span


def iterate(error, headers=None, **more):
    attributes = {**CALL, **{f"loopguard.{key}": value for key, value in {"error_signal": error, **more}.items()}}
    with span("attempt", headers and propagate.extract(headers), attributes=attributes):
        pass
    flush()


def flush():
    while not guard.force_flush():
        time.sleep(0.01)


def write():
    """Prints the server's keys, and the decision on each loop."""
    questions = [{"loop_id": name} for name in ("long", "stalled", "stopped", "reset")]
    for number in range(70):
        iterate(0.99**number, id="long", output_ref=f"patch-{number}")
    for error in [9, *[4] * 8]:
        iterate(error, id="stalled")
    guard.stop(loop_id="stopped")
    iterate(0, id="reset")
    guard.reset(loop_id="reset")
    iterate(3, id="reset")
    with span("request") as root, span("fix", attributes={"loopguard.name": "fix", "loopguard.target": 2}):
        with span("helper", attributes=AGENT), span("chat", attributes=CALL):
            pass
        for number in range(70):
            iterate(71 - number)
    questions.append({"trace_id": f"{root.get_span_context().trace_id:032x}"})
    flush()
    server = redis.Redis.from_url(os.environ["LOOPGUARD_REDIS_URL"], decode_responses=True)
    decisions = [[question, guard.decision(**question).to_dict()] for question in questions]
    print(
        json.dumps({"keys": {key: server.hgetall(key) for key in server.scan_iter()}, "decisions": decisions}, indent=0)
    )


def obey():
    """Each line of input is a call. Its answer is what has been announced so far, and the call's result."""
    for line in sys.stdin:
        name, options = json.loads(line)
        flush()
        result = iterate(**options) if name == "iterate" else getattr(guard, name)(**options)
        flush()
        print(json.dumps([[each.action for each in announced], result and result.to_dict()]), flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
