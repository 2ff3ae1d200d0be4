"""Puts a transcript's entries together into turns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from msgspec import Struct

from ..._core.steps import Usage
from .entries import Call, Entry, Prompt, Reply, Result


class Step(Struct):
    """One whole reply."""

    key: str
    started_ns: int
    """When the model had all its input."""
    ended_ns: int
    model: str | None = None
    usage: Usage | None = None
    text: str = ""
    calls: dict[str, Call] = {}

    def add(self, part: Reply) -> None:
        self.key, self.model = self.key or part.key, part.model or self.model
        if part.usage is not None and (self.usage is None or part.usage.tokens >= self.usage.tokens):
            self.usage = part.usage
        if part.text not in self.text:
            self.text += part.text
        for call in part.calls:
            self.calls[call.id] = call


class Turn(Struct):
    """What an agent or a sub-agent did from one prompt to the next."""

    prompt: Prompt
    latest_ns: int
    steps: dict[str, Step] = {}
    results: dict[str, Result] = {}
    agent: str = ""
    project: str = ""
    file: str = ""

    def add(self, entry: Entry) -> None:
        if type(entry) is Reply:
            if (step := self.steps.get(entry.id)) is None:
                step = self.steps[entry.id] = Step("", min(self.latest_ns, entry.time_ns), entry.time_ns)
            if entry.calls and not step.calls:
                step.ended_ns = entry.time_ns
            step.add(entry)
        elif type(entry) is Result:
            self.results[entry.call_id] = entry
        self.latest_ns = entry.time_ns


def turns_in(entries: Iterable[Entry]) -> Iterator[Turn]:
    """Only the open turn of each thread is in memory."""
    open_turns: dict[str, Turn] = {}
    for entry in entries:
        turn = open_turns.get(entry.thread)
        entry.time_ns = entry.time_ns or (turn.latest_ns if turn else 1)
        if type(entry) is Prompt and (turn is None or not entry.is_automatic):
            if turn is not None:
                yield turn
            turn = open_turns[entry.thread] = Turn(entry, entry.time_ns)
        elif turn is None:
            turn = open_turns[entry.thread] = Turn(Prompt(entry.time_ns, entry.thread), entry.time_ns)
        turn.add(entry)
    yield from open_turns.values()
