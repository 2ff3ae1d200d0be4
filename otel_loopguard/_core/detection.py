"""Runs a policy's detectors over one loop's steps, and says when a warning becomes a stop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from msgspec import Struct, field

from .decision import Finding
from .detectors.defaults import DEFAULT_DETECTORS, counts_of
from .fingerprints import CallPrint, RoundPrint, ThoughtPrint
from .history import Grade, History, RoundRecord, StepRecord
from .judge.review import Review
from .memory import Memory
from .meter import Meter
from .policy import Policy
from .recent_text import RecentText, reads_text
from .steps import Round

_FEWEST_ROUNDS = 16
_CARRIED_FUTILE_COUNT = 4
_REPEATED_TURNS, _KEPT_STEP_KEYS = 16, 32
_NOTABLE_GROWTH = 1.2


class Setup(Protocol):
    """What a detection needs that is no part of its state."""

    @property
    def policy(self) -> Policy: ...

    @property
    def recent_text(self) -> RecentText: ...

    @property
    def report(self) -> Callable[[Exception], object]:
        """Takes what the user's detectors, embedder or `normalize` have raised."""


class Detection(Struct, array_like=True):
    """Make a new one to forget the history and every finding."""

    meter: Meter = field(default_factory=Meter)
    rounds: list[RoundRecord] = []
    is_final: bool = False
    """The finding has become a stop."""
    findings: list[tuple[int, Finding]] = []
    """Those in force, each with the moment at which its reason was first given."""
    moment: int = 0
    """Counts steps, and rounds that come without one. A warning and its stop are never the same moment."""
    has_step_since_round: bool = False
    is_settled: bool = True
    review: Review | None = None
    """Only with a judge."""
    repeated_turns: int = 0
    """Turns in a row, with no pause, that had only steps of earlier turns. The next field has those steps' keys."""
    earlier_steps: tuple[int, ...] = ()

    @property
    def finding(self) -> Finding | None:
        return self.findings[0][1] if self.findings else None

    def for_unseen_turn(self) -> Detection:
        """What a turn starts with when nothing shows who began it, as with an automatic continuation.

        A person may well ask for the same calls again, but not at once and time after time.
        """
        keys = [step.key for step in self.meter.steps if step.tools]
        is_repeat = all(key in self.earlier_steps for key in keys)
        repeated_turns = self.repeated_turns + bool(keys) if is_repeat else 0
        following = self if repeated_turns >= _REPEATED_TURNS else self._with_counts_only()
        following.repeated_turns = repeated_turns
        following.earlier_steps = tuple(dict.fromkeys((*filter(None, keys), *self.earlier_steps)))[:_KEPT_STEP_KEYS]
        return following

    def _with_counts_only(self) -> Detection:
        """They go on after talk alone, or after futile steps."""
        meter = self.meter
        if not meter.steps:
            return Detection()
        if any(step.tools for step in meter.steps):
            if self.is_final or max(step.futile_count for step in meter.steps[-2:]) < _CARRIED_FUTILE_COUNT:
                return Detection()
            meter.memory.excuse_repeats()
            return Detection(Meter(memory=meter.memory, before=meter.steps[-1]))
        memory = Memory(keys=meter.memory.keys, thoughts=meter.memory.thoughts)
        carried = Meter(memory=memory, before=meter.steps[-1], numbers=meter.numbers)
        return Detection(
            carried, is_final=self.is_final, findings=self.findings, moment=self.moment, review=self.review
        )

    def begin_step(self, step: StepRecord, thought: ThoughtPrint | None, setup: Setup) -> None:
        """The step before must be settled. `step.is_reply` says that no tool call is expected."""
        if not self.moment:
            setup.recent_text.clear()
        if setup.policy.judge and self.review is None:
            self.review = Review()
        self.moment += 1
        self.has_step_since_round = True
        self.meter.begin_step(step)
        self.describe_step(thought, step.tokens, setup)
        # Most steps have nothing to judge until their first call comes.
        if step.is_reply or step.is_runaway or self._has_grown(step) or reads_text(setup.policy):
            self._judge_step(setup, is_settled=step.is_reply)

    def describe_step(self, thought: ThoughtPrint | None, tokens: int | None, setup: Setup) -> None:
        """Give the open step its model call, which may be reported after its tool calls."""
        if not self.meter.steps:
            return
        step, self.is_settled = self.meter.steps[-1], False
        step.tokens = tokens
        if thought is not None:
            self.meter.set_thought(thought)
            if thought.text is not None:
                setup.recent_text.step_of(step, setup.policy).thought = thought.text

    def add_call(
        self, call: CallPrint, waited_seconds: float, setup: Setup, *, is_last: bool, replaces: int | None = None
    ) -> None:
        """`is_last` says that no other call is expected. `replaces` is the place of a report that lacked content."""
        meter, content = self.meter, call.content
        if not meter.steps:
            self.begin_step(StepRecord(0), None, setup)
        if replaces is not None and meter.open.unknown_calls:
            meter.withdraw_unknown_call()
        if call.fault is not None:
            setup.report(call.fault)
        # Of a tool that is exempt or unseen nothing is known, so its time may well be a wait.
        if content.is_wait if content else not call.is_error:
            waited_seconds += (call.ended_ns - call.started_ns) / 1e9
        step = meter.steps[-1]
        step.waited_seconds, step.is_reply = max(step.waited_seconds, waited_seconds), False
        novelty = meter.add_call(call, is_waiting=step.waited_seconds >= setup.policy.long_wait_seconds)
        if call.text is not None:
            told = replace(call.text, call_key=call.call_key, novelty=novelty)
            if content is not None:
                told.result_key, told.outcome = content.result_key, content.outcome
            kept = setup.recent_text.step_of(step, setup.policy)
            index = len(kept.calls) if replaces is None else replaces
            kept.calls = (*kept.calls[:index], told, *kept.calls[index + 1 :])
        self._judge_step(setup, is_settled=is_last)

    def settle_step(self, setup: Setup) -> None:
        """No more calls will join the open step."""
        if not self.is_settled:
            step, sums = self.meter.steps[-1], self.meter.open
            # A model call without text or a visible tool call may have called tools that have no spans.
            step.is_reply = not sums.calls and (step.is_reply or sums.written > 0)
            self._judge_step(setup, is_settled=True)

    def add_round(self, round_: RoundPrint, setup: Setup) -> None:
        if not self.moment:
            setup.recent_text.clear()
        self.moment += not self.has_step_since_round
        self.has_step_since_round = False
        most = max([_FEWEST_ROUNDS, *(getattr(each, "_rounds_needed", 0) for each in setup.policy.detectors)])
        self.rounds = [*self.rounds[1 - most :], RoundRecord(round_.marks, round_.confidence, round_.progress)]
        if reads_text(setup.policy):
            setup.recent_text.add_round(Round(round_.text, round_.confidence, round_.progress), setup.policy)
        self._run_detectors(setup, may_clear=True)

    def counts(self, policy: Policy) -> dict[str, float]:
        """How far the newest step has come towards each threshold that stops, for `tune`."""
        return counts_of(History(detectors=policy.detectors, _steps=self.meter.steps)) if self.meter.steps else {}

    def _judge_step(self, setup: Setup, *, is_settled: bool) -> None:
        policy, meter, step = setup.policy, self.meter, self.meter.steps[-1]
        self.is_settled = is_settled
        meter.grade_step(policy.long_wait_seconds)
        if reads_text(policy):
            setup.recent_text.describe(step, meter.features(), policy)
        is_plain = not (step.grade or step.is_reply or step.is_runaway or step.failures or self._has_grown(step))
        if self.review is not None and is_settled:
            self.review.add_step(step, self.moment)
        if is_plain and not self.findings and policy.detectors is DEFAULT_DETECTORS:
            return  # none of them finds anything in such a step, and most steps are such
        # Neither a step that may still gain calls nor a return to an earlier call is proof of recovery.
        self._run_detectors(setup, may_clear=is_settled and not (step.tools and step.grade is Grade.FUTILE))

    def _has_grown(self, step: StepRecord) -> bool:
        return (step.tokens or 0) > _NOTABLE_GROWTH * (self.meter.before.tokens or 0)

    def _run_detectors(self, setup: Setup, *, may_clear: bool) -> None:
        if self.is_final:
            return
        policy, recent_text = setup.policy, setup.recent_text
        history = History(
            steps=recent_text.steps,
            rounds=recent_text.rounds,
            tools=policy.tools,
            detectors=policy.detectors,
            _steps=self.meter.steps,
            _rounds=self.rounds,
        )
        active = {finding.reason: (since, finding) for since, finding in self.findings}
        current: dict[str, tuple[int, Finding]] = {}
        for detector in policy.detectors:
            try:
                finding = detector(history)
                if finding is None:
                    continue
                if not isinstance(finding, Finding):
                    raise TypeError(f"a detector must return a Finding or None, and {detector!r} did not")
                finding = finding._plain()
            except Exception as error:
                setup.report(error)
                continue
            if self.review is not None and self.review.excuses(finding, self.moment, policy.judge):
                continue
            since = active[finding.reason][0] if finding.reason in active else self.moment
            if finding.may_stop and since != self.moment:
                self.findings, self.is_final = [(since, finding)], True
                return
            current.setdefault(finding.reason, (since, finding))
        self.findings = list((current if may_clear else active | current).values())
