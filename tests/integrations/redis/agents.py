"""Programs that the tests run as real processes. The server is in LOOPGUARD_REDIS_URL."""

import faulthandler
import gc
import json
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from opentelemetry import propagate, trace
from opentelemetry.sdk.trace import TracerProvider

from otel_loopguard import (
    Budget,
    Convergence,
    LoopGuardProcessor,
    Policy,
    Quota,
    ToolPolicy,
    check_call,
    decision,
    should_stop,
)

CALL = {"gen_ai.usage.input_tokens": 7, "gen_ai.operation.name": "chat"}


def start(policy):
    provider, announced = TracerProvider(), []
    guard = LoopGuardProcessor(policy, on_decision=announced.append)
    provider.add_span_processor(guard)
    trace.set_tracer_provider(provider)
    return provider, provider.get_tracer("agents"), announced


@contextmanager
def together(provider):
    print("ready", flush=True)
    input()
    yield
    print(provider.force_flush(), flush=True)
    input()


def write(how, count):
    """One of four, which all write to one loop at once. Each says what it sees once the last has finished."""
    count = int(count)
    policy = Policy(budget=Budget(max_iterations=4 * count, max_steps=None), convergence=Convergence(patience=10_000))
    provider, tracer, announced = start(policy)
    headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"} if how == "trace" else {"baggage": "loopguard.id=job"}
    about = {"trace_id": "a" * 32} if how == "trace" else {"loop_id": "job"}
    with together(provider):
        for number in range(count):
            attributes = {"loopguard.error_signal": 5, **CALL}
            tracer.start_span("attempt", propagate.extract(headers), attributes=attributes).end()
            if number % 3 == 0:
                should_stop(**about)
    stops = [each.reason for each in announced if each.should_stop]
    print(json.dumps({"decision": decision(**about).to_dict(), "stops": stops}))


def claim(count):
    """Prints the orders that it was allowed to refund."""
    provider, _, _ = start(Policy(tools={"refund": ToolPolicy(max_identical_calls=1)}))
    with together(provider):
        allowed = [order for order in range(int(count)) if check_call("refund", {"order": order}, loop_id="job")]
    print(json.dumps(allowed))


def charge(count):
    """Prints how many warnings it gave."""
    provider, tracer, announced = start(Policy(quotas=[Quota(max_steps=4 * int(count) + 1)]))
    with together(provider):
        for _ in range(int(count)):
            with tracer.start_as_current_span("request"):
                tracer.start_span("chat", attributes={**CALL, "gen_ai.usage.cost": 0.001}).end()
                should_stop()
    print(sum(each.reason == "quota" for each in announced))


def spend(printed_tokens):
    """The agent of `loopguard run`, with a guard of its own. It makes one call, and prints a total."""
    _, tracer, _ = start(None)
    with tracer.start_as_current_span("task", propagate.extract({"traceparent": os.environ["TRACEPARENT"]})):
        tracer.start_span("chat", attributes={**CALL, "gen_ai.usage.cost": 0.25}).end()
    print(json.dumps({"usage": {"input_tokens": int(printed_tokens)}, "cost_usd": 0.25}))


def run_command(*arguments):
    from otel_loopguard._commands.app import app

    app(arguments)


def fork_with_quota():
    """The children return without flushing."""
    _, tracer, _ = start(Policy(quotas=[Quota(max_steps=100)]))

    def call():
        tracer.start_span("chat", attributes=CALL).end()

    for _ in range(10):
        call()
        process = multiprocessing.get_context("fork").Process(target=call)
        process.start()
        process.join()


def collect():
    """Threads drop streamed replies half read, so the collector ends their spans wherever it interrupts."""
    faulthandler.dump_traceback_later(100, exit=True)
    sys.setswitchinterval(0.0005)
    gc.set_threshold(50)
    _, tracer, _ = start(Policy(quotas=[Quota(max_steps=10**6)]))

    def stream(reply):
        span = tracer.start_span("chat", attributes=CALL)
        try:
            yield reply
        finally:
            span.end()

    def work(_):
        with tracer.start_as_current_span("job", attributes={"loopguard.name": "job"}):
            for error in (3, 2, 0):
                should_stop()
                with tracer.start_as_current_span("attempt", attributes={"loopguard.error_signal": error}):
                    reply = []
                    reply.append(stream(reply))  # a cycle, which only the collector frees
                    next(reply[0])
            return should_stop()

    with ThreadPoolExecutor(8) as pool:
        print(sum(pool.map(work, range(120))))


def fork():
    """Children inherit an open loop, a connection and a running thread. One sees only a rising error."""
    provider, tracer, announced = start(None)

    def child(errors):
        for error in errors:
            tracer.start_span("attempt", attributes={"loopguard.error_signal": error}).end()
        sys.exit(0 if provider.force_flush() and not announced else 1)

    with tracer.start_as_current_span("work", attributes={"loopguard.name": "work"}):
        should_stop()
        for errors in ([100, 50], [25, 40], [6, 3]):
            process = multiprocessing.get_context("fork").Process(target=child, args=(errors,))
            process.start()
            process.join()
            assert process.exitcode == 0
        print(json.dumps(decision().to_dict()))


def leave():
    """Exits without flushing."""
    _, tracer, _ = start(None)
    tracer.start_span("attempt", attributes={"loopguard.error_signal": 0, "loopguard.id": "job"}).end()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
