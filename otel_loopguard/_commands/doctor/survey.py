"""A tally of what the guard saw. It holds no content, and those of several processes add up."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from opentelemetry.sdk.trace import ReadableSpan

from ..._core.decision import Action
from ..._core.loops.events import BlindSpotFound, Decided, Event, IterationEnded, LoopEnded, UsageAdded
from ..._core.policy import Price
from ..._sources.pricing import cost_of
from ..._sources.spans.duplicates import has_content
from ..._sources.spans.reading import Report, read_span
from ..._sources.values import Attributes


@dataclass
class Survey:
    counts: Counter[str] = field(default_factory=Counter)
    loops: Counter[str] = field(default_factory=Counter)
    """By name."""
    stops: Counter[str] = field(default_factory=Counter)
    """By reason."""
    scopes: Counter[str] = field(default_factory=Counter)
    """How many calls each instrumentation scope reported."""
    unpriced_models: Counter[str] = field(default_factory=Counter)
    """The name is empty where a span gave none."""
    blind_spots: Counter[str] = field(default_factory=Counter)
    """By code."""
    notices: Counter[str] = field(default_factory=Counter)
    """What the guard said of them."""
    imported: Counter[str] = field(default_factory=Counter)
    """The frameworks that the program imported."""
    without_package: Counter[str] = field(default_factory=Counter)
    """Python interpreters that the command started, and that lack this package."""

    def add_span(
        self, span: ReadableSpan, attributes: Attributes, report: Report | None, prices: Mapping[str, Price]
    ) -> None:
        self.counts["spans"] += 1
        reading = read_span(span, attributes, report)
        model = reading.model
        if model or reading.tools:
            self.scopes[reading.scope] += 1
            self.counts["with_content"] += bool(model and model.has_content) or any(map(has_content, reading.tools))
        if model and model.usage and model.usage.cost_usd is None:
            name = model.model or ""
            if not name or cost_of(name, model.usage, prices, model.provider) is None:
                self.unpriced_models[name] += 1

    def listen(self, event: Event) -> None:
        counts = self.counts
        if isinstance(event, UsageAdded):
            counts.update(steps=event.steps, tool_calls=event.tool_calls)
            if (usage := event.usage) is not None:
                counts.update(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)
                counts["nano_usd"] += round((usage.cost_usd or 0) * 1e9)
        elif isinstance(event, IterationEnded):
            counts.update(iterations=1, scored_iterations=int(event.score is not None))
        elif isinstance(event, LoopEnded) and (event.decision.totals.steps or event.decision.totals.iterations):
            self.loops[event.loop.title or event.loop.id] += 1
        elif isinstance(event, Decided) and event.decision.action is Action.STOP:
            self.stops[str(event.decision.reason)] += 1
        elif isinstance(event, BlindSpotFound):
            self.blind_spots[event.code] += 1
            self.notices[event.message] += 1

    def to_json(self) -> str:
        return json.dumps({name: dict(counter) for name, counter in vars(self).items()})

    def add_json(self, text: str) -> None:
        for name, counts in json.loads(text).items():
            if name in vars(self):  # the program's Python may have another version of this package
                getattr(self, name).update(counts)
