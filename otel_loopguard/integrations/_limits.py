"""What a hook adds to the check of a limited call: the tool's defaults, and the user's turn."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from .._core.decision import ADVICE_PREFIX
from .._core.loops.claims import Turn
from .._core.text import stable_key


def turn_of(conversation: object, messages: Iterable[tuple[str, object]]) -> Turn:
    """`messages` has the role and the text of each message that neither calls a tool nor holds a result.

    A retry that adds the user's message once more is the same turn, since no reply has come between.
    """
    label, replies = "", 0
    for role, text in messages:
        if role in ("assistant", "ai", "model"):
            replies += bool(text)
        elif role in ("user", "human") and (words := str(text or "").partition(ADVICE_PREFIX)[0].strip()):
            label = f"{replies} {stable_key(words)}"
    return Turn(str(conversation) if conversation else None, label)


def schema_of(parameters: Any) -> object:
    """From a JSON Schema, a pydantic model or a function."""
    if parameters is None or isinstance(parameters, Mapping):
        return parameters
    if hasattr(parameters, "model_json_schema"):
        return parameters.model_json_schema()
    taken = inspect.signature(parameters).parameters.values()
    return {
        "properties": {each.name: {} if each.default is each.empty else {"default": each.default} for each in taken},
        "additionalProperties": any(each.kind is each.VAR_KEYWORD for each in taken),
    }
