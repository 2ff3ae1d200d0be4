"""The calls of the public API: questions, which only read, and commands, which are facts like any other."""

from __future__ import annotations

from time import time_ns

from .._engine.decision import Decision, Finding, Reason
from .._loops import answers
from .._loops.answers import Question
from .._loops.events import BlindSpotFound
from .._loops.facts import Fact, ResetRequested, StopRequested
from .._loops.loop import Loop
from .._loops.reference import LoopRef
from .questions import TraceId, question_for, why_unseen
from .tracker import Tracker

MANUAL_STOP = Finding(
    reason=Reason.MANUAL,
    message="The loop was stopped by hand.",
    advice="An operator has stopped this run. Say what is done and what is left.",
)


class Control:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._store = tracker, tracker.store

    def should_stop(self, trace_id: TraceId = None, loop_id: str | None = None) -> bool:
        return answers.should_stop(self._store.find, self._ask(trace_id, loop_id))

    def decision(self, trace_id: TraceId = None, loop_id: str | None = None) -> Decision:
        return answers.decision(self._store.find, self._ask(trace_id, loop_id))

    def decision_of(self, loop: LoopRef, *, refreshes: bool = True) -> Decision:
        question = Question(loop.trace_id, time_ns(), loop, is_inside=True)
        if refreshes:
            self._store.refresh(question)
        return answers.decision(self._store.find, question)

    def find_loop(self, loop: LoopRef) -> Loop | None:
        return answers.find_loop(self._store.find, loop)

    def stop(self, trace_id: TraceId = None, loop_id: str | None = None) -> None:
        for loop in self._commanded(trace_id, loop_id, "stop"):
            self.stop_loop(loop, MANUAL_STOP)

    def stop_loop(self, loop: LoopRef, finding: Finding) -> None:
        self._command(StopRequested(loop, time_ns(), finding=finding))

    def reset(self, trace_id: TraceId = None, loop_id: str | None = None) -> None:
        for loop in self._commanded(trace_id, loop_id, "reset"):
            if self._store.find(loop.key) or loop.span_id is not None:
                self._command(ResetRequested(loop, time_ns()))

    def _ask(self, trace_id: TraceId, loop_id: str | None) -> Question:
        question = question_for(self._tracker, trace_id, loop_id)
        self._store.refresh(question)
        if question.loop is None and not self._store.find(question.key) and (spot := why_unseen(question)):
            self._tracker.publish([BlindSpotFound(None, question.now_ns, *spot)])
        return question

    def _commanded(self, trace_id: TraceId, loop_id: str | None, verb: str) -> list[LoopRef]:
        """The outermost loop of each tree that a command reaches: the joined loops in a trace, and the trace."""
        if trace_id is not None and loop_id is not None:
            raise TypeError(f"{verb}() takes a trace id or loop_id=..., not both")
        question = question_for(self._tracker, trace_id, loop_id)
        if not question.key:
            raise ValueError(f"{verb}() has no trace to act on. Pass a trace id, or call it inside a span.")
        self._store.refresh(question)
        policy, tree = self._tracker.policy, self._store.find(question.key)
        joined = [ref.key for ref in list(tree.listed.values()) if ref.key != tree.key] if tree else []
        whole = question.loop.outermost if question.loop else LoopRef.of_tree(question.key, policy, question.now_ns)
        return [*(LoopRef.of_tree(key, policy, question.now_ns) for key in joined if self._store.find(key)), whole]

    def _command(self, fact: Fact) -> None:
        self._store.apply([fact], self._store.publisher_of(fact.loop.key) or self._tracker.publish)
