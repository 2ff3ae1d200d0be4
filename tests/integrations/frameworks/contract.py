"""What must hold for every framework. A test class supplies `run`, which drives one agent to its end."""

import contextvars
import gc
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from string import ascii_lowercase
from threading import Barrier

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from pydantic import BaseModel

import otel_loopguard
from otel_loopguard import Budget, Decision, Judge, LoopGuardProcessor, Policy, ToolPolicy
from otel_loopguard._guard.judge.asker import Asker
from otel_loopguard._outputs.callback import running_event_loop
from tests.integrations.frameworks.model_server import (
    ADVICE,
    ANSWER,
    GIVES_UP_AFTER,
    GUIDANCE,
    LAST_CALL,
    change_between,
)

MODEL = "gpt-4o-mini"
tracer = trace.get_tracer("application")
_polls, _refunds = Counter(), Counter()
ONE_REFUND = {"refund": ToolPolicy(max_identical_calls=1)}


def search(query: str) -> str:
    """Search the help pages.

    Args:
        query: What to look for.
    """
    if query.startswith("refund"):
        return "No results found."
    words = random.Random(query)
    return f"A page about {query}: " + " ".join("".join(words.choices(ascii_lowercase, k=6)) for _ in range(12))


def get_job_status(job_id: str) -> str:
    """Say how far a job is.

    Args:
        job_id: Which job.
    """
    _polls[job_id] += 1
    return ["queued", "running 40%", "running 85%", "done"][_polls[job_id] - 1]


def refund(order: str, currency: str = "EUR") -> str:
    """Pay an order back.

    Args:
        order: Which order.
        currency: In what.
    """
    _refunds[order] += 1
    if order.endswith("fails once") and _refunds[order] == 1:
        raise ConnectionError("The bank refused the connection.")
    if order.endswith("times out"):
        raise TimeoutError
    return "Refunded."


TOOLS = [search, get_job_status, refund]


class Terms(BaseModel):
    """The terms of a refund."""

    days: int


@dataclass
class Outcome:
    answer: str
    stop: Decision | None
    history: object

    @property
    def searches_in_history(self):
        return json.dumps(self.history, default=repr).count("No results found.")


@contextmanager
def instrumented(*instrumentors):
    for each in instrumentors:
        each.instrument()
    try:
        yield
    finally:
        for each in reversed(instrumentors):
            each.uninstrument()


class Obeys:
    calls_after_stop = 0
    """Model calls that the framework needs in order to end."""
    has_closing_message = True
    gives_up_after = GIVES_UP_AFTER

    def run(self, task, **options):
        """A hook's `run` takes `on_stop`, and where it can, `output_type`."""
        raise NotImplementedError

    def run_together(self, tasks):
        # Frameworks parse source, and in Python 3.11 that fails if a collection lets another thread parse meanwhile.
        gc.disable()
        try:
            with ThreadPoolExecutor(len(tasks)) as pool:
                futures = [pool.submit(contextvars.copy_context().run, self.run, task) for task in tasks]
                return [future.result() for future in futures]
        finally:
            gc.enable()

    def assert_advised_then_stopped(self, talk, outcome):
        assert talk.advice_counts[:5] == [0, 0, 0, 1, 1]
        assert max(talk.advice_counts) == 1
        assert "No results found." in talk.last_result(3).partition(ADVICE)[0]
        assert ADVICE in talk.last_result(3)
        assert len(talk.requests) == 5 + self.calls_after_stop
        assert outcome.stop.should_stop
        assert outcome.stop.reason is otel_loopguard.Reason.TOOL_REPEAT
        assert (outcome.stop.totals.steps, outcome.stop.totals.tool_calls) == (5, 5)
        assert (outcome.stop.totals.input_tokens, outcome.stop.totals.output_tokens) == (1500, 100)
        assert outcome.searches_in_history >= 5

    def assert_left_alone(self, talk, outcome):
        assert (outcome.answer, outcome.stop) == (ANSWER, None)
        assert talk.advice_counts == [0] * 6

    def test_a_stuck_agent_is_advised_once_and_then_stopped(self, server, telemetry, notices):
        talk = server.begin("stuck")
        outcome = self.run(talk.task)
        self.assert_advised_then_stopped(talk, outcome)
        assert not self.has_closing_message or outcome.answer.startswith("[loopguard] Stopped (tool_repeat). ")
        assert [decision.action for decision in telemetry.decisions] == ["warn", "stop"]
        assert [span.name for span in telemetry.spans if not span.status.is_ok] == []
        ended = {span.context.span_id for span in telemetry.spans}
        assert all(span.parent.span_id in ended for span in telemetry.spans if span.parent)
        assert notices() == []

    def test_an_agent_that_takes_the_advice_finishes(self, server):
        talk = server.begin("recovers")
        outcome = self.run(talk.task)
        assert (outcome.answer, outcome.stop) == (ANSWER, None)
        assert talk.advice_counts[:4] == [0, 0, 0, 1]
        assert len(talk.requests) == 5

    def test_a_polling_agent_is_left_alone(self, server, telemetry, notices):
        talk = server.begin("polls")
        self.assert_left_alone(talk, self.run(talk.task))
        assert (telemetry.decisions, notices()) == ([], [])

    @pytest.mark.parametrize("under_one_span", [False, True])
    def test_concurrent_runs_do_not_affect_each_other(self, server, under_one_span):
        talks = server.begin_together("stuck", "polls", "stuck")
        with tracer.start_as_current_span("request") if under_one_span else nullcontext():
            outcomes = self.run_together([talk.task for talk in talks])
        self.assert_advised_then_stopped(talks[0], outcomes[0])
        self.assert_left_alone(talks[1], outcomes[1])
        self.assert_advised_then_stopped(talks[2], outcomes[2])

    def test_observe_mode_neither_advises_nor_stops(self, server, telemetry):
        telemetry.use(Policy(mode="observe"))
        talk = server.begin("stuck")
        outcome = self.run(talk.task)
        assert (outcome.answer, outcome.stop) == (ANSWER, None)
        assert talk.advice_counts == [0] * (self.gives_up_after + 1)
        assert [decision.action for decision in telemetry.decisions] == ["warn", "stop"]

    def test_a_token_budget_counts_each_call_once(self, server, telemetry, notices):
        telemetry.use(Policy(budget=Budget(max_tokens=800)))
        talk = server.begin("long")
        stop = self.run(talk.task).stop
        assert (stop.reason, stop.evidence["used"]) == ("max_tokens", 220 + 270 + 320)
        assert len(talk.requests) == 3 + self.calls_after_stop
        assert notices() == []


