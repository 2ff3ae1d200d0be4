"""The Agents SDK has stored a tool's result before the model is called, so the reply keeps the note on that result.

It is in `provider_data`, which sessions store and the SDK sends to no provider.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ._host import contained
from ._verdict import NOTES_KEY, with_note

_DATA = "provider_data"


def keep_notes(output: Sequence[Any], notes: Mapping[str, str]) -> None:
    with contained():
        # The SDK takes reasoning that has `provider_data` for another provider's, and drops it.
        if notes and (item := next((each for each in reversed(output) if each.type != "reasoning"), None)):
            setattr(item, _DATA, {**(getattr(item, _DATA, None) or {}), NOTES_KEY: notes})


def with_notes(items: Sequence[Any], new_notes: Mapping[str, str]) -> list[Any]:
    """A copy in which each note, kept or new, is on its result."""
    notes, noted = dict(new_notes), []
    for item in reversed(items):
        if isinstance(item, dict) and (note := notes.pop(item.get("call_id", ""), None)):
            noted += reversed(_noted(item, note))
        elif isinstance(item, dict) and NOTES_KEY in (item.get(_DATA) or {}):
            notes.update(item[_DATA][NOTES_KEY])
            noted.append(_without_notes(item))
        else:
            noted.append(item)
    return noted[::-1]


def _without_notes(item: dict[str, Any]) -> dict[str, Any]:
    data = {key: value for key, value in item[_DATA].items() if key != NOTES_KEY}
    return {**item, _DATA: data} if data else {key: value for key, value in item.items() if key != _DATA}


def _noted(result: dict[str, Any], note: str) -> list[Any]:
    if result.get("type") in ("function_call_output", "custom_tool_call_output"):
        return [{**result, "output": with_note(result["output"], note, block_type="input_text")}]
    return [result, {"role": "user", "content": note}]
