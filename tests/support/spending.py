"""Random requests against one quota, each of whose calls is reported in one of the ways that real ones are."""

import json
import random

import pytest
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context, use_span

from otel_loopguard import Policy, Price, Quota

LIMIT = 20_000
PRICES = {"known": Price(input=15, output=75)}
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "known"}


def counts(used, made=0):
    return {"gen_ai.usage.input_tokens": used, "gen_ai.usage.output_tokens": made}


def sent(tokens):
    """Only the request, whose JSON has four bytes for each token."""
    return {"gen_ai.input.messages": json.dumps("x" * (4 * tokens - 2))}


def counted(start, tokens):
    start("client", CHAT | counts(tokens)).end()


def unpriced(start, tokens):
    start("client", CHAT | counts(tokens) | {"gen_ai.request.model": "released-today"}).end()


def retried(start, tokens):
    refused = start("client", CHAT | sent(tokens) | {"error.type": "RateLimitError"})
    refused.end()
    counted(start, tokens)


def reported_twice(start, tokens):
    outer = start("framework", CHAT | counts(tokens, 1))
    counted(start, tokens)
    outer.end()


def counted_by_the_second_report(start, tokens):
    outer = start("framework", CHAT | counts(tokens))
    start("client", CHAT | sent(tokens // 4) | EMPTY_REPLY, parent=outer).end()
    outer.end()


def cancelled(start, tokens):
    spans = [start(scope, CHAT | sent(tokens) | EMPTY_REPLY) for scope in ("framework", "client")]
    for span in reversed(spans):
        span.set_status(StatusCode.ERROR, "CancelledError")
        span.end()


def dropped(start, tokens):
    start("client", CHAT | sent(tokens) | EMPTY_REPLY)
    start("app", {}).end()


def handed_to_a_remote_agent(start, tokens):
    start("client", CHAT | counts(tokens) | {"gen_ai.operation.name": "invoke_agent"}, kind=SpanKind.CLIENT).end()


EMPTY_REPLY = {"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": []}])}
CALLS = [
    counted,
    unpriced,
    retried,
    reported_twice,
    counted_by_the_second_report,
    cancelled,
    dropped,
    handed_to_a_remote_agent,
]


def check_spending(make_rig, seed, *, has_processes=False):
    """Each request pauses between its question and its call, so that several are running when the limit is reached."""
    chance, running, spent = random.Random(seed), [], 0
    limit = {"max_tokens": LIMIT} if seed % 2 else {"max_cost_usd": LIMIT * 15 / 1e6}
    policy = Policy(quotas=[Quota(per="tenant.id", **limit)], prices=PRICES, detectors=[])
    rig, turned_away = make_rig(policy), 0
    while turned_away < 3 or running:
        if has_processes and not running and chance.random() < 0.3:
            rig.guard.shutdown()
            rig = make_rig(policy)
        if running and chance.random() < 0.5:
            request, tokens = running.pop(chance.randrange(len(running)))
            _finish(rig, request, chance.choice(CALLS), tokens, outlives_request=chance.random() < 0.3)
            spent += tokens
            continue
        request = rig.tracer.start_span("request", attributes={"tenant.id": "acme"})
        with use_span(request):
            assert rig.guard.should_stop() == (spent >= LIMIT)
            if spent < LIMIT:
                running.append((request, chance.randrange(500, 3000)))
                continue
            turned_away += 1
        request.end()
    with rig.span("request", {"tenant.id": "acme"}):
        decision = rig.guard.decision()
    assert decision.evidence["used"] == pytest.approx(spent if seed % 2 else spent * 15 / 1e6)


def _finish(rig, request, call, tokens, *, outlives_request):
    def start(scope, attributes, parent=request, **options):
        tracer = rig.provider.get_tracer(scope)
        return tracer.start_span("call", set_span_in_context(parent), attributes=attributes, **options)

    if outlives_request:
        request.end()
    call(start, tokens)
    if not outlives_request:
        request.end()
