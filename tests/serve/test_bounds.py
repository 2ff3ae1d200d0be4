import threading
from collections import Counter

from otel_loopguard import Budget, Policy
from otel_loopguard._server.receiver_app import Bounds
from otel_loopguard._stores import memory
from tests.serve.scenes import STALL, Scene, Server, lines_of


def test_plain_traffic_and_finished_loops_do_not_push_out_a_running_loop():
    server = Server(bounds=Bounds(max_loops=3))
    server.send(Scene(1).errors(*STALL, parent=99))
    for trace_id in range(2, 40):
        scene = Scene(trace_id)
        with scene.span():
            scene.errors(4) if trace_id % 2 else scene.leaf()
        server.send(scene.spans)
    assert server.ask(1)["should_stop"]
    assert sum(server.ask(trace_id)["observed"] for trace_id in range(1, 40)) == 3


def test_requests_from_other_services_push_out_neither_a_stop_nor_fresh_verdicts(caplog):
    server = Server(bounds=Bounds(max_loops=20))
    server.send(Scene(1).errors(*STALL, parent=99))
    for trace_id in range(100, 140):
        scene = Scene(trace_id)
        with scene.span(parent=99, is_remote=True):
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
    assert not caplog.text


def test_a_finished_loop_expires_before_a_running_one(monkeypatch):
    server, finished = Server(bounds=Bounds(expiry_seconds=600)), Scene(2)
    with finished.span():
        finished.errors(4)
    server.send([*Scene(1).errors(4, parent=99), *finished.spans])
    later = memory.monotonic() + 1200
    monkeypatch.setattr(memory, "monotonic", lambda: later)
    server.send(Scene(3).errors(4))
    assert [server.ask(trace_id)["observed"] for trace_id in (1, 2)] == [True, False]


def test_runs_that_only_share_a_session_do_not_push_each_other_out():
    server, scenes = Server(), [Scene(trace_id) for trace_id in range(1, 21)]
    for _ in STALL:
        server.send([scene.leaf({"session.id": "all"}, error_signal=4, parent=99) for scene in scenes])
    assert {server.ask(scene.trace_id)["reason"] for scene in scenes} == {"stalled"}


def test_loops_whose_parents_are_all_lost_do_not_pile_up(journal):
    server, scene = Server(Policy(budget=Budget(max_steps=None), detectors=[]), journal=journal), Scene()
    for parent in range(1, 401):
        server.send([scene.chat(parent=parent), scene.chat(parent=parent)])
    events = Counter(line["event"] for line in lines_of(journal))
    assert events["loop_end"] == 400 - 256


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
