"""Turns the guard's events into journal lines."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from msgspec import to_builtins

from .._core.amounts import NOTHING, Amounts, Tally
from .._core.loops.events import (
    Decided,
    Event,
    IterationEnded,
    JudgeCalled,
    LoopEnded,
    LoopStarted,
    OutcomeReported,
    QuotaCharged,
    Refused,
    Resumed,
    StepEnded,
    TotalsChanged,
)
from .._core.loops.reference import LoopRef
from .._core.policy_change import origin_of
from .._journal.format import header

Fields = dict[str, Any]
"""One line, before it is encoded. None stands for a field that is left out."""

_FEATURE_DIGITS = 4
_MAX_TEXT = 1000
_MAX_EVIDENCE = 32


def fields_of(event: Event) -> Fields | None:
    """None for an event that the journal does not keep."""
    if type(event) is IterationEnded:
        return _iteration(event)
    if type(event) is StepEnded:
        fields = _work("step", event)
        fields["stepNum"], fields["tools"] = event.number, event.tools or None
        fields["features"] = _features(event.features)
        return fields
    if type(event) is TotalsChanged:
        fields = _about("totals", event.loop, event.time_ns) | _totals(event.tally)
        fields["status"] = "completed" if event.is_idle else None
        return fields | {"orchestratorId": event.loop.title} if event.is_corrected else fields
    if type(event) is LoopStarted:
        fields = _about("loop_start", event.loop, event.time_ns)
        fields["orchestratorId"], fields["pattern"] = event.loop.title, event.loop.kind
        if remote_parent := event.loop.outermost.remote_parent:
            fields["parentSpanId"] = f"{remote_parent[0]:016x}"
        return fields
    if type(event) is Decided:
        fields = _about("decision", event.loop, event.time_ns) | _verdict(event) | _people(event)
        origin = origin_of(event.loop.policy, fields["reason"] or "", fields["evidence"] or {})
        return fields | {"policy": to_builtins(origin) or None}
    if type(event) is LoopEnded:
        fields = _about("loop_end", event.loop, event.time_ns) | {"status": event.ending, "success": event.success}
        fields["unenforced"] = event.was_unenforced or None
        return fields | _verdict(event) | _people(event)
    if type(event) is OutcomeReported:
        return _about("outcome", event.loop, event.time_ns) | {"success": event.success}
    if type(event) is Refused:
        fields = _about("refusal", event.loop, event.time_ns)
        return fields | {"tools": [event.tool[:_MAX_TEXT]], "reason": event.reason, "enforced": event.is_enforced}
    if type(event) is JudgeCalled:
        fields = _about("judge", event.loop, event.time_ns) | {"status": "success" if event.has_opinion else "failed"}
        usage = event.usage
        return fields | {"tokensUsed": usage.tokens, "costUsd": _dollars(usage.cost_usd)} if usage else fields
    if type(event) is Resumed:
        granted = {name: amount for name, amount in asdict(event.grant).items() if amount}
        return _about("resume", event.loop, event.time_ns) | {"granted": granted or None}
    return _quota(event) if type(event) is QuotaCharged else None


def _about(event: str, loop: LoopRef, time_ns: int) -> Fields:
    fields = header(event, time_ns)
    fields["loopId"], fields["loopName"] = loop.id, loop.name
    fields["parentLoopId"] = loop.outer.id if loop.outer else None
    fields["traceId"] = f"{loop.trace_id:032x}" if loop.trace_id else None
    return fields


def _work(name: str, event: IterationEnded | StepEnded) -> Fields:
    fields = _about(name, event.loop, event.time_ns)
    fields["status"], fields["workerId"] = event.status, event.worker
    fields["tokensUsed"], fields["costUsd"] = event.tokens, _dollars(event.cost_usd)
    fields["durationMs"] = max(0, event.time_ns - event.started_ns) // 1000 / 1000
    return fields | _totals(event.tally) if event.tally else fields


def _iteration(event: IterationEnded) -> Fields:
    fields, score = _work("iteration", event), event.score
    fields["iterationNum"], fields["spanId"] = event.number, event.span_id and f"{event.span_id:016x}"
    fields["state"], fields["decision"] = event.state.value, event.verdict.action.value
    if score is not None:
        fields["value"], fields["higherIsBetter"] = score.value, score.higher_is_better
        fields["target"] = event.target
        fields["outputRef"] = score.output_ref
    return fields


def _totals(tally: Tally) -> Fields:
    totals = tally.totals
    return {
        "countId": f"{tally.count_id:x}",
        "totalIterations": totals.iterations,
        "totalSteps": totals.steps,
        "totalTokens": totals.tokens,
        "totalCostUsd": _dollars(totals.cost_usd),
        **_estimates(totals),
        "inner": _amounts(tally.inner),
        "afterStop": _amounts(tally.after_stop),
        "saved": _amounts(tally.saved),
    }


def _amounts(amounts: Amounts) -> Fields | None:
    if amounts == NOTHING:
        return None
    cost = {} if (dollars := _dollars(amounts.cost_usd)) is None else {"costUsd": dollars}
    counts = {"iterations": amounts.iterations, "steps": amounts.steps, "tokens": amounts.tokens}
    return counts | cost | _estimates(amounts)


def _estimates(amounts: Amounts) -> Fields:
    if not (amounts.estimated_tokens or amounts.estimated_cost_usd):
        return {}
    both = {"estimatedTokens": amounts.estimated_tokens, "estimatedCostUsd": _dollars(amounts.estimated_cost_usd)}
    return {name: amount for name, amount in both.items() if amount}


def _verdict(event: Decided | LoopEnded) -> Fields:
    decision, tally = event.decision, event.tally
    totals, evidence = decision.totals, list(decision.evidence.items())[:_MAX_EVIDENCE]
    return {
        "state": decision.state.value,
        "decision": decision.action.value,
        "reason": decision.reason and str(decision.reason)[:_MAX_TEXT],
        "enforced": decision.enforced,
        "message": str(decision.message)[:_MAX_TEXT] or None,
        "evidence": {str(key)[:_MAX_TEXT]: _scalar(value) for key, value in evidence} or None,
        "excerpt": decision.excerpt and asdict(decision.excerpt),
        "bestIteration": decision.best_iteration,
        "blindSpots": decision.blind_spots or None,
        "totalIterations": totals.iterations,
        "totalSteps": totals.steps,
        "totalTokens": totals.tokens,
        "totalCostUsd": _dollars(totals.cost_usd),
        **({"stepNum": tally.step, **_totals(tally)} if tally else {}),
    }


def _people(event: Decided | LoopEnded) -> Fields:
    decision = event.decision
    return (
        {"userId": decision.user_id, "conversationId": decision.conversation_id} if _may_name_people(event.loop) else {}
    )


def _may_name_people(loop: LoopRef) -> bool:
    return loop.outermost.policy.journal_identity


def _quota(event: QuotaCharged) -> Fields | None:
    """At the first use in a window and at each tenth of the limit, since a line for each call would be too many."""
    (quota, key), standing, before = event.account, event.standing, event.share_before
    if standing.share <= before or (before > 0 and math.floor(before * 10) == math.floor(standing.share * 10)):
        return None
    use = {
        "name": quota.label,
        "per": quota.per,
        "key": key if key and _may_name_people(event.loop) else None,
        "window": quota.window,
        "renews": quota._window(event.time_ns).end,
        "used": round(standing.used, 10),
        "limit": standing.limit,
        "unit": standing.unit,
        "reached": before < 1 <= standing.share or None,
    }
    given = {name: value for name, value in use.items() if value is not None}
    return _about("quota", event.loop, event.time_ns) | {"quota": given}


def _features(features: Mapping[str, float]) -> dict[str, float] | None:
    return {name: round(value, _FEATURE_DIGITS) for name, value in features.items() if math.isfinite(value)} or None


def _dollars(cost: float | None) -> float | None:
    return round(cost, 10) if cost is not None and math.isfinite(cost) else None


def _scalar(value: object) -> object:
    """A user's detector can give anything as evidence, and JSON has no infinity."""
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)[:_MAX_TEXT]
