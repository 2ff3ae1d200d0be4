import threading

import pytest

from otel_loopguard import Budget, Policy
from otel_loopguard._server.receiver_app import Bounds
from tests.serve.scenes import STALL, Scene, Server


@pytest.fixture
def few_spans(monkeypatch):
    monkeypatch.setattr(group, "MAX_KEPT_SPANS", 10)


def test_plain_traffic_and_finished_loops_do_not_push_out_a_running_loop():
    server = Server(bounds=Bounds(max_loops=3))
    server.send(Scene(1).errors(*STALL, parent=99))
    for trace_id in range(2, 40):
        scene = Scene(trace_id)
        with scene.span():
            scene.errors(4) if trace_id % 2 else scene.leaf()
        server.send(scene.spans)
    assert server.ask(1)["should_stop"]
    assert sum(server.ask(trace_id)["observed"] for trace_id in range(1, 40)) == 6


@pytest.mark.parametrize("is_remote", [True, False])
def test_requests_from_other_services_push_out_neither_a_stop_nor_fresh_verdicts(is_remote, caplog):
    server = Server(bounds=Bounds(max_loops=20))
    server.send(Scene(1).errors(*STALL, parent=99))
    for trace_id in range(100, 140):
        scene = Scene(trace_id)
        with scene.span(parent=99, is_remote=is_remote):
            scene.chat()
        server.send(scene.spans)
    for trace_id in range(2, 8):
        scene = Scene(trace_id, 10**18 + trace_id * 10**9)
        with scene.span():
            scene.errors(4, id="job")
        server.send(scene.spans)
    finished = Scene(9)
    with finished.span():
        finished.errors(0)
    server.send(finished.spans)
    assert [server.ask(key)["reason"] for key in (1, "job", 9)] == ["stalled", "stalled", "target_met"]
    assert ("forgotten to make room" in caplog.text) is not is_remote


def test_a_finished_loop_expires_before_a_running_one(monkeypatch):
    server, finished = Server(bounds=Bounds(expiry_seconds=600)), Scene(2)
    with finished.span():
        finished.errors(4)
    server.send([*Scene(1).errors(4, parent=99), *finished.spans])
    later = eviction.monotonic() + 1200
    monkeypatch.setattr(eviction, "monotonic", lambda: later)
    server.send([Scene(3).leaf()])
    assert [server.ask(trace_id)["observed"] for trace_id in (1, 2)] == [True, False]


@pytest.mark.usefixtures("few_spans")
def test_a_trace_that_is_too_long_to_keep_is_still_judged_and_its_stop_holds(caplog):
    scene = Scene()
    with scene.span(name="work"):
        for value in [0.5**number for number in range(30)] + [1] * 10:
            with scene.span(error_signal=value):
                scene.chat()
    scene.errors(0.001, parent=scene.spans[-1].span_id)
    decisions = Server().one_by_one([span for span in scene.spans for _ in range(2)])
    assert not decisions[119]["should_stop"]
    assert (decisions[-1]["totals"]["iterations"], decisions[-1]["totals"]["input_tokens"]) == (41, 3600)
    assert all(each["should_stop"] for each in decisions[-10:])
    assert caplog.text.count("could not be corrected") == 1


@pytest.mark.usefixtures("few_spans")
def test_a_loop_id_that_is_too_long_to_keep_still_gets_the_work_of_new_traces():
    server = Server(Policy(budget=Budget(max_iterations=30)))
    for trace_id in range(1, 31):
        scene = Scene(trace_id, 10**18 + trace_id * 10**9)
        with scene.span(id="job"):
            scene.errors(0.5**trace_id)
        assert server.one_by_one(scene.spans, key="job")[-1]["totals"]["iterations"] == trace_id
    assert server.ask("job")["reason"] == "max_iterations"


def test_a_loop_id_keeps_only_its_latest_traces(monkeypatch):
    monkeypatch.setattr(group, "MAX_KEPT_TRACES", 8)
    server, spans = Server(Policy(budget=Budget(max_iterations=None))), []
    for trace_id in range(1, 31):
        spans += Scene(trace_id, 10**18 + trace_id * 10**9).errors(0.5**trace_id, id="job")
        server.send(spans)
    assert server.ask("job")["totals"]["iterations"] == 30
    assert (server.ask(1)["observed"], server.ask(30)["observed"]) == (False, True)


def test_runs_that_only_share_a_session_do_not_push_each_other_out(monkeypatch):
    monkeypatch.setattr(group, "MAX_KEPT_TRACES", 4)
    server, scenes = Server(), [Scene(trace_id) for trace_id in range(1, 21)]
    for _ in STALL:
        server.send([scene.leaf({"session.id": "all"}, error_signal=4, parent=99) for scene in scenes])
    assert {server.ask(scene.trace_id)["reason"] for scene in scenes} == {"stalled"}


def test_short_of_memory_it_lets_go_of_spans_before_verdicts():
    server = Server(bounds=Bounds(max_bytes=50_000))
    scenes = [Scene(trace_id) for trace_id in range(1, 21)]
    for _ in STALL:
        server.send([scene.errors(4, parent=99)[0] for scene in scenes])
    assert {server.ask(scene.trace_id)["reason"] for scene in scenes} == {"stalled"}


def test_a_question_waits_only_for_its_own_trace():
    is_judging, may_finish = threading.Event(), threading.Event()

    def slow_detector(history):
        is_judging.set()
        may_finish.wait(60)

    server = Server(Policy(detectors=[slow_detector]))
    server.send(Scene(1).errors(0, parent=99))
    writer = threading.Thread(target=server.send, args=([Scene(2).tool(parent=99)],))
    writer.start()
    assert is_judging.wait(60)
    assert server.ask(1)["should_stop"]
    assert writer.is_alive()
    may_finish.set()
    writer.join()
