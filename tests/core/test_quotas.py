"""Quotas in one process."""

import gc
import json
import time
from datetime import datetime

import pytest
from opentelemetry import baggage, context

from otel_loopguard import Policy, PolicyError, Quota, decision, load_policy, loop, resume, should_stop
from tests.support.rig import SECOND, trace_id
from tests.support.spending import check_spending


def request(rig, user="ann", key="user.id", cost=1.0):
    """One model call, unless the guard says no. Returns the decision that it began with."""
    with rig.span(attributes={key: user}), rig.agent():
        before = decision()
        if not should_stop():
            rig.chat(**{"gen_ai.usage.cost": cost})
    return before


def with_quota(make_rig, mode="enforce", **settings):
    return make_rig(Policy(mode=mode, quotas=[Quota(**{"per": "user.id", **settings})]))


def test_it_warns_once_and_then_stops_that_user_before_the_first_call(make_rig, caplog):
    rig = with_quota(make_rig, window="month", max_cost_usd=10)
    verdicts = [request(rig) for _ in range(12)]
    assert [each.should_stop for each in verdicts] == [False] * 10 + [True] * 2
    assert not request(rig, "bob").should_stop
    assert [(each.action, each.reason, each.user_id) for each in rig.decisions] == [
        ("warn", "quota", "ann"),
        *[("stop", "quota", "ann")] * 3,
    ]
    assert ["turned_away" in each.evidence for each in rig.decisions] == [False, False, True, True]
    assert verdicts[-1].message.startswith("The quota user.id/month is used up: 10 of 10 USD. It renews at 2")
    assert "ann" not in rig.reader.get_metrics_data().to_json()
    assert caplog.text.count("counted in this process alone") == 1


def test_a_limit_finer_than_the_rounding_of_costs_holds(make_rig):
    rig = with_quota(make_rig, max_cost_usd=1e-12)
    assert [request(rig).should_stop for _ in range(2)] == [False, True]


def test_only_the_limits_that_are_given_apply(make_rig):
    rig = with_quota(make_rig, max_cost_usd=50)
    assert not any(request(rig, cost=0.001).should_stop for _ in range(510))


@pytest.mark.parametrize("key", ["enduser.id", "langfuse.user.id"])
def test_other_spellings_of_the_user_count(make_rig, key):
    rig = with_quota(make_rig, max_steps=1)
    request(rig, key=key)
    assert request(rig).reason == "quota"


def test_any_attribute_may_be_the_key_and_may_be_in_baggage(make_rig):
    rig = with_quota(make_rig, per="tenant", max_tokens=200)
    request(rig, 7, key="tenant")
    token = context.attach(baggage.set_baggage("tenant", "7"))
    try:
        assert [request(rig).should_stop for _ in range(2)] == [False, True]
    finally:
        context.detach(token)


def test_a_key_on_the_calls_themselves_stops_their_loop(make_rig):
    rig = with_quota(make_rig, max_steps=2)
    with rig.agent():
        while not should_stop():
            rig.chat(**{"user.id": "ann"})
        assert (decision().reason, decision().totals.steps) == ("quota", 2)


def test_without_a_key_it_covers_the_service(make_rig):
    rig = with_quota(make_rig, per=None, max_steps=2)
    assert [request(rig, user).should_stop for user in "abc"] == [False, False, True]


def test_a_call_with_no_key_is_a_blind_spot(make_rig, caplog):
    rig = with_quota(make_rig, max_steps=1)
    with rig.agent():
        rig.chat()
        assert (should_stop(), decision().blind_spots) == (False, ("no_quota_key",))
    assert "Set user.id" in caplog.text


def test_it_renews_with_its_window_for_a_joined_loop_too(make_rig):
    rig = with_quota(make_rig, window="hour", max_steps=1)
    rig.clock -= 7200 * SECOND
    attributes = {"user.id": "ann", "loopguard.id": "renewed-chat"}
    with rig.span(attributes=attributes):
        rig.chat()
    assert [each.action for each in rig.decisions] == ["stop"]
    with rig.span(attributes=attributes):
        assert (should_stop(), decision().action) == (False, "continue")


