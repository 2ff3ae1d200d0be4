"""Finds loops that are made of agents, each of which is too short or too new to look stuck by itself."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .._engine.decision import Finding, Reason
from .._engine.detection import Detection
from .._engine.detectors.tool_repeat import ToolRepeat
from .._engine.policy import Policy
from .._engine.steps import ToolCall

_REMEMBERED_RUNS = 16
MAX_STEPS_OF_A_HAND_OVER = 4


class StepTaken(NamedTuple):
    thought: str | None
    calls: Sequence[ToolCall]
    waited_seconds: float


class AgentRun(NamedTuple):
    """An inner loop that has ended."""

    name: str
    started_ns: int
    ended_ns: int
    job: int | None
    """A hash of the user's message that it began with."""
    call_keys: frozenset[int]
    """Those of its last steps."""
    steps: Sequence[StepTaken] | None
    """All of them, if they were few."""
    was_stuck: bool


class Delegation:
    """Watches the inner loops of one loop, as they end. `finding` and `is_final` are as a `Detection` has them."""

    def __init__(self, policy: Policy) -> None:
        self._repeats = next((each for each in policy.detectors if isinstance(each, ToolRepeat)), None)
        self._stuck: deque[AgentRun] = deque(maxlen=_REMEMBERED_RUNS)
        self._jobs: deque[int] = deque(maxlen=_REMEMBERED_RUNS)
        self._hand_overs = Detection(policy)
        self._last: AgentRun | None = None
        self._steps = self._runs_in_a_row = 0
        self.finding: Finding | None = None
        self.is_final = False

    def add(self, run: AgentRun) -> None:
        last, self._last = self._last, run._replace(steps=None)
        if self.is_final or (last is not None and run.started_ns < last.ended_ns):
            return  # runs side by side are samples, and not retries
        if run.was_stuck:
            self._add_stuck(run._replace(steps=None))
        else:
            self._add_hand_over(run, last)

    def _add_stuck(self, run: AgentRun) -> None:
        self._stuck.append(run)
        times, settings = sum(_is_the_same_job(run, each) for each in self._stuck), self._repeats
        # Each of these runs has had its own warning and stop, so it takes one fewer of them than of plain calls.
        if settings is None or times < max(2, settings.warn_after - 1):
            self.finding = None
            return
        self.is_final = self.finding is not None and times >= settings.stop_after - 1
        self.finding = Finding(
            reason=Reason.AGENT_LOOP,
            message=f"{run.name} has been stopped {times} times on the same job.",
            advice=f"{run.name} gets stuck on this job every time. Change the job, do it another way, or give up.",
            evidence={"agent": run.name, "runs": times},
        )

    def _add_hand_over(self, run: AgentRun, last: AgentRun | None) -> None:
        detection = self._hand_overs
        is_new_job = run.job is not None and run.job not in self._jobs and any(step.calls for step in run.steps or ())
        if run.steps is None or last is None or last.name == run.name or is_new_job:
            detection.restart()
            self._runs_in_a_row = 0
        if run.job is not None:
            self._jobs.append(run.job)
        self._runs_in_a_row += 1
        for thought, calls, waited_seconds in run.steps or ():
            self._steps += 1
            detection.begin_step(self._steps, thought, None, waited_seconds, is_reply=not calls)
            for number, call in enumerate(calls, 1):
                detection.add_call(call, waited_seconds, is_last=number == len(calls))
            detection.settle_step()
        detection.faults.clear()  # the agent's own loop has reported them
        was_warned, self.finding = self.finding is not None, detection.finding
        self.is_final = detection.is_final and was_warned
        if self.finding is not None and last is not None:
            self.finding = replace(
                self.finding,
                reason=Reason.AGENT_LOOP,
                message=f"{last.name} and {run.name} keep handing over to each other, and nothing new comes of it.",
                advice="The work keeps coming back. Do not hand it over again: finish it, or say what is missing.",
                evidence={"agent": run.name, "other_agent": last.name, "runs": self._runs_in_a_row},
            )


def _is_the_same_job(run: AgentRun, other: AgentRun) -> bool:
    """It was asked the same, or it got stuck on the same calls."""
    shared = len(run.call_keys & other.call_keys)
    is_stuck_alike = shared > 0 and 2 * shared > len(run.call_keys | other.call_keys)
    return run.name == other.name and (is_stuck_alike or (run.job is not None and run.job == other.job))
