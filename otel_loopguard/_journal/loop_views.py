"""Loops as plain values, for `--json` and for the dashboard."""

import re
from typing import Any

from .._core.policy_change import change_for
from .format import Record, to_timestamp
from .loop_summary import LoopSummary, RecordedVerdict
from .words import describe, excerpt_words, number_words

View = dict[str, Any]


def overview(loop: LoopSummary, status: str, now: float) -> View:
    work, verdict, stop, usage = loop.work, loop.verdicts[-1] if loop.verdicts else None, loop.stop, loop.spending.usage
    best_number, best_value, best_output = loop.best or (None, None, None)
    seconds = max(loop.updated, now if status == "running" else 0.0) - loop.started
    # A joined loop's last step is written only when its next begins.
    steps = max(loop.steps.total, loop.spending.own.steps if loop.pattern == "joined" else 0)
    count, tokens = steps if work is loop.steps else work.total or usage.iterations, usage.tokens
    spent = loop.spending.after_stop if stop and not stop.enforced else None
    return {
        "loopId": loop.id,
        "orchestratorId": loop.title,
        "loopName": loop.policy_name,
        "pattern": loop.pattern,
        "parentLoopId": loop.outer_id,
        "traceId": loop.trace_id,
        "user": loop.user,
        "conversation": loop.conversation,
        "status": status,
        "state": loop.state,
        "decision": verdict.action if verdict else loop.state and "continue",
        "reason": verdict and verdict.reason,
        "enforced": verdict.enforced if verdict else loop.is_enforced,
        "message": verdict and _message(verdict, loop),
        "outcome": loop.outcome,
        "stopReason": stop and loop.reason,
        "cutOffBy": loop.cut_off_by,
        "success": loop.success,
        "markedRight": loop.marked_right,
        "stopWasRight": loop.stop_was_right,
        "savedSteps": spent and spent.steps,
        "savedTokens": spent and spent.tokens,
        "savedCostUsd": spent and rounded_cost(spent.cost_usd),
        "startedAt": to_timestamp(loop.started),
        "updatedAt": to_timestamp(loop.updated),
        "totalIterations": count,
        "totalSteps": steps,
        "countsSteps": work is not loop.iterations,
        "isAgent": loop.is_agent,
        "toolCalls": loop.tool_calls,
        "failedSteps": loop.steps.unsuccessful,
        "refusals": loop.refusals,
        "observedRefusals": loop.observed_refusals,
        "lastTools": list(loop.last_tools),
        "successCount": work.successes,
        "failureCount": work.failures,
        "timeoutCount": work.timeouts,
        "successRate": round(100 * work.successes / work.count, 2) if work.count else None,
        "totalTokens": tokens,
        "avgTokensPerIteration": round(tokens / count, 2) if count else None,
        "costUsd": rounded_cost(usage.cost_usd),
        "isEstimated": bool(usage.estimated_tokens or usage.estimated_cost_usd),
        "duration": round(seconds * 1000),
        "throughput": round(60 * count / seconds, 3) if seconds >= 0.001 else None,
        "value": loop.value,
        "higherIsBetter": loop.higher_is_better,
        "target": loop.target,
        "bestIteration": best_number,
        "bestValue": best_value,
        "bestOutputRef": best_output,
    }


def point_view(number: int, record: Record, number_key: str = "iterationNum") -> View:
    """An iteration or a step."""
    return {
        number_key: number,
        "value": record.value,
        "state": record.state,
        "status": record.status,
        "workerId": record.worker_id,
        "tokensUsed": record.tokens,
        "costUsd": record.cost_usd,
        "durationMs": record.duration_ms,
        "tools": list(record.tools),
        "features": record.features,
        "outputRef": record.output_ref,
        "error": record.error,
    }


def verdict_view(verdict: RecordedVerdict, loop: LoopSummary) -> View:
    step = min(verdict.step, loop.steps.last_number)
    change = change_for(verdict.reason or "", verdict.evidence, verdict.origin)
    return {
        "timestamp": to_timestamp(verdict.time),
        "iterationNum": verdict.iteration if loop.iterations.count else step,
        "stepNum": step,
        "iterationOffset": verdict.iteration_offset,
        "stepOffset": verdict.step_offset,
        "decision": verdict.action,
        "reason": verdict.reason,
        "enforced": verdict.enforced,
        "message": _message(verdict, loop),
        "evidence": verdict.evidence | _best_of(verdict, loop),
        "excerpt": verdict.excerpt and excerpt_words(verdict.excerpt),
        "key": verdict.key,
        "markedRight": loop.mark_of(verdict) if verdict.is_stop else None,
        "change": change and change._asdict(),
    }


def refusal_views(loop: LoopSummary) -> list[View]:
    return [
        {"stepNum": min(step, max(1, loop.steps.last_number)), "tool": tool, "reason": reason, "enforced": enforced}
        for step, tool, reason, enforced in loop.latest_refusals
    ]


def event_view(record: Record, name: str | None) -> View:
    return {
        "timestamp": to_timestamp(record.time),
        "event": record.event,
        "loopId": record.loop_id,
        "orchestratorId": name or record.loop_name or record.loop_id,
        "decision": record.action,
        "reason": record.reason,
        "text": describe(record),
    }


def rounded_cost(cost: float | None) -> float | None:
    return None if cost is None else round(cost, 10) + 0.0  # adding 0.0 makes -0.0 into 0.0


def _best_of(verdict: RecordedVerdict, loop: LoopSummary) -> View:
    """The guard knows only the iterations of its own count, and not what `loopguard run` began with."""
    if not isinstance(number := verdict.evidence.get("best_iteration"), int):
        return {}
    if loop.best and not loop.best[0]:
        return {"best_iteration": 0, "best_value": loop.best[1]}
    return {"best_iteration": number + verdict.iteration_offset}


def _message(verdict: RecordedVerdict, loop: LoopSummary) -> str | None:
    best = _best_of(verdict, loop)
    if "best_value" in best:
        return f"No iteration beat the start, whose error was {number_words(best['best_value'])}."
    if verdict.message and best:
        message = re.sub(r"(?<=at iteration )\d+", str(best["best_iteration"]), verdict.message)
        restart = verdict.iteration_offset + 1
        return f"{message} The guard had begun to count again at iteration {restart}." if restart > 1 else message
    return verdict.message
