"""The calls of the public API: questions, which only read, and commands, which are facts like any other."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from time import time_ns

from .._engine.budget import Grant
from .._engine.decision import Action, Decision, Finding
from .._loops import answers
from .._loops.answers import FindTree, Question
from .._loops.commands import commanded, resumed, whole_tree
from .._loops.events import BlindSpotFound
from .._loops.facts import MANUAL_STOP, Fact, ResetRequested, ResumeRequested, StopRequested
from .._loops.loop import Loop
from .._loops.quotas import quota_stop, used_up
from .._loops.reference import LoopRef
from .call_checks import CallCheck, check_in_loop
from .open_spans import OpenSpan
from .questions import TraceId, current_span, question_for, question_inside, why_unseen
from .tracker import Tracker


class Control:
    """Each command returns whether it reached a loop that the store knows."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._store = tracker, tracker.store

    def should_stop(self, trace_id: TraceId = None, loop_id: str | None = None) -> bool:
        return answers.should_stop(*self._with_quotas(*self._ask(trace_id, loop_id)))

    def decision(self, trace_id: TraceId = None, loop_id: str | None = None) -> Decision:
        return answers.decision(*self._with_quotas(*self._ask(trace_id, loop_id)))

    def decision_inside(self, span: OpenSpan, *, refreshes: bool = True) -> Decision:
        question = question_inside(self._tracker, span)
        find, question = self._store.refresh(question) if refreshes else (self._store.find, question)
        return answers.decision(*self._with_quotas(find, question))

    def find_loop(self, loop: LoopRef) -> Loop | None:
        return answers.find_loop(self._store.find, loop)

    def check_call(
        self, tool: str, arguments: object, trace_id: TraceId = None, loop_id: str | None = None
    ) -> CallCheck:
        if not isinstance(tool, str) or not tool:
            raise TypeError(f'check_call() takes the tool\'s name first, such as "refund", not {tool!r}')
        question, span = question_for(self._tracker, trace_id, loop_id), current_span(self._tracker.spans)
        if span is not None and loop_id is None and question.is_inside:
            place = self._tracker.resolver.place_inside(span, "call")
            return check_in_loop(self._owner(question), place.loop, span.id, place.turn, tool, arguments)
        self._say_if_unseen(self._store.find, question)
        if not question.key:
            return CallCheck()
        loop = answers.subject_of(self._store.find, question) or whole_tree(question, self._tracker.policy)
        return check_in_loop(self._tracker, loop, None, None, tool, arguments)

    def stop(self, trace_id: TraceId = None, loop_id: str | None = None) -> bool:
        with self._commanding("stop", trace_id, loop_id) as (find, question):
            is_known = _is_known(find, question)
            for loop in commanded(find, question, self._tracker.policy, is_by_id=loop_id is not None):
                self.stop_loop(loop, MANUAL_STOP)
        return is_known

    def stop_loop(self, loop: LoopRef, finding: Finding) -> None:
        self._command(StopRequested(loop, time_ns(), finding=finding))

    def reset(self, trace_id: TraceId = None, loop_id: str | None = None) -> bool:
        with self._commanding("reset", trace_id, loop_id) as (find, question):
            for loop in commanded(find, question, self._tracker.policy, is_by_id=loop_id is not None):
                self._command(ResetRequested(loop, question.now_ns))
            return _is_known(find, question)

    def resume(self, grant: Grant, trace_id: TraceId = None, loop_id: str | None = None) -> bool:
        with self._commanding("resume", trace_id, loop_id) as (find, question):
            loops = resumed(find, question, is_whole=trace_id is not None, is_by_id=loop_id is not None)
            own = filter(None, (answers.find_loop(trees, loop) for loop in loops for trees in (find, self._store.find)))
            accounts = {*question.accounts, *(account for loop in own for account in loop.identity.accounts)}
            if (quotas := self._owner(question).quotas) is not None:
                for account in used_up(quotas, accounts, question.now_ns):
                    quotas.grant(account, question.now_ns, grant.use)
            for loop in loops:
                self._command(ResumeRequested(loop, question.now_ns, grant=grant))
            return _is_known(find, question)

    def _ask(self, trace_id: TraceId, loop_id: str | None) -> tuple[FindTree, Question]:
        find, question = self._store.refresh(question_for(self._tracker, trace_id, loop_id))
        self._say_if_unseen(find, question)
        return find, question

    def _say_if_unseen(self, find: FindTree, question: Question) -> None:
        if not _is_known(find, question) and (spot := why_unseen(question)):
            self._tracker.publish([BlindSpotFound(None, question.now_ns, *spot)])

    @contextmanager
    def _commanding(self, verb: str, trace_id: TraceId, loop_id: str | None) -> Iterator[tuple[FindTree, Question]]:
        if trace_id is not None and loop_id is not None:
            raise TypeError(f"{verb}() takes a trace id or loop_id=..., not both")
        question = question_for(self._tracker, trace_id, loop_id)
        if not question.key:
            raise ValueError(f"{verb}() has no trace to act on. Pass a trace id, or call it inside a span.")
        yield self._store.refresh(question)
        self._store.refresh(question)  # which sends the command to other processes

    def _with_quotas(self, find: FindTree, question: Question) -> tuple[FindTree, Question]:
        subject = answers.subject_of(find, question) if question.accounts or self._tracker.policy.quotas else None
        if subject is None:
            return find, question
        loop = self.find_loop(subject)
        # A loop that has ended keeps what it was told.
        accounts = question.accounts or (loop.identity.accounts if loop and loop.is_open else ())
        quotas = self._owner(question).quotas
        if quotas is None or not accounts:
            return find, question._replace(quota=loop.quota if loop else None)
        verdict = quota_stop(quotas, accounts, subject.policy, question.now_ns)
        is_warned = verdict.finding is None and loop is not None and loop.quota.action is Action.WARN
        return find, question._replace(quota=loop.quota if loop and is_warned else verdict)

    def _owner(self, question: Question) -> Tracker:
        """With several processors in one process, the one that counts the trace."""
        trace = self._tracker.spans.traces.get(question.key) if isinstance(question.key, int) else None
        root = trace.root if trace else None
        return root.owner if root is not None and isinstance(root.owner, Tracker) else self._tracker

    def _command(self, fact: Fact) -> None:
        self._store.apply([fact], self._store.publisher_of(fact.loop.key) or self._tracker.publish)


def _is_known(find: FindTree, question: Question) -> bool:
    return question.loop is not None or find(question.key) is not None
