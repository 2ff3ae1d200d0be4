"""A guard's counts and trajectory as plain values, for checkpoints. Each table maps stored names to attributes."""

from __future__ import annotations

import copy
from typing import Any

from ..._engine.convergence import Convergence, Score, Trajectory
from ..._engine.decision import Action, State
from ..._engine.guard import Guard
from ..._engine.line_fit import LineFit
from .entries import dump_finding, load_finding

_GUARD = {
    "iterations": "iterations",
    "steps": "steps",
    "tool_calls": "tool_calls",
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_tokens": "cached_tokens",
    "cost_usd": "cost_usd",
    "started_ns": "started_ns",
    "latest_ns": "latest_ns",
    "is_last_scored": "_is_last_scored",
    "is_stopped": "is_stopped",
}
_TRAJECTORY = {
    "value": "value",
    "higher_is_better": "higher_is_better",
    "target": "target",
    "gain": "gain",
    "best_value": "best_value",
    "best_iteration": "best_iteration",
    "best_output_ref": "best_output_ref",
    "progressed": "progressed",
    "level": "_level",
    "progress_level": "_progress_level",
    "smoothed": "_smoothed",
    "peak_smoothed": "_peak_smoothed",
    "idle": "_idle",
    "falls_in_a_row": "_falls_in_a_row",
    "reversals": "_reversals",
    "has_fallen": "_has_fallen",
    "rising": "_rising",
}
_FITS = {"overall": "_overall", "since_progress": "_since_progress"}
_FIT = {"count": "count", "mean": "_mean", "sum_xy": "_sum_xy", "sum_yy": "_sum_yy"}


def dump_guard(guard: Guard) -> dict[str, Any]:
    return {
        **_read(guard, _GUARD),
        "action": guard.action.value,
        "finding": dump_finding(guard.finding),
        "warning": dump_finding(guard._convergence_warning),
        "trajectory": guard.trajectory and _dump_trajectory(guard.trajectory),
    }


def load_guard(guard: Guard, saved: dict[str, Any]) -> None:
    _write(guard, _GUARD, saved)
    guard.action, guard.finding = Action(saved["action"]), load_finding(saved["finding"])
    guard._convergence_warning = load_finding(saved["warning"])
    if saved["trajectory"]:
        guard.trajectory = _load_trajectory(saved["trajectory"], guard.policy.convergence)
        guard.state = guard.trajectory.state


def copy_trajectory(trajectory: Trajectory) -> Trajectory:
    other = copy.copy(trajectory)
    other._overall, other._since_progress = copy.copy(other._overall), copy.copy(other._since_progress)
    return other


def _dump_trajectory(trajectory: Trajectory) -> dict[str, Any]:
    fits = {name: fit and _read(fit, _FIT) for name, fit in _read(trajectory, _FITS).items()}
    return {**_read(trajectory, _TRAJECTORY), **fits, "state": trajectory.state.value}


def _load_trajectory(saved: dict[str, Any], settings: Convergence) -> Trajectory:
    trajectory = Trajectory(settings, Score(saved["value"]), 0)
    _write(trajectory, _TRAJECTORY, saved)
    trajectory.state = State(saved["state"])
    for name, attribute in _FITS.items():
        if saved[name]:
            _write(fit := LineFit(), _FIT, saved[name])
            setattr(trajectory, attribute, fit)
    return trajectory


def _read(source: object, table: dict[str, str]) -> dict[str, Any]:
    return {name: getattr(source, attribute) for name, attribute in table.items()}


def _write(target: object, table: dict[str, str], saved: dict[str, Any]) -> None:
    for name, attribute in table.items():
        setattr(target, attribute, saved[name])