@pytest.mark.parametrize(
    ("window", "zone", "now", "renews_at"),
    [
        ("minute", "UTC", "2031-01-31T23:59:30Z", "2031-02-01T00:00:00+00:00"),
        ("hour", "Asia/Kolkata", "2031-01-01T10:00:00Z", "2031-01-01T16:00:00+05:30"),
        ("day", "Europe/Berlin", "2031-03-30T00:30:00Z", "2031-03-31T00:00:00+02:00"),
        ("month", "America/New_York", "2031-01-01T02:00:00Z", "2031-01-01T00:00:00-05:00"),
    ],
)
def test_windows(make_rig, window, zone, now, renews_at):
    rig = with_quota(make_rig, window=window, timezone=zone, max_steps=1)
    rig.clock = int(datetime.fromisoformat(now.replace("Z", "+00:00")).timestamp()) * SECOND
    request(rig)
    assert rig.decisions[0].evidence["renews_at"] == renews_at


def test_resume_grants_more(make_rig):
    rig = with_quota(make_rig, max_cost_usd=1)
    with rig.span(attributes={"user.id": "ann"}) as root:
        rig.chat(**{"gen_ai.usage.cost": 1})
    assert resume(trace_id(root)).observed
    assert request(rig).should_stop
    resume(trace_id(root), extra_cost_usd=2)
    assert [request(rig).should_stop for _ in range(3)] == [False, False, True]


def test_observe_mode_only_records(make_rig):
    rig = with_quota(make_rig, mode="observe", max_steps=1)
    request(rig)
    assert (request(rig).action, request(rig).should_stop) == ("stop", False)


def test_a_new_policy_keeps_what_was_used(make_rig):
    rig = with_quota(make_rig, max_steps=100)
    request(rig)
    rig.guard.set_policy(Policy(quotas=[Quota(per="user.id", max_steps=1)]))
    rig.clock = time.time_ns()
    assert request(rig).should_stop


def test_in_a_file(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text('[[quotas]]\nper = "user.id"\nwindow = "day"\nmax_cost_usd = 5\n')
    assert load_policy(path).quotas == (Quota(per="user.id", window="day", max_cost_usd=5),)


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ('[[quotas]]\nper = "user.id"', r"quotas\[1\].*needs a limit"),
        ('[[quotas]]\nmax_steps = 1\nwindow = "week"', "one of minute, hour, day, month"),
        ('[[quotas]]\nmax_steps = 1\ntimezone = "Mars"', "Europe/Berlin"),
        ("[[quotas]]\nmax_step = 1", "Did you mean 'max_steps'"),
        ("[quotas]\nmax_steps = 1", r"\[\[quotas\]\]"),
        ("[[quotas]]\nmax_steps = 1\n[[quotas]]\nmax_tokens = 1", "give each a name"),
    ],
)
def test_a_wrong_quota_is_refused(tmp_path, text, cure):
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(PolicyError, match=cure):
        load_policy(tmp_path / "policy.toml")


@pytest.mark.parametrize("seed", range(20))
def test_spend_passes_a_limit_only_by_the_calls_that_were_running(make_rig, seed):
    check_spending(make_rig, seed)


def test_a_request_that_is_turned_away_is_one_stop_and_can_be_granted_more(make_rig, tmp_path):
    rig = make_rig(Policy(quotas=[Quota(per="user.id", max_cost_usd=1)]), journal=tmp_path / "loops.jsonl")
    request(rig)
    with rig.span(attributes={"user.id": "ann"}) as refused, rig.agent():
        assert [should_stop(), should_stop(), decision().should_stop] == [True] * 3
    rig.guard.force_flush()
    lines = map(json.loads, (tmp_path / "loops.jsonl").read_text().splitlines())
    own = [line for line in lines if line.get("loopId") == f"{trace_id(refused):032x}"]
    assert [line["event"] for line in own] == ["loop_start", "decision", "loop_end"]
    assert (own[1]["reason"], own[1]["evidence"]["turned_away"]) == ("quota", True)
    assert len(rig.decisions) == rig.total("loopguard.decisions", action="stop") == 2
    resume(trace_id(refused), extra_cost_usd=1)
    assert [request(rig).should_stop for _ in range(2)] == [False, True]


