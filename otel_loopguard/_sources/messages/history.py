"""The steps of a conversation, read from its end, so that the cost does not grow with its length."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .parsing import Message, RequestedCall, read_message

_SHORTEST_RANDOM_ID = 9


@dataclass(slots=True)
class PastStep:
    """A model's reply, and the messages between it and the next reply."""

    messages: Sequence[Any]
    start: int
    end: int
    """Of the reply, which the Responses API spreads over several items. It is `start` if the server keeps the reply."""
    until: int
    text: str
    calls: Sequence[RequestedCall]

    @property
    def prompt(self) -> str | None:
        """What the user wrote right before the reply."""
        return prompt_at(self.messages, self.start - 1)

    def following(self) -> list[Message]:
        return [read_message(as_mapping(each)) for each in self.messages[self.end : self.until]]


def steps_newest_first(messages: Sequence[Any]) -> Iterator[PastStep]:
    """The last has no reply, and holds the messages before the first one."""
    until = len(messages)
    while True:
        end = until
        while end and not is_from_model(messages[end - 1]):
            end -= 1
        start = end
        while start and is_from_model(messages[start - 1]):
            start -= 1
        parts = [read_message(as_mapping(each)) for each in messages[start:end]]
        text = "\n".join([part.text for part in parts if part.text and part.role == "assistant"])
        yield PastStep(messages, start, end, until, text, [call for part in parts for call in part.calls])
        if not end:
            return
        until = start


def prompt_at(messages: Sequence[Any], index: int) -> str | None:
    if index < 0 or field_of(messages[index], "role") != "user":
        return None
    content = field_of(messages[index], "content")
    if isinstance(content, list) and content and field_of(content[0], "type") == "tool_result":
        return None
    return read_message(as_mapping(messages[index])).text


def opening_words(messages: Sequence[Any]) -> str:
    return next(filter(None, (prompt_at(messages, index) for index in range(len(messages)))), "")


def is_from_model(message: object) -> bool:
    if (role := field_of(message, "role")) is not None:
        return bool(role == "assistant")
    return not str(field_of(message, "type")).endswith(("_output", "_response", "_reference"))


def is_unique(call_id: str | None) -> bool:
    """Some servers number their calls afresh in each conversation or reply, as "call_0" or "functions.find:0"."""
    return call_id is not None and len(call_id) >= _SHORTEST_RANDOM_ID and ":" not in call_id


def field_of(message: object, name: str) -> Any:
    return message.get(name) if isinstance(message, dict) else as_mapping(message).get(name)


def as_mapping(message: object) -> Mapping[str, Any]:
    """Programs keep the clients' own objects in their histories, as messages and as the parts of one."""
    if type(message) is not dict and hasattr(message, "model_dump"):
        return dict(message.model_dump(exclude_none=True, warnings=False))
    if type(message) is not dict and not isinstance(message, Mapping):
        raise TypeError(f"a message is a dict or an object of the model's client, not a {type(message).__name__}")
    for name in ("content", "tool_calls"):
        if type(parts := message.get(name)) is list and set(map(type, parts)) != {dict}:
            message = {**message, name: [as_mapping(part) if hasattr(part, "model_dump") else part for part in parts]}
    return message
