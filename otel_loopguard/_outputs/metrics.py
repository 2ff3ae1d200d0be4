"""Metrics. Counters are plain sums that the SDK reads when it collects, which is twenty times cheaper a span."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter_provider
from opentelemetry.trace import INVALID_SPAN, set_span_in_context

from .. import _names as names
from .._engine.decision import Action
from .._registry.events import (
    BlindSpotFound,
    Decided,
    Event,
    FaultContained,
    LoopEnded,
    LoopStarted,
)
from .._registry.records import Loop, Tally

MAX_LOOP_NAMES = 100
_FIRST_SWEEP = _HISTOGRAM_BATCH = 64
# The span that is current when a batch is recorded is not that of its loops.
_NO_EXEMPLAR = set_span_in_context(INVALID_SPAN, Context())
_MAX_REASONS = 32
_UNNAMED, _OTHER = "unnamed", "other"
_RARE_EVENTS = (LoopStarted, Decided, BlindSpotFound, FaultContained)
_LENGTH_BUCKETS = (1, 2, 3, 5, 8, 13, 20, 30, 50, 100, 200, 500)
_GAIN_BUCKETS = (0.1, 0.3, 0.5, 0.7, 0.85, 0.95, 1.0, 1.05, 1.2, 1.5, 2, 5)

# Name: unit, description, labels. Units in braces get no suffix in Prometheus, whichever exporter is used.
_COUNTERS = {
    names.ITERATIONS_METRIC: ("{iteration}", "Iterations, by state", (names.LOOP_NAME, names.STATE)),
    names.STEPS_METRIC: ("{step}", "Agent steps", (names.LOOP_NAME,)),
    names.DECISIONS_METRIC: (
        "{decision}",
        "Warnings and stops",
        (names.LOOP_NAME, names.ACTION, names.REASON, names.MODE),
    ),
    names.TOKENS_METRIC: ("{token}", "Tokens of model calls", (names.LOOP_NAME, names.TOKEN_TYPE)),
    names.COST_METRIC: ("{usd}", "Cost of the model calls that have a price", (names.LOOP_NAME,)),
    names.BLIND_SPOTS_METRIC: ("{loop}", "Loops not fully seen", (names.LOOP_NAME, names.BLIND_SPOT)),
    names.ENDED_LOOPS_METRIC: ("{loop}", "Loops that ended, by their last state", (names.LOOP_NAME, names.STATE)),
    names.FAULTS_METRIC: ("{fault}", "Internal faults that were contained", (names.COMPONENT,)),
}


class Metrics:
    """One for each meter provider, because the SDK ignores the callbacks of an instrument made twice."""

    def __init__(self, provider: MeterProvider) -> None:
        self.lock = threading.RLock()
        self._tallies: dict[str, Tally] = {}
        self._rare: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
        self._rare[names.FAULTS_METRIC]["span hook",] = 0  # so that "none" can be told from "no data"
        self._loops: set[Loop] = set()
        self._sweep_at = _FIRST_SWEEP
        self._ended: list[tuple[str, int, float | None]] = []
        self._active: set[tuple[str, str]] = set()
        self._names: set[str] = set()
        self._reasons: set[str] = set()
        meter = provider.get_meter(names.SCOPE)
        for name, (unit, description, labels) in _COUNTERS.items():
            meter.create_observable_counter(name, [self._reader(name, labels)], unit, description)
        meter.create_observable_up_down_counter(
            names.ACTIVE_LOOPS_METRIC, [self._read_active], "{loop}", "Loops that are open, by state"
        )
        self._length = meter.create_histogram(
            names.LOOP_LENGTH_METRIC,
            "{iteration}",
            "Iterations of an ended loop, or its steps if it had none",
            explicit_bucket_boundaries_advisory=_LENGTH_BUCKETS,
        )
        self._gain = meter.create_histogram(
            names.LOOP_GAIN_METRIC,
            "{gain}",
            "Fitted gain per iteration of an ended loop; under 1 is converging",
            explicit_bucket_boundaries_advisory=_GAIN_BUCKETS,
        )

    def tally_for(self, name: str | None) -> Tally:
        """The sums that the tracker adds the iterations, steps and usage of such loops to."""
        with self.lock:
            label = self._label(name)
            return self._tallies.get(label) or self._tallies.setdefault(label, Tally())

    def record(self, events: Sequence[Event]) -> None:
        for event in events:
            if type(event) is LoopEnded:
                self._record_end(event)
            elif type(event) in _RARE_EVENTS:
                with self.lock:
                    self._count(event)

    def _count(self, event: Event) -> None:
        if type(event) is LoopStarted:
            self._loops.add(event.loop)
            if len(self._loops) >= self._sweep_at:  # a loop that another processor took over ends there
                self._loops = {loop for loop in self._loops if loop.is_open}
                self._sweep_at = 2 * len(self._loops) + _FIRST_SWEEP
            self._active.add((self._label(event.loop.name), "INIT"))
        elif type(event) is Decided and (decision := event.decision).action is not Action.CONTINUE:
            reason = _bounded(str(decision.reason), self._reasons, _MAX_REASONS)
            mode = "enforce" if decision.enforced else "observe"
            self._rare[names.DECISIONS_METRIC][self._label(event.loop.name), decision.action.value, reason, mode] += 1
        elif type(event) is BlindSpotFound:
            self._rare[names.BLIND_SPOTS_METRIC][self._label(event.loop.name if event.loop else None), event.code] += 1
        elif type(event) is FaultContained:
            self._rare[names.FAULTS_METRIC][event.component,] += 1

    def _record_end(self, event: LoopEnded) -> None:
        loop, guard = event.loop, event.loop.guard
        gain = guard.trajectory.fitted_gain if guard.trajectory else None
        with self.lock:
            self._loops.discard(loop)
            name = self._label(loop.name)
            self._rare[names.ENDED_LOOPS_METRIC][name, guard.state._value_] += 1
            self._ended.append((name, guard.iterations or guard.steps, gain))
        if len(self._ended) >= _HISTOGRAM_BATCH:
            self._record_histograms()

    def _record_histograms(self) -> None:
        """In batches, or when the SDK collects: one at a time, they cost the host more."""
        with self.lock:
            ended, self._ended = self._ended, []
        for name, length, gain in ended:
            labels = {names.LOOP_NAME: name}
            if length:
                self._length.record(length, labels, _NO_EXEMPLAR)
            if gain is not None:
                self._gain.record(min(gain, 1e6), labels, _NO_EXEMPLAR)

    def _label(self, name: str | None) -> str:
        return _UNNAMED if name is None else _bounded(name, self._names, MAX_LOOP_NAMES)

    def _reader(self, metric: str, labels: tuple[str, ...]) -> Callable[[CallbackOptions], Iterable[Observation]]:
        def read(options: CallbackOptions) -> Iterable[Observation]:
            with self.lock:
                sums: list[tuple[tuple[str, ...], float]] = list(self._rare[metric].items())
                for name, tally in self._tallies.items():
                    sums += [((name, *more), total) for more, total in _sums_of(tally, metric) if total]
            return [Observation(total, dict(zip(labels, key, strict=True))) for key, total in sums]

        return read

    def _read_active(self, options: CallbackOptions) -> Iterable[Observation]:
        self._record_histograms()  # the SDK runs its callbacks first, so they are in this collection
        with self.lock:
            counts = Counter((self._label(loop.name), loop.guard.state.value) for loop in self._loops if loop.is_open)
            self._active.update(counts)  # a series that empties goes to 0, where it would otherwise linger
            return [
                Observation(counts[name, state], {names.LOOP_NAME: name, names.STATE: state})
                for name, state in self._active
            ]


def _sums_of(tally: Tally, metric: str) -> list[tuple[tuple[str, ...], float | None]]:
    if metric == names.ITERATIONS_METRIC:
        return [((state.value,), count) for state, count in tally.iterations.copy().items()]
    if metric == names.TOKENS_METRIC:
        return [(("input",), tally.input_tokens), (("output",), tally.output_tokens)]
    if metric == names.STEPS_METRIC:
        return [((), tally.steps)]
    return [((), tally.cost_usd)] if metric == names.COST_METRIC else []


def _bounded(label: str, known: set[str], limit: int) -> str:
    if label not in known:
        if len(known) >= limit:
            return _OTHER
        known.add(label)
    return label


def metrics_for(provider: MeterProvider | None) -> Metrics:
    provider = provider or get_meter_provider()
    if provider not in _by_provider:
        _by_provider[provider] = Metrics(provider)
    return _by_provider[provider]


def _unlock_after_fork() -> None:
    for metrics in _by_provider.values():
        metrics.lock = threading.RLock()


_by_provider: weakref.WeakKeyDictionary[MeterProvider, Metrics] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)