class Hook(Obeys):
    """Holds for each module of `otel_loopguard.integrations`."""

    calls_before_first_check = 0

    def test_advice_follows_all_the_results_of_a_turn(self, server):
        """The server refuses a request in which it does not."""
        talk = server.begin("stuck_twice")
        assert self.run(talk.task).stop.should_stop
        assert 1 in talk.advice_counts

    def test_it_waits_for_a_judge_on_no_event_loop(self, server, telemetry, monkeypatch):
        event_loops = set()
        monkeypatch.setattr(Asker, "wait", lambda *_: event_loops.add(running_event_loop()))
        telemetry.use(Policy(judge=Judge(ask=lambda prompt: '{"stuck": 0}', wait_seconds=30)))
        talk = server.begin("stuck")
        self.assert_advised_then_stopped(talk, self.run(talk.task))
        assert event_loops == {None}

    def test_a_stop_does_not_reach_the_next_run_under_the_same_span(self, server):
        stuck, healthy = server.begin("stuck"), server.begin("polls")
        with tracer.start_as_current_span("request"):
            self.assert_advised_then_stopped(stuck, self.run(stuck.task))
            self.assert_left_alone(healthy, self.run(healthy.task))

    def test_a_run_in_a_stopped_trace_runs_no_tool(self, server):
        talk = server.begin("polls")
        with tracer.start_as_current_span("request") as span:
            otel_loopguard.stop(span.get_span_context().trace_id)
            assert self.run(talk.task).stop.reason == "manual"
        assert _polls[f"job-{talk.number}"] <= self.calls_before_first_check

    def test_a_stop_that_comes_during_a_model_call_keeps_its_tool_from_running(self, server):
        talk = server.begin("polls")
        with tracer.start_as_current_span("request") as span:
            talk.in_step_with = Barrier(1, lambda: otel_loopguard.stop(span.get_span_context().trace_id))
            assert self.run(talk.task).stop.reason == "manual"
        assert _polls[f"job-{talk.number}"] <= self.calls_before_first_check

    def test_a_trace_that_is_not_exported_is_guarded(self, server, telemetry):
        telemetry.export_share(0)
        talk = server.begin("stuck")
        self.assert_advised_then_stopped(talk, self.run(talk.task))
        assert not telemetry.spans

    def test_it_says_once_that_there_is_no_processor(self, server, telemetry, notices):
        telemetry.remove_guard()
        talk = server.begin("polls")
        self.assert_left_alone(talk, self.run(talk.task))
        [notice] = notices()
        assert "no LoopGuardProcessor" in notice

    def test_its_own_fault_does_not_break_the_run(self, server, telemetry, notices, monkeypatch, contained_faults):
        telemetry.use()
        monkeypatch.setattr(LoopGuardProcessor, "decision", lambda *_: 1 / 0)
        talk = server.begin("polls")
        self.assert_left_alone(talk, self.run(talk.task))
        [notice] = notices()
        assert "framework hook" in notice

    def test_advice_stays_in_the_history(self, server):
        outcome = self.run(server.begin("recovers").task)
        assert ADVICE in json.dumps(outcome.history, default=repr)


