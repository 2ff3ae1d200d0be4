"""Commands, call checks, quotas, a policy that changes, and the webhook."""

import gc
import json
import threading
import time
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from otel_loopguard import Budget, Policy, Quota, ToolPolicy
from otel_loopguard._guard import ids
from otel_loopguard._server.ingest.ingester import SpanIngester
from otel_loopguard._server.receiver_app import Bounds
from tests.replay.recordings import T0, protobuf, replayed
from tests.serve.scenes import AGENT, STALL, Scene, Server, lines_of
from tests.support.redis_server import wait_until

TRACE = {"trace_id": f"{1:032x}"}


def post(server, route, status=200, **body):
    reply = server.http.post(f"/v1/{route}", json=body)
    assert reply.status_code == status, reply.text
    return reply.json()


def send_new(server, scene):
    server.send(scene.spans)
    scene.spans.clear()


def test_a_stop_and_a_reset_hold_when_the_loops_own_span_comes():
    server, scene = Server(), Scene()
    with scene.span(name="work"):
        scene.errors(8, 4)
        send_new(server, scene)
        assert post(server, "stop", **TRACE)["reason"] == "manual"
        assert post(server, "reset", **TRACE)["totals"]["iterations"] == 0
        scene.errors(2)
        send_new(server, scene)
        assert post(server, "stop", **TRACE)["should_stop"]
    send_new(server, scene)
    last = server.ask()
    assert (last["reason"], last["loop_name"], last["totals"]["iterations"]) == ("manual", "work", 1)


def test_a_resume_grants_more_and_is_told_once(journal):
    server, scene = Server(Policy(budget=Budget(max_steps=2)), journal=journal), Scene()
    with scene.span(AGENT):
        scene.chat(), scene.chat()
        send_new(server, scene)
        assert server.ask()["reason"] == "max_steps"
        resumed = post(server, "resume", **TRACE, extra_steps=5)
        assert (resumed["should_stop"], resumed["totals"]["steps"]) == (False, 2)
        scene.chat()
    send_new(server, scene)
    assert (server.ask()["should_stop"], server.ask()["totals"]["steps"]) == (False, 3)
    assert [line["decision"] for line in lines_of(journal) if line["event"] == "decision"] == ["stop", "continue"]


def test_the_dashboards_buttons_reach_the_loop():
    server = Server(Policy(budget=Budget(max_iterations=2)), allow_writes=True)
    server.send(Scene().errors(8, 4, parent=99))

    def press(action, **extra):
        return server.http.post(f"/actions/{action}", json={"loopId": server.ask()["loop_id"], "extra": extra}).text

    assert "still stopped" in press("resume")
    assert ("Resumed" in press("resume", extra_iterations=5), server.ask()["should_stop"]) == (True, False)
    assert ("Stopped" in press("stop"), server.ask()["reason"]) == (True, "manual")


def test_every_id_that_a_decision_gives_reaches_its_loop():
    server, scene = Server(), Scene()
    for parent in (90, 91):
        scene.errors(8, 4, parent=parent, name=f"loop {parent}")
    server.send([*scene.spans, *Scene(2).errors(4, parent=99, id="job"), *Scene(3).errors(4, parent=99)])
    for key in (1, 2, 3):
        loop_id = server.ask(key)["loop_id"]
        assert post(server, "stop", loop_id=loop_id)["loop_id"] == loop_id
        assert server.ask(loop_id)["reason"] == "manual"
    assert not server.ask(f"{90:016x}")["should_stop"]


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("stop", TRACE, 404, "No loop is known for trace"),
        ("resume", {"loop_id": "job"}, 404, "No loop is known for the id 'job'"),
        ("resume", {"quota": "user.id/day", "key": "ann"}, 404, "has used nothing"),
        ("reset", {}, 400, "trace_id"),
        ("stop", {"trace_id": 1}, 400, "not a trace id"),
        ("stop", TRACE | {"extra_steps": 1}, 400, "'extra_steps' is not one of this route's keys"),
        ("resume", TRACE | {"extra_steps": -1}, 400, "extra_steps"),
        ("resume", TRACE | {"extra_cost_usd": "much"}, 400, "extra_cost_usd"),
        ("check", TRACE, 400, "tool's name"),
    ],
)
def test_a_command_that_does_nothing_says_why(route, body, status, cause):
    assert cause in post(Server(), route, status, **body)["message"]


