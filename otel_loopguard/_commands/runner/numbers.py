"""Reads numbers as spreadsheets write them, in any locale."""

import re
import unicodedata
from collections.abc import Collection
from decimal import Decimal

_PLAIN_NUMBER = re.compile(r"[+-]?(?:\d{1,18}\.?\d*|\.\d+)(?:e[+-]?\d\d?)?", re.ASCII | re.IGNORECASE)
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")


class Numbers:
    """Reads cells such as 1,234.50, 1.234,50, $5 and 70%. The file's other numbers say what 1,234 means."""

    def __init__(self, cells: Collection[str], separator: str) -> None:
        marks = {_decimal_mark(_bare(cell)) for cell in cells} - {None}
        self._mark = marks.pop() if len(marks) == 1 else None
        # Where the comma is the decimal mark, spreadsheets separate cells with a semicolon.
        self._is_point_decimal = self._mark == "." or (self._mark is None and separator != ";")

    def read(self, cell: str) -> Decimal:
        """Raises `ValueError`, whose message says what is wrong with the cell."""
        text = _bare(cell)
        mark = _decimal_mark(text) or self._mark or "."
        is_unclear = self._mark is None and not (self._is_point_decimal and "." in text)
        if is_unclear and _THOUSANDS_OR_DECIMAL.fullmatch(text):
            raise ValueError("could be thousands or a decimal. Write it without a separator, or with a fourth decimal")
        whole, _, fraction = text.partition(mark)
        if re.fullmatch(r"[+-]?\d{1,3}(?:[.,]\d{2,3})*[.,]\d{3}", whole):
            whole = re.sub("[.,]", "", whole)
        text = f"{whole}.{fraction}" if mark in text else whole
        if not _PLAIN_NUMBER.fullmatch(text):
            raise ValueError("is not a number")
        return Decimal(text) / (100 if cell.endswith("%") else 1)


def _bare(cell: str) -> str:
    digits = "".join(each for each in cell.removesuffix("%") if unicodedata.category(each) != "Sc")
    return _SPACED_THOUSANDS.sub("", digits).strip()


def _decimal_mark(text: str) -> str | None:
    """None if the number does not show it."""
    marks = re.findall("[.,]", text)
    if not marks or _THOUSANDS_OR_DECIMAL.fullmatch(text):
        return None
    last: str = marks[-1]
    return last if marks.count(last) == 1 else {".": ",", ",": "."}[last]
