"""Verdicts while a loop runs, when its own span has not been exported."""

import time

import pytest

from otel_loopguard import Budget, Policy
from otel_loopguard._sources.spans.tracker import Tracker
from tests.replay.recordings import protobuf, replayed
from tests.serve.scenes import AGENT, STALL, Scene, Server


def reasons(decisions):
    return [each["reason"] if each["should_stop"] else None for each in decisions]


@pytest.mark.parametrize("errors", [[4] * 8, [1, 2, 4, 8, 16], [8, 4, 0], [1, 9, 1, 9, 1, 9, 1]])
def test_a_loop_is_stopped_at_the_iteration_where_the_processor_stops_it(rig, errors):
    live, scene = rig.run_errors(errors), Scene()
    with scene.span(name="work"):
        scene.errors(*errors[: live.totals.iterations])
    before = [None] * (live.totals.iterations - 1)
    assert reasons(Server().one_by_one(scene.spans)) == [*before, live.reason, live.reason]


def test_a_stuck_agent_is_warned_and_stopped_before_its_span_comes():
    scene = Scene()
    with scene.span(AGENT):
        for _ in range(8):
            scene.chat()
            scene.tool()
    *running, last = Server().one_by_one(scene.spans)
    assert list(dict.fromkeys(each["action"] for each in running)) == ["continue", "warn", "stop"]
    assert (last["reason"], last["totals"]["input_tokens"], last["loop_name"]) == ("tool_repeat", 720, "agent")


def test_a_name_on_the_iterations_selects_the_policy_at_once():
    scene = Scene()
    scene.errors(8, 4, parent=99, name="brief")
    server = Server(Policy(loops={"brief": Policy(budget=Budget(max_iterations=2))}))
    assert reasons(server.one_by_one(scene.spans)) == [None, "max_iterations"]


def test_the_loops_own_span_brings_its_target():
    scene = Scene()
    with scene.span(name="work", target=3):
        scene.errors(8, 4, 2)
    assert reasons(Server().one_by_one(scene.spans)) == [None, None, None, "target_met"]


def test_the_result_on_a_named_root_is_no_further_iteration():
    scene = Scene()
    with scene.span(name="work", error_signal=4):
        scene.errors(8, 4)
    last = Server().one_by_one(scene.spans)[-1]
    assert (last["loop_name"], last["totals"]["iterations"]) == ("work", 2)


@pytest.mark.parametrize("size", [2, 4, 7])
@pytest.mark.parametrize("swapped", [0, 2, -2])
def test_exports_that_overtake_each_other_are_still_one_loop(size, swapped):
    scene, server = Scene(), Server()
    with scene.span(name="work"):
        for number in range(9):
            with scene.span(error_signal=0.5**number):
                scene.chat(), scene.tool(number)
    exports = [scene.spans[start : start + size] for start in range(0, len(scene.spans), size)]
    exports[swapped], exports[swapped + 1] = exports[swapped + 1], exports[swapped]
    for export in exports:
        server.send(export)
    totals = server.ask()["totals"]
    assert (totals["iterations"], totals["input_tokens"]) == (9, 810)


def test_a_late_span_counts_but_takes_no_stop_back():
    spans = Scene().errors(9, 9, 5, 9, 3, 9, 9, 9, parent=99)
    late = [spans.pop(4), spans.pop(2)]
    decisions = Server().one_by_one(spans + late)
    assert (reasons(decisions)[5:], decisions[-1]["best_value"]) == (["stalled"] * 3, 3)


def test_the_loops_own_span_brings_its_policy_but_takes_no_stop_back():
    policy = Policy(budget=Budget(max_iterations=3), loops={"a": Policy(budget=Budget(max_iterations=2))})
    for errors, wanted in (((8, 4), [None, None, 2]), ((8, 4, 2), [None, None, 3, 3])):
        scene = Scene()
        with scene.span(name="a"):
            scene.errors(*errors)
        assert [each["evidence"].get("limit") for each in Server(policy).one_by_one(scene.spans)] == wanted


