"""`loopguard tune` for loops that have an error signal or a score."""

from __future__ import annotations

from collections.abc import Sequence

from .._engine.policy import Policy
from .._tune.policy_text import Table, TunedPolicy
from .._tune.scored.inputs import read_runs
from .._tune.scored.search import FOLDS, Figures, total
from .._tune.scored.settings import tuned_settings
from .._tune.scored.tuning import OTHER_MISS_COSTS, Tuning, tune
from .._tune.scored.wording import describe_outcome, describe_runs, file_notes
from .output import fail, plain, print_json, stdout, warn
from .replay import showing_progress

_NO_RUNS = (
    "There is no loop with an error signal or a score in these files, so there is nothing to tune. "
    "Set loopguard.error_signal or loopguard.score on each attempt's span. To tune agents, add --false-stop-rate 0.02."
)
_CUT_SHORT = (
    "Runs that a guard stopped, or whose end was not recorded, cannot show what would have come next, so they never "
    "count in favour of an earlier stop. Record with LOOPGUARD_MODE=observe to learn from every run."
)


def tune_scored(
    files: Sequence[str], policy: Policy, current: Table, miss_cost: float, *, as_json: bool
) -> TunedPolicy:
    with showing_progress() as progress:
        runs, warnings = read_runs(files, policy, progress)
        tunings = tune(runs, policy, miss_cost, progress)
    for message in (*warnings, *([_CUT_SHORT] if any(each.cut_short for each in tunings) else [])):
        warn(message)
    if not tunings:
        fail(_NO_RUNS)
    if as_json:
        for each in tunings:
            print_json(each.to_dict(miss_cost))
    else:
        _show(tunings, miss_cost)
    method = f"counting an abandoned improvement as {miss_cost:g} iterations, and cross-validated in {FOLDS} folds"
    notes = [note for each in tunings for note in file_notes(each)]
    return TunedPolicy(tuned_settings(current, policy, tunings), method, notes)


def _show(tunings: Sequence[Tuning], miss_cost: float) -> None:
    def show_table(title: str, rows: dict[str, Figures]) -> None:
        stdout.print(plain(title, "bold"), soft_wrap=True)
        stdout.print(f"  {'':26}{'iterations':>12}{'abandoned':>11}{'cost':>12}", soft_wrap=True)
        for label, row in rows.items():
            stdout.print(
                f"  {label:26}{row.iterations:>12,}{row.abandoned:>11,}{row.cost(miss_cost):>12,.0f}", soft_wrap=True
            )

    for each in tunings:
        rows = {"current policy": each.current, f"best fixed cap ({each.cap or 'none'})": each.fixed_cap}
        if each.outcome != "too_little_data":
            rows["tuned"] = each.tuned
        show_table(f"{each.name or 'Loops without a name'}: {describe_runs(each)}", rows)
        style = "green" if each.outcome == "tuned" else ""
        stdout.print(plain(f"  {describe_outcome(each)}", style), end="\n\n", soft_wrap=True)
    if any(each.outcome != "too_little_data" for each in tunings):
        rows = {
            "current policy": total(each.current for each in tunings),
            "best fixed cap of each": total(each.fixed_cap for each in tunings),
            "tuned": total(each.tuned for each in tunings),
        }
        for index, factor in enumerate(OTHER_MISS_COSTS):
            rows[f"with --miss-cost {miss_cost * factor:.3g}"] = total(
                each.at_other_miss_costs[index] for each in tunings
            )
        show_table("All loops", rows)
        stdout.print()
    stdout.print(
        f"A run is abandoned when it is stopped before its best iteration. The cost is iterations + {miss_cost:g} x "
        f"abandoned. Each run is scored under a rule that was chosen without it ({FOLDS}-fold cross-validation).",
        soft_wrap=True,
    )
