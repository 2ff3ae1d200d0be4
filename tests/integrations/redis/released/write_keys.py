"""Prints the keys that a release writes, with its decision on each loop. It uses the public API only.

Run it with that release installed, and LOOPGUARD_REDIS_URL set to an empty server. 0.1.0.json has only the loops that
0.1.0 could make.
"""

import json
import os
import sys

import redis
from opentelemetry import context, propagate
from opentelemetry.sdk.trace import TracerProvider

from otel_loopguard import Budget, Convergence, LoopGuardProcessor, Policy, Quota, ToolPolicy

POLICY = Policy(
    budget=Budget(max_iterations=None, max_tokens=10_000),
    convergence=Convergence(patience=7),
    quotas=[Quota(per="user.id", max_steps=3)],
    tools={"refund": ToolPolicy(max_identical_calls=1)},
    loops={"short": Policy(budget=Budget(max_iterations=2)), "watched": Policy(mode="observe")},
)
CALL = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 10}
AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "helper"}
SEARCH = {"gen_ai.tool.name": "search", "gen_ai.tool.call.arguments": "{}", "gen_ai.tool.call.result": "nothing"}

provider = TracerProvider()
guard = LoopGuardProcessor(POLICY, tracer_provider=provider)
provider.add_span_processor(guard)
server = redis.Redis.from_url(os.environ["LOOPGUARD_REDIS_URL"], decode_responses=True)
tracer = provider.get_tracer("released")
span = tracer.start_as_current_span


def flush():
    while not guard.force_flush():
        pass


def iterate(error, parent=None, **more):
    attributes = {**CALL, **{f"loopguard.{key}": value for key, value in {"error_signal": error, **more}.items()}}
    tracer.start_span("attempt", parent, attributes=attributes).end()
    flush()


def call(attributes):
    tracer.start_span("call", attributes=attributes).end()
    guard.should_stop()


def about(root):
    return {"trace_id": f"{root.get_span_context().trace_id:032x}"}


def joined_loops():
    for error in (9, 8, 7):
        iterate(error, id="restored")
    server.flushall()
    iterate(6, id="restored")
    for number in range(70):
        iterate(0.99**number, id="long", output_ref=f"patch-{number}")
    for name in ("stalled", "watched"):
        for error in [9, *[4] * 8]:
            iterate(error, id=name, name=name)
    for error in [9, *[4] * 4]:
        iterate(error, id="warned")
    guard.stop(loop_id="stopped")
    iterate(0, id="reset")
    guard.reset(loop_id="reset")
    iterate(3, id="reset")
    for error in (9, 8):
        iterate(error, id="resumed", name="short")
    guard.resume(loop_id="resumed", extra_iterations=2)
    iterate(7, id="resumed", name="short")
    names = "restored", "long", "stalled", "watched", "warned", "stopped", "reset", "resumed"
    return [{"loop_id": name} for name in names]


def limited_calls():
    for order in range(80):
        guard.check_call("refund", {"order": order}, loop_id="refunds")
    guard.check_call("refund", {"order": 0}, loop_id="refunds")
    guard.check_call("refund", {"order": "released"}, loop_id="refunds").release()
    with span("request", attributes={"loopguard.id": "chat", "loopguard.turn": "turn-2"}):
        guard.check_call("refund", {"order": 7})
    return [{"loop_id": "refunds"}]


def traces():
    with span("request") as nested, span("fix", attributes={"loopguard.name": "fix", "loopguard.target": 2}):
        with span("helper", attributes=AGENT):
            call(CALL)
        for number in range(70):
            iterate(71 - number)
    with span("request") as repeating, span("helper", attributes=AGENT):
        while not guard.should_stop():
            call(CALL)
            call(SEARCH)
    with span("request", attributes={"user.id": "ada"}) as over_quota, span("helper", attributes=AGENT):
        while not guard.should_stop():
            call(CALL)
    with span("request", attributes={"user.id": "bob"}):
        call({**CALL, "gen_ai.usage.cost": 0.25})
    with span("request") as linked, span("job", attributes={"loopguard.name": "job", "loopguard.id": "linked"}):
        with span("helper", attributes=AGENT):
            call(CALL)
        iterate(0)
    with span("request") as dealt, span("deal", attributes={"loopguard.name": "deal"}):
        for error in (8, 4, 2):
            with span("send"):
                propagate.inject(headers := {})
            iterate(error, propagate.extract(headers, context.Context()))
    return [*map(about, (nested, repeating, over_quota, linked, dealt)), {"loop_id": "linked"}]


questions = [*joined_loops(), *limited_calls(), *traces()]
flush()
decisions = [[question, guard.decision(**question).to_dict()] for question in questions]
flush()
json.dump(
    {"keys": {key: server.hgetall(key) for key in server.scan_iter()}, "decisions": decisions}, sys.stdout, indent=0
)
