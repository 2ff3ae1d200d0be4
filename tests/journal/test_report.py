import gzip
import json
import re

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from typer.testing import CliRunner

from otel_loopguard import Budget, Policy
from otel_loopguard._commands.app import app
from tests.journal.lines import DAY, finished, fresh, line, objects, run
from tests.support.rig import trace_id

# Every step uses 100 tokens and a quarter of a dollar, and the budget stops a run at its fourth.
OBSERVE = Policy(mode="observe", budget=Budget(max_tokens=400))
NASTY = '<script>alert("x")</script>[red]\x1b[2J'


def work(rig, steps):
    for _ in range(steps):
        rig.chat(tokens=90, **{"gen_ai.usage.cost": 0.25})


def agent_run(rig, steps, name="helper"):
    with rig.agent(name) as span:
        work(rig, steps)
    rig.guard.force_flush()
    return f"{trace_id(span):032x}"


def report(journal, *arguments):
    (found,) = objects(journal, "report", *arguments)
    return found


def report_on(*arguments, **options):
    result = CliRunner().invoke(app, ["report", "--json", *map(str, arguments)], **options)
    assert result.exit_code == 0, (result.output, result.exception)
    return json.loads(result.stdout)


def headline(found):
    return [found[key] for key in ("loops", "stopped", "wrong_stops", "saved_steps", "saved_tokens", "saved_cost_usd")]


@pytest.fixture
def observing(make_rig, journal):
    """The budget is each agent's, and not its trace's."""
    return make_rig(Policy(mode="observe", loops={"helper": OBSERVE, "other": OBSERVE}), journal=journal)


def test_what_was_spent_after_would_be_stops_by_agent_and_reason(observing, journal):
    for steps, name in [(2, "helper"), (10, "helper"), (7, "helper"), (5, "other")]:
        agent_run(observing, steps, name)
    found = report(journal)
    assert headline(found) == [4, 3, 0, 10, 1000, 2.5]
    assert (found["tokens"], found["cost_usd"], found["enforced_stops"]) == (2400, 6, 0)
    helper, other = found["agents"]
    assert (helper["name"], headline(helper), headline(other)) == (
        "helper",
        [3, 2, 0, 9, 900, 2.25],
        [1, 1, 0, 1, 100, 0.25],
    )
    assert [(each["reason"], each["stopped"]) for each in helper["reasons"]] == [("max_tokens", 2)]
    assert [each["cost_usd"] for each in found["costliest"]] == [2.5, 1.75, 1.25, 0.5]
    text = " ".join(run(journal, "report").stdout.split())
    assert "would have stopped 3 (75%). After that point they spent 10 steps, 1,000 tokens and $2.50." in text
    assert "What to do next 1. " in text


def test_a_run_that_is_still_going_has_its_saving_so_far(observing, journal):
    with observing.agent():
        work(observing, 8)
        observing.guard.force_flush()
        assert report(journal)["saved_steps"] == 3  # the eighth step is still open


def test_no_saving_is_claimed_for_an_enforced_stop(make_rig, journal):
    agent_run(make_rig(Policy(loops={"helper": Policy(budget=Budget(max_tokens=400))}), journal=journal), 9)
    assert headline(report(journal)) == [1, 1, 0, 0, 0, 0]
    assert "What that saved is not known" in run(journal, "report").stdout


def test_meeting_the_target_is_no_stop(rig, journal):
    rig.run_errors([3, 0])
    rig.guard.force_flush()
    found = report(journal)
    assert (found["stopped"], found["succeeded"]) == (0, 1)


def test_a_saving_inside_another_counts_once(make_rig, journal):
    outer = Policy(budget=Budget(max_tokens=700))
    rig = make_rig(Policy(mode="observe", loops={"helper": OBSERVE, "outer": outer}), journal=journal)
    with rig.named("outer"):
        with rig.agent():
            work(rig, 10)
        work(rig, 5)
    rig.guard.force_flush()
    found = report(journal)
    assert (found["tokens"], found["stopped"]) == (1500, 2)
    assert found["saved_tokens"] == 800  # enforced, the run would end at the outer budget


def test_the_call_that_crosses_a_budget_is_not_saved(make_rig, journal):
    agent_run(make_rig(OBSERVE, journal=journal), 6)
    assert headline(report(journal))[3:] == [2, 200, 0.5]


def test_a_saving_inside_a_joined_loop_counts_once(make_rig, journal):
    rig = make_rig(Policy(mode="observe", loops={"helper": OBSERVE, "chat": OBSERVE}), journal=journal)
    with rig.named("chat", id="saving-chat"):
        agent_run(rig, 7)
    rig.guard.force_flush()
    assert headline(report(journal)) == [2, 2, 0, 3, 300, 0.75]


def test_a_stop_is_wrong_when_marked_so_or_when_the_run_then_succeeded(observing, journal):
    first, second = agent_run(observing, 6), agent_run(observing, 6)

    def after(*arguments):
        assert run(journal, "feedback", *arguments).exit_code == 0
        found = report(journal)
        return found["wrong_stops"], found["unchecked_stops"], found["next_steps"][0].split()[0]

    assert after(first, "--success") == (1, 1, "Loosen")
    assert after(second, "--wrong") == (2, 0, "Loosen")
    assert after(second, "--right") == (1, 0, "Loosen")
    assert after(first, "--failure") == (0, 0, "Set")


