"""Puts a loop's model and tool calls together into steps, and gives them to its detectors."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from .._engine.detection import Detection
from .._engine.policy import Policy
from .._engine.risk import RiskWatch
from .._engine.steps import ToolCall
from .._engine.text import excerpt, stable_key
from .blind_spots import BlindSpot
from .delegation import MAX_STEPS_OF_A_HAND_OVER, AgentRun, StepTaken
from .events import StepEnded
from .facts import CallsMade, ModelReply
from .reference import LoopRef
from .turns import TurnWatcher

MAX_CALLS_IN_A_STEP = 64
_REMEMBERED_STEPS = 16
_STUCK_STEPS = 3
_is_error, _name = attrgetter("is_error"), attrgetter("name")


@dataclass(slots=True)
class _Step:
    started_ns: int
    ended_ns: int
    waited_seconds: float = 0.0
    model: ModelReply | None = None
    calls: list[ToolCall] = field(default_factory=list)
    expected_calls: int = 0
    unrequested_calls: int = 0
    is_open: bool = True
    lacks_content: BlindSpot | None = None

    @property
    def answered_calls(self) -> int:
        return len(self.calls) - self.unrequested_calls

    @property
    def is_complete(self) -> bool:
        """A call without content may yet get a fuller report, so it is no proof that a repeat has ended."""
        return len(self.calls) >= self.expected_calls and not any(map(_lacks_content, self.calls))

    @property
    def awaits_tools(self) -> bool:
        model = self.model
        return not self.answered_calls and model is not None and bool(model.requested_calls or model.wants_tools)


class StepAssembler:
    """What it has to tell piles up in `ended` and `blind_spots`, for the tree to take."""

    def __init__(self, loop: LoopRef, policy: Policy, steps_before: int = 0) -> None:
        self.loop, self.detection = loop, Detection(policy)
        self.risk = RiskWatch(policy.risk) if policy.risk.weights or policy.risk.stop_after else None
        """It was fitted on whole runs, so it does not start again with the detectors."""
        self.steps, self.calls = steps_before, 0
        self.ended: list[StepEnded] = []
        self.blind_spots: list[BlindSpot] = []
        self._step = _Step(0, 0, is_open=False)
        self._awaits_content: CallsMade | None = None
        self._policy, self._turns = policy, TurnWatcher(policy.long_wait_seconds)
        self.turn: str | None = None
        """Changes with each new turn."""
        self._turn_label: str | None = None
        self._worker: str | None = None
        self._job: int | None = None
        self._recent_calls: deque[tuple[int, set[int]]] = deque(maxlen=_REMEMBERED_STEPS)
        self._first_steps: list[StepTaken] | None = []
        self._inherited_steps, self._inherits_open_step = 0, False

    @property
    def requested_calls(self) -> int:
        return self._step.model.requested_calls if self._step.model else 0

    @property
    def awaits_tools(self) -> bool:
        return self._step.awaits_tools

    @property
    def is_mid_turn(self) -> bool:
        return bool(self._step.calls) or self._step.awaits_tools

    @property
    def warned_calls(self) -> set[int]:
        """The keys of the calls in the steps that the detectors' finding names."""
        finding, recent = self.detection.finding, list(self._recent_calls)
        if finding is None:
            return set()
        named = finding._steps()
        steps = [keys for number, keys in recent if number in named] if named else [keys for _, keys in recent[-1:]]
        return set().union(*steps)

    def add(self, fact: CallsMade) -> None:
        if fact.is_fuller_report:
            self._improve(fact)
            return
        self._begin_waiting_step()
        if fact.model is None:
            self.set_turn(fact.turn)
        elif fact.model.encloses_tools and not (self._step.is_open and self._step.model):
            self._add_enclosing_model(fact.model)
        elif fact.lacks_content and not fact.tools:
            # The step counts now, but an outer span's report may yet show how the step before it went.
            self.steps, self._awaits_content = self.steps + 1, fact
        else:
            self._add_model(fact.model, fact.turn)
        step = self._step
        joins = fact.are_unrequested and step.is_open and step.model is not None
        if joins and len(step.calls) + len(fact.tools) <= MAX_CALLS_IN_A_STEP:
            # Counted before they are added, so that they join the step whatever it has had.
            step.unrequested_calls += len(fact.tools)
            step.expected_calls += len(fact.tools)
        for call in fact.tools:
            self._add_tool(call)
            self._step.lacks_content = fact.lacks_content or self._step.lacks_content
        self._worker = fact.worker or self._worker

    def restart_detectors(self) -> None:
        self.detection.restart()

    def as_run(self, name: str, started_ns: int, ended_ns: int, *, was_stuck: bool) -> AgentRun:
        keys = frozenset().union(*(keys for _, keys in list(self._recent_calls)[-_STUCK_STEPS:]))
        return AgentRun(name, started_ns, ended_ns, self._job, keys, self._first_steps, was_stuck)

    def to_dict(self) -> dict[str, Any]:
        steps = self._inherited_steps + self.steps
        return {
            "detection": self.detection.to_dict(),
            "steps": steps,
            "turn": self._turn_label,
            "awaits_tools": self._step.awaits_tools,
        }

    def inherit(self, saved: Mapping[str, Any]) -> None:
        """Go on from another loop's history, unless the first call here shows that a new turn has begun."""
        self.detection = Detection.from_dict(self._policy, saved["detection"])
        self._inherited_steps, self._turn_label = saved["steps"], saved["turn"]
        self._inherits_open_step = saved["awaits_tools"]

    def forget_last_model(self) -> None:
        self.steps -= 1
        self._awaits_content, self._step = None, _Step(0, 0, is_open=False)
        self.restart_detectors()

    def set_turn(self, turn: str | None) -> None:
        if turn is not None and turn != self._turn_label:
            self.close()
            self._turn_label, self._step.model = turn, None
            self._begin_turn(turn)

    def close_if_answered(self) -> None:
        """Close the step, unless the tool calls that it asked for are still to come."""
        self._begin_waiting_step()
        if not self._step.awaits_tools:
            self.close()

    def close(self, *, is_loop_over: bool = False) -> None:
        self._begin_waiting_step()
        step = self._step
        if not step.is_open:
            return
        step.is_open = False
        if not (is_loop_over and step.awaits_tools):  # its calls may yet come, in the conversation's next trace
            self.detection.settle_step()
        if self.risk is not None and not is_loop_over:
            self.risk.update(self.steps, self.detection.features)
        if step.calls or step.awaits_tools:
            self._report_lack_of_content()
        if self._first_steps is not None:
            thought = step.model.thought if step.model else None
            self._first_steps.append(StepTaken(thought and excerpt(thought), step.calls, step.waited_seconds))
            self._first_steps = self._first_steps if self.steps <= MAX_STEPS_OF_A_HAND_OVER else None
        usage = step.model.usage if step.model else None
        self.ended.append(
            StepEnded(
                self.loop,
                step.ended_ns,
                step.started_ns,
                self.steps,
                "failed" if any(map(_is_error, step.calls)) else "success",
                tuple(map(_name, step.calls)),
                self._worker,
                usage.tokens if usage else 0,
                usage.cost_usd if usage else None,
                self.detection.features,
            )
        )

    def _begin_turn(self, turn: str) -> None:
        self.turn = turn
        if not self.steps:
            self._inherited_steps, self._inherits_open_step = 0, False
        self.restart_detectors()

    def _begin_waiting_step(self) -> None:
        fact, self._awaits_content = self._awaits_content, None
        if fact is not None and fact.model is not None:
            self.steps -= 1
            self._add_model(fact.model, fact.turn)
            self._step.lacks_content = fact.lacks_content

    def _improve(self, fact: CallsMade) -> None:
        step = self._step
        if fact.model is not None and self._awaits_content is not None:
            self._awaits_content = fact
            self._begin_waiting_step()
        for call in fact.tools if step.is_open else ():
            unknown = [index for index, each in enumerate(step.calls) if _lacks_content(each)]
            if unknown:
                index = next((each for each in unknown if call.name.endswith(step.calls[each].name)), unknown[-1])
                step.calls[index] = call
                self._remember(call)
                step.lacks_content = step.lacks_content if unknown[1:] else fact.lacks_content
                self.detection.replace_call(index, call, is_last=step.is_complete)
                self._weigh_risk()

    def _add_model(self, model: ModelReply, turn: str | None) -> None:
        before = self._step
        if model.request is not None and before.awaits_tools:
            for call in model.request.unreported_calls:
                self._add_tool(call)
        self._report_lack_of_content()
        self.set_turn(turn)
        is_answer = before.model and not before.answered_calls and not before.model.requested_calls
        reply = before.model if is_answer else None
        self.close()
        may_be_unrelated = not self.calls and self._turn_label is None
        if not self.steps:
            self._begin_run(model, is_labelled=turn is not None)
        elif reply is not None and self._turns.starts_a_turn(model, reply, may_be_unrelated=may_be_unrelated):
            self._begin_turn(f"from step {self.steps + 1}")
        is_reply = reply is not None and not model.requested_calls and not model.wants_tools
        self._begin(model.started_ns, model.ended_ns, model, is_reply=is_reply)

    def _begin_run(self, first: ModelReply, *, is_labelled: bool) -> None:
        request = first.request
        self._job = stable_key(excerpt(request.user_text)) if request and request.user_text else None
        goes_on = request.user_text is None if request else is_labelled
        if self._inherited_steps and not goes_on:
            self._inherited_steps, self._inherits_open_step = 0, False
            self.restart_detectors()

    def _add_enclosing_model(self, model: ModelReply) -> None:
        self._step.model = model
        self.detection.describe_step(model.thought, model.usage.tokens if model.usage else None)
        self.close()

    def _add_tool(self, call: ToolCall) -> None:
        if self._needs_new_step(call):
            self.close()
            self._begin(call.started_ns, call.started_ns, None, is_reply=False)
        step = self._step
        if not step.calls:
            step.lacks_content = None  # the tool's span may show what the model's did not
        if call.started_ns > step.ended_ns:
            step.waited_seconds += (call.started_ns - step.ended_ns) / 1e9
        if call.ended_ns > step.ended_ns:
            step.ended_ns = call.ended_ns
        step.calls.append(call)
        self._remember(call)
        self.calls += 1
        self.detection.add_call(call, step.waited_seconds, is_last=step.is_complete)
        self._weigh_risk()

    def _weigh_risk(self) -> None:
        if self.risk is not None and self._step.is_complete:
            self.risk.update(self.steps, self.detection.features)

    def _remember(self, call: ToolCall) -> None:
        number = self._inherited_steps + self.steps
        if not self._recent_calls or self._recent_calls[-1][0] != number:
            self._recent_calls.append((number, set()))
        if call.call_key is not None:
            self._recent_calls[-1][1].add(call.call_key)

    def _begin(self, started_ns: int, ended_ns: int, model: ModelReply | None, *, is_reply: bool) -> None:
        before = self._step
        waited_seconds = (started_ns - before.ended_ns) / 1e9 if 0 < before.ended_ns < started_ns else 0.0
        expected_calls = (model.requested_calls if model else 0) or before.answered_calls
        self._step = _Step(started_ns, ended_ns, waited_seconds, model, [], expected_calls)
        self.steps += 1
        if self._inherits_open_step:
            self._inherits_open_step = False
            if model is None:
                self._inherited_steps -= 1
                return  # for the detectors, these are the calls of the step that paused
            self.detection.settle_step()
        self.detection.begin_step(
            self._inherited_steps + self.steps,
            model.thought if model else None,
            model.usage.tokens if model and model.usage else None,
            waited_seconds,
            is_reply=is_reply,
            hit_token_cap=model is not None and model.hit_token_cap,
        )

    def _needs_new_step(self, call: ToolCall) -> bool:
        step = self._step
        if not step.is_open or len(step.calls) >= MAX_CALLS_IN_A_STEP:
            return True
        requested = step.model.requested_calls if step.model else 0
        if step.answered_calls < (requested or 1) or call.started_ns < step.ended_ns:
            return False
        # With no model span to part them, calls that follow one another are steps of their own.
        is_repeat = not _lacks_content(call) and any(call.call_key == each.call_key for each in step.calls)
        return step.model is None or is_repeat

    def _report_lack_of_content(self) -> None:
        if self._step.lacks_content is not None:
            self.blind_spots.append(self._step.lacks_content)


def _lacks_content(call: ToolCall) -> bool:
    return call.arguments is None or call.result is None
