"""Hard limits, prices and observe mode."""

import time

import genai_prices
import pytest

from otel_loopguard import Budget, Policy, Price
from tests.support.rig import SECOND, trace_id

PRICES = {"small": Price(input=1, output=10, cached_input=0.1)}


def budget(**limits):
    return Policy(budget=Budget(**limits), prices=PRICES)


def steps_until_stop(rig, most=600, **chat):
    with rig.agent():
        for number in range(1, most):
            rig.chat(**chat)
            rig.tool("page", {"number": number}, f"page {number}")
            if rig.guard.should_stop():
                break
        return rig.guard.decision()


def test_the_iteration_limit_is_on_by_default(rig):
    decision = rig.run_errors(range(1000, 1, -1))
    assert (decision.reason, decision.totals.iterations) == ("max_iterations", 50)
    assert [each.action for each in rig.decisions] == ["stop"]


def test_a_met_target_outranks_the_limit(make_rig):
    assert make_rig(budget(max_iterations=2)).run_errors([3, 0]).reason == "target_met"


def test_the_step_limit_is_on_by_default(rig):
    decision = steps_until_stop(rig)
    assert (decision.reason, decision.totals.steps, len(rig.decisions)) == ("max_steps", 500, 1)


def test_token_limit(make_rig):
    decision = steps_until_stop(make_rig(budget(max_tokens=500)))
    assert (decision.reason, decision.totals.tokens) == ("max_tokens", 550)
    assert decision.evidence == {"used": 550, "limit": 500}


def test_the_time_limit_follows_the_spans_clock(make_rig):
    rig = make_rig(budget(max_seconds=600))
    with rig.span():
        for error in (9, 8, 7):
            assert not rig.guard.should_stop()
            rig.timed("attempt", {"loopguard.error_signal": error}, seconds=250)
        assert rig.guard.decision().reason == "max_seconds"


@pytest.mark.parametrize("attributes", [None, {"loopguard.name": "slow"}])
def test_the_time_limit_holds_while_no_span_ends(make_rig, attributes):
    rig = make_rig(budget(max_seconds=600))
    with rig.span(attributes=attributes, start_time=time.time_ns() - 601 * SECOND) as root:
        assert rig.guard.should_stop(trace_id(root))
        assert rig.guard.decision().reason == "max_seconds"
        assert not rig.decisions, "a read changes nothing"


@pytest.mark.parametrize(
    ("attributes", "cost"),
    [
        ({"gen_ai.request.model": "small", "operation.cost": 0.5}, 0.5),
        ({"gen_ai.request.model": "small"}, 0.0002),
        ({"gen_ai.request.model": "vendor/small-2030-01-31"}, 0.0002),
        ({"gen_ai.request.model": "small", "gen_ai.usage.cache_read.input_tokens": 50}, 0.000155),
    ],
)
def test_cost_comes_from_the_span_else_from_the_users_prices(make_rig, attributes, cost):
    assert steps_until_stop(make_rig(budget()), most=2, **attributes).totals.cost_usd == pytest.approx(cost)


def test_cost_comes_last_from_genai_prices(make_rig):
    usage = genai_prices.Usage(input_tokens=100, output_tokens=10, cache_read_tokens=64)
    attributes = {"gen_ai.request.model": "openai/gpt-4o-mini", "gen_ai.usage.cache_read.input_tokens": 64}
    cost = float(genai_prices.calc_price(usage, "gpt-4o-mini").total_price)
    decision = steps_until_stop(make_rig(budget(max_cost_usd=cost * 2.5)), **attributes)
    assert (decision.reason, decision.totals.cost_usd) == ("max_cost_usd", pytest.approx(3 * cost))


@pytest.mark.parametrize(
    ("chat", "code", "cure"),
    [
        ({"gen_ai.request.model": "home-made"}, "no_price", "Policy(prices=...)"),
        ({}, "no_price", "gen_ai.request.model"),
        ({"tokens": None, "gen_ai.request.model": "gpt-4o"}, "no_usage", "stream_usage"),
    ],
)
def test_a_cost_limit_that_rests_on_estimates_says_so_once(make_rig, caplog, chat, code, cure):
    rig = make_rig(budget(max_cost_usd=1))
    assert steps_until_stop(rig, most=5, **chat).blind_spots == (code,)
    assert caplog.text.count(cure) == 1
    assert rig.total("loopguard.blind_spots", blind_spot=code) == 1


def test_observe_mode_records_the_verdict_and_stops_nothing(make_rig):
    rig = make_rig(Policy(mode="observe"))
    decision = rig.run_errors([3] * 60 + [1])
    assert (decision.action, decision.reason, decision.enforced) == ("stop", "stalled", False)
    assert (decision.should_stop, decision.totals.iterations, decision.best_iteration) == (False, 61, 61)
    assert rig.total("loopguard.decisions", action="stop", mode="observe") == 1


def test_a_tiny_cost_is_written_without_an_exponent(make_rig):
    rig = make_rig(Policy(budget=Budget(max_cost_usd=0.00005)))
    with rig.agent():
        rig.chat(**{"gen_ai.usage.cost": 0.000063})
        assert rig.guard.decision().message == "The loop has used 0.000063 USD, and its limit is 0.00005."
