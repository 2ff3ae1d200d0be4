"""What a span adds to its loop's usage: its call's tokens and cost, as far as no other report has given them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from msgspec import Struct

from ..._core.loops.blind_spots import NO_USAGE, BlindSpot
from ..._core.loops.events import FaultContained
from ..._core.loops.facts import CostFound
from ..._core.loops.reference import LoopRef
from ..._core.steps import Usage
from .. import catalogue
from ..pricing import ReadText, is_cut_off, price_call
from ..values import to_label
from . import blind_spots, duplicates
from .calls import ModelCall
from .dialects.genai import MODEL
from .duplicates import SeenCall
from .open_spans import OpenSpan
from .reading import Reading

# A request can be on a span in several of these forms at once. Each is the starts of its attributes' names.
_REQUEST_FORMS = (
    ("gen_ai.input.", "gen_ai.system_instructions", "gen_ai.tool.definitions"),
    ("gen_ai.prompt", "llm.request.functions."),
    ("llm.input_messages.", "llm.tools.", "llm.prompts"),
    ("input.value", "langfuse.observation.input", "gcp.vertex.agent.llm_request", "request_data", "ai.prompt."),
)


class CallUsage(Struct):
    """Of one ended span."""

    span: OpenSpan
    reading: Reading
    model: ModelCall
    spots: list[BlindSpot]

    def of_call(self, seen: SeenCall, loop: LoopRef, *, may_estimate: bool) -> Usage | None:
        """What this report of a call adds to the earlier ones. `seen` has the best of them all afterwards."""
        model, stated, before, read_text = self.model, self.model.usage, seen.usage, None
        if may_estimate and loop.limits_usage and (not model.gave_nothing or was_cut_off(self.reading)):
            read_text = self._texts
            if stated and model.has_failed and model.has_content and stated.output_tokens <= duplicates.OPENING_TOKENS:
                stated = replace(stated, output_tokens=0)  # a stream that broke has only the count that it began with
        best, spots = self._priced(loop, stated, read_text)
        if before is not None:
            best = _best(before, best, is_cost_stated=bool(stated and stated.cost_usd is not None)) if best else before
        seen.usage = best
        lacks_counts = not (model.usage and model.usage.output_tokens)
        if lacks_counts and self.reading.span.dropped_attributes and self.span.written is None:
            self.spots.append(blind_spots.ATTRIBUTES_DROPPED)
        if model.model and best is not None and best.cost_usd is None and not catalogue.is_loaded():
            self.reading.price_later = partial(_add_cost, self.span, model.model, model.provider, seen, loop)
        if best is None or (before is not None and best == before):
            return None
        for spot in spots:
            if spot is not NO_USAGE:
                self.spots.append(spot)
            elif not model.has_failed:
                self.spots.append(blind_spots.no_usage(self.reading.scope))
        added = best.minus(before) if before else best
        self.span.add_usage(added)
        return added

    def of_summary(self, loop: LoopRef) -> Usage | None:
        """What a span that sums up the calls inside it adds to them."""
        span, stated = self.span, self.model.usage
        if span.usage is None or stated is None:
            return None
        if stated.cost_usd is not None:
            span.contains |= duplicates.STATED_COST
        added = self.of_call(SeenCall((), 0, 0, None, span.usage), loop, may_estimate=False)
        self.reading.price_later = None
        return added

    def _priced(
        self, loop: LoopRef, stated: Usage | None, read_text: ReadText | None
    ) -> tuple[Usage | None, list[BlindSpot]]:
        name, prices, report = self.model.model, loop.policy.prices, self.span.report
        if report is not None and len(report.usage_by_model) > 1:
            parts = [price_call(loop, *part) for part in report.usage_by_model.items()]
            total = reduce(Usage.plus, (usage for usage, _ in parts if usage))
            return total, [spot for _, spots in parts for spot in spots]
        if prices and name not in prices and (requested := to_label(self.reading.attributes.get(MODEL))) in prices:
            name = requested  # a server may answer under another name than the one that the user knows
        return price_call(loop, name, stated, provider=self.model.provider, read_text=read_text, may_load=False)

    def _texts(self) -> tuple[str | None, str | None]:
        model = self.model
        texts = [(key, value) for key, value in self.reading.attributes.items() if isinstance(value, str)]
        sent = max(("".join(value for key, value in texts if key.startswith(form)) for form in _REQUEST_FORMS), key=len)
        written = "".join([model.thought or "", *(call.name + (call.arguments or "") for call in model.requested)])
        is_shown = len(sent) > len("__REDACTED__")
        return sent if is_shown else None, written if model.has_content else None


def was_cut_off(reading: Reading) -> bool:
    return is_cut_off(f"{reading.attributes.get('error.type')} {(reading.span.status.description or '')[:100]}")


def _add_cost(span: OpenSpan, model: str, provider: str | None, seen: SeenCall, loop: LoopRef) -> None:
    recorder, around = span.owner.recorder, list(span.outwards())
    try:
        if seen.usage is None or seen.usage.cost_usd is not None:
            return
        seen.usage, _ = price_call(loop, model, seen.usage, provider=provider)
        is_stated_around = any(each.contains & duplicates.STATED_COST for each in around)
        if seen.usage and seen.usage.cost_usd is not None and not is_stated_around:
            cost = Usage(cost_usd=seen.usage.cost_usd, estimated_cost_usd=seen.usage.estimated_cost_usd)
            next((each for each in around if not each.is_ended), span).add_usage(cost)
            recorder.record([CostFound(seen.loop or loop, seen.ended_ns, usage=cost)])
    except Exception as error:
        recorder.publish([FaultContained("prices", error)])


def _best(counted: Usage, report: Usage, *, is_cost_stated: bool) -> Usage:
    """Counts replace estimates, and the first counts stand. A stated cost replaces a lower one."""

    def certainty(usage: Usage) -> tuple[int, int]:
        return usage.tokens - usage.estimated_tokens, usage.tokens

    takes_tokens = (counted.estimated_tokens or not counted.tokens) and certainty(report) > certainty(counted)
    known_cost = (counted.cost_usd or 0.0) - counted.estimated_cost_usd
    best, cost, estimated_cost = report if takes_tokens else counted, counted.cost_usd, counted.estimated_cost_usd
    if report.cost_usd is not None:
        is_guess = cost is None or estimated_cost > 0
        if is_cost_stated:
            cost, estimated_cost = max(report.cost_usd, known_cost), 0.0
        elif is_guess and (takes_tokens or (not report.estimated_cost_usd and duplicates.are_alike(counted, report))):
            cost, estimated_cost = report.cost_usd, report.estimated_cost_usd
    return replace(best, cost_usd=cost, estimated_cost_usd=estimated_cost)
