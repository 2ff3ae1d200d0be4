"""`check_call()`."""

import contextvars
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal

import pytest
from opentelemetry.trace import use_span

from otel_loopguard import Policy, ToolPolicy, check_call, decision, should_stop
from tests.support import limited_turns
from tests.support.rig import AGENT

REFUND_SPAN = limited_turns.tool_attributes("refund", 7)
ORDER = {"order": 7}
ONCE = {"refund": ToolPolicy(max_identical_calls=1, ignore_arguments=["note"])}


@pytest.fixture
def rig(make_rig):
    return make_rig(Policy(tools=ONCE))


def refund(rig, arguments=ORDER, **options):
    rig.chat()
    check = check_call("refund", arguments)
    rig.tool("refund", arguments, "done" if check.allowed else check.message, **options)
    return check.allowed


def test_the_second_identical_call_is_refused_whatever_comes_between(rig):
    with rig.agent():
        assert refund(rig)
        for page in range(40):
            rig.step("read", {"page": page}, f"text {page}")
        check = check_call("refund", '{"note": "please", "order": 7}')
        assert (check.allowed, bool(check), check.reason) == (False, False, "max_identical_calls")
        assert check.message.startswith("[loopguard] ")
        assert refund(rig, {"order": 8})
        assert check_call("read", {"page": 1})
        assert decision().totals.refused_calls == 1
    [event] = rig.events("loopguard.refusal")
    assert (event.attributes["gen_ai.tool.name"], rig.total("loopguard.refusals", mode="enforce")) == ("refund", 1)


def test_a_failure_gives_back_one_claim_however_it_is_told(rig):
    with rig.agent():
        assert refund(rig, is_error=True)
        check = check_call("refund", ORDER)
        rig.tool("refund", ORDER, "declined", is_error=True)
        check.release()
        check.release()
        assert [refund(rig), refund(rig)] == [True, False]


def test_a_refusal_that_is_shown_as_a_failure_gives_nothing_back(rig):
    with rig.agent():
        assert check_call("refund", ORDER)
        assert [refund(rig, is_error=True), refund(rig, is_error=True)] == [False, False]


def test_a_call_that_ran_without_asking_counts(rig):
    with rig.agent():
        rig.step("refund", ORDER)
        assert not check_call("refund", ORDER)


def test_of_parallel_duplicates_one_is_allowed(rig):
    with rig.agent(), ThreadPoolExecutor(8) as pool:
        checks = [pool.submit(contextvars.copy_context().run, check_call, "refund", ORDER) for _ in range(8)]
        assert sum(check.result().allowed for check in checks) == 1


def test_a_new_turn_or_run_may_make_the_call_again(rig):
    for _ in range(2):
        with rig.agent() as agent:
            for turn in (1, 2):
                agent.set_attribute("loopguard.turn", turn)
                assert [check_call("refund", ORDER).allowed for _ in range(2)] == [True, False]


def test_each_agent_of_a_batch_keeps_its_claims_while_the_others_work(rig):
    with rig.span():
        agents = [rig.tracer.start_span("agent", attributes={**AGENT, "loopguard.turn": job}) for job in range(40)]
        for expected in (True, False):
            for job, agent in enumerate(agents):
                with use_span(agent):
                    assert refund(rig, {"order": job}) == expected


def test_sub_agents_share_their_supervisors_turn(rig):
    with rig.agent("supervisor"):
        rig.chat()
        for expected in (True, False):
            with rig.agent("worker"):
                assert refund(rig) == expected


def test_it_holds_across_the_traces_of_a_joined_loop(rig):
    for expected in (True, False):
        with rig.span(attributes={"loopguard.id": "refund-job"}):
            assert check_call("refund", ORDER).allowed == expected
    assert not check_call("refund", ORDER, loop_id="refund-job")


def test_a_model_that_keeps_running_into_refusals_is_warned_and_stopped(make_rig):
    rig = make_rig(Policy(tools=ONCE, detectors=[]))
    with rig.agent():
        while not should_stop():
            check_call("refund", ORDER)
        assert (decision().reason, decision().totals.refused_calls) == ("refused_calls", 5)
    assert [each.action for each in rig.decisions] == ["warn", "stop"]


def test_observe_mode_only_records(make_rig):
    rig = make_rig(Policy(mode="observe", tools=ONCE))
    with rig.agent():
        assert all(refund(rig) for _ in range(3))
    assert rig.total("loopguard.refusals", mode="observe") == 2


@pytest.mark.parametrize("refuses", [False, True])
def test_the_call_that_a_loop_was_warned_about(make_rig, refuses):
    rig = make_rig(Policy(refuse_warned_calls=True) if refuses else Policy())
    with rig.agent():
        while decision().action == "continue":
            assert check_call("search", {"q": "a"})
            rig.step("search", {"q": "a"})
        rig.chat()
        assert check_call("search", {"q": "b"})
        assert check_call("search", {"q": "a"}).reason == ("warned_call" if refuses else None)


