"""Follows spans from start to end, and gives their facts to a guard. Live and recorded spans both come through here."""

from __future__ import annotations

from contextlib import suppress
from time import time_ns

from opentelemetry.baggage import get_all as get_baggage
from opentelemetry.context import Context, get_current
from opentelemetry.sdk.trace import ReadableSpan

from ..._core import names
from ..._core.loops.events import FaultContained
from ..._core.loops.facts import CallsMade, Ending, Fact, LoopClosed, LoopLeft, LoopOpened, OutcomeSeen
from ..._core.loops.store import Recorder
from .. import catalogue
from ..call_keys import limits_calls
from ..values import Attributes
from . import duplicates
from .call_facts import CallFacts
from .claim_notes import note_claims
from .conversations import Conversations
from .dialects import genai
from .first_hand import is_reported
from .identity import identity_facts, identity_of, keep_quota_keys
from .iteration_facts import iteration_facts
from .membership import LoopResolver, trace_loop
from .open_spans import OpenSpan, SpanTable
from .outcomes import evaluated_success, success_of
from .overflow import watch_attributes
from .reading import ITERATION_KEYS, RELEVANT_KEYS, Reading, attributes_of, read_outline, read_span
from .streams import as_cancelled, closing_of_request
from .truncation import LengthLimit

_READ_KEYS = RELEVANT_KEYS | {names.SUCCESS}


