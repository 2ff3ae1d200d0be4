"""Finds loops that are made of agents, each of which is too short or too new to look stuck by itself."""

from dataclasses import replace

from msgspec import Struct, field, structs

from ..decision import Finding, Reason
from ..detection import Detection
from ..detectors.tool_repeat import ToolRepeat
from ..fingerprints import CallPrint, ThoughtPrint
from ..history import StepRecord
from ..policy import Policy
from ..recent_text import RecentText, needs_text, reads_text

_REMEMBERED_RUNS = 16
MAX_STEPS_OF_A_HAND_OVER = 4
MAX_CALLS_OF_A_HAND_OVER = 8


class _QuietSetup:
    """For steps whose text is gone, so only the detectors that need none can judge them."""

    def __init__(self, policy: Policy) -> None:
        if reads_text(policy):
            policy = replace(policy, detectors=[each for each in policy.detectors if not needs_text(each)])
        self.policy, self.recent_text = policy, RecentText()

    def report(self, error: Exception) -> None:
        pass


class StepTaken(Struct, array_like=True):
    thought: ThoughtPrint | None
    waited_seconds: float
    calls: list[CallPrint] = []


class AgentRun(Struct, array_like=True):
    """An inner loop that has ended."""

    name: str
    started_ns: int
    ended_ns: int
    job: int | None
    """A hash of the user's message that it began with."""
    call_keys: frozenset[int]
    """Those of its last steps."""
    steps: list[StepTaken] | None
    """All of them, if they were few."""
    was_stuck: bool


class Delegation(Struct, array_like=True):
    """Watches the inner loops of one loop, as they end. `finding` and `is_final` are as a `Detection` has them."""

    finding: Finding | None = None
    is_final: bool = False
    stuck: list[AgentRun] = []
    jobs: list[int] = []
    hand_overs: Detection = field(default_factory=Detection)
    last: AgentRun | None = None
    steps: int = 0
    runs_in_a_row: int = 0

    def add(self, run: AgentRun, policy: Policy) -> None:
        last, self.last = self.last, structs.replace(run, steps=None)
        if self.is_final or (last is not None and run.started_ns < last.ended_ns):
            return  # runs side by side are samples, and not retries
        if run.was_stuck:
            self._add_stuck(self.last, policy)
        elif policy.detectors:
            self._add_hand_over(run, last, _QuietSetup(policy))

    def _add_stuck(self, run: AgentRun, policy: Policy) -> None:
        self.stuck = [*self.stuck[1 - _REMEMBERED_RUNS :], run]
        times = sum(_is_the_same_job(run, each) for each in self.stuck)
        settings = next((each for each in policy.detectors if isinstance(each, ToolRepeat)), None)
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

    def _add_hand_over(self, run: AgentRun, last: AgentRun | None, setup: _QuietSetup) -> None:
        is_new_job = run.job is not None and run.job not in self.jobs and any(step.calls for step in run.steps or ())
        if run.steps is None or last is None or last.name == run.name or is_new_job:
            self.hand_overs, self.runs_in_a_row = Detection(), 0
        if run.job is not None:
            self.jobs = [*self.jobs[1 - _REMEMBERED_RUNS :], run.job]
        self.runs_in_a_row += 1
        detection = self.hand_overs
        for step in run.steps or ():
            self.steps += 1
            detection.begin_step(StepRecord(self.steps, None, step.waited_seconds, not step.calls), step.thought, setup)
            for number, call in enumerate(step.calls, 1):
                detection.add_call(call, step.waited_seconds, setup, is_last=number == len(step.calls))
            detection.settle_step(setup)
        was_warned, self.finding = self.finding is not None, detection.finding
        self.is_final = detection.is_final and was_warned
        if self.finding is not None and last is not None:
            self.finding = replace(
                self.finding,
                reason=Reason.AGENT_LOOP,
                message=f"{last.name} and {run.name} keep handing over to each other, and nothing new comes of it.",
                advice="The work keeps coming back. Do not hand it over again: finish it, or say what is missing.",
                evidence={"agent": run.name, "other_agent": last.name, "runs": self.runs_in_a_row},
            )


def _is_the_same_job(run: AgentRun, other: AgentRun) -> bool:
    """It was asked the same, or it got stuck on the same calls."""
    shared = len(run.call_keys & other.call_keys)
    is_stuck_alike = shared > 0 and 2 * shared > len(run.call_keys | other.call_keys)
    return run.name == other.name and (is_stuck_alike or (run.job is not None and run.job == other.job))
