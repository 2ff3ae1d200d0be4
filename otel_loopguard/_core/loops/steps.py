"""Puts a loop's model and tool calls together into steps, and gives them to its detectors."""

from collections.abc import Callable
from operator import attrgetter

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from ..detection import Detection
from ..excerpts import running_tests
from ..fingerprints import CallPrint
from ..history import StepRecord
from ..policy import Policy
from ..recent_text import RecentText, reads_steps
from ..risk import RiskWatch
from .blind_spots import BlindSpot
from .delegation import MAX_CALLS_OF_A_HAND_OVER, MAX_STEPS_OF_A_HAND_OVER, AgentRun, StepTaken
from .events import StepEnded
from .facts import CallsMade, ModelReply, PastRun
from .open_step import MadeCall, OpenStep, call_to_keep, reply_to_keep
from .reference import LoopRef

_STUCK_STEPS = 3
_REMEMBERED_MESSAGES = 3
_TRACE_BITS = 0xFFFFFFFF
_has_content = attrgetter("has_content")


class StepSetup(Struct):
    """What an assembler needs that is no part of its state."""

    loop: LoopRef
    policy: Policy
    recent_text: RecentText
    report: Callable[[StepEnded | BlindSpot | Exception], object]


class StepAssembler(Struct, array_like=True):
    steps: int = 0
    calls: int = 0
    detection: Detection = field(default_factory=Detection)
    risk: RiskWatch | None = None
    """It was fitted on whole runs, so it does not start again with the detectors."""
    turn: str | None = None
    """Changes with each new turn."""
    turn_label: str | None = None
    last_request: tuple[int, int] | None = None
    """How many messages it had, and the key of the user's."""
    messages: tuple[int, ...] = ()
    """The keys of the user's latest."""
    step: OpenStep = field(default_factory=OpenStep)
    awaits_content: tuple[ModelReply, str | None, BlindSpot] | None = None
    """A model call without content, with its turn."""
    is_for_journal: bool = False
    worker: str | None = None
    job: int | None = None
    first_steps: list[StepTaken] | None = []
    """All the steps of an agent's run, while they are few."""
    trace: int = 0
    trace_began_ns: int = 0
    past: PastRun | None = None
    """Until the first call shows whether this run goes on from it."""
    inherited_steps: int = 0
    inherits_open_step: bool = False

    @property
    def awaits_tools(self) -> bool:
        return self.step.awaits_tools

    @property
    def is_mid_turn(self) -> bool:
        return bool(self.step.calls) or self.step.awaits_tools

    @property
    def warned_calls(self) -> set[int]:
        """The keys of the calls in the steps that the detectors' finding names."""
        finding, recent = self.detection.finding, self.detection.meter.steps
        if finding is None:
            return set()
        named = finding._steps() or [step.number for step in recent if step.tools][-1:]
        return {key for step in recent if step.number in named for key in step.call_keys}

    def add(self, fact: CallsMade, setup: StepSetup) -> None:
        model, tools, policy = fact.model, fact.tools, setup.policy
        self.is_for_journal |= fact.is_for_journal
        if self.risk is None and (policy.risk.weights or policy.risk.stop_after):
            self.risk = RiskWatch()
        if policy.judge and model and model.request and (message := model.request.message):
            setup.recent_text.add_request(None if message.is_advice else message.text)
        if fact.is_fuller_report:
            self._improve(fact, setup)
            return
        if self.awaits_content:
            self._begin_waiting_step(setup)
        if fact.loop.trace_id & _TRACE_BITS != self.trace or fact.task_began_ns:
            self._note_trace(fact)
        if model is None:
            self.set_turn(fact.turn, setup)
        elif model.encloses_tools and not (self.step.is_open and self.step.model):
            self._add_enclosing_model(model, setup)
        elif fact.lacks_content and not tools:
            # The step counts now, but an outer span's report may yet show how the step before it went.
            self.steps += 1
            self.awaits_content = reply_to_keep(model, with_request=True), fact.turn, fact.lacks_content
        else:
            self._add_model(model, fact.turn, setup)
        if fact.are_unrequested:
            self.step.expect_unrequested(len(tools))
        for call in tools:
            self._add_tool(call, setup)
            self.step.lacks_content = fact.lacks_content or self.step.lacks_content
        self.worker = fact.worker or self.worker

    def restart_detectors(self) -> None:
        self.detection, self.past = Detection(), None

    def as_run(self, name: str, started_ns: int, ended_ns: int, *, was_stuck: bool) -> AgentRun:
        last_steps = [step for step in self.detection.meter.steps if step.tools][-_STUCK_STEPS:]
        keys = frozenset(key for step in last_steps for key in step.call_keys)
        return AgentRun(name, started_ns, ended_ns, self.job, keys, self.first_steps, was_stuck)

    def as_past_run(self, *, is_stopped: bool) -> PastRun:
        steps, step, is_paused = self.inherited_steps + self.steps, self.step, self.is_mid_turn and not is_stopped
        detection = _copy(self.detection)
        return PastRun(detection, self.messages, steps, self.turn_label, step.ended_ns, is_paused, step.awaits_tools)

    def inherit(self, past: PastRun) -> None:
        """Go on from a run that paused, unless the first call here shows that a new turn has begun."""
        # A shared store may apply the fact again, so the steps to come must not change it.
        self.past, self.messages = replace(past, detection=_copy(past.detection)), past.messages
        if past.is_paused:
            self.detection, self.inherited_steps = self.past.detection, past.steps
            self.turn_label, self.inherits_open_step = past.turn_label, past.awaits_tools

    def forget_last_model(self) -> None:
        self.steps -= 1
        self.awaits_content, self.step = None, OpenStep()
        self.restart_detectors()

    def set_turn(self, turn: str | None, setup: StepSetup) -> None:
        if turn is not None and turn != self.turn_label:
            self.close(setup)
            self.turn_label, self.step.model = turn, None
            self._begin_turn(turn, self.detection.for_unseen_turn())
        self.turn = self.turn or turn  # a run that goes on from a paused one has had only the label

    def close_if_answered(self, setup: StepSetup) -> None:
        """Close the step, unless the tool calls that it asked for are still to come."""
        self._begin_waiting_step(setup)
        if not self.step.awaits_tools:
            self.close(setup)

    def close(self, setup: StepSetup, *, is_loop_over: bool = False) -> None:
        if self.awaits_content:
            self._begin_waiting_step(setup)
        step = self.step
        if not step.is_open:
            return
        step.is_open = False
        if not (is_loop_over and step.awaits_tools):  # its calls may yet come, in the conversation's next trace
            self.detection.settle_step(setup)
        if self.risk and not is_loop_over:
            self.risk.update(setup.policy.risk, self.steps, self.detection.meter.features())
        if step.lacks_content is not None and (step.calls or step.awaits_tools):
            setup.report(step.lacks_content)
        if self.is_for_journal or running_tests:  # nothing else lists steps
            setup.report(self._describe_step(setup))

    def _describe_step(self, setup: StepSetup) -> StepEnded:
        step, detection = self.step, self.detection
        usage = step.model.usage if step.model else None
        return StepEnded(
            setup.loop,
            step.ended_ns,
            step.started_ns,
            self.steps,
            "failed" if any(call.is_error for call in step.calls) else "success",
            self.worker,
            usage.tokens if usage else 0,
            usage.cost_usd if usage else None,
            None,
            tuple(call.name for call in step.calls),
            detection.meter.features() | detection.counts(setup.policy),
        )

    def _note_trace(self, fact: CallsMade) -> None:
        """The time before a step in another trace or task may have been spent in a queue, so it is no patient wait."""
        first = fact.model or (fact.tools[0] if fact.tools else None)
        if first is not None and (trace := fact.loop.trace_id & _TRACE_BITS) != self.trace:
            self.trace, self.trace_began_ns = trace, first.started_ns
        self.trace_began_ns = max(self.trace_began_ns, fact.task_began_ns)

    def _seconds_idle(self, until_ns: int) -> float:
        since_ns = max(self.step.ended_ns, self.trace_began_ns)
        return (until_ns - since_ns) / 1e9 if self.step.ended_ns and since_ns < until_ns else 0.0

    def _begin_turn(self, turn: str, detection: Detection) -> None:
        self.turn, self.detection = turn, detection
        if not self.steps:
            self.inherited_steps, self.inherits_open_step = 0, False

    def _begin_waiting_step(self, setup: StepSetup) -> None:
        if self.awaits_content is not None:
            (model, turn, lacks_content), self.awaits_content = self.awaits_content, None
            self.steps -= 1
            self._add_model(model, turn, setup)
            self.step.lacks_content = lacks_content

    def _improve(self, fact: CallsMade, setup: StepSetup) -> None:
        step = self.step
        if fact.model is not None and self.awaits_content is not None:
            self.steps, self.awaits_content = self.steps - 1, None
            self._add_model(fact.model, fact.turn, setup)
            self.step.lacks_content = fact.lacks_content
        for call in fact.tools if step.is_open else ():
            unknown = [index for index, each in enumerate(step.calls) if not each.has_content]
            if unknown:
                index = next((each for each in unknown if call.name.endswith(step.calls[each].name)), unknown[-1])
                step.calls[index] = MadeCall(call.name, call.call_key, call.is_error, call.has_content)
                step.lacks_content = step.lacks_content if unknown[1:] else fact.lacks_content
                self._judge_call(call, setup, replaces=index)

    def _add_model(self, model: ModelReply, turn: str | None, setup: StepSetup) -> None:
        before = self.step
        if model.request is not None and before.awaits_tools:
            for call in model.request.unreported_calls:
                self._add_tool(call, setup)
        if self.step.lacks_content is not None:
            setup.report(self.step.lacks_content)
        self.close(setup)
        is_new_turn = turn is not None and turn != self.turn_label
        reply = None if before.answered_calls or (before.model and before.model.requested_calls) else before.model
        if not self.steps:
            self._begin_run(model, turn, setup)
        elif is_new_turn and model.request is not None and model.request.message is not None:
            self.turn = self.turn_label = turn
            self.detection = self.detection if self._is_automatic(model, before.ended_ns, setup) else Detection()
        elif is_new_turn:
            self.set_turn(turn, setup)
        elif reply is not None and self._starts_a_turn(model, reply, setup):
            self._begin_turn(f"from step {self.steps + 1}", Detection())
        is_reply = reply is not None and not (is_new_turn or model.requested_calls or model.wants_tools)
        self._begin(model.started_ns, model.ended_ns, model, setup, is_reply=is_reply)

    def _starts_a_turn(self, model: ModelReply, reply: ModelReply, setup: StepSetup) -> bool:
        if reply.thought is None or not reply.thought.length:
            return False
        if (request := model.request) is None:
            # A conversation only grows, so among plain model calls a shorter request is about something else.
            is_shorter = model.usage and reply.usage and model.usage.input_tokens < reply.usage.input_tokens
            return bool(is_shorter) and not self.calls and self.turn_label is None
        if (message := request.message) is None:
            return False
        before, self.last_request = self.last_request, (request.messages, message.key)
        if before == self.last_request or message.is_advice or message.ending_key == reply.thought.ending_key:
            return False  # the same request again, our advice, or an echo of the reply
        return not self._is_automatic(model, reply.ended_ns, setup)

    def _is_automatic(self, call: ModelReply, since_ns: int, setup: StepSetup) -> bool:
        """Whether a program sent the message: it is the same one again, at once. A person takes time."""
        if call.request is None or (message := call.request.message) is None:
            return False
        is_repeat = message.form_key in self.messages
        self.messages = (*self.messages[1 - _REMEMBERED_MESSAGES :], message.form_key)
        is_at_once = call.started_ns - since_ns < setup.policy.long_wait_seconds * 1e9
        return is_repeat and message.may_be_automatic and is_at_once

    def _begin_run(self, first: ModelReply, turn: str | None, setup: StepSetup) -> None:
        past, request = self.past, first.request
        message = request.message if request else None
        self.job = message.key if message else None
        self.set_turn(turn, setup)
        if past is None:
            return
        if self._is_automatic(first, past.ended_ns, setup):
            self.detection, self.inherited_steps = past.detection, past.steps
        elif not (message is None if request else turn is not None):
            self.detection, self.inherited_steps, self.inherits_open_step = Detection(), 0, False

    def _add_enclosing_model(self, model: ModelReply, setup: StepSetup) -> None:
        self.step.model = reply_to_keep(model)
        if self.first_steps:
            self.first_steps[-1].thought = self.step.model.thought
        self.detection.describe_step(model.thought, model.usage.tokens if model.usage else None, setup)
        self.close(setup)

    def _add_tool(self, call: CallPrint, setup: StepSetup) -> None:
        if not self.step.has_room_for(call):
            self.close(setup)
            self._begin(call.started_ns, call.started_ns, None, setup, is_reply=False)
        step = self.step
        if not step.calls:
            step.lacks_content = None  # the tool's span may show what the model's did not
        step.waited_seconds += self._seconds_idle(call.started_ns)
        step.ended_ns = max(step.ended_ns, call.ended_ns)
        step.calls.append(MadeCall(call.name, call.call_key, call.is_error, call.has_content))
        step.answered_calls += 1
        self.calls += 1
        self._judge_call(call, setup)

    def _judge_call(self, call: CallPrint, setup: StepSetup, *, replaces: int | None = None) -> None:
        step = self.step
        if self.calls > MAX_CALLS_OF_A_HAND_OVER:
            self.first_steps = None
        if self.first_steps:
            taken, index = self.first_steps[-1], len(step.calls) - 1 if replaces is None else replaces
            taken.calls[index : index + 1], taken.waited_seconds = [call_to_keep(call)], step.waited_seconds
        # A call without content may yet get a fuller report, so it is no proof that a repeat has ended.
        is_complete = len(step.calls) >= step.expected_calls and all(map(_has_content, step.calls))
        if self.is_for_journal or reads_steps(setup.policy):
            self.detection.add_call(call, step.waited_seconds, setup, is_last=is_complete, replaces=replaces)
        if self.risk and is_complete:
            self.risk.update(setup.policy.risk, self.steps, self.detection.meter.features())

    def _begin(
        self, started_ns: int, ended_ns: int, model: ModelReply | None, setup: StepSetup, *, is_reply: bool
    ) -> None:
        if self.detection.repeated_turns and started_ns - self.step.ended_ns >= setup.policy.long_wait_seconds * 1e9:
            self.detection.repeated_turns = 0
        waited_seconds, kept = self._seconds_idle(started_ns), model and reply_to_keep(model)
        expected_calls = (model.requested_calls if model else 0) or self.step.answered_calls
        self.step, self.past = OpenStep(started_ns, ended_ns, waited_seconds, kept, expected_calls, True), None
        self.steps += 1
        if self.steps > MAX_STEPS_OF_A_HAND_OVER or setup.loop.kind != "agent":
            self.first_steps = None
        if self.first_steps is not None:
            self.first_steps.append(StepTaken(kept.thought if kept else None, waited_seconds))
        if self.inherits_open_step:
            self.inherits_open_step = False
            if model is None:
                self.inherited_steps -= 1
                return  # for the detectors, these are the calls of the step that paused
            self.detection.settle_step(setup)
        if self.is_for_journal or reads_steps(setup.policy):
            tokens = model.usage.tokens if model and model.usage else None
            record = StepRecord(self.inherited_steps + self.steps, tokens, waited_seconds, is_reply)
            self.detection.begin_step(record, model.thought if model else None, setup)


def _copy(detection: Detection) -> Detection:
    return msgpack.decode(msgpack.encode(detection), type=Detection)
