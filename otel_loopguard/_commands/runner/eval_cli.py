"""`loopguard eval`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..output import fail, print_json, say, warn

if TYPE_CHECKING:
    from .predictions import Scores

_COLUMNS_HELP = "Columns: id, predicted, and any of actual, prob, stake, odds, result."


def evaluate(
    file: Annotated[Path, typer.Argument(metavar="FILE.csv", help=_COLUMNS_HELP)],
    min_accuracy: Annotated[
        float | None, typer.Option(metavar="X", help="Exit with 1 when the accuracy is under this, from 0 to 1.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as one JSON object.")] = False,
) -> None:
    """Score predictions against their outcomes, as a gate for a loop's eval step."""
    from .predictions import score_file

    if min_accuracy is not None and not 0 <= min_accuracy <= 1:
        fail(f"--min-accuracy must be from 0 to 1, such as 0.7 for 70%, not {min_accuracy:g}")
    scores = score_file(file)
    if min_accuracy is not None and scores.resolved and not scores.scored:
        warn("no row is known to be right or wrong, so --min-accuracy was not applied. Fill in the column actual")
    passed = min_accuracy is None or scores.accuracy is None or scores.accuracy >= min_accuracy
    if as_json:
        print_json({**asdict(scores), "min_accuracy": min_accuracy, "passed": passed})
    else:
        _show(scores)
        if not passed:
            say(f"The accuracy, {scores.accuracy:g}, is under the bar of {min_accuracy:g}.")
    raise typer.Exit(0 if passed else 1)


def _show(scores: Scores) -> None:
    say(f"Predictions: {scores.predictions:,} ({scores.resolved:,} resolved, {scores.pending:,} pending)")
    if scores.accuracy is not None:
        say(f"Accuracy: {scores.accuracy:.1%} ({scores.correct:,} of {scores.scored:,})")
    if scores.brier is not None:
        say(f"Brier score: {scores.brier:.3f} (lower is better)")
    if scores.staked:
        say(f"Profit: {scores.profit:+,.2f} on {scores.staked:,.2f} staked, a return of {scores.roi:+.1%}")
