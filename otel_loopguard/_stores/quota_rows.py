"""Quotas' balances as plain values, for people and programs."""

from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Any

from .._core.loops.identity import Account
from .._core.quota import Balance


def quota_rows(balances: Iterable[tuple[Account, Balance]], now_ns: int) -> list[dict[str, Any]]:
    """Nearest to a limit first. `used`, `limit` and `unit` are of that limit, with what has been granted."""
    rows = [_row(account, balance, now_ns) for account, balance in balances]
    return sorted(rows, key=lambda row: (-row["share"], row["quota"], row["key"] or ""))


def _row(account: Account, balance: Balance, now_ns: int) -> dict[str, Any]:
    quota, used = account.quota, balance.used
    standing, end = quota._standing(balance), quota._window(now_ns).end
    return {
        "quota": quota.label,
        "window": quota.window,
        "key": account.key or None,
        "used": round(standing.used, 10),
        "limit": round(standing.limit, 10),
        "unit": standing.unit,
        "share": standing.share,
        "renews_at": None if end is None else datetime.fromtimestamp(end, timezone.utc).isoformat(),
        "steps": used.steps,
        "tokens": used.tokens,
        "cost_usd": round(used.cost_usd, 10),
    }
