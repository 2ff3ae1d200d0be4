"""What each part of the page shows, as plain values."""

from __future__ import annotations

import json
import math
import re
import shlex
import time
from collections import deque
from typing import NamedTuple

from .._core.decision import steps_in
from .._core.explanations import evidence_in_words, explanation_of
from .._journal.journal import Journal
from .._journal.loop_views import View
from .._journal.report.data import report_of
from .actions import Actions

_PAGE_SIZE = 50
_MAX_GRAPH_NODES = 200
_FILTERS: dict[str, View] = {
    "running": {"status": "running"},
    "abandoned": {"status": "abandoned"},
    "stopped": {"outcome": "stopped"},
    "would_stop": {"outcome": "would_stop"},
}
_PERIOD_DAYS = {"24h": 1, "7d": 7, "30d": 30}


class Address(NamedTuple):
    """The parts of the page's address. Anyone can type them, so each is any text."""

    view: str = "loops"
    loop: str = ""
    filter: str = "all"
    search: str = ""
    page: str = "1"
    since: str = "7d"
    iteration: str = ""
    """The last to show, if not the latest; likewise the step."""
    step: str = ""

    @classmethod
    def parse(cls, text: str) -> Address | None:
        """From a JSON object, or from a JSON string that is a loop's id."""
        try:
            given = json.loads(text)
        except (ValueError, RecursionError):
            return None
        parts = {"loop": given} if isinstance(given, str) else given
        if not isinstance(parts, dict):
            return None
        return cls(**{key: value for key, value in parts.items() if key in cls._fields and isinstance(value, str)})


class Panels:
    def __init__(self, journal: Journal, actions: Actions, trace_url: str | None, *, takes_spans: bool) -> None:
        self.journal, self._actions, self._trace_url, self._takes_spans = journal, actions, trace_url, takes_spans

    def source(self, progress: float, problem: str | None) -> View:
        path = self.journal.path
        return {
            "journal": path and path.name,
            "journalForShell": path and shlex.quote(str(path.absolute())),
            "takesSpans": self._takes_spans,
            "traceUrl": self._trace_url,
            "writes": self._actions.offer(),
            "progress": progress,
            "isPartial": self.journal.has_forgotten,
            "problems": [problem] if problem else self.journal.problems(),
        }

    def page_of_loops(self, address: Address) -> tuple[list[View], View]:
        """The rows, and where they stand among all that fit. Past the last page, it gives the last."""
        page = max(1, int(address.page[:9])) if address.page.isdecimal() else 1
        offset = (page - 1) * _PAGE_SIZE
        found = self.journal.search(
            address.search.strip(), offset=offset, limit=_PAGE_SIZE, **_FILTERS.get(address.filter, {})
        )
        rows, total = found["loops"], found["total"]
        pages = max(1, math.ceil(total / _PAGE_SIZE))
        if page > pages:
            return self.page_of_loops(address._replace(page=str(pages)))
        return rows, {"page": page, "pages": pages, "first": offset + 1, "last": offset + len(rows), "total": total}

    def counts(self, address: Address) -> dict[str, int]:
        """How many loops each filter would list."""
        filters = {"all": {}, **_FILTERS}.items()
        return {name: self.journal.search(address.search, limit=0, **given)["total"] for name, given in filters}

    def detail(self, address: Address) -> View | None:
        wanted, lasts = address.loop, {"before": address.iteration, "steps_before": address.step}
        bounds = {name: int(last[:15]) + 1 for name, last in lasts.items() if last.isdecimal()}
        ids = self.journal.find(wanted) if wanted else []
        loop = self.journal.detail(ids[0], **bounds) if ids else None
        if loop is None:
            return None
        outer = loop["parentLoopId"] and self.journal.detail(loop["parentLoopId"], limit=1)
        return loop | {
            "otherMatches": 0 if ids[0] == wanted else len(ids) - 1,
            "outer": outer and {"loopId": outer["loopId"], "name": outer["orchestratorId"]},
            "verdicts": [verdict | {"explanation": _explanation(verdict)} for verdict in loop["verdicts"]],
        }

    def graph(self) -> View:
        """A tree for each outermost orchestrator, for as many nodes as the page takes."""
        nodes = {tuple(node["path"]): node for node in self.journal.graph()}
        roots = [node for path, node in nodes.items() if len(path) == 1 and node["workers"]]
        trees: list[View] = []
        waiting = deque((root["orchestratorId"], root, trees) for root in roots)
        count = 0
        while waiting:
            name, share, siblings = waiting.popleft()
            branch: View = share | {"name": name, "workers": []}
            if (count := count + 1) <= _MAX_GRAPH_NODES:
                siblings.append(branch)
            workers = nodes.get(tuple(share["path"] or ()), {}).get("workers", [])
            waiting.extendleft((each["workerId"], each, branch["workers"]) for each in reversed(workers))
        return {"orchestrators": trees, "leftOut": max(0, count - _MAX_GRAPH_NODES)}

    def report(self, period: str) -> View:
        days = _PERIOD_DAYS.get(period)
        # Whole minutes, so that a report in which nothing has happened is the same, and is not sent again.
        return report_of(self.journal, since=days and time.time() // 60 * 60 - days * 86_400)


def _explanation(verdict: View) -> View | None:
    reason = verdict["reason"]
    if not reason or verdict["decision"] not in ("warn", "stop"):
        return None
    explanation, evidence = explanation_of(reason), _renumbered(verdict["evidence"], verdict["stepOffset"])
    first_step, idle = evidence.get("first_step"), evidence.get("iterations_without_progress")
    # Release 0.1 gave only the step at which the evidence began.
    since_first = [(first_step, verdict["stepNum"])] if isinstance(first_step, int) else []
    last = verdict["iterationNum"]
    return {
        "meaning": explanation.meaning,
        "ifWrong": explanation.if_wrong,
        "facts": evidence_in_words(reason, evidence),
        "steps": steps_in(evidence) or since_first,
        "iterations": [(last - idle + 1, last)] if isinstance(idle, int) and idle > 0 else [],
    }


def _renumbered(evidence: View, offset: int) -> View:
    """The table's numbers run on where the guard's began again, after a reset or in another process."""
    moved: View = {}
    if steps_in(evidence):
        moved["step_numbers"] = re.sub(r"\d+", lambda number: str(int(number[0]) + offset), evidence["step_numbers"])
    if isinstance(evidence.get("first_step"), int):
        moved["first_step"] = evidence["first_step"] + offset
    return evidence | moved
