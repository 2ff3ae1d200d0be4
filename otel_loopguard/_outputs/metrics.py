"""Metrics. Hooks only add to plain sums, which the SDK reads when it collects.

A hook must not call the SDK's instruments: a finaliser can end a span while its thread holds their locks. The sums
need no lock, as CPython does not switch threads within `+=` on a dict.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, Histogram, MeterProvider, Observation, get_meter_provider
from opentelemetry.trace import INVALID_SPAN, set_span_in_context

from .._core import names
from .._core.decision import Action
from .._core.loops import events
from .._core.loops.loop import Loop
from .._core.loops.reference import LoopRef
from .._core.steps import Usage
from .publisher import Listeners, Publisher

OpenLoops = Callable[[events.Publish], Iterable[Loop]]

MAX_LOOP_NAMES = 100
# The span that is current when the SDK collects is not that of the loops.
_NO_EXEMPLAR = set_span_in_context(INVALID_SPAN, Context())
_MAX_REASONS = 32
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
    names.REFUSALS_METRIC: ("{call}", "Tool calls that were refused", (names.LOOP_NAME, names.REASON, names.MODE)),
    names.TOKENS_METRIC: ("{token}", "Tokens of model calls", (names.LOOP_NAME, names.TOKEN_TYPE)),
    names.COST_METRIC: ("{usd}", "Cost of the model calls that have a price", (names.LOOP_NAME,)),
    names.JUDGE_CALLS_METRIC: ("{call}", "Calls of the judge", (names.LOOP_NAME,)),
    names.JUDGE_TOKENS_METRIC: ("{token}", "Tokens of the judge's calls", (names.LOOP_NAME, names.TOKEN_TYPE)),
    names.JUDGE_COST_METRIC: ("{usd}", "Cost of the judge's calls", (names.LOOP_NAME,)),
    names.BLIND_SPOTS_METRIC: ("{loop}", "Loops not fully seen", (names.LOOP_NAME, names.BLIND_SPOT)),
    names.ENDED_LOOPS_METRIC: ("{loop}", "Loops that ended, by their last state", (names.LOOP_NAME, names.STATE)),
    names.FAULTS_METRIC: ("{fault}", "Internal faults that were contained", (names.COMPONENT,)),
}


class _Labels(dict[str | None, str]):
    """The first so many values are their own label, and later ones share one."""

    def __init__(self, limit: int) -> None:
        super().__init__({None: "unnamed"})
        self._limit = limit

    def __missing__(self, value: str) -> str:
        return "other" if len(self) > self._limit else self.setdefault(value, value)


class Metrics:
    """One for each meter provider, because the SDK ignores the callbacks of an instrument made twice."""

    def __init__(self, provider: MeterProvider) -> None:
        self._sums: dict[str, dict[tuple[str, ...], float]] = {name: defaultdict(int) for name in _COUNTERS}
        self._sums[names.FAULTS_METRIC]["span hook",] = 0  # so that "none" can be told from "no data"
        self._collected: dict[str, dict[tuple[str, ...], float]] = {name: {} for name in _COUNTERS}
        self._unrecorded: dict[tuple[Histogram, str, float], int] = defaultdict(int)
        self._sources: weakref.WeakKeyDictionary[Publisher, OpenLoops] = weakref.WeakKeyDictionary()
        self._active: set[tuple[str, str]] = set()
        self._names, self._reasons = _Labels(MAX_LOOP_NAMES), _Labels(_MAX_REASONS)
        meter = provider.get_meter(names.SCOPE)
        for name, (unit, description, labels) in _COUNTERS.items():
            meter.create_observable_counter(name, [partial(self._read_counter, name, labels)], unit, description)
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

    def watch(self, publisher: Publisher, open_loops: OpenLoops) -> None:
        """Count the open loops that report to a publisher as active, for as long as the publisher lives."""
        self._sources[publisher] = open_loops

    def count_fault(self, component: str) -> None:
        self._sums[names.FAULTS_METRIC][component,] += 1

    def listeners(self) -> Listeners:
        return {
            events.IterationEnded: self._count_iteration,
            events.UsageAdded: self._count_usage,
            events.LoopStarted: lambda event: self._active.add((self._names[event.loop.name], "INIT")),
            events.LoopEnded: self._count_end,
            events.Decided: self._count_decision,
            events.Refused: self._count_refusal,
            events.JudgeCalled: self._count_judge_call,
            events.BlindSpotFound: lambda event: self._count(names.BLIND_SPOTS_METRIC, event.loop, event.code),
        }

    def _count_iteration(self, event: events.IterationEnded) -> None:
        self._sums[names.ITERATIONS_METRIC][self._names[event.loop.name], event.state] += 1

    def _count_usage(self, event: events.UsageAdded) -> None:
        if event.steps:
            self._sums[names.STEPS_METRIC][self._names[event.loop.name],] += event.steps
        if event.usage:
            self._add_usage(event.loop, event.usage, names.TOKENS_METRIC, names.COST_METRIC)

    def _count_judge_call(self, event: events.JudgeCalled) -> None:
        self._count(names.JUDGE_CALLS_METRIC, event.loop)
        if event.usage:
            self._add_usage(event.loop, event.usage, names.JUDGE_TOKENS_METRIC, names.JUDGE_COST_METRIC)

    def _count_decision(self, event: events.Decided) -> None:
        if (decision := event.decision).action is not Action.CONTINUE:
            reason, mode = self._reasons[str(decision.reason)], "enforce" if decision.enforced else "observe"
            self._count(names.DECISIONS_METRIC, event.loop, decision.action.value, reason, mode)

    def _count_refusal(self, event: events.Refused) -> None:
        self._count(names.REFUSALS_METRIC, event.loop, event.reason, "enforce" if event.is_enforced else "observe")

    def _count_end(self, event: events.LoopEnded) -> None:
        if event.was_only_work:
            return
        name, decision = self._names[event.loop.name], event.decision
        self._count(names.ENDED_LOOPS_METRIC, event.loop, decision.state)
        if length := decision.totals.iterations or decision.totals.steps:
            self._unrecorded[self._length, name, length] += 1
        if (gain := decision.trend.fitted_gain) is not None:
            # Rounded, so that there are few different values to keep until the SDK collects.
            rounded = round(gain * 1000) / 1000 if gain < 1 else float(f"{min(gain, 1e6):.3g}")
            self._unrecorded[self._gain, name, rounded] += 1

    def _count(self, metric: str, loop: LoopRef | None, *labels: str) -> None:
        self._sums[metric][(self._names[loop.name if loop else None], *labels)] += 1

    def _add_usage(self, loop: LoopRef, usage: Usage, tokens_metric: str, cost_metric: str) -> None:
        name, tokens = self._names[loop.name], self._sums[tokens_metric]
        if usage.input_tokens:
            tokens[name, "input"] += usage.input_tokens
        if usage.output_tokens:
            tokens[name, "output"] += usage.output_tokens
        if usage.cost_usd:
            self._sums[cost_metric][name,] += usage.cost_usd

    def _read_counter(self, metric: str, labels: tuple[str, ...], options: CallbackOptions) -> Iterable[Observation]:
        # A sum falls when a call moves to another loop, and a back end would take that for a restart.
        before = self._collected[metric]
        sums = {key: max(total, before.get(key, 0)) for key, total in self._sums[metric].copy().items()}
        self._collected[metric] = sums
        return [Observation(total, dict(zip(labels, map(str, key), strict=True))) for key, total in sums.items()]

    def _read_active(self, options: CallbackOptions) -> Iterable[Observation]:
        # The SDK runs its callbacks first, so what is recorded here is in this collection.
        for key in list(self._unrecorded):
            histogram, name, value = key
            for _ in range(self._unrecorded.pop(key, 0)):
                histogram.record(value, {names.LOOP_NAME: name}, _NO_EXEMPLAR)
        loops = [loop for each, open_loops in list(self._sources.items()) for loop in open_loops(each.publish)]
        counts = Counter((self._names[loop.ref.name], loop.state.state.value) for loop in loops)
        self._active.update(counts)  # a series that empties goes to 0, where it would otherwise linger
        return [
            Observation(counts[name, state], {names.LOOP_NAME: name, names.STATE: state})
            for name, state in self._active.copy()
        ]


def metrics_for(provider: MeterProvider | None) -> Metrics:
    provider = provider or get_meter_provider()
    key = id(provider)  # a provider need not be hashable, and Logfire's is not
    if key not in _by_provider:
        _by_provider[key] = Metrics(provider)
        weakref.finalize(provider, _by_provider.pop, key, None).atexit = False
    return _by_provider[key]


_by_provider: dict[int, Metrics] = {}
