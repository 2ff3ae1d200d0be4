"""Applies an ended model or tool span to its loop, and its usage to the loops around that."""

from __future__ import annotations

from opentelemetry.sdk.trace import ReadableSpan

from .._engine.steps import ToolCall, Usage
from .._registry.events import UsageAdded
from .._registry.records import Loop, Node
from . import blind_spots, duplicates
from .assembly import StepAssembler
from .calls import ModelCall
from .duplicates import SeenCall, first_report
from .membership import mark_loop_inside, marks_of
from .pricing import Catalogue, cost_of
from .reading import Reading
from .update import Update


def add_call(update: Update, node: Node, span: ReadableSpan, reading: Reading, catalogue: Catalogue | None) -> None:
    model, tools, usage = reading.model, reading.tools, None
    scope = instrumentation.name if (instrumentation := span.instrumentation_scope) else ""
    if model is not None:
        is_counted, usage_is_counted = _model_was_counted(update, node, span, reading, scope)
        if tools and node.contains & duplicates.TOOL:
            tools = ()  # reported by hand, but it has a span of its own too
        if is_counted and usage_is_counted and not tools:
            mark_loop_inside(node.parent)
            return
    elif _tool_was_counted(update, node, tools[0], scope):
        return

    loop, turn = _locate(update, node, reading)
    assembler: StepAssembler = loop.assembler
    try:
        if model is not None and not usage_is_counted:
            usage = model.usage
            _price(update, loop, span, model, catalogue)
        if model is not None and not is_counted and not reading.is_embedding:
            _add_model(update, loop, node, span, reading, scope, turn)
        elif turn is not None:
            assembler.set_turn(turn, update.events)
        for call in tools:
            if model is not None:
                # How an attempt's time was shared out is unknown, so the tool gets all that no model span used.
                call.started_ns, call.ended_ns = max(span.start_time or 0, assembler.model_ended_ns), update.now_ns
            _add_tool(update, loop, call, reading, scope)
        if reading.worker:
            assembler.worker = reading.worker
        if reading.round is not None and not reading.is_iteration:
            loop.guard.add_round(reading.round)
    finally:
        # An iteration is judged next, so that a met target outranks a limit.
        _count(update, loop, node, usage, is_judged=not reading.is_iteration)


def _locate(update: Update, node: Node, reading: Reading) -> tuple[Loop, str | None]:
    """The call's loop and turn."""
    parent = node.parent
    is_plain = node.marks is None and node.baggage_id is None and not reading.is_iteration
    if is_plain and parent is not None and parent.call_loop is not None:
        # Reading the loop's span again, which forgets `call_loop` if it has changed, is needed once a step.
        joins_a_step = reading.model is None and parent.call_loop.assembler and parent.call_loop.assembler.awaits_tools
        turn = None if joins_a_step else marks_of(parent).turn
        if (loop := parent.call_loop) is not None and loop.is_open and loop.assembler is not None:
            update.trace.last_call_loop = loop
            return loop, reading.turn or turn
    loop = update.trace.last_call_loop = update.locator.loop_of(node, is_call=not reading.is_iteration)
    loop.assembler = loop.assembler or StepAssembler(loop)
    if is_plain and parent is not None and parent is loop.anchor and loop.kind != "joined":
        parent.call_loop = loop
    return loop, reading.turn or update.locator.turn


def _model_was_counted(
    update: Update, node: Node, span: ReadableSpan, reading: Reading, scope: str
) -> tuple[bool, bool]:
    """Whether another span has reported this call already, and whether that one had its usage."""
    usage, inside = reading.model.usage if reading.model else None, node.contains
    node.contains |= (0 if reading.is_embedding else duplicates.MODEL) | (0 if usage is None else duplicates.USAGE)
    if reading.is_iteration or node.loop is not None:
        is_counted = bool(inside & (duplicates.MODEL | duplicates.ANY_USAGE))
        return is_counted, is_counted and (usage is None or bool(inside & duplicates.ANY_USAGE))
    if inside & duplicates.MODEL:
        return True, usage is None or bool(inside & duplicates.MODEL_USAGE)
    tokens = usage.input_tokens + usage.output_tokens if usage else None
    seen = SeenCall(None, (scope,), span.start_time or 0, update.now_ns, tokens)
    earlier = first_report(update.trace, seen, wraps_a_call=False)
    if earlier is None:
        return False, False
    had_usage, earlier.tokens = earlier.tokens is not None, earlier.tokens or tokens
    return True, had_usage or usage is None


