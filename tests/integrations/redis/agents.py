"""Programs that the tests run as real processes. The server is in LOOPGUARD_REDIS_URL."""

import json
import multiprocessing
import sys

from opentelemetry import propagate, trace
from opentelemetry.sdk.trace import TracerProvider

from otel_loopguard import Budget, Convergence, LoopGuardProcessor, Policy, decision, should_stop
from otel_loopguard._stores.redis import syncer

syncer.WAIT_SECONDS = 20  # the machine may be loaded


def start(policy):
    provider, announced = TracerProvider(), []
    guard = LoopGuardProcessor(policy, on_decision=announced.append)
    provider.add_span_processor(guard)
    trace.set_tracer_provider(provider)
    return provider, provider.get_tracer("agents"), announced


def write(how, count):
    """One of four, which all write to one loop at once. Each says what it sees once the last has finished."""
    count = int(count)
    policy = Policy(budget=Budget(max_iterations=4 * count, max_steps=None), convergence=Convergence(patience=10_000))
    provider, tracer, announced = start(policy)
    headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"} if how == "trace" else {"baggage": "loopguard.id=job"}
    about = {"trace_id": "a" * 32} if how == "trace" else {"loop_id": "job"}
    print("ready", flush=True)
    input()
    for number in range(count):
        attributes = {"loopguard.error_signal": 5, "gen_ai.usage.input_tokens": 7, "gen_ai.operation.name": "chat"}
        tracer.start_span("attempt", propagate.extract(headers), attributes=attributes).end()
        if number % 3 == 0:
            should_stop(**about)
    print(provider.force_flush(), flush=True)
    input()
    stops = [each.reason for each in announced if each.should_stop]
    print(json.dumps({"decision": decision(**about).to_dict(), "stops": stops}))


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