class Refuses:
    """Each tool call is checked first."""

    @pytest.fixture
    def _one_refund(self, telemetry):
        telemetry.use(Policy(tools=ONE_REFUND))

    @pytest.mark.usefixtures("_one_refund")
    def test_a_second_refund_is_refused_and_the_turn_goes_on(self, server, notices):
        talk = server.begin("refunds")
        outcome = self.run(talk.task)
        assert (outcome.answer, outcome.stop, _refunds[f"job-{talk.number}"]) == (ANSWER, None, 1)
        assert "Refunded." in talk.last_result(1)
        assert "[loopguard] " in talk.last_result(3)
        assert notices() == []

    @pytest.mark.usefixtures("_one_refund")
    def test_of_two_parallel_refunds_one_runs(self, server):
        talk = server.begin("refunds_twice_at_once")
        assert (self.run(talk.task).answer, _refunds[f"job-{talk.number}"]) == (ANSWER, 1)

    @pytest.mark.usefixtures("_one_refund")
    def test_a_refund_that_failed_may_be_tried_once_more(self, server):
        talk = server.begin("refunds_after_a_failure")
        assert (self.run(talk.task).answer, _refunds[f"job-{talk.number}, which fails once"]) == (ANSWER, 2)

    @pytest.mark.usefixtures("_one_refund")
    def test_a_refund_that_timed_out_is_not_tried_again(self, server):
        talk = server.begin("refunds_after_a_time_out")
        assert (self.run(talk.task).answer, _refunds[f"job-{talk.number}, which times out"]) == (ANSWER, 1)
        assert "Check first" in talk.last_result(2)

    @pytest.mark.usefixtures("_one_refund")
    def test_a_model_that_keeps_running_into_refusals_is_stopped(self, server):
        talk = server.begin("insists")
        assert self.run(talk.task).stop.should_stop
        assert _refunds[f"job-{talk.number}"] == 1
        assert len(talk.requests) <= 8

    def test_observe_mode_refuses_nothing(self, server, telemetry):
        telemetry.use(Policy(mode="observe", tools=ONE_REFUND))
        talk = server.begin("refunds")
        assert (self.run(talk.task).answer, _refunds[f"job-{talk.number}"]) == (ANSWER, 2)


class EndsWell:
    """`on_stop`, and a run that is stopped before it starts."""

    forbids_tools = True

    def test_the_model_gives_a_final_answer_with_its_tools_kept_and_forbidden(self, server, notices):
        talk = server.begin("stuck")
        outcome = self.run(talk.task, on_stop="answer")
        assert (outcome.answer, outcome.stop.reason, len(talk.requests)) == (ANSWER, "tool_repeat", 6)
        assert change_between(*talk.requests[4:]) is None
        assert (talk.tools_allowed(5) == []) is self.forbids_tools
        assert f"{LAST_CALL} {outcome.stop.message}" in json.dumps(talk.requests[5])
        assert notices() == []

    def test_a_final_answer_costs_one_call_past_a_budget(self, server, telemetry):
        telemetry.use(Policy(budget=Budget(max_tokens=800)))
        talk = server.begin("long")
        outcome = self.run(talk.task, on_stop="answer")
        assert (outcome.answer, outcome.stop.reason, len(talk.requests)) == (ANSWER, "max_tokens", 4)
        assert outcome.stop.message not in json.dumps(talk.requests[3])  # the model would tell the user the sums

    @pytest.mark.parametrize("script", ["fails_at_last", "never_answers"])
    def test_without_a_final_answer_the_run_closes(self, server, script):
        if script == "fails_at_last" and not self.forbids_tools:
            pytest.skip("the call is the application's own, and so is its error")
        talk = server.begin(script)
        outcome = self.run(talk.task, on_stop="answer")
        assert outcome.answer.startswith("[loopguard] Stopped (tool_repeat). ")
        assert (outcome.stop.reason, len(talk.requests)) == ("tool_repeat", 6)

    def test_a_stop_can_raise(self, server):
        talk = server.begin("stuck")
        with pytest.raises(otel_loopguard.LoopStopped) as raised:
            self.run(talk.task, on_stop="raise")
        assert (raised.value.decision.reason, len(talk.requests)) == ("tool_repeat", 5)

    def test_a_function_gives_the_applications_words(self, server):
        talk = server.begin("stuck")
        outcome = self.run(talk.task, on_stop=lambda stop: f"Sorry ({stop.reason}).")
        assert (outcome.answer, outcome.stop.reason, len(talk.requests)) == ("Sorry (tool_repeat).", "tool_repeat", 5)

    def test_a_user_past_a_quota_gets_no_model_call(self, server, telemetry):
        telemetry.use(Policy(quotas=[otel_loopguard.Quota(per="user.id", window="day", max_tokens=800)]))
        user = f"user-{server.begin('long').number}"
        talks, stops = [server.begin("long"), server.begin("polls"), server.begin("polls")], []
        for talk, who in zip(talks, [user, user, f"other-{user}"], strict=True):
            with tracer.start_as_current_span("request", attributes={"user.id": who}):
                stops.append(self.stop_of(talk.task))
        assert [stop.reason for stop in stops] == ["quota"] * 3
        assert [len(talk.requests) for talk in talks] == [4, 0, 4]

    def stop_of(self, task):
        return self.run(task, on_stop="answer").stop


