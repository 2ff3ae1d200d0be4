"""How much of each quota was used in its latest window, as far as the journal says."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable

from .format import QuotaUse, to_timestamp
from .loop_views import View

_MAX_KEYS_OF_A_QUOTA = 10
_NEVER = float("inf")
# Where keys are kept out of the journal, one row stands for them all, and shows the one that has used most.
_SAVE = """
    INSERT INTO quotas VALUES (:name, :renews, :key, :window, :time, :used, :limit, :unit, :used / :limit, :reached)
    ON CONFLICT (quota, renews, key) DO UPDATE SET time = :time, stops = stops + :reached,
        (used, most, unit, share) = (
            SELECT :used, :limit, :unit, :used / :limit WHERE NOT :is_for_many OR :used / :limit >= share
            UNION ALL SELECT used, most, unit, share LIMIT 1)"""


def save_quotas(connection: sqlite3.Connection, uses: Iterable[tuple[float, QuotaUse]]) -> None:
    """Each use comes with its time."""
    rows = [
        use._asdict()
        | {
            "time": time,
            "renews": use.renews or _NEVER,
            "key": use.key or "",
            "is_for_many": bool(use.per and not use.key),
        }
        for time, use in uses
    ]
    connection.executemany(_SAVE, rows)
    connection.executemany(
        "DELETE FROM quotas WHERE quota = ? AND renews < (SELECT max(renews) FROM quotas WHERE quota = ?)",
        {(row["name"],) * 2 for row in rows},
    )


def read_quotas(connection: sqlite3.Connection, since: float) -> list[View]:
    """Of each quota, the keys that are nearest to their limit."""
    query = f"""
        SELECT quota, period, key, used, most, unit, stops, renews FROM quotas WHERE quota = ? AND time >= ?
        ORDER BY share DESC LIMIT {_MAX_KEYS_OF_A_QUOTA}"""
    return [
        {"quota": quota, "window": window, "key": key or None, "used": used, "limit": limit, "unit": unit}
        | {"stops": stops, "renews": None if renews == _NEVER else to_timestamp(renews)}
        for (label,) in connection.execute("SELECT DISTINCT quota FROM quotas").fetchall()
        for quota, window, key, used, limit, unit, stops, renews in connection.execute(query, (label, since))
    ]