@pytest.mark.parametrize("route", ["stop", "reset", "resume", "check"])
def test_a_command_needs_the_token_and_json_and_no_other_origin(route):
    http, known = Server(token="s3cret").http, {"authorization": "Bearer s3cret"}
    assert http.post(f"/v1/{route}", json=TRACE).status_code == http.get("/v1/quotas").status_code == 401
    assert http.post(f"/v1/{route}", json=TRACE, headers=known | {"origin": "http://a.example"}).status_code == 403
    assert http.post(f"/v1/{route}", content=json.dumps(TRACE), headers=known).status_code == 415


def test_a_second_identical_call_is_refused_whichever_loops_come_and_go():
    server, scene = Server(Policy(tools={"search": ToolPolicy(max_identical_calls=1)})), Scene()

    def check(query):
        return post(server, "check", **TRACE, tool="search", arguments={"q": query})

    assert check("a") == {"allowed": True, "reason": None, "message": ""}
    scene.tool("a", parent=99)
    with scene.span(AGENT, parent=99):
        scene.chat()
    server.one_by_one(scene.spans[:2])
    assert (check("a")["reason"], check("b")["allowed"]) == ("max_identical_calls", True)
    scene.chat(parent=99)
    server.one_by_one(scene.spans[2:])
    assert not check("b")["allowed"]


def test_unrelated_traces_do_not_make_it_forget_a_limited_call():
    server = Server(Policy(tools={"refund": ToolPolicy(max_identical_calls=1)}), bounds=Bounds(max_loops=5))
    targets = ({"loop_id": "job"}, TRACE)
    assert [post(server, "check", **each, tool="refund")["allowed"] for each in targets] == [True, True]
    server.send([Scene(number).leaf({"user.id": "ann"}, parent=number % 2) for number in range(2, 50)])
    assert [post(server, "check", **each, tool="refund")["allowed"] for each in targets] == [False, False]


def test_a_limited_call_stays_refused_when_its_trace_turns_out_to_have_a_loop_id():
    server = Server(Policy(tools={"refund": ToolPolicy(max_identical_calls=1)}))
    assert post(server, "check", **TRACE, tool="refund")["allowed"]
    server.send([Scene().chat(parent=99, id="job")])
    assert not post(server, "check", **TRACE, tool="refund")["allowed"]


def test_a_limited_call_that_failed_may_be_made_again():
    server, scene = Server(Policy(tools={"search": ToolPolicy(max_identical_calls=1)})), Scene()
    call = {"tool": "search", "arguments": {"q": "a"}}
    assert post(server, "check", **TRACE, **call)["allowed"]
    failed = scene.tool("a", parent=99)
    failed.values["error.type"] = "Declined"
    server.send([failed, failed])
    assert [post(server, "check", **TRACE, **call)["allowed"] for _ in range(2)] == [True, False]


def test_a_limited_call_is_refused_in_the_next_trace_of_its_turn():
    server = Server(Policy(tools={"refund": ToolPolicy(max_identical_calls=1)}))
    checks = [{"trace_id": f"{trace:032x}", "turn": turn} for trace, turn in [(1, "a"), (2, "a"), (3, "b")]]
    answers = [post(server, "check", **each, conversation_id="chat", tool="refund")["allowed"] for each in checks]
    assert answers == [True, False, True]


def test_a_limited_call_is_refused_when_a_paused_turn_goes_on_in_another_trace():
    server, answers = Server(Policy(tools={"refund": ToolPolicy(max_identical_calls=1)})), []
    for number in (1, 2):
        scene, check = Scene(number, time.time_ns()), {"trace_id": f"{number:032x}", "turn": "a", "tool": "refund"}
        with scene.span(), scene.span(AGENT):
            scene.chat(turn="a"), scene.tool(turn="a")
        for span in scene.spans:
            span.values["gen_ai.conversation.id"] = "chat"
        server.send(scene.spans[:2])
        answers.append(post(server, "check", **check, conversation_id="chat")["allowed"])
        server.send(scene.spans[2:])
    assert answers == [True, False]


def test_the_arguments_of_a_check_are_not_kept():
    server = Server(Policy(tools={"write": ToolPolicy(max_identical_calls=1)}))
    post(server, "check", **TRACE, tool="write")
    tracemalloc.start()
    for number in range(10):
        post(server, "check", **TRACE, tool="write", arguments={"n": number, "text": "x" * 500_000})
    gc.collect()
    kept_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept_bytes < 2_000_000


