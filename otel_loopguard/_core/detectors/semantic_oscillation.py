"""Replies that circle in other words, say nothing, or repeat themselves without end."""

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
from ..history import Grade, History, StepRecord
from .protocol import step_numbers

_WORD_THRESHOLD = 0.6
_EMBEDDING_THRESHOLD = 0.7
_CACHED_EMBEDDINGS = 512
_STEPS_FOR_EACH_RUNAWAY = 3
_PATIENCE_WITH_REWORDING = 3


class Embedder(Protocol):
    """Any callable that turns a text into a vector. It runs inside a span hook."""

    def __call__(self, text: str, /) -> Iterable[float]: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class SemanticOscillation:
    """Finds a model that keeps saying the same things, and calls no tool."""

    warn_after: int = 4
    """Replies that restate an earlier one, or are empty."""
    stop_after: int = 7
    """Replies that are empty or repeat one word for word. It takes three times as many that only restate one."""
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
        return 2 * _PATIENCE_WITH_REWORDING * self.stop_after if self.embedder else 0

    def __call__(self, history: History, /) -> Finding | None:
        if not history._steps:
            return None
        latest = history._steps[-1]
        if latest.is_runaway:
            return self._runaway(history)
        if not _is_talk(latest):
            return None
        if self.embedder is None:
            threshold = self.threshold or _WORD_THRESHOLD
            likeness = [(step.number, step.restated) for step in history._streak(_is_talk)]
        else:
            threshold = self.threshold or _EMBEDDING_THRESHOLD
            likeness = _by_embedding(history, self.embedder)
        restated = _recent_restatements(likeness, threshold)
        if not restated or restated[-1][0] != latest.number:
            return None
        # The count of futile steps reaches further back than the history, and into earlier turns.
        count = max(len(restated), int(latest.futile_count))
        if count < self.warn_after:
            return None
        is_sure = _sure_steps(history) >= min(count, self.stop_after)
        message, advice = _EMPTY if is_sure and latest.is_empty else _CIRCLING
        similarity = round(sum(value for _, value in restated) / len(restated), 2)
        numbers = step_numbers(StepRecord(number) for number, _ in restated)
        return Finding(
            reason=Reason.SEMANTIC_OSCILLATION,
            message=message.format(count=count),
            advice=advice,
            evidence={"steps": count, "step_numbers": numbers, "similarity": similarity},
            may_stop=count >= self.stop_after * (1 if is_sure else _PATIENCE_WITH_REWORDING),
            is_doubtful=not is_sure,
        )

    def _counts(self, history: History) -> dict[str, float]:
        latest = history._steps[-1]
        if latest.is_runaway:
            return {"runaway_stop_after": len(self._runaways(history))}
        if not _is_talk(latest):
            return {}
        return {"stop_after": max(_sure_steps(history), latest.futile_count / _PATIENCE_WITH_REWORDING)}

    def _runaways(self, history: History) -> list[StepRecord]:
        recent = history._steps[-_STEPS_FOR_EACH_RUNAWAY * self.runaway_stop_after :]
        return [step for step in recent if step.is_runaway]

    def _runaway(self, history: History) -> Finding:
        steps = self._runaways(history)
        which = "A reply" if len(steps) == 1 else f"{len(steps)} recent replies"
        return Finding(
            reason=Reason.SEMANTIC_OSCILLATION,
            message=f"{which} ended in one passage, repeated over and over.",
            advice="Your reply broke down into repeating itself. Do not continue it. Start again, and be brief.",
            evidence={"pattern": "runaway_reply", "steps": len(steps), "step_numbers": step_numbers(steps)},
            may_stop=len(steps) >= self.runaway_stop_after,
        )


def _is_talk(step: StepRecord) -> bool:
    return step.is_reply and step.grade is not Grade.PATIENT


def _sure_steps(history: History) -> int:
    """Replies in a row that were empty, or had come before word for word."""
    return len(history._streak(lambda step: _is_talk(step) and (step.is_empty or step.is_verbatim)))


def _by_embedding(history: History, embedder: Embedder) -> list[tuple[int, float]]:
    embed = _Embedding(embedder)
    likeness: list[tuple[int, float]] = []
    texts: list[str] = []
    # Only the records have the steps of other processes, whose replies do not end the talk.
    breaks = [step.number for step in history._steps if not step.is_reply]
    breaks += [step.number for step in history.steps if not step.is_reply or step.features["waiting"]]
    last_break = max(breaks, default=0)
    for step in (step for step in history.steps if step.number > last_break):
        if step.thought and not step.thought.isspace():
            likeness.append((step.number, max((_cosine(embed, step.thought, text) for text in texts), default=0.0)))
            texts.append(step.thought)
        else:
            likeness.append((step.number, step.features["restated"]))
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


def _recent_restatements(likeness: list[tuple[int, float]], threshold: float) -> list[tuple[int, float]]:
    """Those since the last two fresh steps in a row. One fresh wording does not break a circle."""
    restated: list[tuple[int, float]] = []
    was_fresh = False
    for number, value in likeness:
        is_fresh = value < threshold
        if not is_fresh:
            restated.append((number, value))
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
