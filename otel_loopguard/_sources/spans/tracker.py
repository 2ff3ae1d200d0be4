"""Follows spans from start to end, and gives their facts to a guard. Live and recorded spans both come through here."""

from contextlib import suppress
from time import time_ns
from typing import Any

from opentelemetry.context import Context, get_current
from opentelemetry.sdk.trace import ReadableSpan

from ..._core import names
from ..._core.loops.events import FaultContained
from ..._core.loops.facts import CallsMade, Fact, LoopOpened, OutcomeSeen
from ..._core.loops.store import Recorder
from ..._system.locks import is_in_finaliser
from .. import catalogue
from ..call_keys import limits_calls
from ..values import Attributes
from . import duplicates
from .call_facts import CallFacts
from .claim_notes import note_claims
from .dialects import genai
from .first_hand import is_reported
from .identity import Conversations, identity_facts, identity_of, keep_quota_keys
from .loop_facts import closing_facts, closing_of_request, iteration_facts
from .membership import place_inside
from .open_spans import OpenSpan, SpanTable
from .outcomes import evaluated_success, success_of
from .reading import ITERATION_KEYS, NO_MARKS, RELEVANT_KEYS, Reading, attributes_of, read_outline, read_span
from .truncation import LengthLimit
from .watching import OVERFLOWING_KEYS, OVERFLOWING_SCOPES, as_cancelled, copy_writes

_KEYS_AT_START = OVERFLOWING_KEYS | {genai.MODEL, names.NAME}
_KEYS_AT_END = RELEVANT_KEYS | {names.SUCCESS}


