"""Puts a transcript's entries together into turns."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from .entries import Entry, Prompt, Reply, Result


class Turn(Struct):
    """What an agent or a sub-agent did from one prompt to the next."""

    prompt: Prompt
    latest_ns: int
    steps: dict[str, Reply] = {}
    results: dict[str, Result] = {}
    agent: str = ""
    project: str = ""
    file: str = ""

    def add(self, entry: Entry) -> None:
        if type(entry) is Reply and entry.id in self.steps:
            self.steps[entry.id].add(entry)
        elif type(entry) is Reply:
            self.steps[entry.id], entry.started_ns = entry, min(self.latest_ns, entry.time_ns)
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
