"""Reads CSV as spreadsheets save it and people type it: with any usual separator, titles and empty rows."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from .._core.checks import InputError
from .encodings import decode

UNREADABLE_BYTE = re.compile(r"\\x[89a-f][0-9a-f]")
"""How a byte that is not UTF-8 shows in a cell. It matters only in a cell that is used."""
NOT_UTF8 = "is not in UTF-8. Save the file as CSV UTF-8"

_MAX_TITLE_LINES = 20


class Sheet(NamedTuple):
    columns: list[str]
    """In lower case. Empty if the file has no header."""
    rows: dict[int, list[str]]
    """Those under the header that are not empty, as a spreadsheet numbers them."""
    separator: str


def text_of(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("it is a workbook. Save it as CSV")
    return decode(data, errors="backslashreplace").removesuffix("\x1a")


def read_sheet(text: str, key_column: str) -> Sheet:
    """The header is the first row with a cell that matches the pattern `key_column`. Rows above it are titles."""
    lines = io.StringIO(text, newline="").readlines()
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines]
    commonest = max("\t;,", key=lambda each: sum(each in line for line in unquoted))
    for separator in (commonest, *",;\t|"):
        for header_number, cells in _rows(lines[:_MAX_TITLE_LINES], separator, strict=False):
            columns = [cell.casefold() for cell in cells]
            if any(re.fullmatch(key_column, name) for name in columns):
                below = {number: row for number, row in _rows(lines, separator) if number > header_number}
                # Files that were joined repeat their header.
                return Sheet(columns, {number: row for number, row in below.items() if row != cells}, separator)
    return Sheet([], dict(_rows(lines, commonest)), commonest)


def _rows(lines: list[str], separator: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    number = 0
    try:
        for number, row in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), 1):
            if any(cells := [cell.strip() for cell in row]):
                yield number, cells
    except csv.Error as error:
        raise InputError(f"row {number + 1} is not valid CSV ({error}). Check its quotes") from None
