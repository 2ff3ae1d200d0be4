"""Loops inside loops, across processes too."""

import pytest

from otel_loopguard import loop
from otel_loopguard._journal.journal import Journal
from tests.journal.lines import fresh, line, metrics, objects, program, run

CHILD = """
from opentelemetry.context import attach
from opentelemetry.propagate import extract
attach(extract({"traceparent": os.environ["TRACEPARENT"]}))
"""
AGENT = "with rig.agent('coder'):\n    rig.chat(tokens=90, **{'gen_ai.usage.cost': 0.04})"
BARE_CALL = "with rig.span('job'):\n    rig.chat(tokens=90, **{'gen_ai.usage.cost': 0.04})"


def totals(journal):
    with Journal(journal) as opened:
        found = opened.totals()
    return found["tokens"], found["costUsd"]


@pytest.mark.parametrize(
    ("child", "worker", "own_usage", "tokens"),
    [
        (AGENT, "coder", None, 200),
        (AGENT, "coder", "reported", 200),
        (AGENT, "coder", "called", 400),
        (BARE_CALL, "job", "reported", 200),
    ],
    ids=["only-the-childs", "reported-too", "a-call-of-its-own", "no-agent-span"],
)
def test_a_child_process_is_a_worker_and_its_usage_counts_once(
    rig, journal, monkeypatch, child, worker, own_usage, tokens
):
    with loop("fixer", tracer_provider=rig.provider) as fixer:
        for attempt, error in zip(fixer, (1, 0), strict=False):
            context = attempt.span.get_span_context()
            monkeypatch.setenv("TRACEPARENT", f"00-{context.trace_id:032x}-{context.span_id:016x}-01")
            assert program(journal, CHILD + child).wait() == 0
            rig.guard.force_flush()
            assert metrics(journal, "fixer")["innerLoopCount"], "it is linked before the iteration ends"
            attempt.report(error_signal=error)
            if own_usage == "reported":
                attempt.report(input_tokens=100, cost_usd=0.04)
            elif own_usage == "called":
                rig.chat(tokens=90, **{"gen_ai.usage.cost": 0.04})
    rig.guard.force_flush()
    assert totals(journal) == (tokens, pytest.approx(tokens * 0.0004))
    (root,) = [node for node in objects(journal, "graph") if len(node["path"]) == 1]
    assert (root["orchestratorId"], root["totalTokens"]) == ("fixer", tokens)
    assert [(each["workerId"], each["totalTokens"]) for each in root["workers"]] == [(worker, 200)]


def test_usage_that_a_shared_guard_counted_from_both_sides_counts_once(journal):
    usage = {"traceId": "t", "tokensUsed": 220, "costUsd": 0.12, "durationMs": 5}
    journal.write_text(
        line("loop_start", "child", 9, traceId="t", parentSpanId="s", process="q")
        + line("step", "child", 8, **usage)
        + line("step", "run", 7, **usage)
        + line("iteration", "run", 7, spanId="s", **usage)
        + line("loop_end", "run", 6, totalTokens=440, totalCostUsd=0.24)
    )
    assert totals(journal) == (220, 0.12)


@pytest.mark.parametrize("inner_tokens", [0, 220], ids=["apart", "shared"])
def test_a_workers_usage_counts_once_whether_or_not_its_callers_guard_saw_it(journal, inner_tokens):
    caller = {"countId": "a", "totalTokens": 30 + inner_tokens, "inner": {"tokens": inner_tokens}}
    journal.write_text(
        line("loop_start", "child", 9, traceId="t", parentSpanId="s", process="q")
        + line("loop_end", "child", 8, countId="b", totalTokens=220)
        + line("iteration", "run", 7, traceId="t", spanId="s", **caller)
    )
    assert totals(journal)[0] == metrics(journal, "run")["totalTokens"] == 250


def test_a_loop_under_some_other_span_of_the_trace_is_let_go(journal):
    journal.write_text(
        fresh("loop_start", "run", 9, traceId="t", pattern="named", process="p")
        + fresh("loop_start", "other", 8, traceId="t", parentSpanId="elsewhere", process="q")
        + fresh("iteration", "run", 7, traceId="t", spanId="first", process="p")
    )
    assert metrics(journal, "other")["parentLoopId"] is None


@pytest.mark.parametrize("own_calls", [(1, 0), (0, 1), (1, 1)])
def test_a_joined_loop_and_the_requests_around_it_count_each_call_once(rig, journal, own_calls):
    for calls in own_calls:
        with rig.span("request"):
            for _ in range(calls):
                rig.chat(tokens=90)
            with rig.named("chat", id=f"chat-{own_calls}"):
                rig.chat(tokens=990)
    rig.guard.force_flush()
    assert metrics(journal, "chat")["totalTokens"] == 2000
    assert totals(journal)[0] == objects(journal, "report")[0]["tokens"] == 2000 + 100 * sum(own_calls)


def test_inner_loops_of_one_name_keep_their_own_workers(rig, journal):
    for outer, worker in (("billing", "refunder"), ("search", "crawler")):
        with rig.named(outer), rig.named("review"), rig.agent(worker):
            rig.chat()
    rig.guard.force_flush()
    names = [each.split("  ")[-2].strip("└─ ") for each in run(journal, "graph").stdout.splitlines()]
    assert names == ["billing", "review", "refunder", "search", "review", "crawler"]
    assert run(journal, "graph", "--mermaid").stdout.count('["review"]') == 2
    assert "refunder  1 step," in run(journal, "graph").stdout


def test_an_id_that_ran_in_two_processes_has_one_best_iteration(journal):
    for errors in ([9, 3, 4], [8, 7, *[7.5] * 12]):
        assert program(journal, f"rig.run_errors({errors}, id='ticket')").wait() == 0
    found = metrics(journal, "ticket")
    assert (found["bestIteration"], found["bestValue"], found["restarts"]) == (2, 3, [4])
    assert found["totalIterations"] == found["verdicts"][-1]["iterationNum"] == len(found["trajectory"])
    assert found["message"].endswith("7 at iteration 5. The guard had begun to count again at iteration 4.")
