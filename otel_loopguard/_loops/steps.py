"""Puts a loop's model and tool calls together into steps, and gives them to its detectors."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._engine.detection import Detection
from .._engine.policy import Policy
from .._engine.steps import ToolCall
from .blind_spots import BlindSpot
from .events import StepEnded
from .facts import CallsMade, ModelReply
from .reference import LoopRef
from .turns import TurnWatcher

MAX_CALLS_IN_A_STEP = 64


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
        self.steps, self.calls = steps_before, 0
        self.ended: list[StepEnded] = []
        self.blind_spots: list[BlindSpot] = []
        self._step = _Step(0, 0, is_open=False)
        self._awaits_content: CallsMade | None = None
        self._turns = TurnWatcher()
        self._turn: str | None = None
        self._worker: str | None = None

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

    def forget_last_model(self) -> None:
        self.steps -= 1
        self._awaits_content, self._step = None, _Step(0, 0, is_open=False)
        self.detection.restart()

    def set_turn(self, turn: str | None) -> None:
        if turn is not None and turn != self._turn:
            self.close()
            self._turn, self._step.model = turn, None
            self.detection.restart()

    def close_if_answered(self) -> None:
        """Close the step, unless the tool calls that it asked for are still to come."""
        self._begin_waiting_step()
        if not self._step.awaits_tools:
            self.close()

    def close(self) -> None:
        self._begin_waiting_step()
        step = self._step
        if not step.is_open:
            return
        step.is_open = False
        self.detection.settle_step()
        if step.calls or step.awaits_tools:
            self._report_lack_of_content()
        usage = step.model.usage if step.model else None
        self.ended.append(
            StepEnded(
                self.loop,
                step.ended_ns,
                step.started_ns,
                self.steps,
                "failed" if any(call.is_error for call in step.calls) else "success",
                tuple(call.name for call in step.calls),
                self._worker,
                usage.tokens if usage else 0,
                usage.cost_usd if usage else None,
                dict(self.detection.features),
            )
        )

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
                step.lacks_content = step.lacks_content if unknown[1:] else fact.lacks_content
                self.detection.replace_call(index, call, is_last=step.is_complete)

    def _add_model(self, model: ModelReply, turn: str | None) -> None:
        before = self._step
        if model.request is not None and not before.answered_calls:
            for call in model.request.unreported_calls:
                self._add_tool(call)
        self._report_lack_of_content()
        self.set_turn(turn)
        is_answer = before.model and not before.answered_calls and not before.model.requested_calls
        reply = before.model if is_answer else None
        self.close()
        if reply is not None and self._turns.starts_a_turn(model, reply):
            self.detection.restart()
        is_reply = reply is not None and not model.requested_calls and not model.wants_tools
        self._begin(model.started_ns, model.ended_ns, model, is_reply=is_reply)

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
        step.waited_seconds += max(0, call.started_ns - step.ended_ns) / 1e9
        step.ended_ns = max(step.ended_ns, call.ended_ns)
        step.calls.append(call)
        self.calls += 1
        self.detection.add_call(call, step.waited_seconds, is_last=step.is_complete)

    def _begin(self, started_ns: int, ended_ns: int, model: ModelReply | None, *, is_reply: bool) -> None:
        before = self._step
        waited_seconds = max(0, started_ns - before.ended_ns) / 1e9 if before.ended_ns else 0.0
        expected_calls = (model.requested_calls if model else 0) or before.answered_calls
        self._step = _Step(started_ns, ended_ns, waited_seconds, model, [], expected_calls)
        self.steps += 1
        self.detection.begin_step(
            self.steps,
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
        if step.answered_calls < max(1, requested) or call.started_ns < step.ended_ns:
            return False
        # With no model span to part them, calls that follow one another are steps of their own.
        is_repeat = not _lacks_content(call) and any(call.call_key == each.call_key for each in step.calls)
        return step.model is None or is_repeat

    def _report_lack_of_content(self) -> None:
        if self._step.lacks_content is not None:
            self.blind_spots.append(self._step.lacks_content)


def _lacks_content(call: ToolCall) -> bool:
    return call.arguments is None or call.result is None