class Tracker:
    """`start` and `end` never raise. Several trackers can share a table of spans, and each span is counted by one."""

    def __init__(self, recorder: Recorder, spans: SpanTable | None = None, *, is_configured: bool = True) -> None:
        self.recorder, self.store = recorder, recorder.store
        self.spans = spans or SpanTable()
        self.is_configured = is_configured
        """Of two trackers on one provider, one with settings of its own wins over one with the defaults."""
        self.conversations = Conversations(self.store.get)
        self._length_limit = LengthLimit()
        self._plain_scope: object = None
        """The latest instrumentation scope, unless its spans may overflow."""
        if spans is None:  # recorded spans, which come through no host's hook
            catalogue.load()

    # These two run for every span of the host, so for one that says nothing they call as little as they can.

    def start(self, span: Any, context: Context | None = None) -> None:
        try:
            table, key = self.spans, span.context[:2]  # the ids of the trace and the span
            if key in table.spans and table.spans[key].span() is span:
                self._take_over(table.spans[key])
                return
            if table.lost and not is_in_finaliser():
                self._abandon_lost_spans()
            opened = table.add(span, key, get_current() if context is None else context, self)
            attributes = span.attributes.copy()
            if span.instrumentation_scope is not self._plain_scope or not _KEYS_AT_START.isdisjoint(attributes):
                self._watch(opened, span, attributes)
        except Exception as error:
            self.recorder.publish([FaultContained("span hook", error)])

    def end(self, span: Any) -> None:
        try:
            attributes = span.attributes.copy()
            opened = self.spans.spans.get(span.context[:2]) or self._add_unseen(span, attributes)
            if opened is None or opened.is_ended:
                return
            opened.is_ended = True
            if opened.if_lost:
                attributes = opened.stop_watching(attributes, has_overflowed=span.dropped_attributes > 0)
            policy = opened.owner.recorder.policy
            if policy.quotas or self.spans.loop_quota_keys:
                keep_quota_keys(opened, attributes)
            if opened.report or opened.loop or policy.success_evaluation or not _KEYS_AT_END.isdisjoint(attributes):
                opened.owner.judge(opened, span, attributes)
            elif not opened.parent:
                self._end_root(opened, span, attributes)
            if opened.contains:
                duplicates.pass_to_parent(opened)
        except Exception as error:
            self.recorder.publish([FaultContained("span hook", error)])

    def open_loop(self, span: OpenSpan, *, overrules: bool = False) -> None:
        """Tell the guard of the loop that a span with `loopguard.name` is."""
        loop = place_inside(span, "call").loop
        self.recorder.record([LoopOpened(loop, loop.started_ns, span.id, overrules=overrules)])

    def judge(self, span: OpenSpan, ended: ReadableSpan, attributes: Attributes) -> None:
        recorder, trace, reading = self.recorder, span.trace, self._read(span, ended, attributes)
        facts: list[Fact] = []
        try:
            if reading.kind is not None and not is_reported(span, reading):
                CallFacts(span, reading, facts, span.contains, reading.turn, recorder.has_journal).make()
            if reading.is_iteration:
                facts += iteration_facts(span, reading)
            elif reading.turn and not span.contains and not reading.is_work and trace.last_call_loop:
                # A span that only marks a new turn, such as the user's message.
                facts.append(CallsMade(trace.last_call_loop, reading.ended_ns, span.id, turn=reading.turn))
            has_quotas = recorder.policy.quotas or self.spans.loop_quota_keys
            if facts and (trace.has_identity or span.baggage or has_quotas or span.report):
                facts[:0] = identity_facts(span, facts, self.conversations)
            if names.SUCCESS in attributes or recorder.policy.success_evaluation:
                success = success_of(ended, attributes, recorder.policy)
                facts += [] if success is None else [_outcome(span, success, reading.ended_ns)]
        finally:
            if span.loop is not None or span.parent is None:
                has_tree, ended_ns = bool(facts or self.store.get(trace.id)), reading.ended_ns or time_ns()
                facts += closing_facts(span, ended_ns, reading.ending, was_work=reading.is_work, has_tree=has_tree)
            elif facts and not trace.roots:
                facts += closing_of_request(span, reading, facts[-1].loop)
            if facts:
                recorder.record(facts)
        if facts and facts[0].loop.policy.tools and limits_calls(facts[0].loop.policy):
            note_claims(recorder, facts, identity_of(span).conversation_id, reading.tools, ended)
        if reading.price_later is not None:
            catalogue.when_loaded(reading.price_later)

    def evaluate(self, trace_id: int, span_id: int, result: Attributes, time_ns: int) -> None:
        """Take a `gen_ai.evaluation.result` that came as a log event, perhaps after its span ended."""
        if (success := evaluated_success(result, self.recorder.policy)) is None:
            return
        if span := self.spans.spans.get((trace_id, span_id)):
            self.recorder.record([_outcome(span, success, time_ns)])
        elif tree := self.store.get(trace_id):
            loop = tree.loops.get(f"{span_id:016x}", tree.root)
            self.recorder.record([OutcomeSeen(loop.ref, time_ns, success=success)])

    def abandon(self, span: OpenSpan) -> None:
        """End the loops of a span that was collected without being ended, or count its model call as cancelled."""
        span.is_ended, if_lost, span.if_lost = True, span.if_lost, None
        if if_lost is not None and span.loop is None and (span.parent or not span.contains):
            lost = if_lost()
            if read_outline(lost.name, attributes := attributes_of(lost))[0] == "model":
                self.spans.cancelled.append(span.key)
                self.judge(span, lost, attributes)
                return
        tree = self.store.get(span.trace.id)
        latest_ns = tree.root.state.latest_ns if tree else 0
        if facts := closing_facts(span, latest_ns, "abandoned", was_work=False, has_tree=tree is not None):
            self.recorder.record(facts)

    def _abandon_lost_spans(self) -> None:
        with suppress(IndexError):  # another thread may take the last one
            while lost := self.spans.lost.popleft():
                was_open, lost.is_ended = not lost.is_ended, True
                lost.forget()
                if was_open and (lost.loop is not None or lost.parent is None or lost.if_lost):
                    lost.owner.abandon(lost)

    def _take_over(self, span: OpenSpan) -> None:
        """Another processor on the same provider has just seen this span start."""
        if span.owner is not self and (self.is_configured or not span.owner.is_configured):
            was_a_loop = span.loop is not None
            span.owner, span.loop, span.trace_loop = self, None, None
            if was_a_loop:
                self.open_loop(span, overrules=True)

    def _watch(self, opened: OpenSpan, span: ReadableSpan, attributes: Attributes) -> None:
        scope = span.instrumentation_scope
        may_overflow = scope is not None and scope.name.startswith(OVERFLOWING_SCOPES)
        self._plain_scope = None if may_overflow else scope
        if may_overflow or not OVERFLOWING_KEYS.isdisjoint(attributes):
            opened.written = copy_writes(span, attributes)
        if opened.written is not None or genai.MODEL in attributes:
            opened.if_lost = as_cancelled(span, opened.written)
        if names.NAME in attributes and ITERATION_KEYS.isdisjoint(attributes):
            self.open_loop(opened)

    def _end_root(self, root: OpenSpan, span: ReadableSpan, attributes: Attributes) -> None:
        if root.owner.recorder.store.get(root.trace.id):
            root.owner.judge(root, span, attributes)
        else:
            root.set_marks(NO_MARKS, attributes)  # work that outlasts it needs to know whom it is for
            self.spans.close_root(root)

    def _add_unseen(self, span: ReadableSpan, attributes: Attributes) -> OpenSpan | None:
        """It started before the processor was added."""
        is_relevant = self.recorder.policy.success_evaluation or not _KEYS_AT_END.isdisjoint(attributes)
        if not is_relevant or span.context[:2] in self.spans.cancelled.copy():
            return None
        return self.spans.add(span, span.context[:2], Context(), self, is_new=False)

    def _read(self, span: OpenSpan, ended: ReadableSpan, attributes: Attributes) -> Reading:
        reading, parent = read_span(ended, attributes, span.report), span.parent
        span.set_marks(reading.marks, attributes)
        if reading.fault is not None:
            self.recorder.publish([FaultContained("span reader", reading.fault)])
        if reading.tools:
            self._length_limit.forget_cut_text(reading)
            if parent and parent.report and parent.report.speaks_for_tools and span.report is None:
                reading.kind, reading.tools = None, ()
        elif reading.model and not reading.model.has_content:
            self._length_limit.learn(attributes)
        if reading.is_iteration:
            # A loop's final result has no outer loop to belong to, and an attempt can be scored by a span inside it.
            is_result = span.loop is not None and span.loop.kind == "named" and ended.parent is None
            is_scored_inside = span.contains & duplicates.ITERATION
            if is_result or (is_scored_inside and not (reading.score or reading.round or reading.blind_spots)):
                reading.is_iteration = False
        return reading


def _outcome(span: OpenSpan, success: bool, time_ns: int) -> OutcomeSeen:
    return OutcomeSeen(span.loop or place_inside(span, "question").loop, time_ns, span.id, success=success)
