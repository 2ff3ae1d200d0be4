"""How far the detectors must be loosened to let a run through.

A journal holds no content, so the detectors cannot be run on it again. But among its features, each step has the
count that each threshold was compared with.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields

from ...._core.decision import Reason
from ...._core.detectors.defaults import DETECTORS_BY_NAME
from ...._core.policy import Policy
from ...._journal.format import Record

REASONS = (Reason.TOOL_REPEAT, Reason.DEAD_END, Reason.SEMANTIC_OSCILLATION, Reason.TOKEN_VELOCITY)
"""Of the stops that loosening prevents."""
# Room for new runs that go further than any recorded one.
_HEADROOM = 1.5

Setting = tuple[str, str]
"""A detector's name in a policy file, and one of its keys."""
Thresholds = dict[Setting, int]


def has_counts(steps: Sequence[Record]) -> bool:
    """A journal of release 0.2.0 has none."""
    return any("." in name for step in steps for name in step.features)


def needed_thresholds(steps: Sequence[Record], policy: Policy) -> Thresholds:
    """For each of the policy's thresholds that might stop this run, one that cannot."""
    needed: Thresholds = {}
    for setting, threshold in _thresholds_of(policy):
        name = ".".join(setting)
        # One to be above the count, and one because a step can look stale until its last call comes.
        value = math.floor(max(step.features.get(name, 0) for step in steps)) + 2
        if "stop" in name and value > max(2, threshold):
            needed[setting] = value
    return needed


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
