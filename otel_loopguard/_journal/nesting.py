"""Which loop ran inside which, and what loops in other processes add to the one that called them."""

from collections import defaultdict

from .._core.amounts import NOTHING, Amounts
from .guessed_totals import GuessedTotals
from .loop_summary import LoopSummary, Spending
from .tables import ANY_OF, LoopRows

_MAX_DEPTH = 100


def settle(loops: LoopRows) -> None:
    """Link the changed loops, and those that may be inside them. Then add up again all that this touches."""
    changed = loops.changed
    inner = loops.select(f"outer_id IS NULL AND parent_id IN {ANY_OF}", changed)
    traces = {loop.trace_id for loop in changed.values()}
    called = loops.select(f"parent_span_id IS NOT NULL AND parent_trace_id IN {ANY_OF}", traces)
    unsettled = list(dict.fromkeys([*changed.values(), *inner, *called]))
    for loop in unsettled:
        if loop.parent_span_id and not loop.is_caller_certain:
            _find_caller(loops, loop)
    for loop in unsettled:
        _move(loops, loop, _outer_of(loops, loop))
    changed |= {each.id: each for loop in changed.values() for each in loops.outwards(loop)}
    inside = defaultdict(list)
    for loop in dict.fromkeys([*loops.select(f"outer_id IN {ANY_OF}", changed), *changed.values()]):
        inside[loop.outer_id].append(loop)
    for loop in sorted(changed.values(), key=lambda loop: -len(loops.outwards(loop))):
        _add_up(loop, inside[loop.id])
        loop.cut_off_by = _cut_off_by(loop, loops.outwards(loop)[1:])


def _cut_off_by(loop: LoopSummary, around: list[LoopSummary]) -> str | None:
    if loop.ending != "completed" or loop.met_target or loop.enforced_stop_time is not None:
        return None
    latest = (each for outer in around for each in [v for v in outer.verdicts if v.time <= loop.ended][-1:])
    return next((each.reason or "unknown" for each in latest if each.is_stop and each.enforced), None)


def _find_caller(loops: LoopRows, loop: LoopSummary) -> None:
    """The loop, in another process, whose span or iteration this one ran under."""
    before, caller = loop.caller_id, loops.owner_of(loop.parent_span_id)
    loop.is_caller_certain = caller is not None
    if caller is None:
        # An iteration's span is named only when it ends. Until then, the caller is the one that has an iteration open.
        candidates = [each for each in loops.in_trace(loop.parent_trace_id) if _may_be_waiting_for(each, loop)]
        around = {each.parent_id for each in candidates} | {each.caller_id for each in candidates}
        innermost = [each for each in candidates if each.id not in around]
        caller = innermost[0] if len(innermost) == 1 else None
    loop.caller_id = caller.id if caller else None
    if loop.is_caller_certain or loop.caller_id != before:
        loops.changed[loop.id] = loop


def _may_be_waiting_for(caller: LoopSummary, loop: LoopSummary) -> bool:
    return (
        caller.pattern in ("named", "joined")
        and caller.ending is None
        and caller.first_process != loop.first_process
        and caller.parent_span_id != loop.parent_span_id
        and max(caller.started, caller.last_iteration_time) <= loop.started
    )


def _outer_of(loops: LoopRows, loop: LoopSummary) -> LoopSummary | None:
    parent, caller = loops.get(loop.parent_id), loops.get(loop.caller_id)
    if parent is None:
        return caller
    if parent.id != loop.trace_id:
        return parent
    # Each process writes its part of a trace under the trace's id, so that loop may be on either side of a call.
    if parent_caller := loops.get(parent.caller_id):
        return caller if parent_caller.first_process == loop.first_process else parent
    return caller or parent


def _move(loops: LoopRows, loop: LoopSummary, outer: LoopSummary | None) -> None:
    around = loops.outwards(outer)
    outer_id = outer.id if outer and loop not in around and len(around) < _MAX_DEPTH else None
    if outer_id != loop.outer_id:
        loops.changed |= {each.id: each for each in loops.outwards(loop)}
        loop.outer_id = outer_id


def _add_up(loop: LoopSummary, inner: list[LoopSummary]) -> None:
    """The guard's totals include the loops in its own process, and those in others only if they share its store."""
    called = local = elsewhere = uncounted = guessed_inner = saved_inside = NOTHING
    for each in inner:
        usage = Amounts(tokens=each.spending.usage.tokens, cost_usd=each.spending.usage.cost_usd)
        if each.caller_id == loop.id:
            called += usage
        if each.parent_id != loop.id:
            elsewhere += usage
        elif each.counts and loop.counts:
            local, uncounted = local + usage, uncounted + each.uncounted
        else:
            guessed_inner += usage
        if loop.stop and not each.counts and each.updated > loop.stop.time:
            saved_inside += each.spending.after_stop
    total = sum(loop.counts.values(), Spending())
    counted_elsewhere = total.inner - local
    uncounted += elsewhere - counted_elsewhere
    if guessed := loop.guessed or (not loop.counts and GuessedTotals()):
        inside = guessed_inner + uncounted
        usage = guessed.usage(inside)
        total += Spending(usage, inside, guessed.after_stop, guessed.after_stop - saved_inside)
    else:
        total += Spending(uncounted, uncounted)
    # An iteration that reports its usage reports that of the process which it called, so that part is there twice.
    twice = loop.self_reported - (loop.self_reported - called)
    loop.spending = Spending(total.usage - twice, total.inner, total.after_stop, total.saved)
    loop.uncounted = uncounted - twice
