"""Turns the guard's events into journal lines."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from msgspec import to_builtins

from .._core.amounts import NOTHING, Amounts, Tally
from .._core.loops import events
from .._core.policy_change import origin_of
from .._journal.format import header

Fields = dict[str, Any]
"""One line, before it is encoded. None stands for a field that is left out."""

_FEATURE_DIGITS, _COST_DIGITS = 4, 10


def fields_of(event: events.Event) -> Fields | None:
    """None for an event that the journal does not keep."""
    match event:
        case events.IterationEnded():
            return _line("iteration", event) | _work(event) | _iteration(event)
        case events.StepEnded():
            step = {"stepNum": event.number, "tools": event.tools or None}
            return _line("step", event) | _work(event) | step | {"features": _rounded(event.features, _FEATURE_DIGITS)}
        case events.TotalsChanged():
            title, status = event.loop.title if event.is_corrected else None, "completed" if event.is_idle else None
            return _line("totals", event, orchestratorId=title, status=status) | _totals(event.tally)
        case events.LoopStarted(loop=loop):
            caller = loop.outermost.remote_parent
            start = {"orchestratorId": loop.title, "pattern": loop.kind, "parentSpanId": caller and f"{caller[0]:016x}"}
            return _line("loop_start", event) | start
        case events.Decided():
            fields = _line("decision", event) | _verdict(event)
            origin = origin_of(event.loop.policy, fields["reason"] or "", fields["evidence"] or {})
            return fields | {"policy": to_builtins(origin) or None}
        case events.LoopEnded():
            ending = {"status": event.ending, "success": event.success, "unenforced": event.was_unenforced or None}
            return _line("loop_end", event) | ending | _verdict(event)
        case events.OutcomeReported():
            return _line("outcome", event, success=event.success)
        case events.Refused(tool=tool):
            return _line("refusal", event, tools=[tool], reason=event.reason, enforced=event.is_enforced)
        case events.JudgeCalled(usage=usage):
            used = {"tokensUsed": usage.tokens, "costUsd": _cost(usage.cost_usd)} if usage else {}
            return _line("judge", event, status="success" if event.has_opinion else "failed") | used
        case events.Resumed():
            granted = {name: amount for name, amount in asdict(event.grant).items() if amount}
            return _line("resume", event, granted=granted or None)
        case events.QuotaCharged() if _has_reached_a_tenth(event):
            return _line("quota", event, quota=_quota(event))
    return None


def _line(name: str, event: Any, **own: object) -> Fields:
    fields, loop = header(name, event.time_ns), event.loop
    fields["loopId"], fields["loopName"] = loop.id, loop.name
    fields["parentLoopId"] = loop.outer.id if loop.outer else None
    fields["traceId"] = f"{loop.trace_id:032x}" if loop.trace_id else None
    return fields | own


def _work(event: events.IterationEnded | events.StepEnded) -> Fields:
    return {
        "status": event.status,
        "workerId": event.worker,
        "tokensUsed": event.tokens,
        "costUsd": _cost(event.cost_usd),
        "durationMs": max(0, event.time_ns - event.started_ns) // 1000 / 1000,
        **(_totals(event.tally) if event.tally else {}),
    }


def _iteration(event: events.IterationEnded) -> Fields:
    fields: Fields = {"iterationNum": event.number, "spanId": event.span_id and f"{event.span_id:016x}"}
    fields["state"], fields["decision"] = event.state.value, event.verdict.action.value
    if (score := event.score) is not None:
        fields["value"], fields["higherIsBetter"] = score.value, score.higher_is_better
        fields["target"], fields["outputRef"] = event.target, score.output_ref
    return fields


def _totals(tally: Tally) -> Fields:
    totals = tally.totals
    return {
        "countId": f"{tally.count_id:x}",
        "totalIterations": totals.iterations,
        "totalSteps": totals.steps,
        "totalTokens": totals.tokens,
        "totalCostUsd": _cost(totals.cost_usd),
        "estimatedTokens": totals.estimated_tokens or None,
        "estimatedCostUsd": _cost(totals.estimated_cost_usd) or None,
        "inner": _amounts(tally.inner),
        "afterStop": _amounts(tally.after_stop),
        "saved": _amounts(tally.saved),
    }


def _verdict(event: events.Decided | events.LoopEnded) -> Fields:
    decision, tally = event.decision, event.tally
    totals = decision.totals
    people = {"userId": decision.user_id, "conversationId": decision.conversation_id}
    return {
        "state": decision.state.value,
        "decision": decision.action.value,
        "reason": decision.reason and str(decision.reason),
        "enforced": decision.enforced,
        "message": decision.message or None,
        "evidence": {key: _scalar(value) for key, value in decision.evidence.items()} or None,
        "excerpt": decision.excerpt and asdict(decision.excerpt),
        "bestIteration": decision.best_iteration,
        "blindSpots": decision.blind_spots or None,
        "totalIterations": totals.iterations,
        "totalSteps": totals.steps,
        "totalTokens": totals.tokens,
        "totalCostUsd": _cost(totals.cost_usd),
        **({"stepNum": tally.step, **_totals(tally)} if tally else {}),
        **(people if event.loop.outermost.policy.journal_identity else {}),
    }


def _has_reached_a_tenth(event: events.QuotaCharged) -> bool:
    """Or is the first use in a window. A line for each call would be too many."""
    before, now = event.share_before, event.standing.share
    return now > before and (before <= 0 or math.floor(before * 10) != math.floor(now * 10))


def _quota(event: events.QuotaCharged) -> Fields:
    (quota, key), standing = event.account, event.standing
    use = {
        "name": quota.label,
        "per": quota.per,
        "key": key if key and event.loop.outermost.policy.journal_identity else None,
        "window": quota.window,
        "renews": quota._window(event.time_ns).end,
        "used": round(standing.used, _COST_DIGITS),
        "limit": standing.limit,
        "unit": standing.unit,
        "reached": event.share_before < 1 <= standing.share or None,
    }
    return {name: value for name, value in use.items() if value is not None}


def _amounts(amounts: Amounts) -> Fields | None:
    return None if amounts == NOTHING else _rounded(to_builtins(amounts), _COST_DIGITS)


def _rounded(numbers: Mapping[str, float], digits: int) -> Fields | None:
    return {name: round(value, digits) for name, value in numbers.items() if math.isfinite(value)} or None


def _cost(cost: float | None) -> float | None:
    return round(cost, _COST_DIGITS) if cost is not None and math.isfinite(cost) else None


def _scalar(value: object) -> object:
    """JSON has no infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
