"""Reads a CSV file as spreadsheets save it, in any locale."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from .._encodings import decode
from .loop_file import LoopError

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_PLAIN_NUMBER = re.compile(r"[+-]?(?:\d{1,18}\.?\d*|\.\d+)(?:e[+-]?\d\d?)?", re.ASCII | re.IGNORECASE)
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")


@dataclass(frozen=True)
class Row:
    number: int
    """As a spreadsheet numbers it."""
    cells: dict[str, str]


@dataclass(frozen=True)
class Sheet:
    columns: list[str]
    """In lower case."""
    rows: list[Row]
    delimiter: str


def read_sheet(path: Path, key_column: str, used_columns: Collection[str]) -> Sheet:
    """The header is the first row that has `key_column`. Rows above it are titles."""
    text = _text_of(path)
    start = "".join(text.splitlines(keepends=True)[:_MAX_TITLE_LINES])
    for delimiter in _DELIMITERS:
        try:
            names = [list(map(str.casefold, cells)) for cells in _records(start, delimiter, strict=False)]
        except LoopError:
            continue
        if columns := next((each for each in names if key_column in each), None):
            if twice := [name for name in used_columns if columns.count(name) > 1]:
                raise LoopError(f"the column {twice[0]} is there twice. Rename one")
            return Sheet(columns, list(_rows(text, delimiter, columns, names.index(columns) + 1)), delimiter)
    raise LoopError(f"no column is named {key_column}. The first row must name the columns: {', '.join(used_columns)}")


class Numbers:
    """Reads cells such as 1,234.50, 1.234,50, $5 and 70%. The file's other numbers say what 1,234 means."""

    def __init__(self, cells: Collection[str], delimiter: str) -> None:
        marks = {_decimal_mark(_bare(cell)) for cell in cells} - {None}
        self._mark = marks.pop() if len(marks) == 1 else None
        # Where the comma is the decimal mark, spreadsheets separate cells with a semicolon.
        self._is_point_decimal = self._mark == "." or (self._mark is None and delimiter != ";")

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


def _text_of(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LoopError(f"cannot read the file ({error.strerror})") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise LoopError("it is a workbook. Save it as CSV")
    try:
        text = decode(data)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="backslashreplace")  # Excel's plain CSV on Windows
    if "\0" in text:
        raise LoopError("it is not text in a known encoding. Save it as UTF-8")
    return text.removesuffix("\x1a")


def _records(text: str, delimiter: str, *, strict: bool) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    count = 0
    try:
        for cells in reader:
            count += 1
            yield [" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in cells]
    except csv.Error as error:
        raise LoopError(f"row {count + 1} is not valid CSV ({error}). Check its quotes") from None


def _rows(text: str, delimiter: str, columns: list[str], header_number: int) -> Iterator[Row]:
    for number, cells in enumerate(_records(text, delimiter, strict=True), 1):
        if number <= header_number or not any(cells) or list(map(str.casefold, cells)) == columns:
            continue
        if any(cells[len(columns) :]):
            raise LoopError(f"row {number} has more cells than the header. Put quotes round a value with {delimiter!r}")
        yield Row(number, dict(zip(columns, cells, strict=False)))
