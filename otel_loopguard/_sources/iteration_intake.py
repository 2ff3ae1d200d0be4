"""Applies an ended iteration to its loop."""

from __future__ import annotations

from opentelemetry.sdk.trace import ReadableSpan

from .._engine.convergence import Score
from .._registry.events import IterationEnded, Status
from .._registry.records import Loop, Node
from . import blind_spots, duplicates
from .reading import Reading, status_of
from .update import Update
from .values import Attributes


def add_iteration(update: Update, node: Node, span: ReadableSpan, attributes: Attributes, reading: Reading) -> Loop:
    locator, score = update.locator, reading.score
    loop = locator.loop_of(node, is_call=False)
    if loop.anchor is not None:
        loop.anchor.lane = None
    guard, trajectory = loop.guard, loop.guard.trajectory
    if score is not None and trajectory is not None and score.higher_is_better != trajectory.higher_is_better:
        update.note(loop, blind_spots.MIXED_SIGNALS)
        score = None
    if score is not None and score.target is None:
        score.target = locator.target
    if loop.assembler is not None:
        loop.assembler.close_if_answered(update.events)
    if turn := reading.turn or locator.turn:
        guard.set_turn(turn)
    update.events.append(_count(loop, node, span, score, status_of(span, attributes), reading.worker))
    if reading.round is not None:
        guard.add_round(reading.round)
    for spot in reading.blind_spots:
        update.note(loop, spot)
    if node.is_root and span.parent is None and loop.kind == "trace":
        update.note(loop, blind_spots.NO_ENCLOSING_SPAN)
    progressed = score is not None and guard.trajectory is not None and guard.trajectory.progressed
    _tell_agents_around(update, node.parent, loop, progressed=progressed)
    update.announce(loop)
    return loop


def _count(
    loop: Loop, node: Node, span: ReadableSpan, score: Score | None, status: Status, worker: str | None
) -> IterationEnded:
    guard, now_ns = loop.guard, span.end_time or 0
    state_before = guard.trajectory.state if guard.trajectory else None
    guard.add_iteration(score, now_ns)
    trajectory = guard.trajectory
    loop.tally.iterations[guard.state] += 1
    tokens, cost = guard.input_tokens + guard.output_tokens, guard.cost_usd
    event = IterationEnded(
        loop,
        now_ns,
        span.start_time or now_ns,
        node.span_id,
        guard.iterations,
        status,
        score,
        guard.state,
        state_before,
        trajectory.gain if trajectory and score else None,
        worker,
        tokens - loop.tokens_before,
        None if cost is None else cost - loop.cost_before,
        node,
    )
    loop.tokens_before, loop.cost_before = tokens, cost or 0.0
    return event


def _tell_agents_around(update: Update, node: Node | None, loop: Loop, *, progressed: bool) -> None:
    """Iterations inside an agent's span belong to the outer loop, but their progress is the agent's too."""
    while node is not None and node.loop is not loop:
        node.contains |= duplicates.LOOP | duplicates.ITERATION
        if (agent := node.loop) is not None and agent.kind == "agent":
            agent.scored_outside = True
            if progressed:
                agent.guard.new_turn()
                update.announce(agent)
        node = node.parent
