"""What the journal says of a run is what happened to it."""

import time
import uuid

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from otel_loopguard import Budget, Policy, Quota, feedback, loop
from tests.journal.lines import line, metrics, objects, run
from tests.replay.recordings import command, finished, json_of
from tests.support.rig import trace_id
from tests.support.spending import CHAT, counts, sent

DOLLAR = {"gen_ai.usage.cost": 1.0}
TOPICS = ("tides", "bees", "glass", "moss", "salt", "owls", "silk", "clay")


def report(rig, journal, *files):
    rig.guard.force_flush()
    return objects(journal, "report", *map(str, files))[0]


def research(rig, name, topics):
    with rig.agent(name):
        for topic in topics:
            if rig.guard.should_stop():
                break
            rig.chat(f"About {topic}.", **DOLLAR)
            rig.tool("search", topic, f"All about {topic}.")


def requests(rig, count, topics, agents=("helper",), marks=None):
    for _ in range(count):
        with rig.span("request", {"user.id": "ada", **(marks or {})}):
            for name in agents:
                research(rig, name, topics)


@pytest.mark.parametrize(
    ("settings", "topics"),
    [
        ({"budget": Budget(max_cost_usd=3)}, TOPICS),
        ({"budget": Budget(max_steps=2)}, TOPICS),
        ({"quotas": [Quota(per="user.id", max_cost_usd=10.5)]}, TOPICS),
        ({}, ["tides"] * 8),
        ({"budget": Budget(max_steps=22)}, ["tides"] * 12),
    ],
)
@pytest.mark.parametrize("agents", [["helper"], ["first", "second", "third"]])
@pytest.mark.parametrize("mark", ["note", "loopguard.name", "loopguard.id"])
def test_observing_counts_the_stops_and_the_saving_of_enforcing(make_rig, tmp_path, settings, topics, agents, mark):
    found, stops = {}, {}
    for mode in ("observe", "enforce"):
        rig = make_rig(Policy(mode=mode, **settings), journal=tmp_path / mode)
        requests(rig, 3, topics, agents, {mark: uuid.uuid4().hex})
        found[mode] = report(rig, tmp_path / mode)
        stops[mode] = found[mode]["stopped"], rig.total("loopguard.decisions", action="stop")
    assert stops["observe"] == stops["enforce"] > (0, 0)
    for amount in ("cost_usd", "tokens"):
        assert found["observe"][f"saved_{amount}"] == found["observe"][amount] - found["enforce"][amount] > 0


def test_after_a_resume_the_next_would_be_stop_counts(make_rig):
    rig = make_rig(Policy(mode="observe", budget=Budget(max_cost_usd=3)))
    with rig.span():
        research(rig, "first", TOPICS[:3])
        rig.guard.resume(extra_cost_usd=2)
        research(rig, "second", TOPICS[:2])
        research(rig, "third", TOPICS)
    assert [each.evidence["limit"] for each in rig.decisions if each.action == "stop"] == [3, 5]


def test_a_replay_finds_the_stops_and_the_saving_that_the_report_does(rig, journal, tmp_path):
    requests(rig, 2, TOPICS, ["first", "second"])
    (recording := tmp_path / "spans.pb").write_bytes(encode_spans(finished(rig)).SerializeToString())
    (policy := tmp_path / "policy.toml").write_text("[budget]\nmax_cost_usd = 3")
    (found,) = json_of(command("report", "--json", "--policy", policy, recording))
    summary = command("replay", "--policy", policy, recording).stdout.splitlines()[-1]
    assert (found["stopped"], found["saved_cost_usd"]) == (2, 26)
    assert ("2 stopped" in summary, summary.endswith("$26.00.")) == (True, True)


def test_a_run_in_a_journal_and_a_recording_counts_once(rig, make_rig, journal, tmp_path):
    for each in (rig, elsewhere := make_rig()):
        requests(each, 1, TOPICS)
    spans = [*rig.exporter.get_finished_spans(), *elsewhere.exporter.get_finished_spans()]
    (recording := tmp_path / "spans.pb").write_bytes(encode_spans(spans).SerializeToString())
    found = report(rig, journal, recording)
    assert (found["loops"], found["cost_usd"]) == (2, 16)


def test_trimming_keeps_the_past_of_a_loop_that_it_keeps(make_rig, journal):
    rig = make_rig(Policy(mode="observe", budget=Budget(max_iterations=None)), journal=journal, journal_max_mb=0.05)
    with rig.named("long") as span:
        for number in range(1, 401):
            rig.iteration(1 if number == 2 else 5)
            if number % 20 == 0:
                rig.guard.force_flush()
            if number == 20:
                feedback(trace_id(span), right=False, journal=journal)
    rig.guard.force_flush()
    found = metrics(journal, "long")
    assert journal.stat().st_size <= 50_000
    assert (found["markedRight"], found["totalIterations"], found["bestIteration"]) == (False, 400, 2)
    assert found["verdicts"][0]["iterationNum"] < 20


def test_a_reset_keeps_the_open_step_and_its_cost(rig, journal):
    with rig.agent():
        rig.chat("First.", **DOLLAR)
        rig.guard.reset()
        rig.chat("Second.", **DOLLAR)
    rig.guard.force_flush()
    found = metrics(journal, "helper")
    assert (found["costUsd"], [point["costUsd"] for point in found["trajectory"]]) == (2, [1, 1])


