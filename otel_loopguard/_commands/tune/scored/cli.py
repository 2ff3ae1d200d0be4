"""`loopguard tune` for loops that have an error signal or a score."""

from collections.abc import Sequence
from dataclasses import replace

from ...._core.policy import Policy
from ...._core.words import counted
from ...._journal.runs import scored_runs
from ...output import fail, print_json, say, warn
from ...replay.cli import showing_progress
from ..policy_text import Table, TunedPolicy
from ..runs import read_runs
from .cases import gather
from .search import FOLDS, Figures, total
from .tuning import MIN_USABLE_RUNS, Tuning, tuned_settings

_NO_RUNS = (
    "There is no loop with an error signal or a score in these files, so there is nothing to tune. "
    "Set loopguard.error_signal or loopguard.score on each attempt's span. To tune agents, add --false-stop-rate 0.02."
)
_CUT_SHORT = (
    "Runs that a guard stopped, or whose end was not recorded, cannot show what would have come next, so they never "
    "count in favour of an earlier stop. Record with LOOPGUARD_MODE=observe to learn from every run."
)


def tune_scored(files: Sequence[str], policy: Policy, current: Table, miss_cost: float, as_json: bool) -> TunedPolicy:
    # Only scores count here, so no judge is sent a recording's content.
    loops = {name: replace(each, judge=None) for name, each in policy.loops.items()}
    with showing_progress() as progress:
        runs = read_runs(files, replace(policy, judge=None, loops=loops), scored_runs, progress)
        cases, incomplete = gather(runs, policy)
        names = sorted(cases, key=lambda name: name or "")
        tunings = [Tuning(name, cases[name], policy._for(name), miss_cost, progress) for name in names]
    if incomplete:
        warn(f"Runs that lack some of their iterations in the journal were left out: {incomplete}")
    if any(each.cut_short for each in tunings):
        warn(_CUT_SHORT)
    if not tunings:
        fail(_NO_RUNS)
    if as_json:
        for each in tunings:
            print_json(each.to_dict())
    else:
        _show(tunings, miss_cost)
    method = f"counting an abandoned improvement as {miss_cost:g} iterations, and cross-validated in {FOLDS} folds"
    notes = [line for each in tunings for line in _file_notes(each)]
    return TunedPolicy(tuned_settings(current, policy, tunings), method, notes)


def _show(tunings: Sequence[Tuning], miss_cost: float) -> None:
    def show_table(title: str, rows: dict[str, Figures]) -> None:
        say(title, "bold")
        say(f"  {'':26}{'iterations':>12}{'abandoned':>11}{'cost':>12}")
        for label, row in rows.items():
            say(f"  {label:26}{row.iterations:>12,}{row.abandoned:>11,}{row.cost(miss_cost):>12,.0f}")

    for each in tunings:
        rows = {"current policy": each.current, f"best fixed cap ({each.cap or 'none'})": each.fixed_cap}
        if each.outcome != "too_little_data":
            rows["tuned"] = each.tuned
        show_table(_heading(each), rows)
        say(f"  {_describe_outcome(each)}", "green" if each.outcome == "tuned" else "")
        say()
    if any(each.outcome != "too_little_data" for each in tunings):
        rows = {
            "current policy": total(each.current for each in tunings),
            "best fixed cap of each": total(each.fixed_cap for each in tunings),
            "tuned": total(each.tuned for each in tunings),
        }
        for other in (miss_cost / 3, miss_cost * 3):
            rows[f"with --miss-cost {other:.3g}"] = total(each.tuned_for(other) for each in tunings)
        show_table("All loops", rows)
        say()
    say(
        f"A run is abandoned when it is stopped before its best iteration. The cost is iterations + {miss_cost:g} x "
        f"abandoned. Each run is scored under a rule that was chosen without it ({FOLDS}-fold cross-validation)."
    )


def _heading(tuning: Tuning) -> str:
    cut = f", {tuning.cut_short:,} cut short" if tuning.cut_short else ""
    return f"{tuning.title}: {counted(tuning.runs, 'run')}{cut}"


def _describe_figures(figures: Figures) -> str:
    return f"{counted(figures.iterations, 'iteration')}, {figures.abandoned:,} abandoned"


def _describe_outcome(tuning: Tuning) -> str:
    if tuning.outcome == "too_little_data":
        return (
            f"Kept as it is: too little data. It takes {MIN_USABLE_RUNS} runs that got past their first iteration "
            f"and were not cut short, and there are {tuning.usable}."
        )
    if tuning.outcome == "no_gain":
        return "Kept as it is: no other rule did better on held-out runs."
    changes = zip(tuning.rule._fields, tuning.rule_before, tuning.rule, strict=True)
    return "Tuned: " + ", ".join(f"{key} = {new} (was {old or 'off'})" for key, old, new in changes if new != old) + "."


def _file_notes(tuning: Tuning) -> list[str]:
    notes = [f"{_heading(tuning)}. {_describe_outcome(tuning)}"]
    if tuning.outcome == "tuned":
        notes.append(f"Before: {_describe_figures(tuning.current)}. Now: {_describe_figures(tuning.tuned)}.")
        if tuning.name is None:
            notes.append("They take the top-level settings, as does any loop whose name is not listed here.")
    return notes
