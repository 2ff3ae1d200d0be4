"""Scores a CSV file of predictions against their outcomes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path

from .loop_file import LoopError
from .spreadsheet import Numbers, Row, Sheet, read_sheet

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


@dataclass(frozen=True, kw_only=True)
class Scores:
    """`eval --json` prints these fields. None stands for a score that no row has a part in."""

    predictions: int
    resolved: int
    pending: int
    scored: int
    """Those that are known to be right or wrong."""
    correct: int
    accuracy: float | None
    brier: float | None
    staked: float | None
    profit: float | None
    roi: float | None
    """Profit as a share of what was staked."""


@dataclass(frozen=True)
class _Prediction:
    is_resolved: bool
    is_right: bool | None
    probability: Decimal | None
    stake: Decimal | None
    profit: Decimal | None


def score_file(path: Path) -> Scores:
    try:
        return _score(_read_all(read_sheet(path, "predicted", _COLUMNS)))
    except LoopError as error:
        raise LoopError(f"{path}: {error}") from None


def _score(predictions: Sequence[_Prediction]) -> Scores:
    resolved = sum(each.is_resolved for each in predictions)
    scored = [each for each in predictions if each.is_right is not None]
    correct = sum(bool(each.is_right) for each in scored)
    errors = [(each.probability - bool(each.is_right)) ** 2 for each in scored if each.probability is not None]
    bets = [(each.stake, each.profit) for each in predictions if each.stake and each.profit is not None]
    staked, profit = sum(stake for stake, _ in bets), sum(profit for _, profit in bets)
    brier = (Decimal(sum(errors)) / len(errors)).quantize(Decimal("0.001"), ROUND_HALF_UP) if errors else None
    return Scores(
        predictions=len(predictions),
        resolved=resolved,
        pending=len(predictions) - resolved,
        scored=len(scored),
        correct=correct,
        accuracy=correct / len(scored) if scored else None,
        brier=None if brier is None else float(brier),
        staked=float(staked) if bets else None,
        profit=float(profit) if bets else None,
        roi=float(Decimal(profit) / staked) if bets else None,
    )


def _read_all(sheet: Sheet) -> list[_Prediction]:
    reader, predictions, problems = _RowReader(sheet), [], []
    for row in sheet.rows:
        if not any(row.cells.get(name) for name in ("predicted", "actual", "result")):
            continue  # a note, or a row of totals
        try:
            predictions.append(reader.read(row))
        except ValueError as problem:
            name = f" (id {row.cells['id'][:40]})" if row.cells.get("id") else ""
            problems.append(f"row {row.number}{name}: {problem}")
    if problems:
        more = [f"and {len(problems) - _PROBLEMS_SHOWN:,} more rows"] if problems[_PROBLEMS_SHOWN:] else []
        raise LoopError("; ".join(problems[:_PROBLEMS_SHOWN] + more))
    return predictions


class _RowReader:
    """Raises `ValueError` for a value that cannot be used."""

    def __init__(self, sheet: Sheet) -> None:
        self._numbers = Numbers([row.cells.get(name, "") for row in sheet.rows for name in _RANGES], sheet.delimiter)
        self._has_labels = "actual" in sheet.columns
        # A word such as "pending" is a label like any other, where it is also predicted.
        self._no_label = _UNKNOWN - {_label(row, "predicted") for row in sheet.rows} | {""}

    def read(self, row: Row) -> _Prediction:
        predicted, actual, result = _label(row, "predicted"), _label(row, "actual"), _result(row)
        probability, stake, odds = (self._number(row, name) for name in _RANGES)
        is_right = None
        if actual not in self._no_label:
            if not predicted:
                raise ValueError("predicted is empty")
            is_right = predicted == actual
            result = result or ("win" if is_right else "loss")
        elif not self._has_labels and result in ("win", "loss"):
            is_right = result == "win"
        profit = _profit(stake, odds, result) if stake and result else None
        return _Prediction(result is not None, is_right, probability, stake, profit)

    def _number(self, row: Row, name: str) -> Decimal | None:
        cell, (least, most, wanted) = row.cells.get(name, ""), _RANGES[name]
        if cell.casefold() in _UNKNOWN:
            return None
        try:
            number = self._numbers.read(cell)
        except ValueError as problem:
            raise ValueError(f"{name} {cell[:40]!r} {problem}") from None
        # +150 is American odds.
        if not least <= number <= most or (name == "odds" and cell.startswith("+")):
            raise ValueError(f"{name} {wanted}, not {cell[:40]!r}")
        return number


def _label(row: Row, name: str) -> str:
    label = row.cells.get(name, "").casefold()
    if _SPREADSHEET_ERROR.fullmatch(label):
        raise LoopError(f"row {row.number}: {name} is {label.upper()}, from a formula that failed")
    # A spreadsheet may write the 1 in one column as 1.0.
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def _result(row: Row) -> str | None:
    word = row.cells.get("result", "").casefold()
    if word not in _RESULTS and word not in _UNKNOWN:
        raise ValueError(f"result must be win, loss or push, not {word[:40]!r}")
    return _RESULTS.get(word)


def _profit(stake: Decimal, odds: Decimal | None, result: str) -> Decimal:
    if result != "win":
        return -stake if result == "loss" else Decimal(0)
    if odds is None:
        raise ValueError("odds is empty, so the winnings of its stake are unknown")
    return stake * (odds - 1)
