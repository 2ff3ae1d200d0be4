"""One loop's history, what its detectors find in it, and when a warning becomes a stop."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .decision import Finding
from .detectors.defaults import DEFAULT_DETECTORS
from .features import Meter
from .history import History
from .policy import Policy
from .saving import finding_from_dict, finding_to_dict, meter_to_dict, restore_meter
from .steps import Round, Step, ToolCall
from .text import excerpt

_SHORTEST_HISTORY = 16
_LONGEST_HISTORY = 256
_BUILT_IN = frozenset(map(type, DEFAULT_DETECTORS))


class Detection:
    """Runs a policy's detectors over one loop. Not thread-safe."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.faults: list[Exception] = []
        """What the user's detectors, embedder or `normalize` have raised. Take them out to report them."""
        self.features: Mapping[str, float] = {}
        """The latest step's, which are final once it is settled. They are replaced, and never changed."""
        self.restart()

    def restart(self) -> None:
        """Forget the history and every finding, because a turn has begun or progress was measured."""
        self.finding: Finding | None = None
        self.is_final = False
        """The finding has become a stop."""
        policy = self._policy
        self._history = History(tools=policy.tools, detectors=policy.detectors)
        self._meter = Meter(self._history, _history_length(policy), policy.long_wait_seconds, _needs_all(policy))
        # Counts steps, and rounds that come without one. A warning and its stop are never the same moment.
        self._moment = 0
        self._has_step_since_round = False
        self._is_settled = True
        # The findings in force, by reason, each with the moment at which it was first made.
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
        self._meter.begin_step(Step(number, None, tokens, (), waited_seconds, is_reply))
        self._meter.set_thought(thought, hit_token_cap)
        self._judge_step(is_settled=is_reply)

    def add_call(self, call: ToolCall, waited_seconds: float, *, is_last: bool) -> None:
        """Add a measured call to the open step. `is_last` says that no other is expected."""
        if not self._history.steps:
            self._meter.begin_step(Step(0))
        self._set_call(len(self._history.steps[-1].calls), call, waited_seconds)
        self._judge_step(is_settled=is_last)

    def replace_call(self, index: int, call: ToolCall, *, is_last: bool) -> None:
        """Take a fuller report of the open step's call at `index`."""
        steps = self._history.steps
        if steps and index < len(steps[-1].calls):
            self._set_call(index, call, 0.0)
            self._judge_step(is_settled=is_last)

    def describe_step(self, thought: str | None, tokens: int | None) -> None:
        """Give the open step its model call, when that is reported late or more fully."""
        if steps := self._history.steps:
            steps[-1].tokens = tokens
            self._meter.set_thought(thought, False)
            self._is_settled = False

    def settle_step(self) -> None:
        """No more calls will join the open step."""
        if not self._is_settled:
            step = self._history.steps[-1]
            # A model call without text or a visible tool call may have called tools that have no spans.
            step.is_reply = not step.calls and (step.is_reply or bool(step.thought))
            self._judge_step(is_settled=True)

    def add_round(self, round_: Round) -> None:
        self._moment += not self._has_step_since_round
        self._has_step_since_round = False
        rounds = self._history.rounds
        rounds.append(replace(round_, finding=round_.finding and excerpt(round_.finding)))
        del rounds[: -self._meter.length]
        self._run_detectors(may_clear=True)

    def to_dict(self) -> dict[str, Any]:
        """The whole state, as plain values that `json.dumps` accepts. It holds excerpts of the steps' text."""
        return {
            "meter": meter_to_dict(self._meter),
            "features": dict(self.features),
            "finding": self.finding and finding_to_dict(self.finding),
            "is_final": self.is_final,
            "moment": self._moment,
            "has_step_since_round": self._has_step_since_round,
            "is_settled": self._is_settled,
            "active": [[since, finding_to_dict(finding)] for since, finding in self._active.values()],
        }

    @classmethod
    def from_dict(cls, policy: Policy, saved: Mapping[str, Any]) -> Detection:
        detection = cls(policy)
        restore_meter(detection._meter, saved["meter"])
        detection.features = dict(saved["features"])
        detection.finding = saved["finding"] and finding_from_dict(saved["finding"])
        detection.is_final = saved["is_final"]
        detection._moment = saved["moment"]
        detection._has_step_since_round = saved["has_step_since_round"]
        detection._is_settled = saved["is_settled"]
        active = [(since, finding_from_dict(finding)) for since, finding in saved["active"]]
        detection._active = {finding.reason: (since, finding) for since, finding in active}
        return detection

    def _set_call(self, index: int, call: ToolCall, waited_seconds: float) -> None:
        step = self._history.steps[-1]
        if call._fault is not None:
            self.faults.append(call._fault)
        # Of a tool that is exempt or unseen nothing is known, so its time may well be a wait.
        if call._content.is_wait if call._content else not call.is_error:
            waited_seconds += (call.ended_ns - call.started_ns) / 1e9
        if waited_seconds > step.waited_seconds:
            step.waited_seconds = waited_seconds
        step.is_reply = False
        self._meter.set_call(index, call)

    def _judge_step(self, *, is_settled: bool) -> None:
        self._is_settled = is_settled
        features = self.features = self._meter.update_features()
        # Neither a step that may still gain calls nor a return to an earlier call is proof of recovery.
        goes_back = features["stale_steps"] and features["repeated_calls"] and not features["waiting"]
        self._run_detectors(may_clear=is_settled and not goes_back)

    def _run_detectors(self, *, may_clear: bool) -> None:
        if self.is_final:
            return
        current: dict[str, tuple[int, Finding]] = {}
        for detector in self._policy.detectors:
            try:
                finding = detector(self._history)
                if finding is None:
                    continue
                if not isinstance(finding, Finding):
                    raise TypeError(f"a detector must return a Finding or None, and {detector!r} did not")
            except Exception as error:
                self.faults.append(error)
                continue
            since = self._active[finding.reason][0] if finding.reason in self._active else self._moment
            if finding.may_stop and since != self._moment:
                self.finding, self.is_final = finding, True
                return
            current.setdefault(finding.reason, (since, finding))
        if current or self._active:
            self._active = current if may_clear else {**self._active, **current}
            self.finding = next((finding for _, finding in self._active.values()), None)


def _needs_all(policy: Policy) -> bool:
    """Whether any of the user's own code reads the history."""
    return any(type(each) not in _BUILT_IN or getattr(each, "embedder", None) is not None for each in policy.detectors)


def _history_length(policy: Policy) -> int:
    needs = [_SHORTEST_HISTORY]
    for detector in policy.detectors:
        # Twice a threshold leaves room for the steps that a streak skips.
        stop_after = getattr(detector, "stop_after", None)
        needs.append(getattr(detector, "steps_needed", 2 * stop_after if isinstance(stop_after, int) else 0))
    needs += [5 * tool.stop_after for tool in policy.tools.values() if tool.stop_after]
    return min(max(needs), _LONGEST_HISTORY)
