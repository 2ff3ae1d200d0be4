"""Thoughts or replies that circle in other words, say nothing, or repeat themselves without end."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from operator import mul
from typing import Protocol

from ..checks import PolicyError, check_count, check_escalation, check_number
from ..decision import Finding, Reason
from ..history import History
from ..steps import Step
from .protocol import step_numbers
from .tool_repeat import is_left_to_tool_repeat

_WORD_THRESHOLD = 0.6
_EMBEDDING_THRESHOLD = 0.7
_CACHED_EMBEDDINGS = 512
_STEPS_FOR_EACH_RUNAWAY = 3


class Embedder(Protocol):
    """Any callable that turns a text into a vector. It runs inside a span hook."""

    def __call__(self, text: str, /) -> Iterable[float]: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class SemanticOscillation:
    """Finds a model that keeps saying the same things while its tools, if it calls any, bring nothing new.

    Similar thoughts alone are not enough: batch work says "next file" a hundred times.
    """

    warn_after: int = 4
    """Steps that restate an earlier one, or are empty."""
    stop_after: int = 7
    threshold: float | None = None
    """How alike counts as restating. By default 0.6 of the words, or a cosine of 0.7 with an embedder."""
    embedder: Embedder | None = None
    """None compares word stems, and character pairs in scripts without spaces."""
    runaway_stop_after: int = 3
    """Recent replies that end in one passage, over and over. The first is warned of."""

    def __post_init__(self) -> None:
        check_escalation(self, least=2)
        check_count(self, "runaway_stop_after", least=2)
        check_number(self, "threshold", above=0, most=1, optional=True)
        if self.embedder is not None and not callable(self.embedder):
            raise PolicyError(f"embedder must be a function from text to a vector, not {self.embedder!r}")

    @property
    def steps_needed(self) -> int:
        return max(2 * self.stop_after, _STEPS_FOR_EACH_RUNAWAY * self.runaway_stop_after)

    def __call__(self, history: History, /) -> Finding | None:
        if not history.steps:
            return None
        latest = history.steps[-1]
        if latest.features["runaway"]:
            return self._runaway(history)
        if not _is_idle(latest):
            return None
        idle = history.streak(_is_idle)
        likeness = _by_embedding(idle, self.embedder) if self.embedder else list(map(_by_words, idle))
        threshold = self.threshold or (_EMBEDDING_THRESHOLD if self.embedder else _WORD_THRESHOLD)
        restated = _recent_restatements(idle, likeness, threshold)
        warn_after, stop_after = history.thresholds(idle, self.warn_after, self.stop_after)
        if len(restated) < warn_after or is_left_to_tool_repeat(history, len(restated)):
            return None
        steps = [step for step, _ in restated]
        message, advice = _CIRCLING if any(map(_has_text, steps)) else _EMPTY
        similarity = round(sum(value for _, value in restated) / len(steps), 2)
        return Finding(
            reason=Reason.SEMANTIC_OSCILLATION,
            message=message.format(count=len(steps)),
            advice=advice,
            evidence={"steps": len(steps), "step_numbers": step_numbers(steps), "similarity": similarity},
            may_stop=len(steps) >= stop_after and likeness[-1] >= threshold,
        )

    def _runaway(self, history: History) -> Finding:
        recent = history.steps[-_STEPS_FOR_EACH_RUNAWAY * self.runaway_stop_after :]
        steps = [step for step in recent if step.features["runaway"]]
        which = "A reply" if len(steps) == 1 else f"{len(steps)} recent replies"
        return Finding(
            reason=Reason.SEMANTIC_OSCILLATION,
            message=f"{which} ended in one passage, repeated over and over.",
            advice="Your reply broke down into repeating itself. Do not continue it. Start again, and be brief.",
            evidence={"pattern": "runaway_reply", "steps": len(steps), "step_numbers": step_numbers(steps)},
            may_stop=len(steps) >= self.runaway_stop_after,
        )


def _is_idle(step: Step) -> bool:
    """Whether the step only talked, or only made calls that it had just made."""
    if not step.calls:
        return step.is_reply and not step.features["waiting"]
    if not step.features["stale_steps"] or step.features["waiting"]:
        return False
    return all(call.novelty and call.novelty.repeats and not call.novelty.is_poll for call in step.calls)


def _has_text(step: Step) -> bool:
    return bool(step.thought and not step.thought.isspace())


def _by_words(step: Step) -> float:
    # It is usual to call a tool without a word.
    return step.features["restated"] if step.is_reply or _has_text(step) else 0.0


def _by_embedding(steps: list[Step], embedder: Embedder) -> list[float]:
    embed = _Embedding(embedder)
    likeness: list[float] = []
    texts: list[str] = []
    for step in steps:
        if step.thought and _has_text(step):
            likeness.append(max((_cosine(embed, step.thought, text) for text in texts), default=0.0))
            texts.append(step.thought)
        else:
            likeness.append(_by_words(step))
    return likeness


@dataclass(frozen=True, slots=True, eq=False)
class _Embedding:
    """An embedder as the key of a cache, though it may not be hashable itself."""

    embedder: Callable[[str], Iterable[float]]

    def __hash__(self) -> int:
        return id(self.embedder)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Embedding) and other.embedder is self.embedder


@lru_cache(maxsize=8 * _CACHED_EMBEDDINGS)
def _cosine(embedding: _Embedding, first: str, second: str) -> float:
    return float(sum(map(mul, _unit_vector(embedding, first), _unit_vector(embedding, second))))


@lru_cache(maxsize=_CACHED_EMBEDDINGS)
def _unit_vector(embedding: _Embedding, text: str) -> array[float]:
    vector = [float(value) for value in embedding.embedder(text)]
    length = math.hypot(*vector) or 1.0
    return array("f", (value / length for value in vector))


def _recent_restatements(steps: list[Step], likeness: list[float], threshold: float) -> list[tuple[Step, float]]:
    """Those since the last two fresh steps in a row. One fresh wording does not break a circle."""
    restated: list[tuple[Step, float]] = []
    was_fresh = False
    for step, value in zip(steps, likeness, strict=True):
        is_fresh = value < threshold
        if not is_fresh:
            restated.append((step, value))
        elif was_fresh:
            restated.clear()
        was_fresh = is_fresh
    return restated


_CIRCLING = (
    "{count} recent steps restated earlier ones, and none brought anything new.",
    "You keep saying the same things in other words. Decide now: take one concrete new action, "
    "or give your final answer and end.",
)
_EMPTY = (
    "{count} replies were empty, and called no tool.",
    "Your replies are empty. Call a tool, or give your final answer in words.",
)