class GivesStructure:
    raises = ()
    forbids_other_tools = True

    def test_the_final_answer_has_the_output_type(self, server):
        talk = server.begin("stuck")
        outcome = self.run(talk.task, on_stop="answer", output_type=Terms)
        assert (outcome.answer, outcome.stop.reason, len(talk.requests)) == (Terms(days=30), "tool_repeat", 6)
        assert change_between(*talk.requests[4:]) is None
        assert ("search" not in talk.tools_allowed(5)) is self.forbids_other_tools

    def test_a_structured_output_is_not_made_up(self, server):
        talk = server.begin("fails_at_last")
        assert "[loopguard] Stopped (tool_repeat). " in self.closing_of(talk.task, on_stop="answer", output_type=Terms)
        assert len(talk.requests) == 6

    def closing_of(self, task, **options):
        """The answer, or the text of the exception."""
        try:
            return self.run(task, **options).answer
        except self.raises as error:
            return str(error)


class Converses:
    """`converse(tasks, on_stop)` takes a turn for each task, from the history that the framework has stored."""

    @pytest.mark.parametrize(("script", "on_stop"), [("recovers", None), ("stuck", None), ("stuck", "answer")])
    def test_the_next_turn_begins_with_what_was_sent(self, server, telemetry, script, on_stop):
        first, second = server.begin(script), server.begin("polls")
        self.converse([first.task, second.task], on_stop)
        assert second.advice_counts == [1] * 6
        assert not any(change_between(*pair) for pair in pairwise(first.requests + second.requests))
        assert [each.action for each in telemetry.decisions].count("warn") == 1


class Asks:
    """`ask(task, guidance)` gives the stop that paused the run, and the outcome after the reply. None is a yes."""

    calls_before_pause = 5

    @pytest.mark.parametrize("attributes", [None, {"loopguard.name": "support"}], ids=["new loop", "under a loop"])
    def test_the_run_waits_and_goes_on_with_the_guidance(self, server, attributes):
        talk = server.begin("stuck")
        with tracer.start_as_current_span("request", attributes=attributes) if attributes else nullcontext():
            asked, outcome = self.ask(talk.task, GUIDANCE)
        assert (asked.reason, outcome.answer, outcome.stop) == ("tool_repeat", ANSWER, None)
        assert len(talk.requests) == self.calls_before_pause + 1
        assert GUIDANCE in json.dumps(talk.requests[-1])

    def test_a_refund_is_not_repeated_after_the_pause(self, server, telemetry):
        telemetry.use(Policy(tools=ONE_REFUND))
        talk = server.begin("refunds_across_a_pause")
        _, outcome = self.ask(talk.task, None)
        assert (outcome.answer, _refunds[f"job-{talk.number}"]) == (ANSWER, 1)

    def test_after_a_yes_the_tools_run_again(self, server):
        talk = server.begin("stuck")
        _, outcome = self.ask(talk.task, None)
        assert (outcome.answer, outcome.stop, len(talk.requests)) == (ANSWER, None, GIVES_UP_AFTER + 1)
        assert "No results found." in talk.last_result(6)


