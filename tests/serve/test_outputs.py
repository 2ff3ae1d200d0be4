"""The journal and the dashboard hear of each thing once."""

import json

import pytest

from otel_loopguard import Policy, Quota
from otel_loopguard._server.receiver_app import Bounds
from tests.replay.recordings import command, json_of
from tests.serve.scenes import AGENT, STALL, Scene, Server, lines_of
from tests.serve.test_operations import request


@pytest.fixture
def told(journal):
    def told(spans, **options):
        Server(journal=journal, **options).one_by_one(spans)
        return lines_of(journal)

    return told


def test_the_journal_has_one_loop_which_takes_its_name_from_its_last_span(told, journal):
    scene = Scene()
    with scene.span(name="fix-tests"):
        scene.errors(*STALL)
    lines = told(scene.spans * 2)
    events = [line["event"] for line in lines if line["event"] != "totals"]
    assert events == ["loop_start", *["iteration"] * 4, "decision", *["iteration"] * 2, "decision", "loop_end"]
    assert [line["decision"] for line in lines if line["event"] == "iteration"] == ["continue"] * 3 + [
        "warn",
        "warn",
        "stop",
    ]
    assert len({line["loopId"] for line in lines}) == 1
    assert "fix-tests" in json.dumps(json_of(command("status", "--all", "--json", "--journal", journal)))


def test_an_agents_steps_are_told_once_and_without_their_content(told):
    scene = Scene()
    with scene.span(), scene.span(AGENT):
        for page in ("one", "two", "three"):
            scene.chat()
            scene.tool(f"secret {page}")
    lines = told(scene.spans)
    assert [line["stepNum"] for line in lines if line["event"] == "step"] == [1, 2, 3]
    assert [line["event"] for line in lines if line["event"].startswith("loop")] == ["loop_start", "loop_end"]
    assert "secret" not in json.dumps(lines)


def test_loops_that_follow_one_another_are_told_apart(told):
    scene = Scene()
    with scene.span():
        for name in ("first", "second"):
            with scene.span(name=name):
                scene.errors(2, 0)
    ends = [line for line in told(scene.spans) if line["event"] == "loop_end"]
    assert [(line["loopName"], line["totalIterations"]) for line in ends] == [("first", 2), ("second", 2)]
    assert ends[0]["loopId"] != ends[1]["loopId"]


def agents_in_iterations(scene):
    with scene.span(name="work"):
        for error in (8, 4, 2):
            with scene.span(error_signal=error), scene.span(AGENT):
                scene.chat()


def an_id_on_the_root(scene):
    with scene.span(id="work"), scene.span(AGENT):
        scene.chat(), scene.chat(), scene.chat()


def an_id_on_the_iterations(scene):
    with scene.span():
        for error in (8, 4, 2):
            with scene.span(error_signal=error, id="work"):
                scene.chat()


def a_sub_agent_first(scene):
    with scene.span(AGENT | {"gen_ai.agent.name": "work"}):
        with scene.span(AGENT):
            scene.chat(), scene.chat()
        scene.chat()


@pytest.mark.parametrize("shape", [agents_in_iterations, an_id_on_the_root, an_id_on_the_iterations, a_sub_agent_first])
def test_the_journal_counts_adopted_work_once(told, journal, shape):
    shape(scene := Scene())
    assert sum(line["tokensUsed"] for line in told(scene.spans) if line["event"] == "step") == 300
    loops = json_of(command("status", "--all", "--json", "--journal", journal))
    assert [(loop["orchestratorId"], loop["totalTokens"]) for loop in loops if not loop["parentLoopId"]] == [
        ("work", 300)
    ]


@pytest.mark.parametrize("place", ["on_root", "on_calls"])
def test_a_run_that_a_quota_stops_is_one_loop_with_its_own_tokens(journal, place):
    server = Server(Policy(quotas=[Quota(per="user.id", max_tokens=500)]), journal=journal)
    assert server.one_by_one(request(1, 6, **{place: {"user.id": "ann"}}))[-1]["reason"] == "quota"
    lines = lines_of(journal)
    assert len({line["loopId"] for line in lines}) == 1
    assert [line["totalTokens"] for line in lines if line["event"] == "loop_end"] == [600]


def test_a_running_loop_that_is_dropped_ends_as_abandoned(told):
    lines = told([Scene(trace_id).errors(4, parent=99)[0] for trace_id in (1, 2)], bounds=Bounds(max_loops=1))
    assert [(int(line["traceId"], 16), line["status"]) for line in lines if line["event"] == "loop_end"] == [
        (1, "abandoned")
    ]


def test_the_dashboard_shows_a_running_loop():
    server = Server()
    server.send(Scene().errors(8, 4, parent=99, name="fix-tests"))
    assert server.http.get("/").status_code == server.http.get("/healthz").status_code == 200
    with server.http.websocket_connect("ws://127.0.0.1/ws") as socket:
        assert "fix-tests" in socket.receive_text()