def _tool_was_counted(update: Update, node: Node, call: ToolCall, scope: str) -> bool:
    inside, trace = node.contains, update.trace
    node.contains = (inside & duplicates.PAST_A_BOUNDARY) | duplicates.TOOL
    trace.last_tool_ns = update.now_ns
    seen = SeenCall(call.name, (scope,), call.started_ns, call.ended_ns, None)
    if first_report(trace, seen, wraps_a_call=inside & duplicates.TOOL != 0) is None:
        return False
    mark_loop_inside(node.parent)
    loop = trace.last_call_loop
    if loop is not None and loop.assembler is not None:
        loop.assembler.add_tool(call, update.events, is_duplicate=True)
        update.announce(loop)
    return True


def _price(update: Update, loop: Loop, span: ReadableSpan, model: ModelCall, catalogue: Catalogue | None) -> None:
    usage = model.usage
    if usage is None or not usage.output_tokens:
        if span.dropped_attributes:
            update.note(loop, blind_spots.ATTRIBUTES_DROPPED)
        elif usage is None and span.status.is_ok and loop.assembler.limits_usage:
            update.note(loop, blind_spots.NO_USAGE)
    if usage is not None and usage.cost_usd is None:
        if model.model is not None:
            usage.cost_usd = cost_of(model.model, usage, loop.guard.policy.prices, catalogue)
        if usage.cost_usd is None and loop.assembler.limits_cost:
            update.note(loop, blind_spots.no_price(model.model))


def _add_model(
    update: Update, loop: Loop, node: Node, span: ReadableSpan, reading: Reading, scope: str, turn: str | None
) -> None:
    assembler, model, events = loop.assembler, reading.model, update.events
    assert model is not None
    if node.contains & duplicates.TOOL and not assembler.has_open_model:
        assembler.add_enclosing_model(model, events)
        return
    if assembler.blind_scope is not None and loop.guard.policy.detectors:
        update.note(loop, blind_spots.no_content(assembler.blind_scope))
    if node.is_root and span.parent is None and loop.kind == "trace" and (model.requested or model.wants_tools):
        update.note(loop, blind_spots.NO_ENCLOSING_SPAN)
    started_ns = span.start_time or update.now_ns
    if update.trace.last_tool_ns < assembler.model_ended_ns:
        assembler.collect_results(model, started_ns, events)
    if turn is not None:
        assembler.set_turn(turn, events)
    assembler.add_model(model, started_ns, started_ns if reading.tools else update.now_ns, events)
    assembler.blind_scope = None if model.has_content or not span.status.is_ok else scope


def _add_tool(update: Update, loop: Loop, call: ToolCall, reading: Reading, scope: str) -> None:
    guard = loop.guard
    if (call.arguments is None or call.result is None) and guard.policy.detectors:
        update.note(loop, reading.blind_spots[0] if reading.blind_spots else blind_spots.no_content(scope))
    loop.assembler.add_tool(call, update.events)
    if loop.assembler.limits_usage and guard.own_steps > 1 and not guard.input_tokens and guard.cost_usd is None:
        update.note(loop, blind_spots.NO_USAGE)


def _count(update: Update, loop: Loop, node: Node, usage: Usage | None, *, is_judged: bool) -> None:
    """Add the call to its loop's totals, and to those of the loops around it."""
    assembler, tally, now_ns = loop.assembler, loop.tally, update.now_ns
    steps, calls = assembler.new_steps, assembler.new_calls
    assembler.new_steps = assembler.new_calls = 0
    if not (steps or usage or assembler.limits_time or node.owner.wants_detail):
        # A tool call that joins a step can reach no limit.
        loop.guard.latest_ns = max(loop.guard.latest_ns, now_ns)
        around: Loop | None = loop
        while around is not None:
            around.guard.tool_calls += calls
            around = around.outer
        update.announce(loop)
        return
    tally.steps += steps
    if usage is not None:
        tally.input_tokens += usage.input_tokens
        tally.output_tokens += usage.output_tokens
        if usage.cost_usd is not None:
            tally.cost_usd = (tally.cost_usd or 0.0) + usage.cost_usd
    if node.owner.wants_detail:
        update.events.append(UsageAdded(loop, now_ns, node.span_id, usage, steps, calls, node))
    inner: Loop | None = None
    around = loop
    while around is not None:
        guard = around.guard
        if inner and around.kind == "trace" and (inner.kind != "agent" or inner.guard.policy is not guard.policy):
            steps = 0  # it has a step limit of its own, which the trace's must not undercut
        guard.add_usage(usage, steps, calls)
        if around.limits_apply if inner else is_judged:
            guard.check_budget(now_ns)
            if guard.finding is not None or around.announced[1] is not None:
                update.announce(around, cause=inner)
        inner, around = around, around.outer
