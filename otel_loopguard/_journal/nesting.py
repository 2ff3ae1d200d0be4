"""Which loop ran inside which, across processes too, and what each used with the loops inside it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Protocol

from .amounts import NOTHING, Amounts
from .loop_summary import LoopSummary

_MAX_DEPTH = 100


class Loops(Protocol):
    """The loops of a journal. One that is fetched joins `changed`, and is saved afterwards."""

    changed: dict[str, LoopSummary]

    def get(self, loop_id: str | None) -> LoopSummary | None: ...

    def in_trace(self, trace_id: str) -> list[LoopSummary]: ...

    def fetch_inner(self, loops: Iterable[LoopSummary]) -> None:
        """Fetch the loops inside each of these whose `seen_by_inner` is no longer what it was."""


def seen_by_inner(loop: LoopSummary) -> object:
    """All about a loop that the loops inside it depend on."""
    guessed_caller = loop.last_iteration_time if "called" in loop.from_inner else None
    return loop.path, loop.stop, loop.caller_id, len(loop.named_workers.workers), guessed_caller, loop.ending


def settle(loops: Loops, iterations: Mapping[str, LoopSummary]) -> None:
    """Bring the changed loops, and all that depends on them, up to date. `iterations` are new ones, by span id."""
    settled = 0
    while settled < len(loops.changed):
        unsettled = list(loops.changed.values())[settled:]
        settled += len(unsettled)
        for loop in unsettled:
            if loop.parent_span_id and not loop.is_caller_certain:
                _find_caller(loops, loop, iterations)
        for loop in unsettled:
            _move(loops, loop, _outer_of(loops, loop))
        for loop in loops.changed.values():
            loop.path = [each.title for each in reversed(_chain(loops, loop))] if loop.outer_id else [loop.title]
        loops.fetch_inner(list(loops.changed.values()))
    for loop in sorted(loops.changed.values(), key=lambda loop: -len(loop.path)):
        _add_up(loop, loops.get(loop.outer_id))


def _find_caller(loops: Loops, loop: LoopSummary, iterations: Mapping[str, LoopSummary]) -> None:
    """The loop, in another process, whose span or iteration this one ran under."""
    span = loop.parent_span_id or ""
    others = [each for each in loops.in_trace(loop.trace_id or "") if each is not loop]
    caller = iterations.get(span) or next((each for each in others if span in (each.id, *each.recent_spans)), None)
    loop.is_caller_certain = caller is not None
    if caller is None:
        # An iteration's span is named only when it ends. Until then, the caller is the one that has an iteration open.
        candidates = [each for each in others if _may_be_waiting_for(each, loop)]
        around = {each.parent_id for each in candidates} | {each.caller_id for each in candidates}
        innermost = [each for each in candidates if each.id not in around]
        caller = innermost[0] if len(innermost) == 1 else None
    loop.caller_id = caller.id if caller else None


def _may_be_waiting_for(caller: LoopSummary, loop: LoopSummary) -> bool:
    return (
        caller.pattern in ("named", "joined")
        and caller.ending is None
        and caller.first_process != loop.first_process
        and caller.parent_span_id != loop.parent_span_id
        and max(caller.started, caller.last_iteration_time) <= loop.started
    )


def _outer_of(loops: Loops, loop: LoopSummary) -> LoopSummary | None:
    parent, caller = loops.get(loop.parent_id), loops.get(loop.caller_id)
    if parent is None:
        return caller
    if parent.id != loop.trace_id:
        return parent
    # Each process writes its part of a trace under the trace's id, so that loop may be on either side of a call.
    if parent_caller := loops.get(parent.caller_id):
        return caller if parent_caller.first_process == loop.first_process else parent
    return caller or parent


def _move(loops: Loops, loop: LoopSummary, outer: LoopSummary | None) -> None:
    if outer is not None:
        around = _chain(loops, outer)
        if loop in around or len(around) >= _MAX_DEPTH:
            outer = None
    if (before := loops.get(loop.outer_id)) is not outer:
        _hand_over(loop, before, {})
        loop.outer_id = outer.id if outer else None


def _chain(loops: Loops, loop: LoopSummary) -> list[LoopSummary]:
    """The loop, and those around it."""
    chain = [loop]
    while outer := loops.get(chain[-1].outer_id):
        chain.append(outer)
    return chain


def _add_up(loop: LoopSummary, outer: LoopSummary | None) -> None:
    """Its iterations, its steps with its inner loops, and the guard's totals each count the same usage.

    Each can miss some of it. So the largest is nearest the truth, and their sum would be wrong.
    """
    seen, inner = loop.steps.usage, loop.from_inner
    counted, saved = loop.totals.or_more(loop.iterations.usage), loop.spent_after_stop
    loop.saved = saved
    if inner:
        # An iteration that reports its usage reports that of the process which it called.
        called = inner.get("called", NOTHING)
        unreported = called.beyond(loop.self_reported)
        seen = seen.plus(inner.get("local", NOTHING)).plus(unreported)
        # A guard that shares its loops with that process has counted the same usage from both.
        counted = counted.beyond(called.minus(unreported))
        saved_meanwhile = inner.get("saved_meanwhile", NOTHING)
        loop.saved = saved.beyond(saved_meanwhile)
        saved = saved.or_more(saved_meanwhile).plus(inner.get("saved_before", NOTHING))
    loop.usage = counted.or_more(seen)
    loop.is_named_worker = outer is not None and loop.title in outer.named_workers.workers
    if outer is not None:
        is_after_its_stop = outer.stop is not None and loop.updated > outer.stop.time
        shares = {
            "called" if outer.id == loop.caller_id else "local": loop.usage,
            "saved_meanwhile" if is_after_its_stop else "saved_before": saved,
        }
        _hand_over(loop, outer, shares)


def _hand_over(loop: LoopSummary, outer: LoopSummary | None, shares: dict[str, Amounts]) -> None:
    """Take back what the outer loop was given before, and give it these."""
    if outer is not None:
        for kind, share in loop.to_outer.items():
            outer.from_inner[kind] = outer.from_inner[kind].minus(share)
        for kind, share in shares.items():
            outer.from_inner[kind] = outer.from_inner.get(kind, NOTHING).plus(share)
    loop.to_outer = shares
