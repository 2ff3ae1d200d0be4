"""How much of each quota was used in its latest window, as far as the journal says."""

from __future__ import annotations

import sqlite3
import time

from .format import QuotaUse, to_timestamp
from .loop_views import View

# Where keys are kept out of the journal, one row stands for them all, and shows the one that has used most.
_NEAREST_TO_THEIR_LIMITS = """
    SELECT name, period, key, used, most, unit, stops, is_for_many, renews FROM (
        SELECT *, row_number() OVER (PARTITION BY name ORDER BY used / most DESC) AS place FROM (
            SELECT *, sum(reached) AS stops, max(CASE WHEN is_for_many THEN used / most ELSE rowid END) FROM quotas
            WHERE (name, coalesce(renews, 0)) IN (SELECT name, max(coalesce(renews, 0)) FROM quotas GROUP BY name)
            GROUP BY name, key HAVING sum(time >= ?)))
    WHERE place <= 10 ORDER BY name, place"""


def save_quota(connection: sqlite3.Connection, seconds: float, use: QuotaUse) -> None:
    is_for_many = bool(use.per and not use.key)
    row = use.name, use.renews, use.key, is_for_many, use.window, seconds, use.used, use.limit, use.unit, use.reached
    connection.execute("INSERT INTO quotas VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


def read_quotas(connection: sqlite3.Connection, since: float) -> list[View]:
    names = ("quota", "window", "key", "used", "limit", "unit", "stops")
    return [
        dict(zip(names, row, strict=True), is_key_hidden=bool(is_for_many), renews=renews and to_timestamp(renews))
        | {"has_renewed": renews is not None and renews <= time.time()}
        for *row, is_for_many, renews in connection.execute(_NEAREST_TO_THEIR_LIMITS, [since])
    ]
