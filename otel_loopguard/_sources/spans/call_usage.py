"""What a span adds to its loop's usage: its call's tokens and cost, as far as no other report has given them."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from opentelemetry.sdk.trace import ReadableSpan

from ..._core.loops.blind_spots import NO_USAGE, BlindSpot
from ..._core.loops.events import FaultContained
from ..._core.loops.facts import CostFound
from ..._core.loops.reference import LoopRef
from ..._core.steps import Usage
from .. import catalogue
from ..pricing import price_call
from ..values import Attributes
from . import blind_spots, duplicates
from .calls import ModelCall
from .duplicates import SeenCall
from .open_spans import OpenSpan

# A request can be on a span in several of these forms at once. Each is the starts of its attributes' names.
_REQUEST_FORMS = (
    ("gen_ai.input.", "gen_ai.system_instructions", "gen_ai.tool.definitions"),
    ("gen_ai.prompt", "llm.request.functions."),
    ("llm.input_messages.", "llm.tools.", "llm.prompts"),
    ("input.value", "langfuse.observation.input", "gcp.vertex.agent.llm_request", "request_data", "ai.prompt."),
)
_CUT_OFF = re.compile(r"cancel|abort|disconnect|generatorexit|(?<!connect)(?<!pool)timeout|timed out", re.IGNORECASE)


class CallUsage:
    """Of one ended span."""

    def __init__(self, span: OpenSpan, ended: ReadableSpan, attributes: Attributes, scope: str) -> None:
        self._span, self._ended, self._attributes, self._scope = span, ended, attributes, scope
        self.spots: list[BlindSpot] = []
        self.price_later: Callable[[], None] | None = None
        """To be called when the catalogue has been loaded, and the span's facts recorded."""

    def of_call(self, model: ModelCall, seen: SeenCall, loop: LoopRef, *, may_estimate: bool) -> Usage | None:
        """What this report of a call adds to the earlier ones. `seen` has the best of them all afterwards."""
        may_estimate = may_estimate and loop.limits_usage and (not model.gave_nothing or self.was_cut_off())
        read_text = partial(self._texts, model) if may_estimate else None
        stated = model.usage
        has_broken_off = may_estimate and model.has_failed and model.has_content
        if stated and has_broken_off and stated.output_tokens <= duplicates.OPENING_TOKENS:
            stated = replace(stated, output_tokens=0)  # a stream that broke has only the count that it began with
        report, spots = price_call(
            loop, model.model, stated, provider=model.provider, read_text=read_text, may_load=False
        )
        before, is_cost_stated = seen.usage, model.usage is not None and model.usage.cost_usd is not None
        seen.usage = best = _best(before, report, is_cost_stated) if before and report else before or report
        if not (model.usage and model.usage.output_tokens):
            self._note_dropped_attributes()
        if best is not None and best.cost_usd is None and model.model and not catalogue.is_loaded():
            self.price_later = partial(self._add_cost, model.model, model.provider, seen, loop)
        if best is None or best == before:
            return None
        for spot in spots:
            if spot is not NO_USAGE:
                self.spots.append(spot)
            elif not model.has_failed:
                self.spots.append(blind_spots.no_usage(self._scope))
        added = best.minus(before) if before else best
        self._span.add_usage(added)
        return added

    def of_summary(self, model: ModelCall, loop: LoopRef) -> Usage | None:
        """What a span that sums up the calls inside it adds to them."""
        span, inside = self._span, self._span.usage
        if inside is None or model.usage is None:
            return None
        if model.usage.cost_usd is not None:
            span.contains |= duplicates.STATED_COST
        added = self.of_call(model, SeenCall((), 0, 0, None, inside), loop, may_estimate=False)
        self.price_later = None
        return added

    def _note_dropped_attributes(self) -> None:
        if self._ended.dropped_attributes and self._span.written is None:
            self.spots.append(blind_spots.ATTRIBUTES_DROPPED)

    def was_cut_off(self) -> bool:
        """A provider bills a call that the client gave up on, but not one that it refused."""
        cause = f"{self._attributes.get('error.type')} {(self._ended.status.description or '')[:100]}"
        return _CUT_OFF.search(cause) is not None

    def _texts(self, model: ModelCall) -> tuple[str | None, str | None]:
        texts = [(key, value) for key, value in self._attributes.items() if isinstance(value, str)]
        sent = max(("".join(value for key, value in texts if key.startswith(form)) for form in _REQUEST_FORMS), key=len)
        written = "".join([model.thought or "", *(call.name + (call.arguments or "") for call in model.requested)])
        is_shown = len(sent) > len("__REDACTED__")
        return sent if is_shown else None, written if model.has_content else None

    def _add_cost(self, model: str, provider: str | None, seen: SeenCall, loop: LoopRef) -> None:
        recorder, around = self._span.owner.recorder, list(self._span.outwards())
        try:
            if seen.usage is None or seen.usage.cost_usd is not None:
                return
            seen.usage, _ = price_call(loop, model, seen.usage, provider=provider)
            if not seen.usage or seen.usage.cost_usd is None or any(map(duplicates.states_its_cost, around)):
                return
            cost = Usage(cost_usd=seen.usage.cost_usd, estimated_cost_usd=seen.usage.estimated_cost_usd)
            next((each for each in around if not each.is_ended), self._span).add_usage(cost)
            recorder.record([CostFound(seen.loop or loop, seen.ended_ns, usage=cost)])
        except Exception as error:
            recorder.publish([FaultContained("prices", error)])


def _best(counted: Usage, report: Usage, is_cost_stated: bool) -> Usage:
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
