"""A call's arguments in one spelling, and what they ask for."""

import ast
import json
from collections.abc import Collection
from typing import NamedTuple

from .hints import INCIDENTAL_ARGUMENTS

_MAX_PARSED = 262_144
_MAX_LITERAL = 2000


class Request(NamedTuple):
    """What arguments ask for, without their remarks."""

    spelling: str
    values: str
    """A line each, without the keys, which every call of a tool shares."""


def read_arguments(text: str, ignored: Collection[str], *, may_drop_remarks: bool) -> tuple[str, Request]:
    """The arguments whatever their key order and spacing, and the request in them."""
    text = text.strip()
    if text.startswith(("{", "[")) and len(text) <= _MAX_PARSED:
        try:
            structure = parse_structure(text)
            if ignored:
                structure = _without(structure, ignored)
            canonical = _ENCODER.encode(structure)
            asked = _without_remarks(structure) if may_drop_remarks else structure
            return canonical, Request(canonical if asked is structure else _ENCODER.encode(asked), _values(asked))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            pass
    return text, Request(text, text)


def parse_structure(text: str) -> object:
    try:
        return _DECODER.decode(text)
    except ValueError:
        # For code or an invalid escape, the compiler would print a warning.
        if len(text) > _MAX_LITERAL or "\\" in text or not text.startswith(("{'", "['", "[{'")):
            raise
        return ast.literal_eval(text)


def _without(structure: object, names: Collection[str]) -> object:
    if isinstance(structure, dict):
        return {key: _without(value, names) for key, value in structure.items() if key not in names}
    return [_without(value, names) for value in structure] if isinstance(structure, list) else structure


def _without_remarks(structure: object) -> object:
    if not isinstance(structure, dict) or INCIDENTAL_ARGUMENTS.isdisjoint(structure):
        return structure
    return {key: value for key, value in structure.items() if key not in INCIDENTAL_ARGUMENTS} or structure


def _values(structure: object) -> str:
    if isinstance(structure, dict):
        return "\n".join([_values(structure[key]) for key in sorted(structure)])
    return "\n".join(map(_values, structure)) if isinstance(structure, list) else str(structure)


def _plain_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


_DECODER = json.JSONDecoder(parse_float=_plain_number)
_ENCODER = json.JSONEncoder(sort_keys=True, ensure_ascii=False)