def test_an_agents_span_that_sums_up_its_calls_adds_nothing_however_often_it_comes():
    scene = Scene()
    with scene.span({"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 180}, parent=99):
        scene.chat(), scene.chat()
    assert Server().one_by_one(scene.spans * 2)[-1]["totals"]["input_tokens"] == 180


def test_a_loop_has_the_usage_of_the_agents_in_its_iterations():
    scene = Scene()
    with scene.span(name="work"):
        for error in (8, 4, 2):
            with scene.span(error_signal=error), scene.span(AGENT):
                scene.chat(), scene.tool(error)
    last = Server().one_by_one(scene.spans)[-1]
    assert (last["loop_name"], last["totals"]["iterations"], last["totals"]["input_tokens"]) == ("work", 3, 270)


def test_a_stop_that_was_rightly_given_holds():
    scene = Scene()
    with scene.span(name="work"):
        scene.errors(*STALL, 2, 1)
    assert reasons(Server().one_by_one(scene.spans * 2))[5:] == ["stalled"] * 13


@pytest.mark.parametrize(("loops", "is_named"), [(2, False), (4, True)])
def test_sibling_loops_that_take_turns_are_not_one_loop_that_oscillates(loops, is_named):
    scene = Scene()
    for turn in range(8):
        for parent in range(loops):
            scene.errors(100**parent * 0.5**turn, parent=90 + parent, **{"name": f"n{parent}"} if is_named else {})
    actions = [each["action"] for each in Server().one_by_one(scene.spans)]
    assert "stop" not in actions
    assert set(actions[0 if is_named else loops :]) == {"continue"}  # without names, a second round tells them apart


def test_loops_that_run_at_once_are_not_one_loop_that_stalls():
    spans = []
    for index in range(8):
        spans += Scene(clock=10**18 + index).errors(5, parent=90 + index, span_id=1 + index)
    assert {each["action"] for each in Server().one_by_one(spans)} == {"continue"}


def test_one_stalled_sibling_is_seen():
    scene = Scene()
    for turn in range(6):
        scene.errors(0.5**turn, parent=90, name="good")
        scene.errors(7, parent=91, name="stuck")
    last = Server().one_by_one(scene.spans)[-1]
    assert (last["reason"], last["loop_name"], last["totals"]["iterations"]) == ("stalled", "stuck", 6)


def test_sibling_agents_that_make_the_same_calls_do_not_repeat_themselves():
    scene = Scene()
    for step in range(6):
        for parent in (90, 91):
            scene.chat(parent=parent)
        for parent in (90, 91):
            scene.tool(step, parent=parent)
    assert {each["action"] for each in Server().one_by_one(scene.spans)} == {"continue"}


@pytest.mark.parametrize("is_remote", [False, True])
def test_iterations_whose_parents_never_come_are_one_loop(is_remote):
    scene = Scene()
    for parent in range(90, 96):
        scene.errors(4, parent=parent, is_remote=is_remote)
    assert reasons(Server().one_by_one(scene.spans)) == [*[None] * 5, "stalled"]


def test_a_target_is_met_under_lost_parents_as_it_is_in_replay():
    scene = Scene()
    for parent, error in enumerate((5, 3, 0), 90):
        scene.errors(error, parent=parent)
    assert (
        Server().one_by_one(scene.spans)[-1]["reason"] == replayed(protobuf(scene.spans))[0]["reason"] == "target_met"
    )


def test_a_time_limit_passes_with_no_further_span():
    spans = Scene(clock=time.time_ns() - 3600 * 10**9).errors(4, parent=99)
    assert reasons(Server(Policy(budget=Budget(max_seconds=60))).one_by_one(spans)) == ["max_seconds"]


def test_a_loop_id_joins_traces():
    server, clock = Server(), 10**18
    for trace_id in range(1, 7):
        scene = Scene(trace_id, clock * trace_id)
        with scene.span(id="job"):
            scene.errors(4)
        last = server.one_by_one(scene.spans, key="job")[-1]
        assert (last["totals"]["iterations"], last["should_stop"]) == (trace_id, trace_id == 6)
    assert server.ask(6)["should_stop"]


def test_a_second_run_with_the_same_ids_starts_afresh():
    server = Server()
    for clock in (10**18, 2 * 10**18):
        scene = Scene(clock=clock)
        with scene.span(name="work"):
            scene.errors(*STALL)
        assert reasons(server.one_by_one(scene.spans)) == [*[None] * 5, "stalled", "stalled"]


def bare(scene, value):
    scene.errors(value, name="work", target=0)


def filled(scene, value):
    with scene.span(error_signal=value, target=0):
        with scene.span():
            scene.chat()
        scene.leaf()
        scene.tool(value)


def wrapped(scene, value):
    with scene.span():
        scene.chat()
        scene.errors(value)


def sub_agent(scene, value):
    scene.chat()
    with scene.span(AGENT):
        scene.chat()
        scene.tool(value)


@pytest.mark.parametrize("part", [bare, filled, wrapped, sub_agent])
def test_each_span_is_judged_once(monkeypatch, part):
    scene, ends, server = Scene(), [], Server(Policy(budget=Budget(max_iterations=None, max_steps=None)))
    with scene.span():
        for number in range(60):
            part(scene, 0.5**number)
    real_end, costs = Tracker.end, []
    monkeypatch.setattr(Tracker, "end", lambda tracker, span: ends.append(span) or real_end(tracker, span))
    for span in scene.spans[:-1]:
        ends.clear()
        server.send([span])
        costs.append(len(ends))
    assert max(costs) == 1


def test_a_supervisor_is_judged_on_its_own_steps_between_its_sub_agents():
    scene = Scene()
    with scene.span(AGENT):
        for number in range(6):
            scene.chat()
            call = {"gen_ai.tool.name": "delegate", "gen_ai.tool.call.arguments": "{}", "gen_ai.tool.call.result": "No"}
            with scene.span(call), scene.span(AGENT):
                for step in range(3):
                    scene.chat()
                    scene.tool(f"{number} {step}")
    last = Server().one_by_one(scene.spans[:-1])[-1]
    assert (last["should_stop"], "delegate" in last["message"]) == (True, True)
