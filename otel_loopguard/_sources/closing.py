"""What the end of a span closes: its loop, its trace, or a turn."""

from __future__ import annotations

from opentelemetry.sdk.trace import ReadableSpan

from .._registry.events import Ending
from .._registry.records import Loop, Node
from .reading import Reading
from .update import Update


def close_span(update: Update, node: Node, span: ReadableSpan, reading: Reading) -> None:
    """End the loop and the trace that this span held open."""
    trace, loop = update.trace, node.loop
    ending: Ending = "completed" if span.status.is_ok else "failed"
    is_work = reading.is_iteration or reading.model is not None or bool(reading.tools)
    if reading.turn and not is_work and not node.contains and trace.last_call_loop:
        _mark_turn(update, trace.last_call_loop, reading.turn)
    if loop is not None and loop.anchor is node:
        if loop.kind == "joined" and is_work and not loop.guard.is_stopped:
            loop.anchor = None
        else:
            update.end(loop, ending, may_resume=loop.kind == "joined")
    if node.is_root:
        trace.close_root()
        # A piece of work under a parent in another process says nothing about when the loop is over.
        has_parent = span.parent is not None
        if trace.is_finished and trace.loop and (not (is_work and has_parent) or trace.loop.guard.is_stopped):
            update.end(trace.loop, ending, may_resume=has_parent)


def _mark_turn(update: Update, loop: Loop, turn: str) -> None:
    """A span that only marks a new turn, such as the user's message."""
    if loop.assembler is not None:
        loop.assembler.set_turn(turn, update.events)
        update.announce(loop)
