"""`loopguard eval`: scores a CSV file of predictions against their outcomes."""

import re
import unicodedata
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from statistics import mean
from typing import Annotated, Any, NamedTuple

import typer

from ..._core.checks import InputError
from ..._system.spreadsheet import NOT_UTF8, UNREADABLE_BYTE, Sheet, read_sheet, text_of
from ..output import JsonOption, fail, print_json, say, warn
from .numbers import Numbers

commands = typer.Typer()

Row = dict[str, str]
"""A cell for each of `_COLUMNS`."""

_COLUMNS = ("id", "predicted", "actual", "prob", "stake", "odds", "result")
_RANGES = {
    "prob": (0, 1, "must be from 0 to 1, or a percentage such as 70%"),
    "stake": (0, 10**15, "must be an amount of 0 or more"),
    "odds": (1, 10**9, "must be decimal odds, of 1 or more"),
}
_RESULTS = {
    **dict.fromkeys(("win", "won", "w"), "win"),
    **dict.fromkeys(("loss", "lose", "lost", "l"), "loss"),
    **dict.fromkeys(("push", "p"), "push"),
}
_UNKNOWN = frozenset({"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "pending", "tbd"})
_SPREADSHEET_ERROR = re.compile(r"#(?:div/0!|name\?|null!|num!|ref!|value!)")
_PROBLEMS_SHOWN = 10


class _Prediction(NamedTuple):
    is_resolved: bool
    is_right: bool | None
    probability: Decimal | None
    stake: Decimal | None
    profit: Decimal | None


@commands.command("eval")
def evaluate(
    file: Annotated[Path, typer.Argument(metavar="FILE.csv", help=f"Columns: {', '.join(_COLUMNS)}.")],
    min_accuracy: Annotated[
        float | None, typer.Option(metavar="X", help="Exit with 1 when the accuracy is under this, from 0 to 1.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Score predictions against their outcomes, as a gate for a loop's eval step."""
    if min_accuracy is not None and not 0 <= min_accuracy <= 1:
        fail(f"--min-accuracy must be from 0 to 1, such as 0.7 for 70%, not {min_accuracy:g}")
    try:
        scores = _score(_read_all(read_sheet(text_of(file.read_bytes()), "predicted")))
    except OSError as error:
        fail(f"{file}: cannot read the file ({error.strerror})")
    except InputError as error:
        fail(f"{file}: {error}")
    if min_accuracy is not None and scores["resolved"] and not scores["scored"]:
        warn("no row is known to be right or wrong, so --min-accuracy was not applied. Fill in the column actual")
    passed = min_accuracy is None or not scores["scored"] or scores["accuracy"] >= min_accuracy
    scores |= {"min_accuracy": min_accuracy, "passed": passed}
    (print_json if as_json else _show)(scores)
    raise typer.Exit(0 if passed else 1)


def _score(predictions: list[_Prediction]) -> dict[str, Any]:
    """A score is None if no row has the values for it."""
    resolved = sum(each.is_resolved for each in predictions)
    scored = [each for each in predictions if each.is_right is not None]
    correct = sum(bool(each.is_right) for each in scored)
    errors = [(each.probability - bool(each.is_right)) ** 2 for each in scored if each.probability is not None]
    bets = [(each.stake, each.profit) for each in predictions if each.stake and each.profit is not None]
    staked, profit = sum(stake for stake, _ in bets), sum(profit for _, profit in bets)
    return {
        "predictions": len(predictions),
        "resolved": resolved,
        "pending": len(predictions) - resolved,
        "scored": len(scored),
        "correct": correct,
        "accuracy": correct / len(scored) if scored else None,
        "brier": float(mean(errors).quantize(Decimal("0.001"), ROUND_HALF_UP)) if errors else None,
        "staked": float(staked) if bets else None,
        "profit": float(profit) if bets else None,
        "roi": float(Decimal(profit) / staked) if bets else None,
    }


def _show(scores: dict[str, Any]) -> None:
    say("Predictions: {predictions:,} ({resolved:,} resolved, {pending:,} pending)".format_map(scores))
    if scores["scored"]:
        say("Accuracy: {accuracy:.1%} ({correct:,} of {scored:,})".format_map(scores))
    if scores["brier"] is not None:
        say("Brier score: {brier:.3f} (lower is better)".format_map(scores))
    if scores["staked"]:
        say("Profit: {profit:+,.2f} on {staked:,.2f} staked, a return of {roi:+.1%}".format_map(scores))
    if not scores["passed"]:
        say("The accuracy, {accuracy:g}, is under the bar of {min_accuracy:g}.".format_map(scores))


def _read_all(sheet: Sheet) -> list[_Prediction]:
    rows = _named_cells(sheet)
    numbers = Numbers([row[name] for row in rows.values() for name in _RANGES], sheet.separator)
    # A word such as "pending" is a label like any other, where it is also predicted.
    no_label = _UNKNOWN - {row["predicted"].casefold() for row in rows.values()} | {""}
    predictions, problems = [], []
    for number, row in rows.items():
        if not (row["predicted"] or row["actual"] or row["result"]):
            continue  # a note, or a row of totals
        try:
            predictions.append(_read_row(row, numbers, no_label, has_labels="actual" in sheet.columns))
        except ValueError as problem:
            name = f" (id {row['id'][:40]})" if row["id"] else ""
            problems.append(f"row {number}{name}: {problem}")
    if problems:
        more = [f"and {len(problems) - _PROBLEMS_SHOWN:,} more rows"] if problems[_PROBLEMS_SHOWN:] else []
        raise InputError("; ".join(problems[:_PROBLEMS_SHOWN] + more))
    return predictions


def _named_cells(sheet: Sheet) -> dict[int, Row]:
    if not sheet.columns:
        raise InputError(f"no column is named predicted. The first row must name the columns: {', '.join(_COLUMNS)}")
    if twice := [name for name in _COLUMNS if sheet.columns.count(name) > 1]:
        raise InputError(f"the column {twice[0]} is there twice. Rename one")
    rows = {}
    for number, cells in sheet.rows.items():
        if any(cells[len(sheet.columns) :]):
            raise InputError(f"row {number} has more cells than the header. Quote a value with {sheet.separator!r}")
        tidied = (" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in cells)
        rows[number] = dict.fromkeys(_COLUMNS, "") | dict(zip(sheet.columns, tidied, strict=False))
    return rows


def _read_row(row: Row, numbers: Numbers, no_label: frozenset[str], *, has_labels: bool) -> _Prediction:
    predicted, actual, word = _label(row, "predicted"), _label(row, "actual"), row["result"].casefold()
    if word not in _RESULTS and word not in _UNKNOWN:
        raise ValueError(f"result must be win, loss or push, not {word[:40]!r}")
    probability, stake, odds = (_number(name, row[name], numbers) for name in _RANGES)
    result, is_right = _RESULTS.get(word), None
    if actual not in no_label:
        if not predicted:
            raise ValueError("predicted is empty")
        is_right = predicted == actual
        if not is_right and UNREADABLE_BYTE.sub("?", predicted) == UNREADABLE_BYTE.sub("?", actual):
            raise ValueError(f"actual may differ from predicted only in letter case, and {NOT_UTF8}")
        result = result or ("win" if is_right else "loss")
    elif not has_labels and result in ("win", "loss"):
        is_right = result == "win"
    profit = _profit(stake, odds, result) if stake and result else None
    return _Prediction(result is not None, is_right, probability, stake, profit)


def _number(name: str, cell: str, numbers: Numbers) -> Decimal | None:
    least, most, wanted = _RANGES[name]
    if cell.casefold() in _UNKNOWN:
        return None
    try:
        number = numbers.read(cell)
    except ValueError as problem:
        raise ValueError(f"{name} {cell[:40]!r} {NOT_UTF8 if UNREADABLE_BYTE.search(cell) else problem}") from None
    # +150 is American odds.
    if not least <= number <= most or (name == "odds" and cell.startswith("+")):
        raise ValueError(f"{name} {wanted}, not {cell[:40]!r}")
    return number


def _label(row: Row, name: str) -> str:
    label = row[name].casefold()
    if _SPREADSHEET_ERROR.fullmatch(label):
        raise ValueError(f"{name} is {label.upper()}, from a formula that failed")
    # A spreadsheet may write the 1 in one column as 1.0.
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def _profit(stake: Decimal, odds: Decimal | None, result: str) -> Decimal:
    if result != "win":
        return -stake if result == "loss" else Decimal(0)
    if odds is None:
        raise ValueError("odds is empty, so the winnings of its stake are unknown")
    return stake * (odds - 1)
