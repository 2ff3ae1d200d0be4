"""One loop of a tree. Only the tree changes it."""

from __future__ import annotations

from dataclasses import replace

from .._engine.decision import Decision
from .._engine.state import GO_ON, LoopState
from .reference import LoopRef
from .steps import StepAssembler


class Loop:
    def __init__(self, ref: LoopRef) -> None:
        self.ref = self._last_described_by = ref
        self.state = LoopState(ref.policy, ref.started_ns)
        self.assembler: StepAssembler | None = None
        self.is_open = self.is_started = self.has_work = False
        self.has_span = ref.span_id is not None
        # A trace is a loop only once something belongs to it. Until then it just sums usage.
        self.limits_apply = ref.kind != "trace"
        self.is_scored_outside = False
        """An agent whose span holds the iterations of the outer loop."""
        self.announced = GO_ON
        self.blind_spots: tuple[str, ...] = ()
        self.resets = self.own_steps = self.tokens_at_iteration = 0
        self.cost_at_iteration = 0.0

    def decision(self) -> Decision:
        ref = self.ref
        trace_id = f"{ref.trace_id:032x}" if ref.trace_id else None
        return self.state.decision(loop_name=ref.name, loop_id=ref.id, trace_id=trace_id, blind_spots=self.blind_spots)

    def describe(self, ref: LoopRef, *, overrules: bool = False) -> None:
        """Take the loop's place from `ref`. Its name and policy are settled once it has had work."""
        if ref is self._last_described_by and not overrules:
            return
        self._last_described_by, own = ref, self.ref
        if overrules or (not self.has_work and (ref.name or not own.name)):
            self.state.set_policy(ref.policy)
            own = ref
        target = own.target if ref.target is None else ref.target
        span_id = self.ref.span_id if ref.kind == "joined" and self.has_span else ref.span_id
        if own is not ref or span_id != ref.span_id:
            ref = replace(
                ref,
                name=own.name,
                title=own.title,
                policy=own.policy,
                target=target,
                span_id=span_id,
                root_ns=own.root_ns or ref.root_ns,
            )
        self.ref, self.has_span = ref, self.has_span or ref.span_id is not None

    def assemble(self) -> StepAssembler:
        if self.assembler is None:
            self.assembler = StepAssembler(self.ref, self.state.policy, self.own_steps)
        self.assembler.loop = self.ref
        return self.assembler

    def restart(self, now_ns: int) -> None:
        self.state, self.assembler = LoopState(self.state.policy, now_ns), None
        self.own_steps, self.tokens_at_iteration, self.cost_at_iteration = 0, 0, 0.0
        self.resets += 1

    def restart_detectors(self) -> None:
        if self.assembler is not None:
            self.assembler.detection.restart()
        self.state.warn(None)
