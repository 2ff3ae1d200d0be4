"""Whether an agent's recent runs still resemble those that its policy was tuned on."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._core.policy import Policy
from ..._core.risk import Risk, RiskWatch
from ..._core.words import percent
from ..journal import Journal
from ..loop_views import View
from ..runs import FinishedRun, finished_runs

_RECENT_RUNS = 200
_LEAST_RUNS = 30
# A change must be both too large for chance and large enough to matter.
_STANDARD_ERRORS = 3.0
_LEAST_CHANGE = 0.1
_CHANCE = 0.01


class Shape(NamedTuple):
    steps: int
    opening: float
    """The characters that the model wrote in the first step, which no stop can have changed."""


class RiskSteps(NamedTuple):
    was_warned: bool
    stopped_at: int | None


def shape_of(run: FinishedRun) -> Shape:
    return Shape(len(run.steps), run.steps[0].features.get("characters_written", 0.0))


def risk_steps(run: FinishedRun, risk: Risk) -> RiskSteps:
    """What `risk` does with the run before its last step."""
    watch, was_warned = RiskWatch(), False
    for number, step in enumerate(run.steps[:-1] if risk.weights or risk.stop_after else (), 1):
        watch.update(risk, number, step.features)
        was_warned = was_warned or watch.finding is not None
        if watch.is_final:
            return RiskSteps(True, number)
    return RiskSteps(was_warned, None)


def baseline_of(shapes: Sequence[Shape], warned: int, rate: float) -> dict[str, float]:
    """For `Risk.baseline`."""
    steps, opening = (statistics.median_low(column) for column in zip(*shapes, strict=True))
    return {
        "false_stop_rate": rate,
        "runs": len(shapes),
        "warned_share": round(warned / len(shapes), 3),
        "median_steps": steps,
        "longer_share": round(statistics.fmean(shape.steps > steps for shape in shapes), 3),
        "median_opening": opening,
        "wordier_share": round(statistics.fmean(shape.opening > opening for shape in shapes), 3),
    }


def drift_of(journal: Journal, policy: Policy, since: float | None = None) -> list[View]:
    """One row for each measure that has moved, of each agent whose policy has a baseline."""
    rows: list[View] = []
    for name, own in ((None, policy), *policy.loops.items()):
        if own.risk.baseline.get("runs", 0) >= 1:
            recent = finished_runs(journal, name=name, latest=_RECENT_RUNS)
            runs = [run for run in recent if run.name == name and run.started >= (since or 0) and _is_measured(run)]
            for change in (*_changed_shares(runs, own.risk), *_too_many_false_stops(runs, own.risk)):
                message = f"{name or 'Agents without a name'}: {change['message']}."
                rows.append({"name": name, **change, "message": message})
    return rows


def _is_measured(run: FinishedRun) -> bool:
    return run.is_agent and run.is_whole and bool(run.steps) and all(step.features for step in run.steps)


def _changed_shares(runs: Sequence[FinishedRun], risk: Risk) -> Iterator[View]:
    if len(runs) < _LEAST_RUNS:
        return
    baseline, shapes = risk.baseline, [shape_of(run) for run in runs]
    steps, opening = baseline.get("median_steps", 0), baseline.get("median_opening", 0)
    warned = [risk_steps(run, risk).was_warned for run in runs]
    # What is true of each run, and whether it might have become true had a stop not cut the run short.
    measures = {
        "warned_share": ("drew a warning from the tuned rule", warned, True),
        "longer_share": (f"took over {steps:,.0f} steps", [shape.steps > steps for shape in shapes], True),
        "wordier_share": (
            f"began with over {opening:,.0f} characters from the model",
            [shape.opening > opening for shape in shapes],
            False,
        ),
    }
    for measure, (words, flags, is_hidden_by_stops) in measures.items():
        least = statistics.fmean(flags)
        unknown = (is_hidden_by_stops and run.was_cut_short and not flag for run, flag in zip(runs, flags, strict=True))
        then = baseline.get(measure, least)
        nearest = min(max(then, least), least + statistics.fmean(unknown))
        if _differs(then, baseline["runs"], nearest, len(runs)):
            words = f"{percent(least, 1)} of the last {len(runs)} runs {words}, against {percent(then, 1)} when tuned"
            yield {"message": words, "measure": measure, "then": then, "now": round(least, 3), "runs": len(runs)}


def _differs(then: float, runs_then: float, now: float, runs_now: int) -> bool:
    pooled = (then * runs_then + now * runs_now) / (runs_then + runs_now)
    error = math.sqrt(max(0.0, pooled * (1 - pooled)) * (1 / runs_then + 1 / runs_now))
    return abs(now - then) >= max(_LEAST_CHANGE, _STANDARD_ERRORS * error)


def _too_many_false_stops(runs: Sequence[FinishedRun], risk: Risk) -> Iterator[View]:
    """Counts false stops among the successful runs that nothing was enforced on."""
    rate = risk.baseline.get("false_stop_rate", 1)
    successes = [run for run in runs if run.success and not run.was_enforced]
    stopped, count = sum(risk_steps(run, risk).stopped_at is not None for run in successes), len(successes)
    if not 0 < rate < 1:
        return
    chance = sum(math.comb(count, n) * rate**n * (1 - rate) ** (count - n) for n in range(stopped, count + 1))
    if chance < _CHANCE:
        words = (
            f"the tuned rule would stop {stopped} of the last {count} successful runs that were free to finish, "
            f"against a promise of {percent(rate, 1)}"
        )
        now = round(stopped / count, 3)
        yield {"message": words, "measure": "false_stop_rate", "then": rate, "now": now, "runs": count}