class Tracker:
    """`start` and `end` never raise. Several trackers can share a table of spans, and each span is counted by one."""

    def __init__(self, recorder: Recorder, spans: SpanTable | None = None, *, is_configured: bool = True) -> None:
        self.recorder, self.store = recorder, recorder.store
        self.spans = spans or SpanTable()
        self.is_configured = is_configured
        """Of two trackers on one provider, one with settings of its own wins over one with the defaults."""
        self.resolver = LoopResolver(self.store.get)
        self.conversations = Conversations(self.store.get)
        if spans is None:  # recorded spans, which come through no host's hook
            catalogue.load()
        self.has_journal = True
        """Whether steps' features may be recorded. If not, they are measured only for a policy that reads them."""
        self._length_limit = LengthLimit()

    def start(self, span: ReadableSpan, context: Context | None = None) -> None:
        try:
            key = span.context[:2]  # the ids of the trace and the span
            known = self.spans.spans.get(key)
            if known is not None and known.span() is span:
                self._take_over(known)
                return
            if self.spans.lost:
                self._abandon_lost_spans()
            parent, context = span.parent, get_current() if context is None else context
            if parent is None and key[0] not in self.spans.traces:
                self.store.forget(key[0])  # a seeded random generator gives a new trace the id of an old one
            holds_only_the_parent = parent is not None and len(context) == 1
            baggage = None if holds_only_the_parent else get_baggage(context) or None
            opened = self.spans.add(span, key, parent, context, baggage, self)
            attributes = attributes_of(span)
            opened.written = watch_attributes(span, attributes)
            if opened.written is not None or genai.MODEL in attributes:
                opened.if_lost = as_cancelled(span, opened.written)
            if names.NAME in attributes and ITERATION_KEYS.isdisjoint(attributes):
                self.open_loop(opened)
        except Exception as error:
            self.recorder.publish([FaultContained("span hook", error)])

    def end(self, span: ReadableSpan) -> None:
        try:
            key = span.context[:2]
            opened = self.spans.spans.get(key)
            if opened is not None and opened.is_ended:
                return
            attributes = attributes_of(span)
            if opened is not None and opened.written is not None and span.dropped_attributes:
                attributes = opened.written | attributes
            is_relevant = not _READ_KEYS.isdisjoint(attributes) or self.recorder.policy.success_evaluation
            if opened is None:
                if not is_relevant:
                    return
                # It started before the processor was added.
                opened = self.spans.add(span, key, span.parent, Context(), None, self)
            opened.is_ended, opened.if_lost = True, None
            if opened.owner.recorder.policy.quotas:
                keep_quota_keys(opened, attributes)
            if is_relevant or opened.report or opened.loop or opened.parent is None:
                opened.owner.judge(opened, span, attributes)
            if opened.written:
                opened.written.clear()
            if opened.contains:
                duplicates.pass_to_parent(opened)
        except Exception as error:
            self.recorder.publish([FaultContained("span hook", error)])

    def open_loop(self, span: OpenSpan, *, overrules: bool = False) -> None:
        """Tell the guard of the loop that a span with `loopguard.name` is."""
        loop = self.resolver.place_inside(span, "call").loop
        self.recorder.record([LoopOpened(loop, loop.started_ns, span.id, overrules=overrules)])

    def judge(self, span: OpenSpan, ended: ReadableSpan, attributes: Attributes) -> None:
        if span.report is not None:
            attributes |= span.report.attributes
        reading = self._read(span, ended, attributes)
        span.set_marks(reading.marks, attributes)
        is_call = reading.model is not None and reading.kind != "agent"
        is_work = reading.is_iteration or is_call or bool(reading.tools)
        facts: list[Fact] = []
        calls = None
        try:
            if (reading.model or reading.tools) and not is_reported(span, ended, reading, self.resolver):
                calls = CallFacts(span, ended, attributes, reading, self.resolver, self.has_journal)
                facts += calls.make()
            if reading.is_iteration:
                facts += iteration_facts(span, ended, attributes, reading, self.resolver)
            elif reading.turn and not is_work and not span.contains and span.trace.last_call_loop:
                # A span that only marks a new turn, such as the user's message.
                facts.append(CallsMade(span.trace.last_call_loop, ended.end_time or 0, span.id, turn=reading.turn))
            if facts and (span.trace.has_identity or span.baggage or self.recorder.policy.quotas or span.report):
                facts[:0] = identity_facts(span, facts, self.conversations)
            if names.SUCCESS in attributes or self.recorder.policy.success_evaluation:
                success = success_of(ended, attributes, self.recorder.policy)
                facts += [] if success is None else [self._outcome(span, success, ended.end_time or 0)]
        finally:
            if span.loop is not None or span.parent is None:
                ending: Ending = "completed" if ended.status.is_ok else "failed"
                facts += self._closing_facts(span, ended.end_time or time_ns(), ending, facts, was_work=is_work)
            elif facts and not span.trace.roots:
                facts += closing_of_request(span, ended, reading, facts[-1].loop)
            if facts:
                self.recorder.record(facts)
        if facts and facts[0].loop.policy.tools and limits_calls(facts[0].loop.policy):
            note_claims(self.recorder, facts, identity_of(span).conversation_id, reading.tools, ended)
        if calls is not None and calls.usage.price_later is not None:
            catalogue.when_loaded(calls.usage.price_later)

    def evaluate(self, trace_id: int, span_id: int, result: Attributes, time_ns: int) -> None:
        """Take a `gen_ai.evaluation.result` that came as a log event, perhaps after its span ended."""
        if (success := evaluated_success(result, self.recorder.policy)) is None:
            return
        if span := self.spans.spans.get((trace_id, span_id)):
            self.recorder.record([self._outcome(span, success, time_ns)])
        elif tree := self.store.get(trace_id):
            loop = tree.loops.get(f"{span_id:016x}", tree.root)
            self.recorder.record([OutcomeSeen(loop.ref, time_ns, success=success)])

    def abandon(self, span: OpenSpan) -> None:
        """End the loops of a span that was collected without being ended, or count its model call as cancelled."""
        span.is_ended, if_lost, span.if_lost = True, span.if_lost, None
        if if_lost is not None and span.loop is None and span.parent is not None:
            lost = if_lost()
            if read_outline(lost.name, attributes := attributes_of(lost))[0] == "model":
                self.judge(span, lost, attributes)
            return
        tree = self.store.get(span.trace.id)
        latest_ns = tree.root.state.latest_ns if tree else 0
        if facts := self._closing_facts(span, latest_ns, "abandoned", [], was_work=False):
            self.recorder.record(facts)

    def _abandon_lost_spans(self) -> None:
        with suppress(IndexError):  # another thread may take the last one
            while lost := self.spans.lost.popleft():
                lost.owner.abandon(lost)

    def _take_over(self, span: OpenSpan) -> None:
        """Another processor on the same provider has just seen this span start."""
        if span.owner is not self and (self.is_configured or not span.owner.is_configured):
            was_a_loop = span.loop is not None
            span.owner, span.loop, span.trace_loop = self, None, None
            if was_a_loop:
                self.open_loop(span, overrules=True)

    def _read(self, span: OpenSpan, ended: ReadableSpan, attributes: Attributes) -> Reading:
        reading, parent = Reading(), span.parent
        try:
            read_span(ended, attributes, span.report, reading)
            if reading.tools or (reading.model and not reading.model.has_content):
                self._length_limit.forget_cut_text(attributes, reading)
        except Exception as error:
            self.recorder.publish([FaultContained("span reader", error)])
        if reading.tools and span.report is None and parent and parent.report and parent.report.speaks_for_tools:
            reading.tools = ()
        if span.loop is not None and span.loop.kind == "named" and ended.parent is None:
            reading.is_iteration = False  # the loop's final result: there is no outer loop for it to belong to
        if span.contains & duplicates.ITERATION and not (reading.score or reading.round or reading.blind_spots):
            reading.is_iteration = False  # an attempt that was scored by a span inside it
        return reading

    def _outcome(self, span: OpenSpan, success: bool, time_ns: int) -> OutcomeSeen:
        loop = span.loop or self.resolver.place_inside(span, "question").loop
        return OutcomeSeen(loop, time_ns, span.id, success=success)

    def _closing_facts(
        self, span: OpenSpan, time_ns: int, ending: Ending, earlier: list[Fact], *, was_work: bool
    ) -> list[Fact]:
        facts: list[Fact] = []
        if (loop := span.loop) is not None and loop.span_id == span.id:
            span.trace.requests.pop(loop.address, None)
            may_resume = loop.kind == "joined"
            facts.append(LoopClosed(loop, time_ns, span.id, ending=ending, may_resume=may_resume, was_work=was_work))
        elif loop is not None and loop.kind == "joined" and not was_work:
            facts.append(LoopLeft(loop, time_ns, span.id))
        if span.parent is not None:
            return facts
        loop = trace_loop(span) if earlier or self.store.get(span.trace.id) else None
        if self.spans.close_root(span) and loop is not None:
            may_resume = loop.remote_parent is not None
            facts.append(LoopClosed(loop, time_ns, span.id, ending=ending, may_resume=may_resume, was_work=was_work))
        return facts
