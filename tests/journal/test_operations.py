"""Outcomes, refusals, resumes and quotas, from the guard to the commands."""

import pytest

from otel_loopguard import Budget, Policy, Quota, ToolPolicy
from otel_loopguard.detectors import FEATURES
from tests.journal.lines import metrics, objects, run, written
from tests.support.rig import trace_id

COST = {"gen_ai.usage.cost": 0.25}


def test_each_step_has_its_features_even_after_a_would_be_stop(make_rig, journal):
    rig = make_rig(Policy(mode="observe"), journal=journal)
    with rig.agent():
        for _ in range(12):
            rig.step("search", {"q": "tides"}, "nothing found")
    rig.guard.force_flush()
    steps = metrics(journal, "helper")["trajectory"]
    assert all(set(step["features"]) >= set(FEATURES) for step in steps)
    assert [step["features"]["repeated_calls"] for step in steps] == [0] + [1] * 11


@pytest.mark.parametrize(
    ("of_request", "of_agent", "success"),
    [(None, True, True), (False, None, False), (True, False, False), (None, None, None)],
)
def test_success_comes_from_the_loops_span_or_else_from_the_requests(rig, journal, of_request, of_agent, success):
    with rig.span("request") as request:
        with rig.agent() as agent:
            rig.step("read")
            agent.set_attributes({} if of_agent is None else {"loopguard.success": of_agent})
        request.set_attributes({} if of_request is None else {"loopguard.success": of_request})
    rig.guard.force_flush()
    assert [loop["success"] for loop in objects(journal, "status", "--all")] == [success]


@pytest.mark.parametrize(("mode", "counts"), [("enforce", [1, 0]), ("observe", [0, 1])])
def test_refusals(make_rig, journal, mode, counts):
    rig = make_rig(Policy(mode=mode, tools={"refund": ToolPolicy(max_identical_calls=1)}), journal=journal)
    with rig.agent():
        for _ in range(2):
            rig.chat()
            if rig.guard.check_call("refund", {"order": "SECRET"}).allowed:
                rig.tool("refund", {"order": "SECRET"}, "done")
    rig.guard.force_flush()
    found, (report,) = metrics(journal, "helper"), objects(journal, "report")
    assert [found["refusals"], found["observedRefusals"]] == [report["refusals"], report["observed_refusals"]] == counts
    assert [(each["stepNum"], each["tool"]) for each in found["refusedCalls"]] == [(2, "refund")]
    assert "SECRET" not in journal.read_text()


def test_a_resumed_run_that_succeeds_shows_its_stop_wrong(make_rig, journal):
    rig = make_rig(Policy(loops={"helper": Policy(budget=Budget(max_cost_usd=0.5))}), journal=journal)
    with rig.agent() as agent:
        rig.chat(**COST)
        rig.chat(**COST)
        rig.guard.resume(trace_id(agent), extra_cost_usd=1)
        rig.chat(**COST)
        agent.set_attribute("loopguard.success", True)
    rig.guard.force_flush()
    (found,) = objects(journal, "status", "--all")
    assert (found["decision"], found["message"]) == ("continue", "It was resumed, with 1 USD more.")
    assert (found["outcome"], found["stopWasRight"], found["status"]) == ("stopped", False, "completed")


@pytest.mark.parametrize("names_people", [False, True])
def test_quota_use_is_thinned_out_and_people_are_named_only_on_request(make_rig, journal, names_people):
    quota = Quota(per="user.id", max_tokens=5500)
    rig = make_rig(Policy(quotas=[quota], journal_identity=names_people), journal=journal)
    for user, calls in (("ada@example.org", 50), ("bo@example.org", 5)):
        with rig.span("request", {"user.id": user, "gen_ai.conversation.id": "example-chat"}), rig.agent():
            for _ in range(calls):
                rig.chat()
    rig.guard.force_flush()
    assert sum(record["event"] == "quota" for record in written(journal)) == 11 + 2
    assert ("example" in journal.read_text()) == names_people
    found = [(each["key"], each["used"], each["stops"]) for each in objects(journal, "report")[0]["quotas"]]
    assert found == ([("ada@example.org", 5500, 1), ("bo@example.org", 550, 0)] if names_people else [(None, 5500, 1)])
    assert "5,500 of 5,500 tokens" in run(journal, "report").stdout
    assert metrics(journal, "helper")["user"] == ("bo@example.org" if names_people else None)