@pytest.mark.parametrize(("verb", "extra"), [("reset", {}), ("resume", {"extra_seconds": 5})])
def test_a_late_span_does_not_lift_a_time_limit(monkeypatch, verb, extra):
    server, scene = Server(Policy(budget=Budget(max_seconds=60))), Scene(clock=time.time_ns() - 100 * 10**9)
    older, newer = scene.errors(8, 4, parent=99)
    server.send([newer])
    assert not post(server, verb, **TRACE, **extra)["should_stop"]
    monkeypatch.setattr(ids, "time_ns", lambda: time.time_ns() + 61 * 10**9)
    assert server.ask()["reason"] == "max_seconds"
    assert server.one_by_one([older])[-1]["reason"] == "max_seconds"


@pytest.mark.parametrize("size", [1, 10])
def test_the_user_on_an_outer_span_is_the_loops(size):
    server, spans = Server(), request(1, 3, on_root={"user.id": "ann"})
    for start in range(0, len(spans), size):
        server.send(spans[start : start + size])
    assert server.ask()["user_id"] == "ann"


def test_work_that_outlasts_its_request_is_charged_to_the_requests_user():
    server, scene = Server(Policy(quotas=[Quota(per="user.id", max_tokens=200)])), Scene(clock=time.time_ns())
    root = scene.leaf({"user.id": "ann"})
    scene.chat(parent=root.span_id), scene.chat(parent=root.span_id)
    assert server.one_by_one(scene.spans)[-1]["reason"] == "quota"


@pytest.mark.parametrize("place", ["parent", "root"])
def test_a_call_that_comes_after_its_parent_is_charged(place):
    server, scene = Server(Policy(quotas=[Quota(per="user.id", max_tokens=200)])), Scene(clock=time.time_ns())
    named = {place: {"user.id": "ann"}}
    with scene.span(named.get("root")), scene.span(named.get("parent")):
        scene.chat()
    call, parent, root = scene.spans
    server.one_by_one([parent, call, root])
    assert [(row["key"], row["used"]) for row in server.http.get("/v1/quotas").json()["quotas"]] == [("ann", 100)]


def test_without_a_token_commands_work_and_the_page_says_only_that_its_buttons_are_off():
    server = Server()
    server.send(Scene().errors(*STALL, parent=99))
    assert "buttons are off" in server.http.post("/actions/resume", json={}).text
    assert not post(server, "resume", **TRACE)["should_stop"]


