"""Keys that a release wrote still open, whole."""

import json
from pathlib import Path

import pytest

from otel_loopguard import Policy, Quota, ToolPolicy
from otel_loopguard._guard.redis_commands import read_quotas, send_command

POLICY = Policy(quotas=[Quota(per="user.id", max_steps=3)], tools={"refund": ToolPolicy(max_identical_calls=1)})
COMPARED = (
    *("action", "reason", "should_stop", "message", "evidence", "state", "trend"),
    *("best_iteration", "best_output_ref", "loop_name", "loop_id"),
)


def gist(decision, like):
    """What the release's decision has, which is less for an older one."""
    totals = {name: decision["totals"][name] for name in like["totals"] if name != "seconds"}
    return {name: decision[name] for name in COMPARED if name in like}, totals


def load(redis_server, release):
    stored = json.loads((Path(__file__).parent / "released" / f"{release}.json").read_text())
    for key, fields in stored["keys"].items():
        redis_server.client.hset(key, mapping=fields)
        redis_server.client.expire(key, 3600)
    return stored["decisions"]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_stored_keys_give_the_decisions_that_they_gave_before_and_after_they_are_migrated(
    make_process, redis_server, release
):
    decisions = load(redis_server, release)
    for rig in (make_process(), make_process()):
        for question, stored in decisions:
            assert gist(rig.guard.decision(**question).to_dict(), stored) == gist(stored, stored)
        assert rig.decisions == []
    assert not [key for key in redis_server.key_names() if key.endswith("v1:{id:long}")]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_stored_loop_goes_on_under_its_own_settings(make_process, redis_server, release):
    load(redis_server, release)
    rig = make_process()
    rig.iteration(0.5, id="long")
    while not rig.guard.should_stop(loop_id="long"):
        rig.iteration(0.5, id="long")
    decision = rig.guard.decision(loop_id="long")
    assert (decision.reason, decision.best_output_ref, decision.totals.iterations) == ("stalled", "patch-69", 77)


def test_a_stored_grant_holds(make_process, redis_server):
    load(redis_server, "0.2.0")
    rig = make_process()
    rig.iteration(6, id="resumed")
    assert rig.guard.decision(loop_id="resumed").evidence == {"used": 4, "limit": 4}


def test_stored_limited_calls_are_still_refused(make_process, redis_server):
    load(redis_server, "0.2.0")
    rig = make_process(POLICY)
    allowed = [rig.guard.check_call("refund", {"order": each}, loop_id="refunds") for each in (0, 79, "released", 80)]
    assert list(map(bool, allowed)) == [False, False, True, True]
    for turn, is_allowed in {"turn-2": False, "turn-3": True}.items():
        with rig.span("request", {"loopguard.id": "chat", "loopguard.turn": turn}):
            assert rig.guard.check_call("refund", {"order": 7}).allowed is is_allowed


def test_a_stored_reset_gave_the_calls_before_it_back(make_process, redis_server):
    load(redis_server, "0.2.0")
    key = "loopguard:v1:{id:chat}"
    kind, _, time_ns, writer, loop, (call, _) = json.loads(redis_server.client.hget(key, "2"))
    claim, reset = [kind, "claim", time_ns, writer, loop, [call, 2]], ["reset", "reset", time_ns, writer, loop]
    redis_server.client.hset(key, mapping={"3": json.dumps(reset), "4": json.dumps(claim), "last": 4})
    rig = make_process(Policy(tools={"refund": ToolPolicy(max_identical_calls=2)}))
    with rig.span("request", {"loopguard.id": "chat", "loopguard.turn": "turn-2"}):
        assert [rig.guard.check_call("refund", {"order": 7}).allowed for _ in range(2)] == [True, False]


def test_stored_quotas_still_hold(make_process, redis_server):
    load(redis_server, "0.2.0")
    rig = make_process(POLICY)
    for user, is_stopped in {"ada": True, "bob": False}.items():
        with rig.span("request", {"user.id": user}):
            assert rig.guard.should_stop() is is_stopped
    used = {account.key: tuple(balance.used) for account, balance in read_quotas(redis_server.url)}
    assert used == {"ada": (3, 30, 0), "bob": (1, 10, 0.25)}


def test_a_command_finds_a_stored_loop_by_its_printed_id(redis_server):
    (loop_id,) = (each["loop_id"] for _, each in load(redis_server, "0.2.0") if each["reason"] == "tool_repeat")
    outcome = send_command(redis_server.url, "resume", loop_id=loop_id)
    assert (outcome.is_known, outcome.decision.should_stop, outcome.decision.totals.steps) == (True, False, 5)
