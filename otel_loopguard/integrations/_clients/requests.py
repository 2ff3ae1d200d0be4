"""The edits that a request needs. Each returns a copy, and leaves the caller's messages as they were."""

import base64
import json
from collections.abc import Sequence

from ..._core.decision import ADVICE_PREFIX
from ..._sources.messages.history import is_unique
from ..._stores.bookmarks import Note
from .._words import with_note
from .formats import Json

BINDING_BETA = "thinking-binding-controls-2026-08-01"
_TEXT_RESULTS = ("function_call_output", "custom_tool_call_output")
_MADE_UP = "resp_loopguard_"
_NO_RESULT = ADVICE_PREFIX + "The guard ended the run or refused this call, so its result was not kept."


def with_notes(messages: Sequence[Json], notes: Sequence[Note], block_type: str) -> list[Json]:
    """Each note goes at the end of its result, wherever compaction has moved that."""
    noted = list(messages)
    for note in notes:
        last = min(note.position, len(noted) - 1)
        places = [*range(last, -1, -1), *range(last + 1, len(noted))] if is_unique(note.call_id) else [note.position]
        for place in places:
            if place < len(noted) and (message := _noted(noted[place], note, block_type)):
                noted[place] = message
                break
    return noted


def dropping_stale_thinking(request: Json) -> Json | None:
    """Anthropic refuses signed thinking once what stood before it has changed, unless it is told to drop the block."""
    thinking = request.get("thinking") or {"type": "adaptive"}
    blocks = (block for each in request["messages"] if isinstance(each["content"], list) for block in each["content"])
    is_signed = any(block.get("type") in ("thinking", "redacted_thinking") for block in blocks)
    if not is_signed or "block_binding" in thinking or thinking.get("type") == "disabled":
        return None
    return {**request, "thinking": {**thinking, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}}


def made_up_id(response_id: str | None, call_ids: Sequence[str | None]) -> str:
    """For a closing message, which the provider does not have. `read_id` reads it back."""
    return _MADE_UP + base64.urlsafe_b64encode(json.dumps([response_id, call_ids]).encode()).decode()


def read_id(response_id: str) -> tuple[str | None, list[str | None]]:
    """The provider's own last response, and the calls in it whose results it never got."""
    if not response_id.startswith(_MADE_UP):
        return response_id, []
    real_id, call_ids = json.loads(base64.urlsafe_b64decode(response_id.removeprefix(_MADE_UP)))
    return real_id, call_ids


def missing_results(call_ids: Sequence[str | None], messages: Sequence[Json]) -> list[Json]:
    answered = {each.get("call_id") for each in messages} if call_ids else ()
    missing = [each for each in call_ids if each not in answered]
    return [{"type": "function_call_output", "call_id": each, "output": _NO_RESULT} for each in missing]


def _noted(message: Json, note: Note, block_type: str) -> Json | None:
    content = message.get("content")
    if note.call_id is None:
        is_target = message.get("role") == "user"
    else:
        ids = (message[key] or "" for key in ("tool_call_id", "tool_use_id") if key in message)
        is_target = note.call_id in ids
    if is_target:
        return {**message, "content": _with_text(content, note.text, block_type)}
    if message.get("call_id") == note.call_id and message.get("type") in _TEXT_RESULTS:
        return {**message, "output": _with_text(message["output"], note.text, block_type)}
    if note.call_id is not None and isinstance(content, list):
        for index in reversed(range(len(content))):
            if "tool_use_id" in content[index] and (block := _noted(content[index], note, block_type)):
                return {**message, "content": [*content[:index], block, *content[index + 1 :]]}
    return None


def _with_text(content: object, text: str, block_type: str) -> object:
    """Clients turn a list of one text block into a string, and the two must still mean the same."""
    if isinstance(content, list) and content and content[-1].get("type") == block_type:
        return [*content[:-1], {**content[-1], "text": with_note(content[-1]["text"], text)}]
    return with_note(content, text, block_type=block_type)
