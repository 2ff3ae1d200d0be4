"""Who gave work to whom. Loops are one node when they, and the loops around them, have the same names."""

import json
import re
import sqlite3
from collections.abc import Sequence

from .loop_views import View, rounded_cost

# Underscores inside a word are plain. Mermaid obeys "direction TB" even between quotes.
_MERMAID_SPECIAL = re.compile(r"[^\w .,/@()+-]|_(?![^\W_])|(?<![^\W_])_|(?<=direction) ", re.IGNORECASE)
_WORK = "is_agent, work, unsuccessful, tokens, cost_usd"
# A loop's workers are those that its lines name, and the other loops inside it. A NULL worker is the loop itself.
_GRAPH = f"""
    WITH RECURSIVE placed AS (
        SELECT rowid AS place, id, name, outer_id, NULL AS around, json_array(name) AS path, {_WORK}
        FROM loops WHERE +outer_id IS NULL
        UNION ALL
        SELECT it.rowid, it.id, it.name, it.outer_id, path, json_insert(path, '$[#]', it.name),
            it.is_agent, it.work, it.unsuccessful, it.tokens, it.cost_usd
        FROM placed JOIN loops AS it ON it.outer_id = placed.id)
    SELECT path, worker, count(*), min(is_agent), total(work), total(unsuccessful), total(tokens), sum(cost_usd) FROM (
        SELECT place, path, NULL AS worker, {_WORK} FROM placed
        UNION ALL
        SELECT place, path, worker, {_WORK} FROM (SELECT place, path, id FROM placed) JOIN workers ON loop_id = id
        UNION ALL
        SELECT place, around, name, {_WORK} FROM placed
        WHERE around NOTNULL AND NOT EXISTS (SELECT 1 FROM workers WHERE loop_id = outer_id AND worker = name))
    GROUP BY path, worker ORDER BY worker NOTNULL, min(place)"""


def read_graph(connection: sqlite3.Connection) -> list[View]:
    """One object for each node, in the order of their first lines."""
    nodes: dict[tuple[str, ...], View] = {}
    for text, worker, loops, counts_steps, work, unsuccessful, tokens, cost_usd in connection.execute(_GRAPH):
        path = tuple(json.loads(text))
        share = {
            "totalIterations": int(work),
            "countsSteps": bool(counts_steps),
            "unsuccessfulCount": int(unsuccessful),
            "totalTokens": int(tokens),
            "costUsd": rounded_cost(cost_usd),
        }
        if worker is None:
            nodes[path] = {"orchestratorId": path[-1], "path": list(path), "loopCount": loops, **share, "workers": []}
        else:
            own_path = [*path, worker] if (*path, worker) in nodes else None
            nodes[path]["workers"].append({"workerId": worker, "path": own_path, **share})
    return list(nodes.values())


def mermaid(graph: Sequence[View]) -> str:
    """A worker that is only a name is one box, whoever gave it work."""
    arrows = [
        (tuple(node["path"]), tuple(worker["path"] or [worker["workerId"]]), worker["totalIterations"])
        for node in graph
        for worker in node["workers"]
    ]
    paths = dict.fromkeys([*(tuple(node["path"]) for node in graph), *(end for _, end, _ in arrows)])
    ids = {path: f"n{index}" for index, path in enumerate(paths)}
    boxes = [f'    {ids[path]}["{_label(path[-1])}"]' for path in paths]
    return "\n".join(["flowchart LR", *boxes, *(f"    {ids[a]} -->|{count}| {ids[b]}" for a, b, count in arrows)])


def _label(name: str) -> str:
    """Entity codes for all that Mermaid could take as syntax, Markdown or HTML."""
    return _MERMAID_SPECIAL.sub(lambda match: f"#{ord(match[0]) if match[0].isprintable() else 0xFFFD};", name)
