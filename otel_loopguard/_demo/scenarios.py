"""Runs each solver and agent under the guard, using only what any application can."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from opentelemetry.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Tracer

from .. import Action, Budget, Decision, LoopGuardProcessor, Policy, decision, loop, should_stop
from . import agents, solvers

CAP = 24
"""The iterations or steps that a loop would be given with no guard."""


@dataclass(frozen=True, slots=True)
class Outcome:
    name: str
    summary: str
    history: list[Decision]
    """The verdict after each iteration or step."""
    decision: Decision

    @property
    def errors(self) -> list[float]:
        return [each.trend.value for each in self.history if each.trend.value is not None]

    @property
    def saved(self) -> int:
        """A loop that ended by itself was saved nothing."""
        return CAP - len(self.history) if self.decision.should_stop else 0


@dataclass(frozen=True, slots=True)
class _SolverLoop:
    name: str
    summary: str
    solver: Callable[[], Iterator[float]]
    target: float | None = None

    def run(self, tracer: Tracer, pause_seconds: float) -> Outcome:
        errors, history = self.solver(), []
        with loop(self.name, target=self.target) as run:
            for attempt in run:
                if attempt.number > 1:  # an attempt is judged when it ends
                    history.append(run.decision)
                time.sleep(pause_seconds)
                attempt.report(error_signal=next(errors))
        return Outcome(self.name, self.summary, [*history, run.decision], run.decision)


@dataclass(frozen=True, slots=True)
class _AgentLoop:
    name: str
    summary: str
    make_agent: Callable[[], agents.Agent]

    def run(self, tracer: Tracer, pause_seconds: float) -> Outcome:
        agent, history = self.make_agent(), list[Decision]()
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": self.name}
        with tracer.start_as_current_span(f"invoke_agent {self.name}", attributes=attributes) as span:
            is_working = True
            while is_working and len(history) < CAP and not should_stop():
                time.sleep(pause_seconds)
                is_working = agent.step(tracer)
                history.append(decision())
                if history[-1].action is Action.WARN:
                    agent.messages.append(history[-1].advice)
        return Outcome(self.name, self.summary, history, decision(span.get_span_context().trace_id))


_SCENARIOS: tuple[_SolverLoop | _AgentLoop, ...] = (
    _AgentLoop("stuck-agent", "repeats a search that finds nothing", agents.stuck_agent),
    _AgentLoop("blocked-agent", "tries new flags on the same refusal", agents.blocked_agent),
    _AgentLoop("polling-agent", "repeats a status check that moves on", agents.polling_agent),
    _AgentLoop("mailing-agent", 'is answered "sent" for eight different mails', agents.mailing_agent),
    _SolverLoop("solve-system", "Gauss-Seidel on three equations", solvers.gauss_seidel, target=1e-6),
    _SolverLoop("cluster-points", "k-means, which can never reach zero", solvers.k_means),
    _SolverLoop("find-root", "Newton's method, caught in a cycle", solvers.newton_cycle),
    _SolverLoop("fit-model", "gradient descent with too long a step", solvers.overshooting_descent),
)


def add_guard(
    tracer_provider: TracerProvider, meter_provider: MeterProvider, journal: Path | None = None
) -> LoopGuardProcessor:
    """The default policy, but for the cap."""
    policy = Policy(budget=Budget(max_iterations=CAP, max_steps=CAP))
    guard = LoopGuardProcessor(policy, tracer_provider=tracer_provider, meter_provider=meter_provider, journal=journal)
    tracer_provider.add_span_processor(guard)
    return guard


def run_scenarios(tracer_provider: TracerProvider, pause_seconds: float = 0.0) -> Iterator[Outcome]:
    """One trace each, on a provider that has a guard."""
    tracer = tracer_provider.get_tracer("loopguard-demo")
    for scenario in _SCENARIOS:
        yield scenario.run(tracer, pause_seconds)