@pytest.mark.parametrize(("tokens", "allowed"), [(1000, 2), (100, 1)])
def test_a_loops_quota_and_the_processors_both_apply(make_rig, tokens, allowed):
    rig, attempts = with_quota(make_rig, window="month", max_cost_usd=5), 0
    own = Policy(quotas=[Quota(per="user.id", window="month", max_tokens=tokens)])
    with rig.span(attributes={"user.id": "ann"}), loop("research", policy=own, tracer_provider=rig.provider) as run:
        for attempt in run:
            attempts += 1
            attempt.report(cost_usd=3, input_tokens=100)
    assert (run.decision.reason, attempts) == ("quota", allowed)


def test_another_time_zone_keeps_the_spend(make_rig):
    rig = with_quota(make_rig, window="month", max_cost_usd=3)
    request(rig)
    rig.guard.set_policy(Policy(quotas=[Quota(per="user.id", window="month", max_cost_usd=3, timezone="Asia/Tokyo")]))
    assert [request(rig).should_stop for _ in range(3)] == [False, False, True]


def test_a_span_from_a_clock_that_is_days_ahead_neither_renews_it_nor_stops_the_count(make_rig):
    rig, days = with_quota(make_rig, window="month", max_cost_usd=3), 40 * 86400 * SECOND
    request(rig)
    rig.clock += days
    request(rig)
    rig.clock -= days
    assert [request(rig).should_stop for _ in range(3)] == [False, False, True]


def test_a_loops_quota_counts_calls_that_name_no_user(rig):
    with loop("research", policy=Policy(quotas=[Quota(max_steps=2)])), rig.agent():
        assert [rig.chat() or should_stop() for _ in range(2)] == [False, True]


def test_a_stream_that_outlives_its_request_is_charged_to_a_loops_quota(rig):
    own = Policy(quotas=[Quota(per="tenant", max_tokens=100)])
    with rig.span(attributes={"tenant": "acme"}), loop("answer", policy=own):
        stream = rig.tracer.start_span("chat", attributes={"gen_ai.operation.name": "chat"})
    gc.collect()
    stream.set_attribute("gen_ai.usage.input_tokens", 100)
    stream.end()
    with rig.span(attributes={"tenant": "acme"}), loop("answer", policy=own):
        assert should_stop()


def test_the_services_quota_stops_a_loop_that_has_not_begun(make_rig):
    rig = with_quota(make_rig, per=None, max_steps=1)
    assert not should_stop(loop_id="queued-job")
    request(rig)
    assert [should_stop(loop_id="queued-job"), should_stop(7)] == [True, True]
    told = decision(loop_id="queued-job")
    assert (told.reason, told.trace_id) == ("quota", None)


@pytest.mark.parametrize("per", ["user.id", None])
@pytest.mark.parametrize("steps", [None, 100], ids=["removed", "raised"])
def test_a_new_policy_lifts_a_joined_loops_stop(make_rig, per, steps):
    rig, job = with_quota(make_rig, per=per, max_steps=1), f"job {per} {steps}"
    attributes = {"loopguard.id": job, **({per: "ann"} if per else {})}
    with rig.span(attributes=attributes):
        rig.chat()
    assert should_stop(loop_id=job)
    rig.guard.set_policy(Policy(quotas=[Quota(per=per, max_steps=steps)] if steps else []))
    for _ in range(2):
        assert not should_stop(loop_id=job)
        with rig.span(attributes=attributes):
            assert not should_stop()
            rig.chat()
    assert len(rig.decisions) == 1


def test_a_joined_loop_between_two_requests_goes_by_what_is_left_now(make_rig):
    rig = with_quota(make_rig, max_steps=2)
    with rig.span(attributes={"user.id": "ann"}), loop("work", loop_id="waiting-job"):
        rig.chat()
    assert not should_stop(loop_id="waiting-job")
    request(rig)
    assert should_stop(loop_id="waiting-job")
