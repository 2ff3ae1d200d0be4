"""What a replay found, and its form in JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from ..._core.decision import Action, Decision, Reason
from ..._core.loops.events import Decided, IterationEnded, StepEnded, UsageAdded
from ..._core.loops.reference import LoopRef
from ..._sources.recordings.span import RecordedSpan

TimelineEvent = IterationEnded | StepEnded | Decided

# These say how a live guard acted, and a replay enforces nothing.
_LIVE_ONLY = ("observed", "enforced", "should_stop", "trace_id")
_VERDICT_KEYS = ("action", "reason", "message", "evidence")


@dataclass(slots=True)
class Counts:
    iterations: int = 0
    steps: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None

    def count(self, event: IterationEnded | UsageAdded) -> None:
        if isinstance(event, IterationEnded):
            self.iterations += 1
            return
        self.steps += event.steps
        self.tool_calls += event.tool_calls
        if event.usage is not None:
            self.input_tokens += event.usage.input_tokens
            self.output_tokens += event.usage.output_tokens
            if event.usage.cost_usd is not None:
                self.cost_usd = (self.cost_usd or 0.0) + event.usage.cost_usd


@dataclass(slots=True, eq=False)
class Stretch:
    """What a loop did in one trace. Only a loop with a `loopguard.id` can have several."""

    owner: ReplayedLoop
    decision: Decision
    """When the loop was last active in this trace."""
    timeline: list[TimelineEvent] = field(default_factory=list)
    after_stop: Counts = field(default_factory=Counts)

    def to_dict(self) -> dict[str, Any]:
        owner, outer = self.owner, self.owner.outer
        return {
            **{key: value for key, value in self.decision.to_dict().items() if key not in _LIVE_ONLY},
            "title": owner.loop.title,
            "outer_loop_id": outer.id if outer else None,
            "ending": owner.ending,
            "warnings": list(owner.warnings),
            "after_stop": asdict(self.after_stop),
            "timeline": [_event_to_dict(event, owner.started_ns) for event in self.timeline],
        }


@dataclass(slots=True, eq=False)
class ReplayedLoop:
    loop: LoopRef
    started_ns: int = 0
    outer: LoopRef | None = None
    decision: Decision = field(default_factory=Decision)
    stop: Decided | None = None
    ending: str = "open"
    """Or "completed", "failed", or "unknown" when the loop's own span is not in the recording."""
    timeline: list[TimelineEvent] = field(default_factory=list)
    after_stop: Counts = field(default_factory=Counts)
    """After its own stop, or that of a loop around it."""
    warnings: list[str] = field(default_factory=list)
    stretches: dict[int, Stretch] = field(default_factory=dict)
    """By trace id."""

    @property
    def start_order(self) -> tuple[int, int]:
        return self.started_ns, len(list(self.loop.outwards()))


@dataclass(slots=True)
class ReplayedTrace:
    trace_id: int
    number: int
    """From 0, in the order in which the traces began."""
    spans: list[RecordedSpan]
    totals: Counts = field(default_factory=Counts)
    stretches: list[Stretch] = field(default_factory=list)
    finished: list[ReplayedLoop] = field(default_factory=list)
    """The loops that no later trace has a part in."""

    def _gravest(self) -> Decision:
        """Of all verdicts in the trace, warnings that cleared included. Of equals, the first."""
        given = [event for each in self.stretches for event in each.timeline if isinstance(event, Decided)]
        given.sort(key=lambda event: event.time_ns)
        return max(
            [*(event.decision for event in given), *(each.decision for each in self.stretches)],
            key=lambda each: (is_cut_off(each), each.action is Action.STOP, each.action is Action.WARN),
            default=Decision(),
        )

    def to_dict(self) -> dict[str, Any]:
        verdict = self._gravest()
        return {
            "trace_id": f"{self.trace_id:032x}",
            "action": str(verdict.action),
            "reason": verdict.reason and str(verdict.reason),
            **asdict(self.totals),
            "loops": [each.to_dict() for each in sorted(self.stretches, key=lambda each: each.owner.start_order)],
        }


def is_cut_off(decision: Decision) -> bool:
    """Whether it is a stop for any reason but success."""
    return decision.action is Action.STOP and decision.reason != Reason.TARGET_MET


def _event_to_dict(event: TimelineEvent, started_ns: int) -> dict[str, Any]:
    seconds = round((event.time_ns - started_ns) / 1e9, 6)
    if isinstance(event, Decided):
        verdict = event.decision.to_dict()
        return {"event": "decision", "seconds": seconds, **{key: verdict[key] for key in _VERDICT_KEYS}}
    common = {"seconds": seconds, "number": event.number, "status": event.status, "tokens": event.tokens}
    if isinstance(event, StepEnded):
        return {"event": "step", **common, "tools": list(event.tools)}
    return {"event": "iteration", **common, "value": event.score and event.score.value, "state": str(event.state)}
