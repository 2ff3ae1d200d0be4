"""The sentences about a tuning, which the terminal and the policy file share."""

from __future__ import annotations

from ..._journal.words import counted
from .search import Figures
from .tuning import MIN_TELLING_RUNS, Tuning


def describe_runs(tuning: Tuning) -> str:
    cut = f", {tuning.cut_short:,} cut short" if tuning.cut_short else ""
    return counted(tuning.runs, "run") + cut


def describe_figures(figures: Figures) -> str:
    return f"{counted(figures.iterations, 'iteration')}, {figures.abandoned:,} abandoned"


def describe_outcome(tuning: Tuning) -> str:
    if tuning.outcome == "too_little_data":
        return (
            f"Kept as it is: too little data. It takes {MIN_TELLING_RUNS} runs that got past their first iteration "
            f"and were not cut short, and there are {tuning.telling}."
        )
    if tuning.outcome == "no_gain":
        return "Kept as it is: no other rule did better on held-out runs."
    changes = zip(tuning.rule._fields, tuning.rule_before, tuning.rule, strict=True)
    return "Tuned: " + ", ".join(f"{key} = {new} (was {old or 'off'})" for key, old, new in changes if new != old) + "."


def file_notes(tuning: Tuning) -> list[str]:
    notes = [f"{tuning.name or 'Loops without a name'}: {describe_runs(tuning)}. {describe_outcome(tuning)}"]
    if tuning.outcome == "tuned":
        notes.append(f"Before: {describe_figures(tuning.current)}. Now: {describe_figures(tuning.tuned)}.")
        if tuning.name is None:
            notes.append("They take the top-level settings, as does any loop whose name is not listed here.")
    return notes
