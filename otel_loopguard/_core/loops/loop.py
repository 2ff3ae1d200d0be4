"""One loop of a tree, and what a fact does to that loop alone. Only the tree calls the methods that change it."""

from __future__ import annotations

from msgspec import Struct, field
from msgspec.structs import replace

from ..amounts import Tally
from ..budget import Grant
from ..decision import ADVICE_PREFIX, Action, Decision, Finding, Reason
from ..recent_text import RecentText
from ..state import GO_ON, LoopState, Verdict
from ..text import stable_key
from . import blind_spots
from .blind_spots import BlindSpot
from .claims import Claim, LimitedCall, LimitedCalls, is_conversation
from .delegation import AgentRun, Delegation
from .events import BlindSpotFound, Event, FaultContained, IterationEnded, StepEnded
from .facts import CallsMade, IterationMade
from .identity import NOBODY, Identity
from .reference import LoopRef
from .steps import StepAssembler, StepSetup

GRAVITY = {Action.CONTINUE: 0, Action.WARN: 1, Action.STOP: 2}
_NOT_STUCK = (Reason.TARGET_MET, Reason.MANUAL)
_SAMPLE_SIZE = 10_000
_REMEMBERED_REPORTS = 128


class Loop(Struct, omit_defaults=True, eq=False):
    ref: LoopRef
    described_by: LoopRef
    """The reference in the latest fact. Unlike it, `ref` keeps the name and policy that the work began under."""
    state: LoopState
    has_span: bool = False
    limits_apply: bool = False
    """A trace is a loop only once something belongs to it. Until then it just sums usage."""
    is_open: bool = False
    is_started: bool = False
    has_work: bool = False
    is_settled: bool = False
    """Its settings are another process's, and hold although it has had no work."""
    is_scored_outside: bool = False
    """An agent whose span holds the iterations of the outer loop."""
    assembler: StepAssembler | None = None
    delegation: Delegation | None = None
    recent_text: RecentText = field(default_factory=RecentText)
    """It is not saved."""
    limited_calls: LimitedCalls = field(default_factory=LimitedCalls)
    announced: Verdict = GO_ON
    quota: Verdict = GO_ON
    """What a quota said of the loop's last call. It is apart from the loop's own verdict, because it can lapse."""
    identity: Identity = NOBODY
    success: bool | None = None
    turn: str | None = None
    """Changes with each new turn."""
    blind_spots: tuple[str, ...] = ()
    resets: int = 0
    own_steps: int = 0
    reported: list[int] = []
    """The keys of the latest first-hand reports."""
    questions: int = 0
    """How many times the judge has been asked."""
    failed_calls: int = 0
    """Model calls since the last that answered."""
    _tokens_at_iteration: int = 0
    _cost_at_iteration: float = 0.0
    _refusals_in_turn: float = 0.0
    _refusal_warning: Finding | None = None

    @classmethod
    def begin(cls, ref: LoopRef) -> Loop:
        state = LoopState.begin(ref.policy, ref.started_ns, is_unenforced=_is_unenforced(ref))
        return cls(ref, ref, state, ref.span_id is not None, ref.kind != "trace")

    def claims_on(self, call: LimitedCall) -> list[Claim]:
        latest = self.limited_calls.latest_turn if is_conversation(self.ref.key) else None
        return self.limited_calls.claims_on(self.ref, self.turn or call.turn or latest, call)

    def verdict(self) -> Verdict:
        """Its own, or a quota's if that is graver."""
        return self.state.verdict if self.quota.finding is None else graver(self.state.verdict, self.quota)

    def decision(self, verdict: Verdict | None = None) -> Decision:
        ref, verdict = self.ref, verdict or self.verdict()
        has_excerpt = ref.policy.record_excerpts and verdict.reason == self.announced.reason
        return self.state.decision(
            verdict,
            excerpt=self.recent_text.excerpt if has_excerpt else None,
            loop_name=ref.name,
            loop_id=ref.id,
            trace_id=f"{ref.trace_id:032x}" if ref.trace_id else None,
            blind_spots=self.blind_spots,
            user_id=self.identity.user_id,
            conversation_id=self.identity.conversation_id,
        )

    def announced_decision(self) -> Decision:
        """Without a verdict that was kept from the outputs, because it follows a would-be stop."""
        return self.decision(None if self.verdict().says_the_same_as(self.announced) else self.announced)

    def with_judges_words(self, decision: Decision) -> Decision:
        """Adds the judge's explanation. It may quote content, so it is given to callers and never put in an event."""
        opinion = self.recent_text.opinion if decision.reason == Reason.JUDGED_STUCK else None
        return opinion.added_to(decision, ADVICE_PREFIX) if opinion else decision

    def tally(self) -> Tally:
        return self.state.tally(self.own_steps)

    def describe(self, ref: LoopRef, *, overrules: bool = False) -> None:
        """Take the loop's place from `ref`. Its name and policy are settled once it has had work."""
        self.described_by, own = ref, self.ref
        if overrules or (not (self.has_work or self.is_settled) and (ref.name or not own.name)):
            self.state.set_policy(ref.policy, is_unenforced=_is_unenforced(ref))
            own = ref
        target = own.target if ref.target is None else ref.target
        span_id = self.ref.span_id if ref.kind == "joined" and self.has_span else ref.span_id
        if own is not ref or span_id != ref.span_id:
            ref = ref.replace(name=own.name, title=own.title, policy=own.policy, target=target, span_id=span_id)
            ref.is_loaded = own.is_loaded
        self.ref, self.has_span = ref, self.has_span or ref.span_id is not None

    def assemble(self) -> StepAssembler:
        if self.assembler is None:
            self.assembler = StepAssembler(self.own_steps)
        return self.assembler

    def is_new_report(self, key: int) -> bool:
        if key in self.reported:
            return False
        self.reported.append(key)
        del self.reported[:-_REMEMBERED_REPORTS]
        return True

    def add_calls(self, fact: CallsMade, events: list[Event]) -> tuple[int, int]:
        """Returns how many steps and tool calls they were. They count, whatever goes wrong in judging them."""
        assembler = self.assembler or self.assemble()
        steps, calls = assembler.steps, assembler.calls
        if fact.has_failed or fact.model is not None:
            self.failed_calls = self.failed_calls + 1 if fact.has_failed else 0
        if self.quota.finding and self.quota.action is Action.WARN and fact.model is not None:
            self.quota = GO_ON  # a quota warns once
        try:
            assembler.add(fact, self.setup(fact.time_ns, events))
        except Exception as error:
            events.append(FaultContained("engine", error))
        self.take_steps()
        return assembler.steps - steps, assembler.calls - calls

    def add_iteration(self, fact: IterationMade, events: list[Event]) -> IterationEnded:
        state, score, trend = self.state, fact.score, self.state.trend
        if score is not None and trend is not None and score.higher_is_better != trend.higher_is_better:
            self.note(blind_spots.MIXED_SIGNALS, fact.time_ns, events)
            score = None
        if self.ref.target is not None and score is not None:
            score = score.or_target(self.ref.target)
        if self.assembler is not None:
            setup = self.setup(fact.time_ns, events)
            self.assembler.close_if_answered(setup)
            self.assembler.set_turn(fact.turn, setup)
            self.take_steps()
        state_before = None if trend is None else trend.state
        state.add_iteration(score, fact.time_ns)
        trend = None if score is None else state.trend
        progressed = trend is not None and trend.progressed
        if progressed and (self.assembler or self.delegation):
            self.restart_detectors()
        tokens, cost = state.input_tokens + state.output_tokens, state.cost_usd
        new_tokens, new_cost = tokens - self._tokens_at_iteration, cost and cost - self._cost_at_iteration
        self._tokens_at_iteration, self._cost_at_iteration = tokens, cost or 0.0
        return IterationEnded(
            self.ref,
            fact.time_ns,
            fact.started_ns,
            state.iterations,
            fact.status,
            fact.worker,
            new_tokens,
            new_cost,
            state.tally(self.own_steps),
            fact.span_id,
            score,
            trend.target if trend else None,
            trend.state if trend else state.state,
            state_before,
            trend.gain if trend else None,
            progressed,
            state.verdict,
        )

    def add_refusal(self, tool: str) -> None:
        # The duplicates in one reply are one mistake.
        reply = self.assemble().step.model
        self._refusals_in_turn += 1 / max(1, reply.requested_calls if reply else 0)
        self.state.add_refusal()
        times, limit = int(self._refusals_in_turn + 1e-9), self.ref.policy.max_refusals
        if limit is None or times < max(1, limit - 2):
            return
        was_warned = self._refusal_warning is not None or limit == 1
        self._refusal_warning = Finding(
            reason=Reason.REFUSED_CALLS,
            message=f"The agent keeps making calls that are refused: {times} so far, the last to {tool}.",
            advice="That call will be refused every time. Go on without it, or give your answer.",
            evidence={"tool": tool, "refusals": times},
        )
        if was_warned and times >= limit:
            self.state.stop(self._refusal_warning)
        self._weigh_findings()

    def add_inner_run(self, run: AgentRun) -> None:
        self.delegation = self.delegation or Delegation()
        self.delegation.add(run, self.ref.policy)
        self._weigh_findings()

    def as_run(self, ended_ns: int) -> AgentRun | None:
        """What the loop around this one should know of it, now that it has ended."""
        if self.assembler is None:
            return None
        action, finding, _ = self.state.verdict
        was_stuck = action is Action.STOP and finding is not None and finding.reason not in _NOT_STUCK
        if not was_stuck and self.ref.kind != "agent":
            return None
        return self.assembler.as_run(self.ref.title, self.ref.started_ns, ended_ns, was_stuck=was_stuck)

    def setup(self, time_ns: int, events: list[Event]) -> StepSetup:
        def report(found: StepEnded | BlindSpot | Exception) -> None:
            if isinstance(found, BlindSpot):
                self.note(found, time_ns, events)
            elif isinstance(found, StepEnded):
                events.append(replace(found, tally=self.tally()))
            else:
                events.append(FaultContained("detector", found))

        return StepSetup(self.ref, self.ref.policy, self.recent_text, report)

    def take_steps(self) -> None:
        """Take up what has changed in the assembler."""
        assembler = self.assembler or self.assemble()
        self.own_steps = assembler.steps
        if assembler.turn is not None and assembler.turn != self.turn:
            self.turn, self.delegation = assembler.turn, None
            self._refusals_in_turn, self._refusal_warning = 0.0, None
        self._weigh_findings()

    def close_step(self, time_ns: int, events: list[Event], *, may_resume: bool) -> None:
        if self.assembler is None:
            return
        if may_resume:
            self.assembler.close_if_answered(self.setup(time_ns, events))
        else:
            self.assembler.close(self.setup(time_ns, events), is_loop_over=True)
        self.take_steps()

    def release_history(self) -> None:
        """The conversation's next trace may go on from a run that paused, or repeat the message that this one had."""
        assembler = self.assembler
        if assembler is None or self.identity.conversation_id is None or not (assembler.is_mid_turn or assembler.job):
            self.assembler = self.delegation = None
            self.recent_text.clear()
            self.recent_text.requests = ()

    def note(self, spot: BlindSpot, time_ns: int, events: list[Event]) -> None:
        if spot.code not in self.blind_spots:
            self.blind_spots += (spot.code,)
            events.append(BlindSpotFound(self.ref, time_ns, *spot))

    def reset(self, now_ns: int) -> None:
        self.restart_detectors()
        self.state = self.state.restarted(now_ns)
        self.assembler, self.own_steps, self._tokens_at_iteration, self._cost_at_iteration = None, 0, 0, 0.0
        self.limited_calls, self.failed_calls, self.resets = LimitedCalls(), 0, self.resets + 1

    def resume(self, grant: Grant, now_ns: int, *, is_over_quota: bool = False) -> None:
        self.restart_detectors()
        if self.assembler is not None and self.assembler.risk is not None:
            self.assembler.risk = self.assembler.risk.renewed()
        self.quota = self.quota if is_over_quota else GO_ON
        self.state.resume(grant, now_ns)

    def restart_detectors(self) -> None:
        if self.assembler is not None:
            self.assembler.restart_detectors()
        self.delegation, self._refusals_in_turn, self._refusal_warning = None, 0.0, None
        self.state.warn(None)

    def _weigh_findings(self) -> None:
        warning, assembler = self._refusal_warning, self.assembler
        review = assembler and assembler.detection.review
        for watcher in (assembler and assembler.detection, review, self.delegation, assembler and assembler.risk):
            if watcher and (finding := watcher.finding):
                if watcher.is_final:
                    self.state.stop(finding)
                if warning is None or (watcher is review and warning.is_doubtful):
                    warning = finding
        self.state.warn(warning)


def graver(first: Verdict, second: Verdict) -> Verdict:
    """Of equals, the first."""
    return max(first, second, key=lambda verdict: (verdict.is_stopped, GRAVITY[verdict.action]))


def _is_unenforced(ref: LoopRef) -> bool:
    """Drawn by the tree's key, so that all processes agree, and the loops of one run go together."""
    share = ref.policy.unenforced_share
    return share > 0 and stable_key(str(ref.key)) % _SAMPLE_SIZE < share * _SAMPLE_SIZE
