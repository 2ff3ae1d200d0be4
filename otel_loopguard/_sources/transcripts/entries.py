"""What the lines of any agent's transcript are read into."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from msgspec import Struct

from ..._core.steps import Usage
from ..usage import first_amount
from ..values import checksum_in_letters

Line = dict[str, Any]


class Prompt(Struct):
    time_ns: int
    thread: str = ""
    """The sub-agent that it is for, if any."""
    is_automatic: bool = False
    """No person wrote it, so the turn goes on."""
    text: str = ""


class Call(Struct):
    name: str
    arguments: Any
    """JSON's values, or text."""


class Reply(Struct):
    """One model call, or a part of it. Later parts with its id add text and calls, and restate its usage."""

    time_ns: int
    thread: str
    id: str
    key: str = ""
    """The same in every file that repeats the reply, and in no other."""
    model: str | None = None
    usage: Usage | None = None
    text: str = ""
    calls: dict[str, Call] = {}
    """By id."""
    started_ns: int = 0
    """When the model had all its input. A turn sets it."""

    def add(self, part: Reply) -> None:
        self.key, self.model = self.key or part.key, part.model or self.model
        if part.usage is not None and (self.usage is None or part.usage.tokens >= self.usage.tokens):
            self.usage = part.usage
        if part.text not in self.text:
            self.text += part.text
        if part.calls and not self.calls:
            self.time_ns = part.time_ns
        self.calls |= part.calls


class Result(Struct):
    time_ns: int
    thread: str
    call_id: str
    text: str
    """Without the agent's noise."""
    is_error: bool = False
    exit_code: int | None = None


Entry = Prompt | Reply | Result


def time_of(line: Line) -> int:
    """0 if it has none."""
    try:
        return max(0, round(datetime.fromisoformat(line["timestamp"].replace("Z", "+00:00")).timestamp() * 1e6) * 1000)
    except (LookupError, AttributeError, ValueError, OverflowError):
        return 0


def counts_of(usage: Line, *keys: str) -> list[int]:
    return [int(first_amount(usage, key) or 0) for key in keys]


def text_of(content: Any) -> str:
    """Of a text or a list of blocks. Any other block, such as an image, becomes its checksum."""
    if isinstance(content, list):
        return "\n".join(map(text_of, content))
    text = content.get("text") if isinstance(content, dict) else content or ""
    return text if isinstance(text, str) else f"[{checksum_in_letters(ascii(content))}]"