def test_a_call_outside_any_trace_is_allowed_and_that_is_said(rig, caplog):
    assert check_call("refund", ORDER)
    assert "outside any trace" in caplog.text


@dataclass
class Refund:
    order: int
    note: str = ""
    card: str = field(default="", repr=False)


class Model:
    """As much of a pydantic model as is read."""

    model_fields = ("order",)

    def __iter__(self):
        yield "order", 7


RECEIPT = "iVBORw0K" * 40_000


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (ORDER, {"order": "7"}, True),
        (ORDER, '{"order": 7.0, "reason": null}', True),
        ({"amount": Decimal("7.50"), "now": True}, {"amount": 7.5, "now": "true"}, True),
        ({"amount": 0.00001, "fee": Decimal("100").normalize()}, {"amount": "0.00001", "fee": 100}, True),
        ({"commit": "12e3"}, {"commit": "12000"}, False),
        ({"orders": [7]}, {"orders": "[7]"}, True),
        (ORDER, Model(), True),
        ({"body": Refund(7)}, {"body": Refund(7, "again")}, True),
        ({"order": 7, "png": RECEIPT}, {"png": RECEIPT, "order": 7, "note": "again"}, True),
        ({"card": "[REDACTED]"}, {"card": "[REDACTED]"}, True),
        ({"db": object()}, {"db": object()}, True),
        ({"card": "REDACTED", "order": 7}, {"card": "REDACTED", "order": 8}, False),
        (Refund(7, card="1111"), Refund(7, card="2222"), False),
        (ORDER, {"order": "007"}, False),
        (ORDER, {"order": 70}, False),
        ({"order": 2**63}, {"order": 2**63 + 1}, False),
    ],
)
def test_what_the_tool_would_get_is_compared(rig, first, second, is_same):
    with rig.agent():
        assert check_call("refund", first)
        assert check_call("refund", second).allowed is not is_same


def test_after_a_time_out_the_model_is_told_to_check_until_the_claim_is_released(rig):
    with rig.agent():
        check = check_call("refund", ORDER)
        rig.tool("refund", ORDER, "ReadTimeout: the bank did not answer", is_error=True)
        assert "Check first" in check_call("refund", ORDER).message
        check.release()
        assert check_call("refund", ORDER)


def test_a_refused_duplicate_that_raises_does_not_free_the_running_call(rig):
    with rig.agent():
        assert check_call("refund", ORDER)
        for _ in range(3):
            with suppress(ValueError), rig.span("execute_tool refund", REFUND_SPAN):
                assert not check_call("refund", ORDER)
                raise ValueError("Refunded already.")


def test_each_failure_gives_back_its_own_claim(rig):
    with rig.agent():
        assert refund(rig, is_error=True)
        check_call("refund", ORDER).release()
        assert check_call("refund", ORDER)


def test_a_conversations_next_trace_goes_on_with_its_turn_until_a_reset(rig):
    for is_allowed in (True, False):
        with rig.span(attributes={"gen_ai.conversation.id": "paused"}):
            assert check_call("refund", ORDER).allowed is is_allowed
    with rig.span(attributes={"session.id": "paused"}):
        assert not check_call("refund", ORDER)
        rig.guard.reset()
        assert check_call("refund", ORDER)
    with rig.span(attributes={"session.id": "paused"}):
        rig.guard.reset()  # before this trace has done anything
        assert check_call("refund", ORDER)
    with rig.span(attributes={"session.id": "another"}):
        assert check_call("refund", ORDER)


@pytest.mark.parametrize("seed", range(20))
def test_a_limit_holds_whatever_happens_in_a_turn(make_rig, seed):
    rig = make_rig(limited_turns.POLICY)
    limited_turns.play(seed, lambda: rig)


def test_a_finished_traces_calls_do_not_count_against_a_new_one_with_the_same_id(rig):
    state = random.getstate()
    try:
        for _ in range(2):
            random.seed(42)
            with rig.agent():
                assert [refund(rig), refund(rig)] == [True, False]
    finally:
        random.setstate(state)


@pytest.mark.parametrize("kind", ["agent", "named"])
def test_a_turn_that_is_marked_on_the_request_holds_for_the_loops_inside(make_rig, kind):
    rig, answers = make_rig(Policy(tools={"refund": ToolPolicy(max_identical_calls=1)})), []
    for turn in "aab":
        with rig.span(attributes={"session.id": f"marked {kind}", "loopguard.turn": turn}), getattr(rig, kind)("help"):
            rig.step("search")
            answers.append(check_call("refund", {"order": 7}).allowed)
    assert answers == [True, False, True]
