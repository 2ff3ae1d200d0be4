"""Who may write, and what a request that is wrong is told."""

import contextlib

import httpx
import pytest

from otel_loopguard._journal.journal import Journal
from otel_loopguard._server.app import create_app
from otel_loopguard._server.hosting import bind, serving
from tests.journal.lines import line, metrics, objects

LOOP = {"loopId": "a"}
STOPPED = line("decision", decision="stop", reason="tool_repeat")


@pytest.fixture
def journal(tmp_path):
    (path := tmp_path / "loops.jsonl").write_text(STOPPED)
    return path


@pytest.fixture
def client_of(journal):
    with contextlib.ExitStack() as stack:

        def start(**options):
            app = create_app(Journal(journal), host="127.0.0.1", **options)
            url = stack.enter_context(serving(app, bind("127.0.0.1", 0)))
            return stack.enter_context(httpx.Client(base_url=url, trust_env=False))

        yield start


def test_writes_need_the_flag_or_a_token(client_of, journal):
    response = client_of().post("/actions/wrong", json=LOOP)
    assert (response.status_code, "--allow-writes" in response.text) == (403, True)
    assert journal.read_text() == STOPPED


@pytest.mark.parametrize("allow_writes", [False, True])
def test_the_cookie_does_not_write_and_the_token_does(client_of, journal, allow_writes):
    client = client_of(token="sesame", allow_writes=allow_writes)
    assert client.get("/?token=sesame", follow_redirects=True).status_code == 200
    assert client.post("/actions/wrong", json=LOOP).status_code == 401
    assert client.get("/actions/wrong").status_code == 405
    assert journal.read_text() == STOPPED
    assert client.post("/actions/wrong", json=LOOP, headers={"Authorization": "Bearer sesame"}).status_code == 200
    assert journal.read_text().count("\n") == 2


def test_wrong_requests_are_told_why_and_change_nothing(client_of, journal):
    client = client_of(allow_writes=True)
    for action, request, status, cause in [
        ("wrong", {"json": LOOP, "headers": {"Origin": "http://other.example"}}, 403, "other origins"),
        ("wrong", {"content": '{"loopId": "a"}', "headers": {"Content-Type": "text/plain"}}, 415, "Send JSON"),
        ("wrong", {"content": "{", "headers": {"Content-Type": "application/json"}}, 400, "must be like"),
        ("wrong", {"json": {"loopId": 7}}, 400, "must be like"),
        ("wrong", {"json": {"loopId": "a" * 20_000}}, 413, "at most"),
        ("wrong", {"json": {"loopId": "b"}}, 404, "No loop"),
        ("erase", {"json": LOOP}, 404, "The actions are"),
        ("stop", {"json": LOOP}, 409, "--redis-url"),
        ("resume", {"json": LOOP | {"extra": {"extra_luck": 1}}}, 400, "extra takes"),
        ("resume", {"json": LOOP | {"extra": {"extra_steps": 1.5}}}, 400, "whole number"),
        ("resume", {"json": LOOP | {"extra": {"extra_cost_usd": -1}}}, 400, "at least 0"),
    ]:
        response = client.post(f"/actions/{action}", **request)
        assert (response.status_code, cause in response.text) == (status, True), response.text
    assert journal.read_text() == STOPPED


def test_a_mark_lands_on_the_one_stop_that_it_names(client_of, journal):
    trace = "ab" * 16
    stop = {"decision": "stop", "reason": "tool_repeat", "traceId": trace}
    lines = [line("decision", trace, 9, **stop), line("decision", trace, 8, decision="continue")]
    journal.write_text("".join([*lines, line("decision", trace, 7, **stop), line("decision", "a", **stop)]))
    client, (first, _, second) = client_of(allow_writes=True), metrics(journal, trace)["verdicts"]
    for verdict, marks in [(second, [None, None, False]), (first, [False, None, False])]:
        client.post("/actions/wrong", json={"loopId": trace, "stop": verdict["key"]}).raise_for_status()
        assert [each["markedRight"] for each in metrics(journal, trace)["verdicts"]] == marks
    assert objects(journal, "report")[0]["wrong_stops"] == 1
    assert client.post("/actions/wrong", json={"loopId": trace, "stop": "another"}).status_code == 404


def test_a_trace_id_that_is_none_does_not_reach_the_control(client_of, journal):
    journal.write_text(line("decision", decision="warn", reason="tool_repeat", traceId="any text"))
    asked = []
    client = client_of(allow_writes=True, control=lambda *command: asked.append(command[:3]))
    assert client.post("/actions/stop", json=LOOP).status_code == 409
    assert asked == [("stop", "a", None)]
