"""How far the detectors must be loosened to let a run through.

A journal holds no content, so the detectors cannot be run on it again. But each can only count steps that have
certain features, and so the features give a count that it cannot have passed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import pairwise

from ..._engine.decision import Reason
from ..._engine.detectors.defaults import DETECTORS_BY_NAME
from ..._engine.detectors.token_velocity import TokenVelocity
from ..._engine.policy import Policy
from ..._journal.runs import RunStep

REASONS = (Reason.TOOL_REPEAT, Reason.DEAD_END, Reason.SEMANTIC_OSCILLATION, Reason.TOKEN_VELOCITY)
"""Of the stops that loosening prevents."""
# Room for new runs that go further than any recorded one.
_HEADROOM = 1.5

Setting = tuple[str, str]
"""A detector's name in a policy file, and one of its keys."""
Thresholds = dict[Setting, int]
_Features = Mapping[str, float]


def needed_thresholds(steps: Sequence[RunStep], policy: Policy) -> Thresholds:
    """For each of the policy's thresholds that might stop this run, one that cannot."""
    features = [step.features for step in steps]
    repeats = _longest_streak(bool(each["repeated_calls"] and each["repeated_results"]) for each in features)
    idle = _longest_streak(
        not each["calls"] or bool(each["stale_steps"] and each["repeated_calls"]) for each in features
    )
    counts = {
        ("tool_repeat", "stop_after"): repeats + 1,
        ("tool_repeat", "cycle_stop_after"): (repeats + 1) // 2 + 1,
        ("dead_end", "stop_after"): _most_futile(features) + 1,
        ("semantic_oscillation", "stop_after"): idle,
        ("semantic_oscillation", "runaway_stop_after"): sum(each["runaway"] for each in features),
        ("token_velocity", "stop_after"): _longest_growth(steps, policy),
        ("long_stall", "stop_after"): max(each["stale_steps"] for each in features),
        ("long_stall", "failure_stop_after"): max(each["times_seen"] for each in features) + 1,
    }
    # One to be above the count, and one because a step can look stale until its last call comes.
    needed = {setting: math.ceil(count) + 2 for setting, count in counts.items()}
    current = dict(_thresholds_of(policy))
    return {setting: value for setting, value in needed.items() if value > current.get(setting, value)}


def covering(needs: Iterable[Thresholds]) -> Thresholds:
    """Thresholds that let all those runs through, with room to spare."""
    loosened: Thresholds = {}
    for need in needs:
        for setting, value in need.items():
            loosened[setting] = max(loosened.get(setting, 0), math.ceil(value * _HEADROOM))
    return loosened


def covers(loosened: Thresholds, need: Thresholds) -> bool:
    return all(loosened.get(setting, 0) >= value for setting, value in need.items())


def detector_settings(loosened: Thresholds, policy: Policy) -> dict[str, dict[str, int]]:
    """As a policy file has them. Each warning moves with its stop."""
    current = dict(_thresholds_of(policy))
    settings: dict[str, dict[str, int]] = {}
    for (name, stop), value in sorted(loosened.items()):
        table, warn = settings.setdefault(name, {}), stop.replace("stop", "warn")
        if (name, warn) in current:
            table[warn] = current[name, warn] + value - current[name, stop]
        table[stop] = value
    return settings


def _thresholds_of(policy: Policy) -> Iterator[tuple[Setting, int]]:
    for name, default in DETECTORS_BY_NAME.items():
        for detector in policy.detectors:
            if type(detector) is type(default):
                keys = (each.name for each in fields(detector))  # type: ignore[arg-type]
                yield from (((name, key), getattr(detector, key)) for key in keys if key.endswith("_after"))


def _longest_streak(flags: Iterable[bool]) -> int:
    longest = streak = 0
    for flag in flags:
        streak = streak + 1 if flag else 0
        longest = max(longest, streak)
    return longest


def _most_futile(features: Iterable[_Features]) -> int:
    """`DeadEnd` counts a stale step once at most, or twice if it repeats a call, until some work is done."""
    most = count = 0
    for each in features:
        if each["changes"] or each["waiting"] or (each["repeated_calls"] and not each["stale_steps"]):
            count = 0
        elif each["stale_steps"]:
            count += 2 if each["repeated_calls"] else 1
            most = max(most, count)
    return most


def _longest_growth(steps: Sequence[RunStep], policy: Policy) -> int:
    ratio = min((each.growth_ratio for each in policy.detectors if isinstance(each, TokenVelocity)), default=math.inf)
    tokens = (step.tokens for step in steps if step.tokens)
    return _longest_streak(after >= before * ratio for before, after in pairwise(tokens))
