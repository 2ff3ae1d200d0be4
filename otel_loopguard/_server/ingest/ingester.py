"""Takes exports of spans and of log events, and has the guard judge them."""

import threading
from collections.abc import Iterable, Sequence
from time import time_ns

from ..._core import names
from ..._core.loops.arrivals import Arrivals
from ..._core.loops.events import FaultContained
from ..._core.loops.identity import Account
from ..._core.loops.reference import Key
from ..._guard.core import GuardCore
from ..._sources.recordings.errors import TooLargeError
from ..._sources.recordings.nodes import SpanNode
from ..._sources.recordings.ordering import RecordedTrace, with_times
from ..._sources.recordings.otlp_logs import LogEvent
from ..._sources.recordings.player import Player
from ..._sources.recordings.span import RecordedSpan, join_by_conversation
from ..._sources.spans.outcomes import EVALUATION_EVENT
from ..._sources.spans.tracker import Tracker
from ..._sources.values import to_loop_id
from ..._system.latest import Latest
from .late_charges import LateCharges, SeenSpan
from .log_content import LogContent
from .part_player import PartPlayer
from .recorder import SpanRecorder, fingerprint_of
from .trace_memory import TraceMemory

_NOTHING_YET = Arrivals()
# These make the id of a second report from that of the first, so that content which is sent again counts once.
_SECOND_REPORT_BITS = 2**63 + 1


