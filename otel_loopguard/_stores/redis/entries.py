"""What a shared log holds. This is a stored format: a change that older code would misread needs a new version."""

from __future__ import annotations

import functools
import json
from dataclasses import fields
from hashlib import blake2b
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from ..._engine.budget import Budget
from ..._engine.convergence import Convergence
from ..._engine.decision import Finding, Reason
from ..._engine.policy import Policy

FORMAT_VERSION = 1

Key = int | str
"""A trace id, or a `loopguard.id`."""

WHOLE = ""
"""The loop that a key stands for. Named and agent loops go by the id of their span."""
LINK = "id:"
"""Before a `loopguard.id`, it names the place in a trace of a loop that has a log of its own."""

Kind = Literal["root", "open", "iteration", "usage", "end", "verdict", "brake", "reset", "restore", "answer"]
"""An "answer" is a decision that `loopguard serve` made for itself. The fold ignores it, like any unknown kind."""

_MAX_TEXT = 1000
_MAX_EVIDENCE = 32
_REASONS = {reason.value: reason for reason in Reason}


class Entry(NamedTuple):
    kind: Kind
    id: str
    """16 hex digits, the same for the same fact, whoever writes it and however often."""
    time_ns: int
    writer: str
    loop: str = WHOLE
    data: Any = None
    root_ns: int | None = None
    """When the trace's root span began, if the writer has that span. It tells apart two traces with one id."""
    via: Any = None
    """For work under a parent in another process: that parent's span id, and when the work began."""
    epoch: int | None = None
    """The last reset that the writer knew of. None before it has read the log."""
    is_restored: bool = False
    """Written again, after the server lost it."""


def entry_id(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def redis_key(prefix: str, key: Key) -> str:
    tag = f"trace:{key:032x}" if isinstance(key, int) else f"id:{quote(key, safe='')}"
    return f"{prefix}:v{FORMAT_VERSION}:{{{tag}}}"


to_json = json.JSONEncoder(separators=(",", ":"), default=str).encode


def encode(entry: Entry) -> str:
    row = list(entry[:-1]) if not entry.is_restored else list(entry)
    while row[-1] is None:
        row.pop()
    return to_json(row)


def decode(text: bytes) -> Entry:
    return Entry(*json.loads(text)[: len(Entry._fields)])


def dump_finding(finding: Finding | None) -> list[Any] | None:
    if finding is None:
        return None
    evidence = {
        str(name): value if isinstance(value, int | float) else str(value)[:_MAX_TEXT]
        for name, value in list(finding.evidence.items())[:_MAX_EVIDENCE]
    }
    return [str(finding.reason), finding.message[:_MAX_TEXT], finding.advice[:_MAX_TEXT], evidence]


def load_finding(row: list[Any] | None) -> Finding | None:
    if row is None:
        return None
    return Finding(reason=_REASONS.get(row[0], row[0]), message=row[1], advice=row[2], evidence=dict(row[3]))


def rules_of(policy: Policy) -> str:
    """The part of a policy that judges a shared loop. It travels with the loop, so that all processes agree."""
    return _rules(str(policy.mode), policy.budget, policy.convergence)


@functools.lru_cache(maxsize=256)
def _rules(mode: str, budget: Budget, convergence: Convergence) -> str:
    rules: dict[str, Any] = {} if mode == "enforce" else {"mode": mode}
    for settings in (budget, convergence):
        # Left out only at the defaults, so changing a default is a change of format.
        changed = (each.name for each in fields(settings) if getattr(settings, each.name) != each.default)
        rules.update({name: getattr(settings, name) for name in changed})
    return to_json(rules)


@functools.lru_cache(maxsize=256)
def policy_from(rules: str) -> Policy:
    given = json.loads(rules)

    def settings(kind: type[Budget | Convergence]) -> Any:
        return kind(**{each.name: given[each.name] for each in fields(kind) if each.name in given})

    return Policy(
        mode=given.get("mode", "enforce"), budget=settings(Budget), convergence=settings(Convergence), detectors=()
    )