def test_a_loop_that_meets_its_target_after_a_would_be_stop_shows_it_wrong(make_rig, journal):
    rig = make_rig(Policy(mode="observe"), journal=journal)
    with rig.named("work"):
        for error in [5] * 15 + [0]:
            rig.iteration(error)
    rig.guard.force_flush()
    found = report(journal)
    assert (found["stopped"], found["wrong_stops"]) == (1, 1)
    assert found["saved_iterations"] > 1


def test_since_is_exact_and_the_timeline_has_no_gaps(journal):
    ages = [9 * DAY, 3700, 3500, 5]
    journal.write_text("".join(fresh("loop_end", f"l{ago}", ago, totalTokens=10) for ago in ages))
    assert [report(journal, "--since", each)["loops"] for each in ("1m", "1h", "2 days", "2w", "2020-01-01")] == [
        1,
        2,
        3,
        4,
        4,
    ]
    found = report(journal)
    assert (found["bucket"], sum(each["tokens"] for each in found["timeline"])) == ("day", 40)
    assert len(found["timeline"]) in (9, 10, 11)
    assert "--since" in report(journal, "--since", "9000-01-01")["next_steps"][0]
    for nonsense in ("soon", "7", "-1d", "2026-13-01"):
        assert run(journal, "report", f"--since={nonsense}").exit_code == 2


def test_blind_spots_and_unknown_costs(journal):
    stop = {"decision": "stop", "reason": "max_steps", "enforced": False, "loopName": "job"}
    journal.write_text(line("decision", **stop) + line("loop_end", totalTokens=50, blindSpots=["no_content"], **stop))
    found = report(journal)
    assert found["blind_spots"] == [{"code": "no_content", "loops": 1, "agents": ["job"]}]
    assert (found["saved_tokens"], found["saved_cost_usd"], found["cost_usd"]) == (50, None, None)


def test_a_recording_gives_the_report_that_the_journal_does(observing, journal, tmp_path):
    for steps in (2, 10):
        agent_run(observing, steps)
    request = encode_spans(observing.exporter.get_finished_spans())
    (policy := tmp_path / "policy.toml").write_text("[loops.helper.budget]\nmax_tokens = 400\n")
    (binary := tmp_path / "spans.pb").write_bytes(request.SerializeToString())
    packed = gzip.compress(json.dumps(MessageToDict(request)).encode())
    assert headline(report_on(binary, "--policy", policy)) == headline(report(journal)) == [2, 1, 0, 6, 600, 1.5]
    assert headline(report_on("-", "--policy", policy, input=packed)) == [2, 1, 0, 6, 600, 1.5]


def test_rotated_and_overlapping_journals_count_each_record_once(observing, journal, tmp_path):
    agent_run(observing, 10)
    lines = journal.read_bytes().splitlines(keepends=True)
    (older := tmp_path / "loops.jsonl.1.gz").write_bytes(gzip.compress(b"".join(lines[:7])))
    (newer := tmp_path / "newer.jsonl").write_bytes(b"".join(lines[3:]))
    assert report_on(newer, older) == report(journal)


def test_bad_files_are_named(tmp_path):
    (table := tmp_path / "table.csv").write_text("a,b\n")
    for path in (table, tmp_path / "missing", tmp_path):
        result = CliRunner().invoke(app, ["report", str(path)])
        assert (result.exit_code, str(path) in result.stderr) == (2, True)


def test_the_page_stands_alone_and_names_stay_text(journal, tmp_path):
    stop = {"decision": "stop", "reason": NASTY, "orchestratorId": NASTY, "blindSpots": [NASTY], "totalTokens": 5}
    journal.write_text(finished("b", DAY) + line("loop_end", NASTY, success=True, **stop))
    page = tmp_path / "report.html"
    assert run(journal, "report", "--html", str(page)).exit_code == 0
    html = page.read_text()
    assert ("&lt;script&gt;" in html, "<script" in html, html.count("<figure>")) == (True, False, 4)
    assert not re.search(r"https?:|src=", html)
    assert "\x1b" not in run(journal, "report").stdout


def test_the_page_is_not_written_over_a_journal(journal):
    journal.write_text(before := finished("a"))
    assert run(journal, "report", "--html", str(journal)).exit_code == 2
    assert journal.read_text() == before


def test_a_tuned_policy_is_checked_for_drift(observing, journal, tmp_path):
    for _ in range(30):
        agent_run(observing, 3)
    baseline = "{ runs = 200, median_steps = 2, longer_share = 0.4 }"
    (policy := tmp_path / "policy.toml").write_text(f"[loops.helper.risk]\nbaseline = {baseline}\n")
    found = report(journal, "--policy", str(policy))
    assert found["drift"] == ["helper: 100% of the last 30 runs took over 2 steps, against 40% when tuned."]
    assert any("tune` again" in step for step in found["next_steps"])
    assert report(journal)["drift"] == []


def test_the_wrong_stops_that_tuning_allowed_are_no_cause_to_loosen(journal):
    journal.write_text(line("loop_end", decision="stop", reason="risk", success=True))
    found = report(journal)
    assert (found["wrong_stops"], found["next_steps"]) == (1, ["Nothing needs changing."])


def test_the_advice_suits_a_program_without_spans(journal):
    journal.write_text(line("step", tokensUsed=5) + line("decision", decision="stop", reason="tool_repeat"))
    advice = " ".join(report(journal)["next_steps"])
    assert ("feedback(id, success=...)" in advice, "span" in advice, "extra" in advice) == (True, False, False)
