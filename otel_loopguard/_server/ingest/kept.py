"""The spans that are kept so that a trace can be played again, and the bounds on them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from time import monotonic

from ..._recordings.span import RecordedSpan
from ..._recordings.trees import ROUNDING_NS
from ..._registry.memory import DEFAULT_EXPIRY_SECONDS, DEFAULT_MAX_LOOPS
from .arrivals import Arrival
from .herald import Told
from .layout import Layout

MAX_KEPT_SPANS = 4000
MAX_KEPT_BYTES = 32 * 2**20
_MAX_LOOP_IDS = 1000
# As in a process: an open loop may be waiting for a person.
_OPEN_EXPIRY_FACTOR = 24
_ID_BYTES = 100


@dataclass(frozen=True, kw_only=True)
class Bounds:
    max_loops: int = DEFAULT_MAX_LOOPS
    max_bytes: int = 2**30
    expiry_seconds: float = DEFAULT_EXPIRY_SECONDS


class Cohort:
    """Traces that share a `loopguard.id`, and so can only be played again together. Most are of one trace."""

    __slots__ = ("epoch", "has_lost_spans", "last_played", "loop_ids", "span_count", "traces")

    def __init__(self) -> None:
        self.traces: dict[int, KeptTrace] = {}
        self.loop_ids: set[str] = set()
        self.span_count = self.epoch = 0
        self.has_lost_spans = False
        self.last_played = (0, 0)
        """The end and the start of the span that ended last."""

    @property
    def can_replay(self) -> bool:
        return not self.has_lost_spans and self.span_count <= MAX_KEPT_SPANS


class Shared:
    """What Redis has been sent of one trace."""

    __slots__ = ("facts", "has_diverged")

    def __init__(self) -> None:
        self.facts: set[int] = set()
        self.has_diverged = False
        """Whether its log has come to another verdict than the tracker, which can take things back."""


class KeptTrace:
    """Once sealed, it keeps only the ids of its latest spans, and takes each new one as it comes."""

    __slots__ = ("cohort", "id", "is_sealed", "layout", "seen", "shared", "size", "spans", "told", "used")

    def __init__(self, trace_id: int) -> None:
        self.id, self.layout, self.cohort = trace_id, Layout(trace_id), Cohort()
        self.cohort.traces[trace_id] = self
        self.spans: dict[int, Arrival] = {}
        self.seen: dict[int, int] = {}
        """By span id: when it started."""
        self.is_sealed = False
        self.size, self.used = 0, 0.0
        self.told: dict[object, Told] = {}
        """What the journal and the dashboard know."""
        self.shared = Shared()

    def is_rerun_by(self, span: RecordedSpan) -> bool:
        """A seeded random generator gives a new run the ids of a finished one."""
        return self.layout.has_root and span.start_ns > self.seen.get(span.span_id, span.start_ns) + ROUNDING_NS


class Kept:
    """Traces in three tiers, so that plain traffic and finished loops never push out a running loop."""

    def __init__(self, bounds: Bounds) -> None:
        self.traces: dict[int, KeptTrace] = {}
        self.cohorts: dict[str, Cohort] = {}
        """By `loopguard.id`."""
        self._max_loops, self._max_bytes, self._size = bounds.max_loops, bounds.max_bytes, 0
        self._expiry_seconds = bounds.expiry_seconds
        self._plain: OrderedDict[int, KeptTrace] = OrderedDict()
        self._finished: OrderedDict[int, KeptTrace] = OrderedDict()
        self._running: OrderedDict[int, KeptTrace] = OrderedDict()
        self._unsealed: tuple[OrderedDict[int, KeptTrace], ...] = OrderedDict(), OrderedDict()

    def cohort_of(self, key: int | str) -> Cohort | None:
        if isinstance(key, str):
            return self.cohorts.get(key)
        trace = self.traces.get(key)
        return trace.cohort if trace else None

    def add(self, trace: KeptTrace, arrivals: Iterable[Arrival]) -> tuple[dict[int, Arrival], bool]:
        """The spans that are new, and whether one that the tracker knows has been replaced by a fuller report."""
        new: dict[int, Arrival] = {}
        has_replaced, grown = False, 0
        for arrival in arrivals:
            span_id = arrival.span.span_id
            earlier = new.get(span_id) or trace.spans.get(span_id)
            if span_id in trace.seen and (earlier is None or arrival.attribute_count <= earlier.attribute_count):
                continue
            has_replaced |= span_id in trace.layout.played
            trace.cohort.span_count += earlier is None
            new[span_id], trace.seen[span_id] = arrival, arrival.span.start_ns
            if not trace.is_sealed:
                trace.spans[span_id] = arrival
                grown += arrival.size_bytes - (earlier.size_bytes if earlier else 0)
        self._resize(trace, trace.size + grown)
        return new, has_replaced

    def join(self, trace: KeptTrace, loop_ids: set[str]) -> Cohort:
        """Put the trace in one cohort with all that have any of these ids."""
        cohorts = {trace.cohort, *(self.cohorts[each] for each in loop_ids if each in self.cohorts)}
        whole = max(cohorts, key=lambda cohort: len(cohort.traces) + len(cohort.loop_ids))
        for cohort in cohorts - {whole}:
            for each in cohort.traces.values():
                each.cohort, whole.traces[each.id] = whole, each
            loop_ids = loop_ids | cohort.loop_ids
            whole.span_count += cohort.span_count
            whole.has_lost_spans |= cohort.has_lost_spans
            whole.last_played, whole.epoch = max(whole.last_played, cohort.last_played), max(whole.epoch, cohort.epoch)
        whole.loop_ids |= loop_ids
        self.cohorts.update(dict.fromkeys(loop_ids, whole))
        return whole

    def touch(self, trace: KeptTrace) -> None:
        """Note that the trace was used, and file it."""
        layout, trace.used = trace.layout, monotonic()
        self._untier(trace)
        tier = self._plain if layout.is_empty else self._finished if layout.has_root else self._running
        tier[trace.id] = trace
        is_over_bounds = len(trace.spans) > MAX_KEPT_SPANS or trace.size > MAX_KEPT_BYTES
        if trace.is_sealed or is_over_bounds or (trace.cohort.loop_ids and not trace.cohort.can_replay):
            self.seal(trace)
        else:
            self._unsealed[tier is self._running][trace.id] = trace

    def seal(self, trace: KeptTrace) -> None:
        trace.is_sealed = trace.cohort.has_lost_spans = True
        for tier in self._unsealed:
            tier.pop(trace.id, None)
        trace.spans.clear()
        trace.layout.played.clear()
        trace.told.clear()
        trace.shared.facts.clear()
        if len(trace.seen) > 2 * MAX_KEPT_SPANS:
            trace.seen = dict(islice(trace.seen.items(), len(trace.seen) - MAX_KEPT_SPANS, None))
        self._resize(trace, _ID_BYTES * len(trace.seen))

    def to_drop(self) -> Iterator[int | str]:
        """The traces, and the `loopguard.id`s, that must go now. Remove each before asking for the next."""
        now = monotonic()
        for tier in (self._plain, self._finished, self._running):
            lifetime = self._expiry_seconds * (_OPEN_EXPIRY_FACTOR if tier is self._running else 1)
            while tier and now - _oldest(tier).used > lifetime:
                yield _oldest(tier).id
        while len(self._plain) > self._max_loops or (self._plain and self._size > self._max_bytes):
            yield _oldest(self._plain).id
        while self._size > self._max_bytes and any(self._unsealed):
            self.seal(_oldest(self._unsealed[0] or self._unsealed[1]))
        while len(self._finished) + len(self._running) > self._max_loops or self._size > self._max_bytes:
            yield _oldest(self._finished or self._running).id
        while len(self.cohorts) > self._max_loops + _MAX_LOOP_IDS:
            yield next(iter(self.cohorts))

    def remove(self, key: int | str) -> list[int | str]:
        """Returns all that went: the last trace of a cohort takes its ids along."""
        if isinstance(key, str):
            cohort = self.cohorts.pop(key)
            cohort.loop_ids.discard(key)
            cohort.has_lost_spans = True
            return [key]
        trace = self.traces.pop(key)
        self._untier(trace)
        self._resize(trace, 0)
        cohort = trace.cohort
        del cohort.traces[key]
        cohort.has_lost_spans = True
        orphans = [] if cohort.traces else list(cohort.loop_ids)
        for loop_id in orphans:
            del self.cohorts[loop_id]
        return [key, *orphans]

    def _resize(self, trace: KeptTrace, size: int) -> None:
        self._size += size - trace.size
        trace.size = size

    def _untier(self, trace: KeptTrace) -> None:
        for tier in (self._plain, self._finished, self._running, *self._unsealed):
            tier.pop(trace.id, None)


def _oldest(tier: OrderedDict[int, KeptTrace]) -> KeptTrace:
    return next(iter(tier.values()))