@pytest.mark.parametrize("usage", [{}, {"input_tokens": 9}])
def test_the_verdicts_of_loop_are_at_the_attempts_that_earned_them(rig, journal, usage):
    seen = []
    with loop("job", tracer_provider=rig.provider) as job:
        for attempt in job:
            seen.append(job.decision.action)
            attempt.report(tool="search", arguments="refund", result="No results.", **usage)
    rig.guard.force_flush()
    found = metrics(journal, "job")["verdicts"]
    places = [(each["iterationNum"], each["stepNum"], each["evidence"]["step_numbers"]) for each in found]
    assert places == [(number, number, f"1-{number}") for number in (seen.index("warn"), len(seen))]


def test_an_agent_under_a_stopped_loop_was_cut_off(make_rig, journal):
    rig = make_rig(
        Policy(loops={"team": Policy(budget=Budget(max_cost_usd=2)), "second": Policy(budget=Budget())}),
        journal=journal,
    )
    with rig.named("team"):
        for name in ("first", "second"):
            with rig.agent(name):
                rig.clock = time.time_ns()
                rig.chat(seconds=0, **DOLLAR)
    rig.guard.force_flush()
    assert [metrics(journal, name)["cutOffBy"] for name in ("first", "second")] == [None, "max_cost_usd"]
    assert run(journal, "status", "--all").stdout.count("cut off") == 1


def test_an_id_for_each_turn_is_no_agent_and_does_not_run_on(rig, journal):
    def turn(loop_id):
        with rig.span("turn", {"loopguard.id": loop_id}):
            rig.clock = time.time_ns()
            rig.chat(seconds=0, **DOLLAR)

    for loop_id in ("turn-1", "turn-2", "turn-2"):
        turn(loop_id)
    assert [(each["name"], each["cost_usd"]) for each in report(rig, journal)["agents"]] == [("(unnamed)", 3)]
    assert (objects(journal, "status"), metrics(journal, "turn-2")["totalSteps"]) == ([], 2)


def test_quotas_say_who_was_turned_away_and_how_to_name_them(make_rig, journal):
    rig = make_rig(Policy(quotas=[Quota(per="user.id", max_cost_usd=2)]), journal=journal)
    requests(rig, 3, TOPICS)
    assert report(rig, journal)["turned_away"] == 2
    text = " ".join(run(journal, "report").stdout.split())
    assert all(words in text for words in ("turned away 2 runs", "at least", "journal_identity = true"))


def test_a_window_that_has_ended_is_not_used_up(journal):
    use = {"name": "daily", "used": 5, "limit": 5, "unit": "USD", "reached": True, "renews": time.time() - 60}
    journal.write_text(line("quota", quota=use, ago=120))
    text = run(journal, "report").stdout
    assert ("since it renewed" in text, "$5.00" in text) == (True, False)


def test_a_resume_that_a_quota_refuses_lifts_nothing(make_rig, journal):
    rig = make_rig(Policy(quotas=[Quota(max_cost_usd=1)]), journal=journal)
    with rig.agent():
        rig.chat(**DOLLAR)
        for extra, verdicts in [(0, ["stop"]), (5, ["stop", "continue"])]:
            rig.guard.resume(extra_cost_usd=extra)
            rig.guard.force_flush()
            assert [each["decision"] for each in metrics(journal, "helper")["verdicts"]] == verdicts


def test_an_estimate_is_marked(make_rig, journal):
    rig = make_rig(Policy(budget=Budget(max_cost_usd=100)), journal=journal)
    with loop("helper", tracer_provider=rig.provider) as job:
        for attempt in job:
            attempt.report(error_signal=0, input_tokens=900, model="a-model-without-a-price")
    assert report(rig, journal)["estimated_cost_usd"] > 0
    assert "(estimate)" in run(journal, "metrics", "helper").stdout


def test_counts_that_replace_an_estimate_lower_the_totals(make_rig, journal):
    rig = make_rig(Policy(budget=Budget(max_tokens=100_000)), journal=journal)
    with rig.named("outer"):
        with rig.agent(), rig.span("chat", CHAT | counts(40)):
            rig.provider.get_tracer("client").start_span("chat", attributes=CHAT | sent(5000)).end()
        tokens = rig.guard.decision().totals.tokens
    assert report(rig, journal)["tokens"] == metrics(journal, "outer")["totalTokens"] == tokens == 40


def test_the_excerpt_is_shown_as_text(make_rig, journal):
    rig = make_rig(Policy(record_excerpts=True), journal=journal)
    with rig.agent():
        for _ in range(6):
            rig.step("search", "[red]moss", "<b>None</b>")
    assert report(rig, journal)["repeated"][0]["call"] == "search [red]moss"
    for words in (["history"], ["metrics", "helper"], ["report"]):
        text = run(journal, *words).stdout
        assert ("[red]moss" in text, "<b>None</b>" in text) == (True, True), words
    run(journal, "report", "--html", str(page := journal.with_name("report.html")))
    assert "&lt;b&gt;None" in page.read_text()


def test_a_warning_of_the_step_that_uses_up_a_quota_comes_before_the_stop(make_rig, journal):
    rig = make_rig(Policy(quotas=[Quota(max_steps=3)]), journal=journal)
    with loop("job", tracer_provider=rig.provider) as job:
        for attempt in job:
            attempt.report(tool="search", arguments="refund", result="No results.", input_tokens=9)
    rig.guard.force_flush()
    assert [each.reason for each in rig.decisions] == ["tool_repeat", "quota"]
    assert metrics(journal, "job")["decision"] == "stop"


def test_a_reset_does_not_set_an_idle_loop_running(rig, journal):
    with rig.span("turn", {"loopguard.id": "chat"}):
        rig.clock = time.time_ns()
        rig.chat(seconds=0)
    rig.guard.reset(loop_id="chat")
    rig.guard.force_flush()
    assert objects(journal, "status") == []