def request(trace_id, calls, on_root=None, on_calls=None):
    scene = Scene(trace_id, time.time_ns() - (10 - trace_id) * 10**9)
    with scene.span(on_root), scene.span(AGENT):
        for _ in range(calls):
            scene.leaf({"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 100, **(on_calls or {})})
    return scene.spans


@pytest.mark.parametrize("place", ["on_root", "on_calls"])
@pytest.mark.parametrize("per", ["user.id", "tenant"])
def test_a_quota_counts_each_call_once_and_stops_the_next_request_before_it_begins(place, per):
    server = Server(Policy(quotas=[Quota(per=per, max_tokens=500)]))
    for trace_id, user in ((1, "ann"), (2, "bob"), (3, "ann")):
        server.one_by_one(request(trace_id, 3, **{place: {per: user}}) * 2)
    assert [(row["key"], row["used"]) for row in server.http.get("/v1/quotas").json()["quotas"]] == [
        ("ann", 600),
        ("bob", 300),
    ]
    assert [server.ask(trace_id)["reason"] for trace_id in (1, 2, 3)] == [None, None, "quota"]

    def may_begin(user):
        return not server.http.get("/v1/decisions/9", params={per: user}).json()["should_stop"]

    assert (may_begin("ann"), may_begin("bob")) == (False, True)
    assert post(server, "resume", quota=per, key="ann", extra_tokens=200)["quotas"][0]["limit"] == 700
    assert may_begin("ann")


def test_a_grant_is_cut_to_what_a_store_can_hold():
    server = Server(Policy(quotas=[Quota(per="user.id", max_tokens=500)]))
    server.send(request(1, 3, on_root={"user.id": "ann"}))
    granted = post(server, "resume", quota="user.id", key="ann", extra_tokens=10**400)
    assert granted["quotas"][0]["limit"] == 500 + 10**15


def test_a_long_key_names_the_same_quota_in_a_question_as_on_a_span():
    server, tenant = Server(Policy(quotas=[Quota(per="tenant", max_tokens=100)])), "t" * 300
    server.one_by_one(request(1, 3, on_calls={"tenant": tenant}))
    assert server.http.get("/v1/decisions/9", params={"tenant": tenant}).json()["should_stop"]
    assert not server.http.get("/v1/decisions/9", params={"tenant": tenant + "u"}).json()["should_stop"]


def test_a_quota_warns_and_stops_a_running_loop_until_it_is_resumed(journal):
    server, spans = Server(Policy(quotas=[Quota(max_tokens=500)]), journal=journal), request(1, 6)
    assert [each["action"] for each in server.one_by_one(spans[:5])] == [*["continue"] * 3, "warn", "stop"]
    assert server.ask(2)["reason"] == "quota"
    assert not post(server, "resume", **TRACE, extra_tokens=1000)["should_stop"]
    assert not server.one_by_one(spans[5:])[-1]["should_stop"]
    assert server.http.get("/v1/quotas").json()["quotas"][0]["limit"] == 1500
    told = [line["decision"] for line in lines_of(journal) if line["event"] == "decision"]
    assert (told.count("warn"), told.count("stop"), told[-1]) == (1, 2, "continue")  # the other request's too


def test_replay_counts_quotas_too(tmp_path):
    (policy := tmp_path / "policy.toml").write_text('[[quotas]]\nper = "tenant"\nmax_tokens = 500\n')
    spans = [span for trace_id in (1, 2) for span in request(trace_id, 3, on_root={"tenant": "a"})]
    assert [trace["action"] for trace in replayed(protobuf(spans), "--policy", policy)] == ["continue", "stop"]


def test_a_changed_policy_file_is_for_new_traces_and_a_broken_one_changes_nothing(tmp_path, caplog):
    (policy := tmp_path / "policy.toml").write_text("[budget]\nmax_iterations = 9\n")
    server, running, trace_ids = Server(policy), Scene(), iter(range(2, 10_000))
    server.send(running.errors(8, parent=99))

    def stops_at_once():
        trace_id = next(trace_ids)
        return server.one_by_one(Scene(trace_id).errors(8, parent=99), trace_id)[0]["should_stop"]

    policy.write_text("[budget]\nmax_iterations = 1\n")
    wait_until(stops_at_once, 30)
    assert not server.one_by_one(running.errors(4, parent=99))[0]["should_stop"]
    policy.write_text("[budget\n")
    wait_until(lambda: "last good policy" in caplog.text, 30)
    assert stops_at_once()


def test_the_webhook_hears_of_a_warning_and_a_stop_once(tmp_path):
    bodies = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(204)
            self.end_headers()

    scene = Scene()
    with scene.span(name="work"):
        scene.errors(*STALL)
    with HTTPServer(("127.0.0.1", 0), Hook) as hook:
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        (policy := tmp_path / "policy.toml").write_text(f'[webhook]\nurl = "http://127.0.0.1:{hook.server_port}/"\n')
        Server(policy).one_by_one(scene.spans * 2)
        Server.running.close()
        hook.shutdown()
    assert ["stalled" in body["text"] for body in bodies] == [True, True]


def test_a_new_run_with_an_old_trace_id_is_not_charged_to_the_old_user():
    server = Server(Policy(quotas=[Quota(per="user.id", max_tokens=10**6)]))
    first, second = Scene(), Scene(clock=T0 + 10**12)
    with first.span({"user.id": "ann"}):
        first.chat()
    server.send(first.spans)
    with second.span({"user.id": "bob"}):
        second.chat()
        send_new(server, second)
    send_new(server, second)
    rows = server.http.get("/v1/quotas").json()["quotas"]
    assert {row["key"]: row["used"] for row in rows} == {"ann": 100, "bob": 100}


def test_a_fault_in_one_trace_does_not_cost_the_others_of_its_request(monkeypatch, caplog):
    monkeypatch.delenv("LOOPGUARD_RAISE_FAULTS")
    take, server = SpanIngester._take_trace, Server()
    monkeypatch.setattr(SpanIngester, "_take_trace", lambda self, key, spans: take(self, key, spans if key == 2 else 0))
    server.send([*Scene(1).errors(0, parent=99), *Scene(2).errors(0, parent=99)])
    assert server.ask(2)["reason"] == "target_met"
    assert "A fault in the receiver was contained" in caplog.text
