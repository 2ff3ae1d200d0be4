"""The text of a loop's latest steps. It stays in this process, and is no part of the loop's state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from .decision import Excerpt
from .detectors.defaults import DEFAULT_DETECTORS
from .detectors.semantic_oscillation import SemanticOscillation
from .history import StepRecord
from .judge.review import Opinion
from .policy import Policy
from .steps import Round, Step
from .text import MAX_EXAMINED

_FEWEST_STEPS = 16
_MOST_STEPS = 256
_KEPT_FOR_A_JUDGE = 32_000
_BUILT_IN = frozenset(map(type, DEFAULT_DETECTORS))


class RecentText:
    """Empty unless something reads it. It has only the steps of the current turn that this process saw."""

    __slots__ = ("clearings", "excerpt", "opinion", "requests", "rounds", "steps")

    def __init__(self, clearings: int = 0) -> None:
        self.clearings = clearings
        """This alone is saved, so that a process can tell whether another has begun the history afresh."""
        self.excerpt: Excerpt | None = None
        """For the loop's warning or stop."""
        self.steps: list[Step] = []
        self.rounds: list[Round] = []
        self.requests: tuple[str, ...] = ()
        """The user's first message and latest, for a judge."""
        self.opinion: Opinion | None = None
        """The judge's words on the loop's warning or stop."""

    def copy(self) -> RecentText:
        copied = RecentText(self.clearings)
        copied.steps = [*self.steps[:-1], *map(replace, self.steps[-1:])]  # only the newest still changes
        copied.rounds, copied.requests = list(self.rounds), self.requests
        return copied

    def clear(self) -> None:
        self.steps, self.rounds, self.clearings = [], [], self.clearings + 1

    def step_of(self, record: StepRecord, policy: Policy) -> Step:
        """The newest step, which is begun here if it is not yet."""
        if self.steps and self.steps[-1].number > record.number:
            self.clear()
        if not self.steps or self.steps[-1].number != record.number:
            self.steps = [*self.steps[1 - _length(policy) :], Step(record.number)]
        return self.steps[-1]

    def describe(self, record: StepRecord, features: Mapping[str, float], policy: Policy) -> None:
        step = self.step_of(record, policy)
        step.tokens, step.waited_seconds, step.is_reply = record.tokens, record.waited_seconds, record.is_reply
        step.features = dict(features)

    def add_request(self, text: str | None) -> None:
        if text and text not in self.requests:
            self.requests = (*self.requests[:1], text)

    def add_round(self, round_: Round, policy: Policy) -> None:
        self.rounds = [*self.rounds[1 - _length(policy) :], round_]


def reads_steps(policy: Policy) -> bool:
    return bool(policy.detectors or policy.risk.weights or policy.judge)


def reads_text(policy: Policy) -> bool:
    """Whether a judge or any of the user's own code reads the history."""
    return policy.judge is not None or (
        policy.detectors is not DEFAULT_DETECTORS and any(map(needs_text, policy.detectors))
    )


def kept_length(policy: Policy) -> int:
    """A judge is shown where two long texts differ, which may be in the middle."""
    return _KEPT_FOR_A_JUDGE if policy.judge else MAX_EXAMINED


def needs_text(detector: object) -> bool:
    return type(detector) not in _BUILT_IN or (type(detector) is SemanticOscillation and detector.embedder is not None)


def _length(policy: Policy) -> int:
    needs = [_FEWEST_STEPS]
    for detector in policy.detectors:
        # Twice a threshold leaves room for the steps that a streak skips.
        stop_after = getattr(detector, "stop_after", None) if type(detector) not in _BUILT_IN else None
        needs.append(getattr(detector, "steps_needed", 2 * stop_after if isinstance(stop_after, int) else 0))
    return min(max(needs), _MOST_STEPS)
