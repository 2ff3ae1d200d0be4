"""Token use that leaps, or keeps multiplying."""

from dataclasses import dataclass

from ..checks import check_count, check_escalation, check_number
from ..decision import Finding, Reason
from ..history import History
from .protocol import step_numbers


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenVelocity:
    """Warns of one step far above the moving average, and stops tokens that grow exponentially."""

    warm_up: int = 3
    """Steps that only set the baseline."""
    spike_ratio: float = 4.0
    """A step this many times over both the baseline and the step before is a spike."""
    smoothing: float = 0.3
    """The weight of the newest step in the baseline."""
    growth_ratio: float = 1.25
    """Growth is exponential when a step is this many times the one before, and added more than that one did."""
    warn_after: int = 3
    """Steps of such growth in a row."""
    stop_after: int = 5

    def __post_init__(self) -> None:
        check_count(self, "warm_up")
        check_number(self, "spike_ratio", above=1)
        check_number(self, "growth_ratio", above=1)
        check_number(self, "smoothing", above=0, most=1)
        check_escalation(self, least=2)

    def __call__(self, history: History, /) -> Finding | None:
        steps = history._steps
        if len(steps) <= self.warm_up:
            return None
        latest, before = steps[-1].tokens, steps[-2].tokens
        if not latest or not before or (latest < before * self.growth_ratio and latest < before * self.spike_ratio):
            return None
        counts = [step.tokens for step in steps if step.tokens]
        if len(counts) <= self.warm_up:
            return None
        baseline = float(counts[0])
        for count in counts[1:-1]:
            baseline += self.smoothing * (count - baseline)
        growing = self._growing_steps(counts)
        if growing >= self.warn_after:
            message = f"Tokens per step have grown exponentially for {growing} steps, to {latest:,}."
        elif latest >= self.spike_ratio * max(baseline, before):
            message = f"One step used {latest:,} tokens, against a usual {baseline:,.0f}."
        else:
            return None
        return Finding(
            reason=Reason.TOKEN_VELOCITY,
            message=message,
            advice="Your token use has shot up. Do not copy earlier output forward, and read only what you need.",
            evidence={
                "tokens": latest,
                "baseline": round(baseline),
                "growing_steps": growing,
                "step_numbers": step_numbers([step for step in steps if step.tokens][-max(1, growing) :]),
            },
            may_stop=growing >= self.stop_after,
        )

    def _counts(self, history: History) -> dict[str, float]:
        return {"stop_after": self._growing_steps([step.tokens for step in history._steps if step.tokens])}

    def _growing_steps(self, counts: list[int]) -> int:
        growing = 0
        for index in range(len(counts) - 1, 0, -1):
            added = counts[index] - counts[index - 1]
            added_before = counts[index - 1] - counts[index - 2] if index > 1 else 0
            # A context that gains the same amount each step has a high ratio at first, but is only linear.
            speeds_up = added > added_before * (1 + self.growth_ratio) / 2
            if counts[index] < counts[index - 1] * self.growth_ratio or not speeds_up:
                break
            growing += 1
        return growing
