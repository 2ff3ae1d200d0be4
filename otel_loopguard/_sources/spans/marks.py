"""What a span says of itself, by its attributes or directly."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..._core.policy import Policy
from ..._core.steps import ToolCall


@dataclass(frozen=True, slots=True)
class Marks:
    """What a span's attributes say about the loop that it is."""

    name: str | None = None
    loop_id: str | None = None
    agent: str | None = None
    target: float | None = None
    turn: str | None = None


NO_MARKS = Marks()


@dataclass(slots=True)
class Report:
    """What the code that opened a span tells the guard directly. None of it depends on the SDK keeping it."""

    attributes: dict[str, Any] = field(default_factory=dict)
    thought: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    policy: Policy | None = None
    speaks_for_tools: bool = False
    """Tool spans right under this span are ignored, because the code that opened it reports each call itself."""