class AsksOffTheEventLoop(Asks):
    @pytest.mark.parametrize("guidance", [GUIDANCE, None], ids=["guidance", "yes"])
    def test_it_asks_the_guard_on_no_event_loop(self, server, telemetry, monkeypatch, guidance):
        """Each question that waits for a judge would wait for Redis too."""
        event_loops = set()
        monkeypatch.setattr(Asker, "wait", lambda *_: event_loops.add(running_event_loop()))
        telemetry.use(Policy(judge=Judge(ask=lambda prompt: '{"stuck": 0}', wait_seconds=30)))
        with tracer.start_as_current_span("request", attributes={"loopguard.name": "support"}):
            asked, outcome = self.ask(server.begin("stuck").task, guidance)
        assert (asked.reason, outcome.answer, event_loops) == ("tool_repeat", ANSWER, {None})


class Retries:
    """`run` takes `retries`, which has the framework make a failed model call again."""

    def test_a_model_call_that_is_retried_loses_no_step_and_no_advice(self, server):
        talk = server.begin("stuck", fails_once_at={0, 1, 2, 3, 4})
        self.assert_advised_then_stopped(talk, self.run(talk.task, retries=True))


class RetriesBeforeAsking(Retries):
    """For a hook that lets the model make one more call, since only a tool call can wait. `ask` takes `retries`."""

    def test_a_person_is_asked_though_the_call_after_the_stop_is_retried(self, server):
        talk = server.begin("stuck", fails_once_at={5})
        asked, outcome = self.ask(talk.task, GUIDANCE, retries=True)
        assert (asked.reason, outcome.answer, outcome.stop) == ("tool_repeat", ANSWER, None)
        assert talk.last_result(5).endswith(asked.advice)
        assert talk.last_result(5).count(asked.advice) == 1
        assert GUIDANCE in talk.last_result(6)


class Everything(Hook, Refuses, EndsWell):
    pass


class FirstHand:
    """For a hook that needs no instrumentor. Its `run` also takes `policy` and `guard`."""

    def test_it_needs_no_processor(self, server, telemetry, notices):
        telemetry.remove_guard()
        talk = server.begin("stuck")
        self.assert_advised_then_stopped(talk, self.run(talk.task))
        assert notices() == []

    test_it_says_once_that_there_is_no_processor = None

    def test_a_trace_that_the_sampler_drops_is_guarded(self, server, telemetry, monkeypatch):
        monkeypatch.setattr(telemetry.sampler, "should_sample", ALWAYS_OFF.should_sample)
        talk = server.begin("stuck")
        with tracer.start_as_current_span("request"):
            self.assert_advised_then_stopped(talk, self.run(talk.task))

    def test_it_takes_a_guard_in_place_of_the_processor(self, server, telemetry):
        decisions, talk = [], server.begin("long")
        guard = otel_loopguard.Guard(Policy(budget=Budget(max_tokens=800)), on_decision=decisions.append)
        assert self.run(talk.task, guard=guard).stop.evidence["used"] == 220 + 270 + 320
        assert (decisions[-1].reason, telemetry.decisions) == ("max_tokens", [])

    @pytest.mark.parametrize(("failure", "reason"), [(TimeoutError, "quota"), (ConnectionRefusedError, None)])
    def test_a_call_that_timed_out_is_paid_for(self, server, monkeypatch, failure, reason):
        def fail(*_, **__):
            raise failure

        guard = otel_loopguard.Guard(Policy(quotas=[otel_loopguard.Quota(max_tokens=10)]))
        with monkeypatch.context() as patch:
            patch.setattr("openai._base_client.BaseClient._build_request", fail)
            with pytest.raises(failure):
                self.run(server.begin("polls").task, guard=guard)
        with tracer.start_as_current_span("request") as request:
            assert guard.decision(request.get_span_context().trace_id).reason == reason


def assert_says_how_to_instrument(run, server, notices, cure):
    talk = server.begin("polls")
    with tracer.start_as_current_span("request"):
        assert run(talk.task).answer == ANSWER
    [notice] = notices()
    assert cure in notice


def assert_counts_past_the_attribute_limit(run, server, telemetry):
    telemetry.use(Policy(budget=Budget(max_tokens=12_000)))
    stop = run(server.begin("long").task).stop
    assert (stop.reason, stop.totals.steps, stop.totals.tokens, stop.blind_spots) == ("max_tokens", 19, 12_730, ())