class SpanIngester:
    """Thread-safe. Its methods return how many items were rejected, and why."""

    def __init__(self, guard: GuardCore, max_traces: int, max_log_bytes: int) -> None:
        self._guard = guard
        self._recorder = SpanRecorder(guard)
        self._tracker = Tracker(self._recorder)
        self._log_content = LogContent(max_log_bytes)
        self._memories: Latest[int, TraceMemory] = Latest(max_traces)
        self._seen: Latest[int, dict[int, SeenSpan]] = Latest(max_traces)
        """For work that comes after a span around it, which may say whom it was for."""
        self._writing = threading.Lock()

    def take(self, spans: Iterable[RecordedSpan]) -> tuple[int, str]:
        """Verdicts are current afterwards, in a shared store too."""
        traces: dict[int, list[RecordedSpan]] = {}
        keys: set[Key | Account] = set()
        for span in spans:
            join_by_conversation(span)
            if not span.is_decision:
                traces.setdefault(span.trace_id, []).append(span)
                keys.add(to_loop_id(span.values.get(names.ID)) or span.trace_id)
        self._guard.store.catch_up(keys | traces.keys())
        rejected, cause = 0, ""
        for trace_id, each in traces.items():
            with self._writing:
                try:
                    self._take_trace(trace_id, with_times(each, time_ns()))
                except TooLargeError as error:
                    rejected, cause = rejected + len(each), str(error)
                except Exception as error:  # the request's other traces are still judged
                    self._guard.publish([FaultContained("receiver", error)])
        if changed := [trace_id for trace_id in traces if self._guard.store.get(trace_id)]:
            self._guard.store.catch_up(changed)
            if self._guard.policy.quotas:
                self._guard.store.catch_up(())  # a call is charged only once it has been saved
        return rejected, cause

    def take_logs(self, events: Sequence[LogEvent]) -> tuple[int, str]:
        evaluations = [event for event in events if event.name == EVALUATION_EVENT]
        if evaluations:
            self._guard.store.catch_up({event.trace_id for event in evaluations})
        with self._writing:
            self._recorder.policy, self._recorder.facts = self._guard.policy, []
            for event in events:
                if event.name != EVALUATION_EVENT:
                    self._log_content.add(event)
            for event in evaluations:
                self._tracker.evaluate(event.trace_id, event.span_id, event.attributes, event.time_ns or time_ns())
            for trace_id, span_id in dict.fromkeys((event.trace_id, event.span_id) for event in events):
                self._complete_last_call(trace_id, span_id)
        return 0, ""

    def _take_trace(self, trace_id: int, spans: list[RecordedSpan]) -> None:
        self._recorder.policy = policy = self._guard.policy
        arrivals = self._arrivals(trace_id, spans)
        new = [self._log_content.added_to(span) for span in spans if not arrivals.has(fingerprint_of(span))]
        if not new:
            return
        trace = RecordedTrace(new, policy, also_play=arrivals.awaited)
        charges, self._recorder.usage = LateCharges(self._guard, trace, self._seen.get(trace_id, {})), []
        if seen := charges.worth_keeping():
            self._seen[trace_id] = seen
        if nodes := trace.in_order():
            self._play(trace, nodes, arrivals, charges)
        charges.settle(max(span.end_ns for span in new), self._recorder.usage)

    def _play(self, trace: RecordedTrace, nodes: list[SpanNode], arrivals: Arrivals, charges: LateCharges) -> None:
        if (arrivals is _NOTHING_YET and trace.roots) or (not arrivals.awaited and _are_remote_requests(trace, nodes)):
            self._play_whole(trace, nodes)
        elif arrivals is not _NOTHING_YET or any(node.is_work for node in nodes):
            self._play_part(trace, nodes, arrivals, charges)

    def _arrivals(self, trace_id: int, spans: list[RecordedSpan]) -> Arrivals:
        tree = self._guard.store.get(trace_id)
        if tree is None:
            return _NOTHING_YET
        arrivals = tree.arrivals or Arrivals()
        # A seeded random generator gives a new run the ids of an old one.
        is_rerun = (
            s.span_id == arrivals.first_span_id and s.has_start and s.start_ns > arrivals.latest_ns for s in spans
        )
        if not any(is_rerun):
            return arrivals
        self._guard.store.forget(trace_id)
        self._memories.pop(trace_id, None)
        self._seen.pop(trace_id, None)
        return _NOTHING_YET

    def _play_whole(self, trace: RecordedTrace, nodes: list[SpanNode]) -> None:
        player = Player(self._tracker, trace)
        for node in nodes:
            self._recorder.play(player, node)
        player.abandon()

    def _play_part(self, trace: RecordedTrace, nodes: list[SpanNode], arrivals: Arrivals, charges: LateCharges) -> None:
        memory = self._memories.pop(trace.id, None)
        if memory is None or not memory.is_current(arrivals):
            memory = TraceMemory(trace.id, arrivals)
        PartPlayer(self._tracker, self._recorder, trace, memory, charges).play_all(nodes)
        calls = [node.span for node in nodes if node.is_call]
        if calls:
            is_model = not trace.nodes[calls[-1].span_id].is_tool
            memory.last_call = calls[-1] if is_model and not _has_messages(calls[-1]) else None
        if memory.placeholders:
            self._memories[trace.id] = memory

    def _complete_last_call(self, trace_id: int, span_id: int) -> None:
        """Content that comes just after its span is played as a second instrumentor's report of that call."""
        memory = self._memories.get(trace_id)
        if memory is None or memory.last_call is None or memory.last_call.span_id != span_id:
            return
        span = self._log_content.added_to(memory.last_call)
        if _has_messages(span):
            parent_id = span.parent_id if span.parent_id in memory.placeholders else next(iter(memory.placeholders))
            ids = trace_id, span_id ^ _SECOND_REPORT_BITS, parent_id
            report = RecordedSpan(span.name, *ids, span.start_ns, span.end_ns, span.values, scope="log events")
            self._take_trace(trace_id, [report])


def _are_remote_requests(trace: RecordedTrace, nodes: list[SpanNode]) -> bool:
    """Each has been answered, so the sender has nothing more of the trace open."""
    return all(trace.outwards(node)[-1].span.has_remote_parent for node in nodes)


def _has_messages(span: RecordedSpan) -> bool:
    return "gen_ai.output.messages" in span.values
