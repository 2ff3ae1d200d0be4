"""Puts a loop's model and tool calls together into steps."""

from __future__ import annotations

from collections.abc import Sequence

from .._engine.decision import ADVICE_PREFIX
from .._engine.measuring import measure_call
from .._engine.steps import ToolCall, Usage
from .._registry.events import Event, StepEnded
from .._registry.records import Loop
from .calls import ModelCall
from .messages import RequestedCall

_MAX_CALLS_IN_A_STEP = 64
_ECHO_LENGTH = 60


class StepAssembler:
    """The open step of one loop. Steps and calls that it adds pile up in `new_steps` and `new_calls`."""

    __slots__ = (
        "_call_keys",
        "_calls_before",
        "_ended_ns",
        "_failed",
        "_has_model",
        "_input_key",
        "_is_open",
        "_loop",
        "_reply",
        "_requested",
        "_started_ns",
        "_tools",
        "_usage",
        "_waited_seconds",
        "blind_scope",
        "limits_cost",
        "limits_time",
        "limits_usage",
        "model_ended_ns",
        "new_calls",
        "new_steps",
        "wants_tools",
        "worker",
    )

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        budgets = [each.guard.policy.budget for each in loop.outwards()]
        self.limits_cost = any(budget.max_cost_usd for budget in budgets)
        self.limits_time = any(budget.max_seconds for budget in budgets)
        self.limits_usage = self.limits_cost or any(budget.max_tokens for budget in budgets)
        self._is_open = self._has_model = self._failed = self.wants_tools = False
        self._started_ns = self._ended_ns = self.model_ended_ns = self._input_key = 0
        self._calls_before = self.new_steps = self.new_calls = 0
        self._waited_seconds = 0.0
        self._tools: list[str] = []
        self._call_keys: list[int | None] = []
        self._requested: Sequence[RequestedCall] = ()
        self._reply = ""
        self._usage: Usage | None = None
        self.worker: str | None = None
        self.blind_scope: str | None = None
        """Set while the open step is a model call without content, and no tool span has followed."""

    def collect_results(self, call: ModelCall, now_ns: int, events: list[Event]) -> None:
        """Add the calls that have no span of their own. Their results first show in the next request."""
        if not self._requested or self._tools:
            return
        results = [result for message in call.read_input() for result in message.results]
        by_id = dict(results)
        requested = self._requested[:_MAX_CALLS_IN_A_STEP]
        for index, each in enumerate(requested, -len(requested)):
            by_position = results[index][1] if len(results) >= len(requested) else None
            result = by_position if each.id is None else by_id.get(each.id)
            self.add_tool(ToolCall(each.name, each.arguments, result, False, self.model_ended_ns, now_ns), events)

    def set_turn(self, turn: str, events: list[Event]) -> None:
        if turn != self._loop.guard.turn:
            self.close(events)
            self._has_model = False
            self._loop.guard.set_turn(turn)

    def add_model(self, call: ModelCall, started_ns: int, ended_ns: int, events: list[Event]) -> None:
        follows_reply = self._has_model and not self._tools and not self._requested
        self.close(events)
        if follows_reply and self._reply and self._starts_a_turn(call):
            self._loop.guard.new_turn()
        self._open(started_ns, ended_ns)
        self._has_model, self._usage, self._requested = True, call.usage, call.requested
        self._reply, self.wants_tools = (call.thought or "").strip()[:_ECHO_LENGTH], call.wants_tools
        tokens = call.usage.tokens if call.usage else None
        is_reply = follows_reply and not call.requested and not call.wants_tools
        self._loop.guard.begin_step(call.thought, tokens, self._waited_seconds, is_reply=is_reply)

    def add_enclosing_model(self, call: ModelCall, events: list[Event]) -> None:
        """A model span that held its own tool spans, and so ended after them."""
        self._usage = call.usage
        self._loop.guard.describe_step(call.thought, call.usage.tokens if call.usage else None)
        self.close(events)

    def add_tool(self, call: ToolCall, events: list[Event], *, is_duplicate: bool = False) -> None:
        guard = self._loop.guard
        call = measure_call(call, guard.policy)
        if is_duplicate:
            reported = list(zip(self._tools, self._call_keys, strict=True))
            if call.call_key is not None and (call.name, None) in reported:
                index = reported.index((call.name, None))
                self._call_keys[index] = call.call_key
                guard.replace_call(index, call, is_last=self._is_complete)
            return
        if (self._tools or not self._is_open) and self._needs_new_step(call):
            self.close(events)
            self._open(call.started_ns, call.started_ns)
            guard.begin_step(None, None, self._waited_seconds, is_reply=False)
        if call.started_ns > self._ended_ns:
            self._waited_seconds += (call.started_ns - self._ended_ns) / 1e9
        if call.ended_ns > self._ended_ns:
            self._ended_ns = call.ended_ns
        self._tools.append(call.name)
        self._call_keys.append(call.call_key)
        self._failed |= call.is_error
        self.blind_scope = None
        self.new_calls += 1
        guard.add_tool_call(call, self._waited_seconds, is_last=self._is_complete)

    def close(self, events: list[Event]) -> None:
        if not self._is_open:
            return
        self._is_open = False
        guard, usage = self._loop.guard, self._usage
        guard.settle_step()
        if not self._loop.owner.wants_detail:
            return
        events.append(
            StepEnded(
                self._loop,
                self._ended_ns,
                self._started_ns,
                guard.own_steps,
                "failed" if self._failed else "success",
                tuple(self._tools),
                self.worker,
                usage.tokens if usage else 0,
                usage.cost_usd if usage else None,
            )
        )

    def close_if_answered(self, events: list[Event]) -> None:
        """Close the step, unless the tool calls that it asked for are still to come."""
        if self._tools or not (self._requested or self.wants_tools):
            self.close(events)

    @property
    def awaits_tools(self) -> bool:
        return self.has_open_model and not self._tools

    @property
    def has_open_model(self) -> bool:
        return self._is_open and self._has_model

    @property
    def _is_complete(self) -> bool:
        return len(self._tools) >= (len(self._requested) or self._calls_before)

    def _open(self, started_ns: int, ended_ns: int) -> None:
        self._waited_seconds = max(0, started_ns - self._ended_ns) / 1e9 if self._ended_ns else 0.0
        self._started_ns = started_ns
        self._ended_ns = self.model_ended_ns = ended_ns
        self._calls_before = len(self._tools)
        self._tools, self._call_keys, self._requested = [], [], ()
        self._is_open, self._has_model, self._failed, self._usage = True, False, False, None
        self.new_steps += 1

    def _needs_new_step(self, call: ToolCall) -> bool:
        if not self._is_open or len(self._tools) >= _MAX_CALLS_IN_A_STEP:
            return True
        if call.started_ns < self._ended_ns or len(self._tools) < len(self._requested):
            return False
        # With no model span to part them, calls that follow one another are steps of their own.
        return not self._has_model or (call.call_key is not None and call.call_key in self._call_keys)

    def _starts_a_turn(self, call: ModelCall) -> bool:
        """Whether a user has answered the last reply, as opposed to our advice, an echo of it, or nothing."""
        messages = call.read_input()
        if not messages:
            # A conversation only grows, so a shorter request is about something else.
            return bool(call.usage and self._usage and call.usage.input_tokens < self._usage.input_tokens)
        if messages[-1].role != "user":
            return False
        text = messages[-1].text
        before, self._input_key = self._input_key, hash((len(messages), text))
        is_echo = text.strip().endswith(self._reply) if len(self._reply) < _ECHO_LENGTH else self._reply in text
        return bool(text) and before != self._input_key and not is_echo and ADVICE_PREFIX not in text
