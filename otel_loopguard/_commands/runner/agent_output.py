"""What a command said, and what an agent used. Reads plain text, and the JSON of Claude Code and Codex."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from ..._core.loops.reference import LoopRef
from ..._core.steps import Usage
from ..._sources.pricing import price_call
from ..._sources.usage import first_amount, provider_usage
from .streams import MAX_LINE_BYTES, Excerpt
from .terminal import warn

_JSON_LINE = re.compile(r"^[ \t]*(?:\[[ \t]*)?\{.*\}.*", re.MULTILINE)
_ANSWER = re.compile(r"^\W*(?:NEEDS-HUMAN|GOAL-REACHED)|GOAL-REACHED$")
_SENTENCE_WORDS = 4


class Markers:
    """Whether a command printed GOAL-REACHED, NEEDS-HUMAN or a progress marker."""

    def __init__(self, progress_markers: Iterable[str] = ()) -> None:
        self._progress_markers = progress_markers
        self.claims_goal = self.needs_human = self.shows_progress = False

    def read(self, block: str, is_last: bool = False) -> None:
        self.claims_goal |= _has_word(block, "GOAL-REACHED")
        self.needs_human |= _has_word(block, "NEEDS-HUMAN")
        self.shows_progress |= any(_starts_a_line(block, marker) for marker in self._progress_markers)


class AgentOutput:
    """The agent's own words, taken out of any JSON. With a `loop`, whose prices apply, its usage is counted too."""

    def __init__(self, prompt: str, markers: Markers, loop: LoopRef | None) -> None:
        self._answer = _Words(prompt.strip(), markers, self._read_stdout)
        self._remarks = _Words(prompt.strip(), markers, str)
        self._loop, self._total = loop, Usage()
        self._model: str | None = None
        self.readers = self._answer.read, self._remarks.read

    @property
    def words(self) -> str:
        return f"{self._answer.text()}\n{self._remarks.text()}".strip()

    def usage(self) -> dict[str, Any] | None:
        """The sum of the reports on standard output, as `Attempt.report` takes it. Warns of what it lacks."""
        total, cost = self._total, self._total.cost_usd
        if self._answer.has_split_line and self._loop:
            warn(f"the agent printed a line of over {MAX_LINE_BYTES >> 20} MiB. Usage in it is not counted")
        if total.estimated_cost_usd and total.estimated_cost_usd == cost:
            cost = None  # the guard makes the same estimate, and marks it as one
        elif total.estimated_cost_usd:
            warn("one of the agent's models has no price, so its cost is an estimate. Give it in the policy's prices")
        counts = {name: getattr(total, name) for name in ("input_tokens", "output_tokens", "cached_tokens")}
        return {**counts, "cost_usd": cost, "model": self._model} if total.tokens or cost is not None else None

    def _read_stdout(self, text: str) -> str:
        words = self._read_json(text)
        return _JSON_LINE.sub(lambda line: self._read_json(line[0]), text) if words is text else words

    def _read_json(self, text: str) -> str:
        """Counts the usage in it, and returns the words. Other text comes back as it is."""
        events = _objects(text)
        for event in events:
            self._count(event)
        return "\n".join(map(_message, events)) + ("\n" if text.endswith("\n") else "") if events else text

    def _count(self, event: dict[str, Any]) -> None:
        if isinstance(event.get("model"), str):
            self._model = event["model"][:200]
        if not self._loop or event.get("type") == "system":  # Claude Code repeats a subagent's running total in these
            return
        counts = event.get("usage")
        if not isinstance(counts, dict):
            # Outside a usage object, input and output are a tool call's, and not counts.
            counts = {key: value for key, value in event.items() if key not in ("input", "output")}
        usage = provider_usage(counts, first_amount({**counts, **event}, "cost_usd", "total_cost_usd"))
        if self._model:
            usage, _ = price_call(self._loop, self._model, usage)
        if usage:
            self._total = self._total.plus(usage)


class _Words(Excerpt):
    """What the agent said on one stream. An echo of the prompt, or of a part, is no marker."""

    def __init__(self, echo: str, markers: Markers, words_in: Callable[[str], str]) -> None:
        super().__init__()
        self._echo, self._markers, self._words_in, self._held = echo, markers, words_in, ""
        self._instructions = _instructions_in(echo)
        self.has_split_line = False

    def read(self, block: str, is_last: bool) -> None:
        text = (self._held + block).replace(self._echo, "")
        if is_last or not block.endswith("\n"):
            self.has_split_line |= not is_last
            end = len(text)
        else:  # The last lines wait, since they may be the start of an echo.
            end = text.rfind("\n", 0, max(0, len(text) - len(self._echo))) + 1
        words, self._held = self._words_in(text[:end]).replace(self._echo, ""), text[end:]
        self.add(words)
        for line in self._instructions:
            words = words.replace(line, "")
        self._markers.read(words)


def _instructions_in(prompt: str) -> set[str]:
    """The sentences that name a marker. A short line, or one that looks like an answer, may be there to be copied."""
    named = (line.strip() for line in prompt.splitlines() if "NEEDS-HUMAN" in line or "GOAL-REACHED" in line)
    return {line for line in named if len(line.split()) >= _SENTENCE_WORDS and not _ANSWER.search(line)}


def _has_word(text: str, word: str) -> bool:
    return word in text and re.search(rf"(?<![A-Za-z-]){word}(?![A-Za-z-])", text) is not None


def _starts_a_line(text: str, marker: str) -> bool:
    end = r"(?![\w-])" if marker[-1].isalnum() else ""
    return marker in text and re.search(rf"^[ \t]*{re.escape(marker)}{end}", text, re.MULTILINE) is not None


def _objects(text: str) -> list[dict[str, Any]]:
    if not text.lstrip().startswith(("{", "[")):
        return []
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return []
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def _message(event: dict[str, Any]) -> str:
    item = event.get("item")
    if isinstance(item, dict) and item.get("type") == "agent_message":
        return str(item.get("text", ""))
    if isinstance(event.get("result"), str):
        return str(event["result"])
    # Other events of a stream quote the prompt and the files that were read.
    is_event = not event.keys().isdisjoint({"type", "usage", "input_tokens", "cost_usd"})
    return "" if is_event else json.dumps(event)
