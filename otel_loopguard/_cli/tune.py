"""`loopguard tune`."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._engine.checks import PolicyError
from .._policy_file import resolve_policy
from .._toml import TomlError, read_toml
from .output import fail, plain, print_json, stderr, stdout, warn
from .replay import showing_progress

if TYPE_CHECKING:
    from .._tune.search import Figures
    from .._tune.tuning import Tuning

commands = typer.Typer()

# The middle of the range in which benchmarks/tune.py meets its target on resampled data.
DEFAULT_MISS_COST = 30.0

_NO_RUNS = (
    "There is no loop with an error signal or a score in these files, so there is nothing to tune. "
    "Set loopguard.error_signal or loopguard.score on each attempt's span."
)
_CUT_SHORT = (
    "Runs that a guard stopped, or whose end was not recorded, cannot show what would have come next, so they never "
    "count in favour of an earlier stop. Record with LOOPGUARD_MODE=observe to learn from every run."
)


@commands.command()
def tune(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Journals, and any file that replay reads.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The policy file to write. Without it, nothing is written.")
    ] = None,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The current policy file. Defaults to LOOPGUARD_POLICY.")
    ] = None,
    miss_cost: Annotated[
        float, typer.Option(metavar="N", help="How many iterations an abandoned improvement is worth.")
    ] = DEFAULT_MISS_COST,
    force: Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line, for each loop name.")] = False,
) -> None:
    """Learn when to stop each scored loop from its recorded runs."""
    from .._journal.format import JournalError
    from .._recordings.errors import RecordingError
    from .._tune import inputs, policy_text, tuning

    if not math.isfinite(miss_cost) or miss_cost < 0:
        fail(f"--miss-cost must be a number of iterations, 0 or more, not {miss_cost:g}.")
    if output is not None:
        _check_output(output, files, may_replace=force)
    source = policy or os.environ.get("LOOPGUARD_POLICY")
    try:
        settings = resolve_policy(policy)
        current = read_toml(Path(source)) if source else {}
        with showing_progress() as progress:
            runs, warnings = inputs.read_runs(files, settings, progress)
            tunings = tuning.tune(runs, settings, miss_cost, progress)
    except (PolicyError, TomlError, RecordingError, JournalError) as error:
        fail(error)
    for message in (*warnings, *([_CUT_SHORT] if any(each.cut_short for each in tunings) else [])):
        warn(message)
    if not tunings:
        fail(_NO_RUNS)
    if as_json:
        for each in tunings:
            print_json(each.to_dict(miss_cost))
    else:
        _show(tunings, miss_cost)
    if output is None:
        stderr.print("To write this as a policy, add --output loopguard.toml.", soft_wrap=True)
        return
    try:
        policy_text.write_policy(output, policy_text.policy_text(current, settings, tunings, miss_cost))
    except (OSError, PolicyError) as error:
        fail(f"Cannot write {output}: {getattr(error, 'strerror', None) or error}.")
    to_enforce = ', and the mode to "enforce"' if settings.mode == "observe" else ""
    stderr.print(plain(f"Wrote {output}. To use it, set LOOPGUARD_POLICY to its path{to_enforce}."), soft_wrap=True)


def _check_output(output: Path, files: Sequence[str], *, may_replace: bool) -> None:
    try:
        if output.is_dir():
            fail(f"{output} is a directory. Give --output a file, such as {output / 'loopguard.toml'}.")
        if not output.parent.is_dir():
            fail(f"Cannot write {output}: there is no directory {output.parent}.")
        if output.is_file() and any(Path(each).exists() and output.samefile(each) for each in files):
            fail(f"{output} is one of the recordings. Give --output another file.")
        if output.is_file() and not may_replace:
            fail(f"{output} exists already. Give --output another file, or add --force to replace it.")
    except OSError as error:
        fail(f"Cannot use {error.filename}: {error.strerror}.")


def _show(tunings: Sequence[Tuning], miss_cost: float) -> None:
    from .._tune.search import FOLDS, total
    from .._tune.tuning import OTHER_MISS_COSTS
    from .._tune.wording import describe_outcome, describe_runs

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
