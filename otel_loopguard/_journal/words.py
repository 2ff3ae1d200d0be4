"""Records and amounts, in words for people."""

from .._core.words import counted, dollars
from .format import Record

_GRANTS = {"cost_usd": "USD"}


def describe(record: Record) -> str:
    """What happened, in a few words."""
    parts: list[str | None]
    if record.event == "loop_start":
        parts = ["started", None if record.pattern == "named" else record.pattern]
    elif record.event in ("iteration", "step"):
        measure = "score" if record.higher_is_better else "error"
        parts = [
            None if record.number is None else f"#{record.number}",
            None if record.value is None else f"{measure} {number_words(record.value)}",
            None if record.value is None or record.state == "INIT" else record.state,
            ", ".join(record.tools),
            record.worker_id and f"by {record.worker_id}",
            f"{record.tokens:,} tokens" if record.tokens else None,
            None if record.status == "success" else record.status,
            record.error,
        ]
    elif record.event == "dropped":
        parts = [f"{record.count:,} events were not written"]
    elif record.event in ("feedback", "outcome"):
        parts = [success_words(record.success), stop_words(record.right)]
    elif record.event == "refusal":
        parts = [f"{'refused' if record.enforced else 'would refuse'} {', '.join(record.tools)}", record.reason]
    elif record.event == "resume":
        extras = ", ".join(f"{amount} {_GRANTS.get(name, name)}" for name, amount in record.granted.items())
        parts = [f"resumed, with {extras} more" if extras else "resumed"]
    elif record.event == "judge":
        parts = ["gave an opinion" if record.status == "success" else "gave no opinion", f"{record.tokens:,} tokens"]
    elif quota := record.quota:
        parts = [quota.name, quota.key, quota_words(quota.used, quota.limit, quota.unit)]
    else:
        verdict = verdict_words(record.action, record.reason, enforced=record.enforced)
        ending = [record.status, success_words(record.success), record.reason and verdict, record.error]
        parts = ending if record.event == "loop_end" else [verdict, record.message]
        if record.event == "decision" and record.excerpt:
            parts += (f"{label}: {text}" for label, text in excerpt_words(record.excerpt).items())
    return " · ".join(part for part in parts if part)


def excerpt_words(excerpt: dict[str, str]) -> dict[str, str]:
    return {"call": f"{excerpt.get('tool', '')} {excerpt.get('arguments', '')}", "result": excerpt.get("result", "")}


def verdict_words(action: str | None, reason: str | None, *, enforced: bool) -> str:
    return ": ".join(word for word in ("would stop" if action == "stop" and not enforced else action, reason) if word)


def success_words(success: bool | None) -> str | None:
    return None if success is None else "the run succeeded" if success else "the run failed"


def stop_words(was_right: bool | None) -> str | None:
    return None if was_right is None else "the stop was right" if was_right else "the stop was wrong"


def number_words(value: float) -> str:
    """Enough digits to tell 0.9999997 from 1, and too few to show a float's own error."""
    return f"{value:.12g}"


def judge_words(calls: int, tokens: int, cost_usd: float | None) -> str:
    cost = "" if cost_usd is None else f" and {dollars(cost_usd)}"
    return f"Apart from that, the judge used {counted(tokens, 'token')}{cost} in {counted(calls, 'call')}."


def quota_words(used: float, limit: float, unit: str) -> str:
    return f"{dollars(used)} of {dollars(limit)}" if unit == "USD" else f"{used:,.0f} of {limit:,.0f} {unit}"
