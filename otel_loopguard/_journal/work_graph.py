"""Who gave work to whom. Loops are one node when they, and the loops around them, have the same names."""

from __future__ import annotations

import json
import operator
import re
import sqlite3
from collections.abc import Sequence
from typing import Any

from .amounts import Amounts, Counts
from .loop_summary import LoopSummary
from .loop_views import View, rounded_cost

# Underscores inside a word are plain. Mermaid obeys "direction TB" even between quotes.
_MERMAID_SPECIAL = re.compile(r"[^\w .,/@()+-]|_(?![^\W_])|(?<![^\W_])_|(?<=direction) ", re.IGNORECASE)
_AMOUNTS = ("loops", "counting_steps", "iterations", "failures", "tokens", "cost_usd", "priced")
_NO_AMOUNTS = (0.0,) * len(_AMOUNTS)


class GraphChange:
    """What a batch adds to the graph, and takes from it."""

    def __init__(self) -> None:
        self._amounts: dict[tuple[tuple[str, ...], str], tuple[float, ...]] = {}

    def add(self, loop: LoopSummary, sign: int = 1) -> None:
        """A loop's workers are those that its records name, and the loops inside it."""
        path, named = tuple(loop.path), loop.named_workers
        self._add(path, "", loop.work, loop.usage, loop.is_agent, sign)
        for worker, counts in named.workers.items():
            self._add(path, worker, counts, counts.usage, named is loop.steps, sign)
        if loop.outer_id and not loop.is_named_worker:
            self._add(path[:-1], path[-1], loop.work, loop.usage, loop.is_agent, sign)

    def save(self, connection: sqlite3.Connection) -> None:
        sums = ", ".join(f"{name} = {name} + excluded.{name}" for name in _AMOUNTS)
        connection.executemany(
            f"INSERT INTO graph VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (path, worker) DO UPDATE SET {sums}",
            ((json.dumps(path), worker, *amounts) for (path, worker), amounts in self._amounts.items()),
        )

    def _add(self, path: tuple[str, ...], worker: str, work: Counts, usage: Amounts, is_steps: bool, sign: int) -> None:
        more = 1, is_steps, work.count, work.failures + work.timeouts, usage.tokens, usage.dollars, usage.priced
        before = self._amounts.get((path, worker), _NO_AMOUNTS)
        self._amounts[path, worker] = tuple(map(operator.add if sign > 0 else operator.sub, before, more))


def read_graph(connection: sqlite3.Connection) -> list[View]:
    """One object for each node, in the order of their first records."""
    rows = connection.execute("SELECT * FROM graph WHERE loops > 0 ORDER BY rowid").fetchall()
    nodes: dict[tuple[str, ...], View] = {}
    for text, worker, loops, *amounts in rows:
        if not worker:
            path = json.loads(text)
            node = {"orchestratorId": path[-1], "path": path, "loopCount": int(loops), **_share(loops, *amounts)}
            nodes[tuple(path)] = node | {"workers": []}
    for text, worker, *amounts in rows:
        if worker:
            path = json.loads(text)
            own_path = [*path, worker] if (*path, worker) in nodes else None
            nodes[tuple(path)]["workers"].append({"workerId": worker, "path": own_path, **_share(*amounts)})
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


def _share(*amounts: Any) -> View:
    loops, counting_steps, iterations, failures, tokens, cost_usd, priced = amounts
    return {
        "totalIterations": int(iterations),
        "countsSteps": counting_steps == loops,
        "unsuccessfulCount": int(failures),
        "totalTokens": int(tokens),
        "costUsd": rounded_cost(cost_usd if priced else None),
    }


def _label(name: str) -> str:
    """Entity codes for all that Mermaid could take as syntax, Markdown or HTML."""
    return _MERMAID_SPECIAL.sub(lambda match: f"#{ord(match[0]) if match[0].isprintable() else 0xFFFD};", name)
