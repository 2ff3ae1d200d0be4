"""Reads a file of ids, each with what is to be said of it."""

import re
from typing import NamedTuple

from .._core.checks import InputError
from .._system.spreadsheet import NOT_UTF8, UNREADABLE_BYTE, read_sheet, text_of

ANSWERS = {
    "success": ("success", True),
    "failure": ("success", False),
    "right": ("right", True),
    "wrong": ("right", False),
}
_WORDS = "success, failure, right or wrong"
_YES_OR_NO = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_ID_HEADING = r"(?:(?:trace|loop|run)[ _.-]?)?id"
_COMMENT = re.compile(r"^[ \t]*(?:#|sep=)[^\r\n]*", re.MULTILINE)


class Feedback(NamedTuple):
    about: str
    answers: dict[str, bool]
    """By question: "success" or "right"."""


def read_feedback(data: bytes, name: str, usual: dict[str, bool]) -> list[Feedback]:
    """One id a line, and after it any of the words in `ANSWERS`. `usual` answers what a line does not.

    Under a header, columns named `success` and `right` can hold true and false, and others are passed over.
    """
    found, where = [], name
    try:
        sheet = read_sheet(_COMMENT.sub("", text_of(data)), _ID_HEADING)
        for number, cells in sheet.rows.items():
            where = f"{name}, line {number}"
            about, answers = _under_headings(cells, sheet.columns) if sheet.columns else _without_headings(cells)
            if UNREADABLE_BYTE.search(about):
                raise InputError(f"the id {NOT_UTF8}")
            if len(set(answers)) > len(dict(answers)):
                raise InputError("it says both of two opposite things")
            if not (answers or usual):
                raise InputError(f"nothing is said of {about!r:.60}. Add {_WORDS} after it, or give one as an option")
            found.append(Feedback(about, usual | dict(answers)))
    except InputError as error:
        raise InputError(f"{where}: {error}. No feedback was added.") from None
    return found


def _without_headings(cells: list[str]) -> tuple[str, list[tuple[str, bool]]]:
    about, *words = filter(None, cells)
    while (parts := about.rsplit(maxsplit=1))[1:] and parts[1].lower() in ANSWERS:
        about = parts[0]
        words.append(parts[1])
    return about, [_answer(word) for word in words]


def _under_headings(cells: list[str], headings: list[str]) -> tuple[str, list[tuple[str, bool]]]:
    columns = [(heading, cell) for heading, cell in zip(headings, cells, strict=False) if cell]
    ids = [cell for heading, cell in columns if re.fullmatch(_ID_HEADING, heading)]
    if not ids:
        raise InputError("it has no id")
    answers = []
    for heading, cell in columns:
        if heading in ANSWERS and cell.lower() in _YES_OR_NO:
            question, answer = ANSWERS[heading]
            answers.append((question, answer == _YES_OR_NO[cell.lower()]))
        elif heading in ANSWERS or cell.lower() in ANSWERS or (len(headings) == 2 and cell != ids[0]):
            answers.append(_answer(cell))
    return ids[0], answers


def _answer(word: str) -> tuple[str, bool]:
    if word.lower() not in ANSWERS:
        raise InputError(f"{word!r:.60} is not {_WORDS}")
    return ANSWERS[word.lower()]
