"""One loop's history, what its detectors find in it, and when a warning becomes a stop."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from .decision import Finding
from .detectors.tool_repeat import ToolRepeat
from .history import History
from .outcome import was_waiting
from .policy import Policy
from .steps import Round, Step, ToolCall
from .text import excerpt

_SHORTEST_HISTORY = 16
_LONGEST_HISTORY = 256


class Detection:
    """Runs a policy's detectors over one loop. Not thread-safe."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._faults: list[Exception] = []
        self.features: Mapping[str, float] = {}
        """The latest step's, which are final once it is settled."""
        self.restart()

    def restart(self) -> None:
        """Forget the history and every finding, because a turn has begun or progress was measured."""
        self.finding: Finding | None = None
        self.is_final = False
        """The finding has become a stop."""
        self._history = _new_history(self._policy)
        # Counts steps, and rounds that come without one. A warning and its stop are never the same moment.
        self._moment = 0
        self._has_step_since_round = False
        self._active: dict[str, tuple[int, Finding]] = {}

    def begin_step(
        self,
        number: int,
        thought: str | None,
        tokens: int | None,
        waited_seconds: float,
        *,
        is_reply: bool,
        hit_token_cap: bool = False,
    ) -> None:
        """The step before must be settled. `is_reply` says that no tool call is expected."""
        self._moment += 1
        self._has_step_since_round = True
        step = Step(number, thought and excerpt(thought), tokens, (), waited_seconds)
        step._is_settled = is_reply
        self._history._begin_step(step)
        self._run_detectors(settled=is_reply)

    def add_call(self, call: ToolCall, waited_seconds: float, *, is_last: bool) -> None:
        """Add a measured call to the open step. `is_last` says that no other is expected."""
        history = self._history
        if call._fault is not None:
            self._faults.append(call._fault)
        if not history.steps:
            history._begin_step(Step(0))
        step = history.steps[-1]
        if was_waiting(call):
            waited_seconds += (call.ended_ns - call.started_ns) / 1e9
        step.waited_seconds = max(step.waited_seconds, waited_seconds)
        step._is_settled = is_last
        history._add_call(replace(call))
        self._run_detectors(settled=is_last)

    def replace_call(self, index: int, call: ToolCall, *, is_last: bool) -> None:
        """Take a fuller report of the open step's call at `index`."""
        steps = self._history.steps
        if steps and index < len(steps[-1].calls):
            steps[-1].calls = steps[-1].calls[:index] + steps[-1].calls[index + 1 :]
            self.add_call(call, 0.0, is_last=is_last)

    def describe_step(self, thought: str | None, tokens: int | None) -> None:
        """Give the open step its model call, when that is reported after its tool calls."""
        if steps := self._history.steps:
            steps[-1].thought, steps[-1].tokens = thought and excerpt(thought), tokens
            steps[-1]._is_settled = False

    def settle_step(self) -> None:
        """No more calls will join the open step."""
        steps = self._history.steps
        if steps and not steps[-1]._is_settled:
            steps[-1]._is_settled = True
            self._run_detectors(settled=True)

    def add_round(self, round_: Round) -> None:
        self._moment += not self._has_step_since_round
        self._has_step_since_round = False
        self._history._add_round(replace(round_))
        self._run_detectors(settled=True)

    def take_faults(self) -> list[Exception]:
        """What the user's detectors, embedder or `normalize` have raised since the last call."""
        faults, self._faults = self._faults, []
        return faults

    def to_dict(self) -> dict[str, Any]:
        """The verdict, as plain values that `json.dumps` accepts."""
        return {"finding": self.finding and asdict(self.finding), "is_final": self.is_final}

    @classmethod
    def from_dict(cls, policy: Policy, saved: Mapping[str, Any]) -> Detection:
        detection = cls(policy)
        detection.finding = saved["finding"] and Finding(**saved["finding"])
        detection.is_final = saved["is_final"]
        return detection

    def _run_detectors(self, *, settled: bool) -> None:
        if self.is_final:
            return
        current: dict[str, tuple[int, Finding]] = {}
        for detector in self._policy.detectors:
            try:
                finding = detector(self._history)
                if finding is not None and not isinstance(finding, Finding):
                    raise TypeError(f"a detector must return a Finding or None, and {detector!r} did not")
            except Exception as error:
                self._faults.append(error)
                continue
            if finding is None or finding.reason in current:
                continue
            since = self._active[finding.reason][0] if finding.reason in self._active else self._moment
            if finding.may_stop and since != self._moment:
                self.finding, self.is_final = finding, True
                return
            current[finding.reason] = since, finding
        # A step that may still gain calls is no proof of recovery.
        self._active = current if settled else {**self._active, **current}
        self.finding = next((finding for _, finding in self._active.values()), None)


def _new_history(policy: Policy) -> History:
    # Twice a threshold leaves room for the steps that a streak skips.
    thresholds = [getattr(each, "stop_after", None) for each in (*policy.detectors, *policy.tools.values())]
    needed = 2 * max((each for each in thresholds if isinstance(each, int)), default=0)
    return History(
        length=min(max(_SHORTEST_HISTORY, needed), _LONGEST_HISTORY),
        watches_repeats=any(isinstance(detector, ToolRepeat) for detector in policy.detectors),
        wait_seconds=policy.long_wait_seconds,
        tools=policy.tools,
    )
