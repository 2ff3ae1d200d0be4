"""The Agents SDK has stored a tool's result before the model is called, so the reply keeps the note on that result.

It is in `provider_data`, which sessions store and the SDK sends to no provider.
"""

import secrets
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from .._core.loops.claims import Turn
from ._tools import turn_of
from ._verdict import NOTES_KEY
from ._words import with_note

_DATA = "provider_data"
_TURN = "loopguard_turn"


def keep_notes(output: Sequence[Any], notes: Mapping[str, str]) -> None:
    # The SDK takes reasoning that has `provider_data` for another provider's, and drops it.
    if notes and (item := next((each for each in reversed(output) if each.type != "reasoning"), None)):
        setattr(item, _DATA, {**_data_of(item), NOTES_KEY: notes})


def keep_turn(output: Sequence[Any], items: Sequence[Any], conversation: str | None) -> None:
    """Put the turn on each call, which may run in another process, after an approval. Later calls take it over."""
    latest = takewhile(lambda item: item.get("role") != "user", reversed(items))
    turn = next(filter(None, map(turn_on, latest)), None)
    if turn is None and any(item.get("role") == "user" for item in items):
        talk = ((item.get("role"), item.get("content")) for item in items)
        turn = turn_of(conversation or secrets.token_hex(12), talk)
    for call in (each for each in output if each.type == "function_call"):
        setattr(call, _DATA, {**_data_of(call), _TURN: list(turn or (conversation, ""))})


def turn_on(call: object) -> Turn | None:
    return Turn(*turn) if (turn := _data_of(call).get(_TURN)) else None


def with_notes(items: Sequence[Any], new_notes: Mapping[str, str]) -> list[Any]:
    """A copy in which each note, kept or new, is on its result."""
    notes, noted = dict(new_notes), []
    for item in reversed(items):
        if isinstance(item, dict) and (note := notes.pop(item.get("call_id", ""), None)):
            noted += reversed(_noted(item, note))
        elif isinstance(item, dict) and NOTES_KEY in _data_of(item):
            notes.update(item[_DATA][NOTES_KEY])
            noted.append(_without_notes(item))
        else:
            noted.append(item)
    return noted[::-1]


def _data_of(item: object) -> dict[str, Any]:
    return (item.get(_DATA) if isinstance(item, dict) else getattr(item, _DATA, None)) or {}


def _without_notes(item: dict[str, Any]) -> dict[str, Any]:
    data = {key: value for key, value in item[_DATA].items() if key != NOTES_KEY}
    return {**item, _DATA: data} if data else {key: value for key, value in item.items() if key != _DATA}


def _noted(result: dict[str, Any], note: str) -> list[Any]:
    if result.get("type") in ("function_call_output", "custom_tool_call_output"):
        return [{**result, "output": with_note(result["output"], note, block_type="input_text")}]
    return [result, {"role": "user", "content": note}]
