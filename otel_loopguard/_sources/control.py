"""The calls of the public API: questions, which only read, and commands, which are facts like any other."""

from __future__ import annotations

from time import time_ns

from .._engine.decision import Decision, Finding
from .._loops import answers
from .._loops.answers import FindTree, Question
from .._loops.events import BlindSpotFound
from .._loops.facts import MANUAL_STOP, Fact, ResetRequested, StopRequested
from .._loops.loop import Loop
from .._loops.reference import LoopRef
from .questions import TraceId, question_for, why_unseen
from .tracker import Tracker


class Control:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._store = tracker, tracker.store

    def should_stop(self, trace_id: TraceId = None, loop_id: str | None = None) -> bool:
        return answers.should_stop(*self._ask(trace_id, loop_id))

    def decision(self, trace_id: TraceId = None, loop_id: str | None = None) -> Decision:
        return answers.decision(*self._ask(trace_id, loop_id))

    def decision_of(self, loop: LoopRef, *, refreshes: bool = True) -> Decision:
        question = Question(loop.trace_id, time_ns(), loop, is_inside=True)
        return answers.decision(*(self._store.refresh(question) if refreshes else (self._store.find, question)))

    def find_loop(self, loop: LoopRef) -> Loop | None:
        return answers.find_loop(self._store.find, loop)

    def stop(self, trace_id: TraceId = None, loop_id: str | None = None) -> None:
        for loop in self._commanded(trace_id, loop_id, "stop"):
            self.stop_loop(loop, MANUAL_STOP)
        self._store.refresh(question_for(self._tracker, trace_id, loop_id))

    def stop_loop(self, loop: LoopRef, finding: Finding) -> None:
        self._command(StopRequested(loop, time_ns(), finding=finding))

    def reset(self, trace_id: TraceId = None, loop_id: str | None = None) -> None:
        for loop in self._commanded(trace_id, loop_id, "reset"):
            self._command(ResetRequested(loop, time_ns()))
        self._store.refresh(question_for(self._tracker, trace_id, loop_id))

    def _ask(self, trace_id: TraceId, loop_id: str | None) -> tuple[FindTree, Question]:
        find, question = self._store.refresh(question_for(self._tracker, trace_id, loop_id))
        if question.loop is None and not find(question.key) and (spot := why_unseen(question)):
            self._tracker.publish([BlindSpotFound(None, question.now_ns, *spot)])
        return find, question

    def _commanded(self, trace_id: TraceId, loop_id: str | None, verb: str) -> list[LoopRef]:
        """The outermost loop of each tree that a command reaches: the joined loops in a trace, and the trace."""
        if trace_id is not None and loop_id is not None:
            raise TypeError(f"{verb}() takes a trace id or loop_id=..., not both")
        question = question_for(self._tracker, trace_id, loop_id)
        if not question.key:
            raise ValueError(f"{verb}() has no trace to act on. Pass a trace id, or call it inside a span.")
        find, _ = self._store.refresh(question)
        policy, tree = self._tracker.policy, find(question.key)
        joined = [ref.key for ref in list(tree.listed.values()) if ref.key != tree.key] if tree else []
        whole = question.loop.outermost if question.loop else LoopRef.of_tree(question.key, policy, question.now_ns)
        return [*(LoopRef.of_tree(key, policy, question.now_ns) for key in joined if find(key)), whole]

    def _command(self, fact: Fact) -> None:
        self._store.apply([fact], self._store.publisher_of(fact.loop.key) or self._tracker.publish)
