"""Takes batches of spans in any order, and keeps the tracker's verdict that of `loopguard replay`."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from opentelemetry.sdk.trace import ReadableSpan

from ..._engine.decision import Decision
from ..._engine.policy import Policy
from ..._recordings.errors import TooLargeError
from ..._recordings.ordering import in_time_order
from ..._recordings.span import RecordedSpan
from ..._recordings.trees import PlaceholderSpan
from ..._registry.events import BlindSpotFound, Event, FaultContained, Listener
from ..._registry.memory import Registry
from ..._registry.records import Loop
from ..._sources.answers import Answers
from ..._sources.tracker import Tracker
from .arrivals import Arrival, by_trace
from .herald import Heard, Herald
from .kept import MAX_KEPT_BYTES, MAX_KEPT_SPANS, Bounds, Cohort, Kept, KeptTrace
from .layout import Layout, Plan

if TYPE_CHECKING:
    from .sharing import Sharing

_CANNOT_CORRECT = (
    "A span came late or changed its trace's loops, and the verdict could not be corrected, because the earlier spans "
    f"are no longer kept: the trace, or its loopguard.id, has over {MAX_KEPT_SPANS:,} spans or "
    f"{MAX_KEPT_BYTES >> 20} MiB, or --max-memory-mb was reached. Such spans are judged in the order that they come."
)


class _Registry(Registry):
    """`Kept` has the bounds, so that a trace's spans and its loops go together. The expiry is for Redis."""

    def _make_room(self, now: float) -> None:
        pass

    def forget(self, key: int | str) -> list[Loop]:
        """Returns the loops that were open."""
        with self.lock:
            if key in self.traces:
                self._evict(self.traces[key])
            abandoned, self._abandoned = self._abandoned, []
        return [event.loop for event in abandoned]


