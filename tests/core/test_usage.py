"""Each call counts once and whole, and what it does not state is estimated."""

import json
import subprocess
import sys

import pytest
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode

from otel_loopguard import Budget, Policy, Price, decision, loop
from otel_loopguard._journal.journal import Journal
from otel_loopguard._journal.report.data import report_of
from otel_loopguard._journal.report.sections import summary
from tests.support.rig import AGENT
from tests.support.spending import CHAT, counts, sent

MODEL = "gen_ai.request.model"
LIMITED = Policy(budget=Budget(max_cost_usd=1), prices={"known": Price(input=1, output=1)})
SONNET = {**CHAT, MODEL: "claude-sonnet-4-5"}


def totals_of(rig, attributes, scope="client"):
    with rig.span():
        rig.provider.get_tracer(scope).start_span("chat", attributes=attributes).end()
        return decision().totals


def test_an_unknown_model_has_a_high_price_that_is_marked_everywhere(make_rig, tmp_path):
    rig = make_rig(LIMITED, journal=(path := tmp_path / "loops.jsonl"))
    with rig.span(), rig.named("outer"), rig.named("inner"):
        rig.timed("chat", CHAT | counts(1_000_000 // 4))
        rig.timed("chat", CHAT | counts(100_000) | {MODEL: "released-today"})
        stop = decision()
    assert (stop.totals.cost_usd, stop.totals.estimated_cost_usd, stop.totals.estimated_tokens) == (1.75, 1.5, 0)
    assert stop.message == "The loop has used 1.75 USD (1.5 of that estimated), and its limit is 1."
    rig.guard.force_flush()
    assert '"estimatedCostUsd":1.5' in path.read_text()
    assert "Estimated, for lack of counts or a price: $1.50 of that." in summary(report_of(Journal(path)))


@pytest.mark.parametrize(
    ("policy", "cost"),
    [(Policy(), None), (Policy(budget=LIMITED.budget, prices={"known": Price(input=0, output=0)}), 0)],
)
def test_no_price_is_made_up_without_a_limit_or_for_a_free_model(make_rig, policy, cost):
    assert totals_of(make_rig(policy), CHAT | counts(1000)).cost_usd == cost


@pytest.mark.parametrize(
    ("attributes", "tokens"),
    [
        ({}, 2500),
        (sent(10_000), 10_500),
        ({"gen_ai.input.messages": "data:image/png;base64,iVBORw0KGgo" + "A" * 1_000_000}, 2009),
        (sent(100) | {"error.type": "CancelledError"}, 600),
        (sent(100) | {"error.type": "APITimeoutError"}, 600),
        (sent(100) | {"error.type": "ConnectTimeout"}, 0),
        (sent(100) | {"error.type": "RateLimitError"}, 0),
        (sent(100) | {"gen_ai.usage.cost": 0.1}, 0),
    ],
)
def test_missing_tokens_are_estimated_for_a_call_that_is_billed(make_rig, attributes, tokens):
    totals = totals_of(make_rig(LIMITED), CHAT | attributes)
    assert totals.tokens == totals.estimated_tokens == tokens
    assert totals.estimated_cost_usd == pytest.approx(tokens / 1e6)


@pytest.mark.parametrize("model", ["known", "released-today"])
def test_an_attempts_own_cost_replaces_a_lower_one_and_an_estimate(make_rig, model):
    rig = make_rig(LIMITED)
    with loop("research", tracer_provider=rig.provider) as run:
        for attempt in run:
            for _ in range(2):
                rig.timed("chat", CHAT | counts(1000) | {MODEL: model})
            attempt.report(cost_usd=0.4)
    totals = run.decision.totals
    assert (totals.cost_usd, totals.estimated_cost_usd, totals.tokens) == (pytest.approx(1.2), 0, 6000)


def test_reports_with_one_response_id_are_one_call_whatever_their_counts(make_rig):
    rig = make_rig()
    with rig.span():
        for scope, made in [("client", 100), ("framework", 200)]:
            attributes = CHAT | counts(8000, made) | {"gen_ai.response.id": "msg_1"}
            rig.timed("chat", attributes, tracer=rig.provider.get_tracer(scope))
        assert (decision().totals.steps, decision().totals.tokens) == (1, 8100)


def test_an_agents_tokens_count_only_if_no_model_call_has_them(make_rig):
    rig = make_rig()
    with rig.span():
        with rig.span("local", AGENT | counts(5000)):
            rig.chat()
        with rig.span("remote", AGENT | counts(1000), kind=SpanKind.CLIENT):
            pass
        assert decision().totals.tokens == 1110


@pytest.mark.parametrize(
    ("scope", "attributes", "used", "made"),
    [
        ("client", {"gen_ai.usage.total_tokens": 9200}, 1000, 8200),
        ("client", {"gen_ai.usage.cache_read.input_tokens": 300}, 1000, 200),
        ("client", {"gen_ai.usage.cache_read.input_tokens": 300, "gen_ai.usage.total_tokens": 1500}, 1300, 200),
        ("opentelemetry.instrumentation.bedrock", {"gen_ai.usage.cache_read.input_tokens": 300}, 1300, 200),
    ],
)
def test_thinking_and_the_cache_are_counted(make_rig, scope, attributes, used, made):
    totals = totals_of(make_rig(), CHAT | counts(1000, 200) | attributes, scope)
    assert (totals.input_tokens, totals.output_tokens) == (used, made)


def test_an_hours_cache_and_a_service_tier_have_their_own_prices(make_rig):
    rig = make_rig()
    write = SONNET | counts(100_000) | {"gen_ai.usage.cache_write.input_tokens": 100_000}
    for_an_hour = write | {"anthropic.usage.cache_creation.ephemeral_1h_input_tokens": 100_000}
    assert [totals_of(rig, each).cost_usd for each in (write, for_an_hour)] == [0.375, 0.6]
    call = CHAT | counts(100_000) | {MODEL: "gpt-5"}
    tiers = [{"openai.response.service_tier": tier} for tier in ("flex", "default", "priority")]
    flex, usual, priority = (totals_of(rig, call | tier).cost_usd for tier in tiers)
    assert flex < usual < priority


def test_a_stream_that_is_cancelled_after_its_request_ends_the_run(make_rig, tmp_path):
    rig = make_rig(LIMITED, journal=(path := tmp_path / "loops.jsonl"))
    with rig.span():
        stream = rig.tracer.start_span("chat", attributes=CHAT | sent(100))
    stream.set_status(StatusCode.ERROR, "CancelledError")
    stream.end()
    rig.guard.force_flush()
    (end,) = [line for line in map(json.loads, path.read_text().splitlines()) if line["event"] == "loop_end"]
    assert (end["status"], end["estimatedTokens"]) == ("failed", 600)


def test_a_joined_loop_whose_calls_all_fail_in_traces_of_their_own_reaches_max_steps(make_rig):
    rig = make_rig(Policy(budget=Budget(max_steps=5)))
    failure = CHAT | {"loopguard.id": "never-answered", "error.type": "RateLimitError"}
    stops = []
    for _ in range(15):
        rig.tracer.start_span("chat", Context(), attributes=failure).end()
        stops.append(rig.guard.should_stop(loop_id="never-answered"))
    assert stops == [False] * 14 + [True]


@pytest.mark.parametrize("limit", [None, 100])
def test_prices_are_loaded_when_needed_off_the_hook_and_no_call_misses_them(limit):
    program = f"""
import sys, threading
from opentelemetry.sdk.trace import TracerProvider
from otel_loopguard import Budget, LoopGuardProcessor, Policy

provider = TracerProvider()
provider.add_span_processor(guard := LoopGuardProcessor(Policy(budget=Budget(max_cost_usd={limit}))))
print("genai_prices" in sys.modules)
hook_thread, loads = threading.get_ident(), []
sys.addaudithook(lambda event, args: args[:1] == ("genai_prices",) and loads.append(threading.get_ident()))
with provider.get_tracer("app").start_as_current_span("run", attributes={{"loopguard.id": "7"}}):
    for _ in range(2):
        provider.get_tracer("app").start_span("chat", attributes={SONNET | counts(100_000)}).end()
    print(hook_thread in loads, guard.decision().totals.cost_usd)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == (f"{limit is not None}\nFalse 0.6\n", "")


@pytest.mark.parametrize(
    ("attributes", "cost"),
    [
        ({MODEL: "known", "gen_ai.response.model": "known-q4.gguf", "gen_ai.usage.input_tokens": 10**6}, 1),
        ({MODEL: "text-embedding-3-small", "gen_ai.usage.input_tokens": 10**6}, 0.02),
        ({MODEL: "known", "gen_ai.usage.total_tokens": 10**6}, 1),
    ],
    ids=["the reply has another name", "an embedding without a provider", "only a total"],
)
def test_nothing_is_estimated_that_can_be_known(make_rig, attributes, cost):
    totals = totals_of(make_rig(LIMITED), {"gen_ai.operation.name": "chat", **attributes})
    assert (totals.cost_usd, totals.estimated_cost_usd) == (pytest.approx(cost), 0)


def test_each_model_of_an_attempt_has_its_own_price(rig):
    with loop("draft and review", policy=LIMITED) as run:
        for attempt in run:
            attempt.report(input_tokens=10**6)
            attempt.report(model="known", output_tokens=10**6)
            attempt.report(model="unknown", input_tokens=10**6)
            attempt.report(model="another", input_tokens=10**6, cost_usd=0.5)
    totals = run.decision.totals
    assert (totals.tokens, totals.cost_usd, totals.estimated_cost_usd) == (4 * 10**6, 17.5, 15)
