"""Runs each solver and agent under the guard, using only what any application can."""

import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Tracer

from ... import Budget, Decision, Policy, decision, loop, should_stop
from . import agents, solvers

CAP = 24
"""The iterations or steps that a loop would be given with no guard."""
POLICY = Policy(budget=Budget(max_iterations=CAP, max_steps=CAP))


class ScenarioResult(NamedTuple):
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


def run_scenarios(provider: TracerProvider, pause_seconds: float = 0.0) -> Iterator[ScenarioResult]:
    """One trace each, on a provider that has a guard with `POLICY`."""
    tracer = provider.get_tracer("loopguard-demo")
    for name, summary, script in (
        ("stuck-agent", "repeats a search that finds nothing", agents.stuck_agent()),
        ("blocked-agent", "tries new flags on the same refusal", agents.blocked_agent()),
        ("polling-agent", "repeats a status check that moves on", agents.polling_agent()),
        ("mailing-agent", 'is answered "sent" for eight different mails', agents.mailing_agent()),
    ):
        yield ScenarioResult(name, summary, *_run_agent(name, script, tracer, pause_seconds))
    for name, summary, errors, target in (
        ("solve-system", "Gauss-Seidel on three equations", solvers.gauss_seidel(), 1e-6),
        ("cluster-points", "k-means, which can never reach zero", solvers.k_means(), None),
        ("find-root", "Newton's method, caught in a cycle", solvers.newton_cycle(), None),
        ("fit-model", "gradient descent with too long a step", solvers.overshooting_descent(), None),
    ):
        history = _run_solver(name, errors, target, pause_seconds)
        yield ScenarioResult(name, summary, history, history[-1])


def _run_agent(name: str, script: agents.Script, tracer: Tracer, pause: float) -> tuple[list[Decision], Decision]:
    history, conversation = list[Decision](), list[str]()
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    with tracer.start_as_current_span(f"invoke_agent {name}", attributes=attributes) as span:
        for text, call in islice(script, CAP):
            time.sleep(pause)
            agents.trace_step(tracer, conversation, text, call)
            history.append(decision())
            if should_stop():
                break
    return history, decision(span.get_span_context().trace_id)


def _run_solver(name: str, errors: Iterator[float], target: float | None, pause_seconds: float) -> list[Decision]:
    history = []
    with loop(name, target=target) as run:
        for attempt in run:
            if attempt.number > 1:  # an attempt is judged when it ends
                history.append(run.decision)
            time.sleep(pause_seconds)
            attempt.report(error_signal=next(errors))
    return [*history, run.decision]