class Judge:
    """Thread-safe. A question waits only for a change to its own trace.

    Raises:
        PolicyError: `redis_url` is wrong.
    """

    def __init__(
        self,
        policy: Policy,
        listeners: Sequence[Listener] = (),
        *,
        redis_url: str | None = None,
        bounds: Bounds | None = None,
    ) -> None:
        bounds = bounds or Bounds()
        self._registry = _Registry(sys.maxsize, bounds.expiry_seconds)
        self._tracker = Tracker(policy, self._registry, self._listen)
        self._answers = Answers(self._tracker)
        self._kept, self._herald = Kept(bounds), Herald(listeners)
        self._writing, self._reading = threading.Lock(), threading.Condition()
        self._busy: set[Cohort] = set()
        self._playing: KeptTrace | None = None
        self._heard: list[Heard] = []
        self.sharing: Sharing | None = None
        if redis_url:
            from . import sharing

            self.sharing = sharing.Sharing(self._tracker, redis_url)

    def take(self, spans: Iterable[RecordedSpan]) -> tuple[int, str]:
        """Returns how many spans were rejected, and why. Verdicts are current afterwards, in Redis too."""
        rejected, cause = 0, ""
        keys: set[int | str] = set()
        for trace_id, arrivals in by_trace(spans).items():
            with self._writing:
                try:
                    keys |= self._take_trace(trace_id, arrivals)
                except TooLargeError as error:
                    rejected, cause = rejected + len(arrivals), str(error)
                for key in self._kept.to_drop():
                    self._drop(key)
        if self.sharing and keys:
            self.sharing.publish(keys)
        return rejected, cause

    def decision(self, key: int | str) -> dict[str, Any]:
        """For a trace id or a `loopguard.id`."""
        with self._reading:
            self._reading.wait_for(lambda: self._kept.cohort_of(key) not in self._busy)
            own = self._own_decision(key)
        return self.sharing.decision(key, own) if self.sharing else own.to_dict()

    def _own_decision(self, key: int | str) -> Decision:
        if isinstance(key, str):
            return self._answers.decision(loop_id=key)
        if key not in self._registry.traces and key in self._kept.traces:
            return Decision(observed=True, trace_id=f"{key:032x}")
        return self._answers.decision(key)

    def _take_trace(self, trace_id: int, arrivals: list[Arrival]) -> set[int | str]:
        """Returns the keys whose loops may have changed."""
        loop_ids = {loop_id for arrival in arrivals if (loop_id := arrival.loop_id)}
        trace = self._kept.traces.get(trace_id)
        is_rerun = trace is not None and any(trace.is_rerun_by(arrival.span) for arrival in arrivals)
        if is_rerun:
            self._drop(trace_id)
        epoch = self._follow_resets([trace_id, *loop_ids])
        if epoch:
            arrivals = [each for each in arrivals if each.span.end_ns >= epoch]
        trace = self._kept.traces.get(trace_id) or KeptTrace(trace_id)
        trace.cohort.epoch = max(trace.cohort.epoch, epoch)
        others = {self._kept.cohorts[each] for each in loop_ids if each in self._kept.cohorts} - {trace.cohort}
        with self._changing({trace.cohort, *others}):
            self._kept.traces[trace_id] = trace
            try:
                replayed = self._judge(trace, arrivals, loop_ids, others)
            except TooLargeError:
                self._kept.seal(trace)  # or the same spans would be in every later replay
                raise
            finally:
                self._kept.touch(trace)
            if self.sharing is None or trace.layout.is_empty:
                return set()
            for each in {trace, *replayed}:
                if replayed or is_rerun or each.shared.has_diverged:
                    self.sharing.vouch(each, self._own_decision(each.id))
        return {trace_id, *self.sharing.take_changed_keys()}

    def _judge(
        self, trace: KeptTrace, arrivals: list[Arrival], loop_ids: set[str], others: set[Cohort]
    ) -> list[KeptTrace]:
        """Returns the traces that had to be played again."""
        cohort, could_replay = trace.cohort, trace.cohort.can_replay
        new, has_replaced = self._kept.add(trace, arrivals)
        if not new or (trace.is_sealed and trace.layout.has_root and self._answers.should_stop(trace.id)):
            return []
        # A plain root that came before any work has not been needed until now.
        is_first = trace.layout.is_empty and not trace.is_sealed and any(each.is_telling for each in new.values())
        plan = trace.layout.plan((trace.spans if is_first else new).values(), new if trace.is_sealed else trace.spans)
        is_exact = plan.is_exact and not has_replaced and _follows(plan, cohort)
        plans, stale = [plan], list[int | str]()
        if not is_exact and could_replay:
            plans, stale = _from_scratch(cohort)
        follows_others = all(_follows(each, other) for each in plans for other in others)
        if loop_ids:
            cohort = self._kept.join(trace, loop_ids)
        if not follows_others and cohort.can_replay:
            plans, stale = _from_scratch(cohort)
        elif not follows_others or not (is_exact or could_replay):
            self._tracker.notices.warn(_CANNOT_CORRECT)
        return self._play(cohort, plans, stale)

    def _play(self, cohort: Cohort, plans: list[Plan], stale: list[int | str]) -> list[KeptTrace]:
        moments = in_time_order(span for plan in plans for span in plan.cast_list())
        for key in stale:
            self._registry.forget(key)
        for plan in plans:
            cohort.traces[plan.layout.trace_id].layout = plan.layout
            plan.layout.adopt(plan)
        try:
            for is_end, span in moments:
                self._playing = cohort.traces[span.trace_id]
                self._playing.layout.play(self._tracker, span, is_end=is_end)
                if is_end and not isinstance(span, PlaceholderSpan):
                    cohort.last_played = max(cohort.last_played, (span.end_ns, span.start_ns))
        finally:
            heard, self._heard, self._playing = self._heard, [], None
        replayed = [cohort.traces[key] for key in stale if isinstance(key, int)]
        self._herald.tell(heard, [trace.told for trace in replayed])
        return replayed

    def _listen(self, events: Sequence[Event], span: ReadableSpan | None) -> None:
        for event in events:
            if self._playing is not None and not isinstance(event, BlindSpotFound | FaultContained):
                self._heard.append(Heard(event, self._playing.told, event.loop.guard.action))
                if self.sharing:
                    self.sharing.record(event, self._playing.shared)

    def _follow_resets(self, keys: list[int | str]) -> int:
        """Forget what an operator has reset through Redis. Returns when that last was, or 0."""
        epoch = max(map(self.sharing.epoch_of, keys)) if self.sharing else 0
        for key in keys if epoch else ():
            if (cohort := self._kept.cohort_of(key)) and cohort.epoch < epoch:
                for trace_id in list(cohort.traces):
                    self._drop(trace_id)
        return epoch

    def _drop(self, key: int | str) -> None:
        with self._reading:
            abandoned = [loop for each in self._kept.remove(key) for loop in self._registry.forget(each)]
        self._herald.abandon(abandoned)

    @contextlib.contextmanager
    def _changing(self, cohorts: set[Cohort]) -> Iterator[None]:
        with self._reading:
            self._busy = cohorts
        try:
            yield
        finally:
            with self._reading:
                self._busy = set()
                self._reading.notify_all()


def _follows(plan: Plan, cohort: Cohort) -> bool:
    """Whether its spans end after all that the tracker has seen. At one instant, a parent ends last."""
    end_ns, start_ns = cohort.last_played
    return all(
        (each.span.end_ns, each.span.start_ns) > (end_ns, start_ns)
        or (each.span.end_ns == end_ns and plan.layout.awaits(span_id))
        for span_id, each in plan.spans.items()
    )


def _from_scratch(cohort: Cohort) -> tuple[list[Plan], list[int | str]]:
    """Plans for all of a cohort, and the keys that the tracker must first forget."""
    traces = cohort.traces.values()
    plans = [Layout(trace.id, trace.layout).plan(trace.spans.values(), trace.spans) for trace in traces]
    return plans, [*cohort.traces, *cohort.loop_ids]
