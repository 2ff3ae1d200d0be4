"""What a command said, and what an agent used. Reads plain text, and the JSON of Claude Code and Codex."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..._sources.usage import first_amount, provider_usage
from .streams import Excerpt

_JSON_LINE = re.compile(r"^[ \t]*(?:\[[ \t]*)?\{.*\}.*", re.MULTILINE)


@dataclass
class ReportedUsage:
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost_usd: float | None = None
    model: str | None = None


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
    """The agent's own words, taken out of any JSON. An echo of the prompt is removed, as it may name the markers."""

    def __init__(self, prompt: str, markers: Markers) -> None:
        self._echo, self._markers = prompt.strip(), markers
        self._stdout, self._stderr = _WithoutEcho(self._echo), _WithoutEcho(self._echo)
        self._answer, self._remarks = Excerpt(), Excerpt()
        self._usage = ReportedUsage()
        self.has_unread_line = False
        """Whether a line was too long to be read as JSON."""

    @property
    def words(self) -> str:
        return f"{self._answer.text()}\n{self._remarks.text()}".strip()

    @property
    def usage(self) -> ReportedUsage | None:
        """The sum of the reports on standard output."""
        total = self._usage
        return total if total.input_tokens or total.output_tokens or total.cost_usd is not None else None

    def read_stdout(self, block: str, is_last: bool) -> None:
        self.has_unread_line |= not (is_last or block.endswith("\n"))
        text = self._stdout.take(block, is_last)
        words = self._read_json(text)
        if words is text:
            words = _JSON_LINE.sub(lambda line: self._read_json(line[0]), text)
        self._keep(self._answer, words.replace(self._echo, ""))

    def read_stderr(self, block: str, is_last: bool) -> None:
        self._keep(self._remarks, self._stderr.take(block, is_last))

    def _keep(self, excerpt: Excerpt, words: str) -> None:
        self._markers.read(words)
        excerpt.add(words)

    def _read_json(self, text: str) -> str:
        """Counts the usage in it, and returns the words. Other text comes back as it is."""
        events = _objects(text)
        for event in events:
            self._count(event)
        return "\n".join(map(_message, events)) + ("\n" if text.endswith("\n") else "") if events else text

    def _count(self, event: dict[str, Any]) -> None:
        counts = event.get("usage")
        if not isinstance(counts, dict):
            # Outside a usage object, input and output are a tool call's, and not counts.
            counts = {key: value for key, value in event.items() if key not in ("input", "output")}
        total = self._usage
        if usage := provider_usage(counts, first_amount({**counts, **event}, "cost_usd", "total_cost_usd")):
            total.input_tokens += usage.input_tokens
            total.output_tokens += usage.output_tokens
            total.cached_tokens += usage.cached_tokens
            if usage.cost_usd is not None:
                total.cost_usd = (total.cost_usd or 0.0) + usage.cost_usd
        if isinstance(event.get("model"), str):
            total.model = event["model"][:200]


class _WithoutEcho:
    """Holds back the last lines of a block, which may be the start of an echo."""

    def __init__(self, echo: str) -> None:
        self._echo, self._held = echo, ""

    def take(self, block: str, is_last: bool) -> str:
        text = (self._held + block).replace(self._echo, "")
        if is_last or not block.endswith("\n"):
            end = len(text)
        else:
            end = text.rfind("\n", 0, max(0, len(text) - len(self._echo))) + 1
        self._held = text[end:]
        return text[:end]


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
