"""The sentences about an agent's tuning, which the terminal and the policy file share."""

from __future__ import annotations

from collections.abc import Iterator

from ...._core.words import counted, percent
from .guards import Figures, successes_needed
from .tuning import AgentTuning

_LEFT_OUT = {
    "no_outcome": "have no outcome. Set loopguard.success on each run's span, or use `loopguard feedback`",
    "incomplete": (
        "lack steps or their features, as in a journal from before version 0.2, or have each step twice, as when "
        "they are in both a journal and a recording"
    ),
    "enforced": (
        "were recorded while stops were enforced, so those that finished are no fair sample. Record with "
        "LOOPGUARD_MODE=observe, or set unenforced_share"
    ),
    "cut_short": "were cut short by a hard limit or by hand, so the promise says nothing of runs like them",
}


def title(tuning: AgentTuning) -> str:
    outcomes = f"{tuning.current.successes:,} succeeded, {tuning.failures:,} failed"
    left_out = f", {sum(tuning.left_out.values()):,} left out" if tuning.left_out else ""
    return f"{_name(tuning)}: {counted(tuning.runs, 'run')} ({outcomes}{left_out})"


def warnings(tuning: AgentTuning) -> Iterator[str]:
    for cause, count in tuning.left_out.items():
        yield f"{_name(tuning)}: left out {count:,} of {counted(tuning.runs, 'run')}. They {_LEFT_OUT[cause]}."
    if tuning.has_other_policy:
        yield f"{_name(tuning)}: these runs were recorded under a tuned policy. Give that file as --policy."


def describe_outcome(tuning: AgentTuning) -> Iterator[str]:
    rate, successes = rate_words(tuning.rate), tuning.current.successes
    fixed = ", ".join(f"{reason} {count:,}" for reason, count in tuning.fixed_stops.items())
    if tuning.outcome == "too_little_data":
        needed = successes_needed(tuning.rate)
        yield (
            f"Kept as it is, and nothing is promised: too little data. A rate of {rate} takes "
            f"{counted(needed, 'successful run')}, which is {needed - successes:,} more."
        )
    elif tuning.outcome == "no_promise":
        yield (
            f"Kept as it is, and nothing is promised: limits that tune leaves alone stop too many of the {successes:,} "
            f"successful runs ({fixed}). Raise them, or ask for a higher rate."
        )
    else:
        yield f"Tuned to stop at most {rate} of the runs that would have succeeded, on average, in runs like these."
        yield from _changes(tuning)
        if fixed:
            yield f"That includes the successful runs stopped by limits that tune leaves alone ({fixed})."
    if tuning.suggested_budget:
        limits = " and ".join(f"{key} = {value}" for key, value in tuning.suggested_budget.items())
        yield f"Suggested budget, not applied: {limits}. That is about 1.5 times the most that a successful run used."


def file_notes(tuning: AgentTuning) -> list[str]:
    notes = [f"{title(tuning)}. {' '.join(describe_outcome(tuning))}"]
    tuned = next((each.tuned for each in tuning.trade_offs if each.rate == tuning.rate), None)
    if tuning.outcome == "tuned" and tuned is not None:
        notes.append(f"Before: {_figures(tuning.current)}. Now, cross-validated: {_figures(tuned)}.")
    return notes


def rate_words(rate: float) -> str:
    return f"{100 * rate:.4g}%"


def _changes(tuning: AgentTuning) -> Iterator[str]:
    settings = tuning.settings
    risk = settings["risk"]
    if "stop_at" in risk:
        yield f"A risk score warns at {risk['warn_at']} and stops at {risk['stop_at']}."
    elif "stop_after" in risk:
        yield f"A run stops after {risk['stop_after']:,} steps, since no risk score saved more than that."
    else:
        yield "No rule is added, since none saved more steps within that rate."
    if "detectors" in settings:
        yield f"Loosened to let successful runs through: {', '.join(settings['detectors'])}."
    if "budget" in settings:
        yield f"max_steps is raised to {settings['budget']['max_steps']}, since successful runs reached the default."


def _figures(figures: Figures) -> str:
    stopped, saved = percent(figures.false_stops, figures.successes), percent(figures.saved_steps, figures.failed_steps)
    return f"{stopped} of successful runs stopped, {saved} of failed runs' steps saved"


def _name(tuning: AgentTuning) -> str:
    return tuning.name or "Agents without a name"
