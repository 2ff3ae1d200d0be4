"""Reads a file of ids, each with what is to be said of it."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from .._encodings import decode
from .format import JournalError

ANSWERS = {
    "success": ("success", True),
    "failure": ("success", False),
    "right": ("right", True),
    "wrong": ("right", False),
}
_WORDS = "success, failure, right or wrong"
_YES_OR_NO = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_ID_HEADING = re.compile(r"(?:(?:trace|loop|run)[ _.-]?)?id", re.IGNORECASE)


class Feedback(NamedTuple):
    about: str
    answers: dict[str, bool]
    """By question: "success" or "right"."""


def read_feedback(data: bytes, name: str, usual: dict[str, bool]) -> list[Feedback]:
    """One id a line, and after it any of the words in `ANSWERS`. `usual` answers what a line does not.

    Under a header, columns named `success` and `right` can hold true and false, and others are passed over.
    """
    found, headings = list[Feedback](), list[str]()
    for number, cells in _rows(data, name):
        if not found and not headings and any(map(_ID_HEADING.fullmatch, cells)):
            headings = [cell.lower() for cell in cells]
            continue
        try:
            about, answers = _under_headings(cells, headings) if headings else _without_headings(cells)
            if not (answers or usual):
                raise ValueError(f"nothing is said of {about!r:.60}. Add {_WORDS} after it, or give one as an option")
        except ValueError as error:
            raise JournalError(f"{name}, line {number}: {error}. No feedback was added.") from None
        found.append(Feedback(about, usual | answers))
    return found


def _rows(data: bytes, name: str) -> Iterator[tuple[int, list[str]]]:
    try:
        text = decode(data)
        lines = ["\n" if line.lstrip().startswith(("#", "sep=")) else line for line in text.splitlines(keepends=True)]
        unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines]
        delimiter = max("\t;,", key=lambda each: sum(each in line for line in unquoted))
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for row in rows:
            if any(cells := [cell.strip() for cell in row]):
                yield rows.line_num, cells
    except (UnicodeError, csv.Error):
        raise JournalError(f"{name} is not text in UTF-8 or UTF-16. Save it as UTF-8, with one id a line.") from None


def _without_headings(cells: list[str]) -> tuple[str, dict[str, bool]]:
    about, *words = filter(None, cells)
    while (parts := about.rsplit(maxsplit=1))[1:] and parts[1].lower() in ANSWERS:
        about = parts[0]
        words.append(parts[1])
    return about, _one_answer_each([_answer(word) for word in words])


def _under_headings(cells: list[str], headings: list[str]) -> tuple[str, dict[str, bool]]:
    columns = [(heading, cell) for heading, cell in zip(headings, cells, strict=False) if cell]
    ids = [cell for heading, cell in columns if _ID_HEADING.fullmatch(heading)]
    if not ids:
        raise ValueError("it has no id")
    answers = []
    for heading, cell in columns:
        if heading in ANSWERS and cell.lower() in _YES_OR_NO:
            question, answer = ANSWERS[heading]
            answers.append((question, answer == _YES_OR_NO[cell.lower()]))
        elif heading in ANSWERS or cell.lower() in ANSWERS or (len(headings) == 2 and cell != ids[0]):
            answers.append(_answer(cell))
    return ids[0], _one_answer_each(answers)


def _answer(word: str) -> tuple[str, bool]:
    if word.lower() not in ANSWERS:
        raise ValueError(f"{word!r:.60} is not {_WORDS}")
    return ANSWERS[word.lower()]


def _one_answer_each(answers: list[tuple[str, bool]]) -> dict[str, bool]:
    if len(set(answers)) > len(dict(answers)):
        raise ValueError("it says both of two opposite things")
    return dict(answers)
