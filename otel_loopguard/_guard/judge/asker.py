"""Takes the questions that trees have, and gives each tree its answer as a fact."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Literal, NamedTuple

from ..._core.judge.prompt import read_opinion, write_prompt
from ..._core.judge.review import Opinion
from ..._core.judge.settings import Judge
from ..._core.loops.answers import Question, find_loop
from ..._core.loops.blind_spots import BlindSpot
from ..._core.loops.events import Event, FaultContained, JudgeCalled, OpinionWanted
from ..._core.loops.facts import OpinionGiven
from ..._core.loops.opinions import open_review
from ..._core.loops.reference import LoopRef
from ..._core.loops.store import Recorder
from ..._core.recent_text import RecentText
from ..._core.steps import Usage
from ..._sources.pricing import cost_of

Asking = Literal["in_background", "in_turn", "never"]
"""A recording is played faster than any model answers, so it waits for each opinion in turn."""

is_judge_at_work: ContextVar[bool] = ContextVar("loopguard_judge", default=False)
"""True inside the user's `ask`, whose model calls are no agent's."""

_WORKERS = 8
_MAX_QUEUED = 64
_MAX_CALLS_LEFT_RUNNING = 32
_FEWEST_STEPS = 3
_NO_TEXT = "it needs three steps that one process saw. Where each step has its own process, set no judge"
_TOO_MANY = "it cannot keep up. Use a faster model, or lower timeout_seconds"
_TOO_SLOW = "it took more than {:g} s. Use a faster model, or raise timeout_seconds"
_UNREADABLE = 'its reply was not JSON with "stuck" from 0 to 1. Use a more capable model'


class _Job(NamedTuple):
    recorder: Recorder
    wanted: OpinionWanted
    judge: Judge
    text: RecentText
    asked_at: float
    done: threading.Event


class Answer(NamedTuple):
    opinion: Opinion | None = None
    usage: Usage | None = None
    failure: str | None = None


class Asker:
    """One for each guard. The threads are the process's."""

    def __init__(self, asking: Asking) -> None:
        self._asking = asking
        self._jobs: dict[int, _Job] = {}
        self._calls: deque[float] = deque()

    def take(self, recorder: Recorder, events: Sequence[Event]) -> None:
        """It runs in a span hook."""
        for wanted in events if self._asking != "never" else ():
            if type(wanted) is OpinionWanted and (loop := find_loop(recorder.store.get, wanted.loop)):
                assert wanted.loop.policy.judge is not None
                about = recorder, wanted, wanted.loop.policy.judge, loop.recent_text.copy()
                self._start(_Job(*about, time.monotonic(), threading.Event()))

    def wait(self, question: Question) -> None:
        """For the opinions that its answer depends on, each for as long as its judge's `wait_seconds` has left."""
        if not self._jobs or threading.current_thread().name.startswith("loopguard-judge"):
            return
        for job in list(self._jobs.values()):
            if job.judge.wait_seconds and _concerns(question, job.wanted.loop):
                job.done.wait(job.asked_at + job.judge.wait_seconds - time.monotonic())

    def _start(self, job: _Job) -> None:
        delay = self._seconds_until_allowed(job.judge.max_calls_per_minute)
        if len(job.text.steps) < _FEWEST_STEPS:
            _deliver(job, Answer(failure=_NO_TEXT))
        elif self._asking == "in_turn":
            time.sleep(delay)
            self._calls.append(time.monotonic())
            self._answer(job)
        elif delay:
            _deliver(job, Answer(failure="max_calls_per_minute was reached. Raise it"))
        elif (queue := _queue()).qsize() >= _MAX_QUEUED:
            _deliver(job, Answer(failure=_TOO_MANY))
        else:
            self._calls.append(job.asked_at)
            self._jobs[id(job)] = job
            queue.put(lambda: self._answer(job))

    def _seconds_until_allowed(self, per_minute: int | None) -> float:
        now, calls = time.monotonic(), self._calls
        with contextlib.suppress(IndexError):  # another thread may take the last
            while now - calls[0] >= 60:
                calls.popleft()
            return 0 if per_minute is None else max(0, calls[-per_minute] + 60 - now)
        return 0

    def _answer(self, job: _Job) -> None:
        judge, loop = job.judge, job.wanted.loop
        try:
            if _is_awaited(job):
                answer = consult(judge, write_prompt(job.text.requests, job.text.steps, judge.prompt_characters))
                _deliver(job, answer)
                if (usage := answer.usage) and judge.model:
                    usage = replace(usage, cost_usd=cost_of(judge.model, usage, loop.policy.prices))
                job.recorder.publish([JudgeCalled(loop, job.wanted.time_ns, answer.opinion is not None, usage)])
        except Exception as error:
            job.recorder.publish([FaultContained("judge", error)])
        finally:
            self._jobs.pop(id(job), None)
            job.done.set()


def consult(judge: Judge, prompt: str) -> Answer:
    """Returns within the judge's time-out. A function cannot be interrupted, so the call has a thread of its own."""
    from .client import JudgeError, call_judge

    def call() -> None:
        is_judge_at_work.set(True)
        try:
            reply, usage = call_judge(judge, prompt)
            opinion = read_opinion(reply)
            answers.put(Answer(opinion, usage, None if opinion else _UNREADABLE))
        except JudgeError as error:
            answers.put(Answer(failure=str(error)))

    if sum(thread.name == "loopguard-judge-call" for thread in threading.enumerate()) >= _MAX_CALLS_LEFT_RUNNING:
        return Answer(failure=_TOO_MANY)
    answers: SimpleQueue[Answer] = SimpleQueue()
    threading.Thread(target=call, name="loopguard-judge-call", daemon=True).start()
    try:
        return answers.get(timeout=judge.timeout_seconds)
    except Empty:
        return Answer(failure=_TOO_SLOW.format(judge.timeout_seconds))


def _is_awaited(job: _Job) -> bool:
    loop = find_loop(job.recorder.store.get, job.wanted.loop)
    review = open_review(loop) if loop else None
    return review is not None and review.question == job.wanted.number


def _deliver(job: _Job, answer: Answer) -> None:
    message = f"The judge gave no opinion, so the rules go on alone: {answer.failure}."
    failure = BlindSpot("no_opinion", message) if answer.failure else None
    if loop := find_loop(job.recorder.store.get, job.wanted.loop):
        about = job.wanted.loop, max(job.wanted.time_ns, loop.state.latest_ns)
        job.recorder.record([OpinionGiven(*about, number=job.wanted.number, opinion=answer.opinion, failure=failure)])


def _concerns(question: Question, loop: LoopRef) -> bool:
    if question.loop is not None and question.loop.kind != "trace":
        return any(each.address == loop.address for each in question.loop.outwards())
    return any(each.key == question.key for each in loop.outwards())


_queues: dict[int, SimpleQueue[Callable[[], None]]] = {}


def _queue() -> SimpleQueue[Callable[[], None]]:
    """This process's. A forked child has none of its parent's threads."""
    new: SimpleQueue[Callable[[], None]] = SimpleQueue()
    if (queue := _queues.setdefault(os.getpid(), new)) is new:
        for _ in range(_WORKERS):
            threading.Thread(target=_work, args=[queue], name="loopguard-judge", daemon=True).start()
    return queue


def _work(queue: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        with contextlib.suppress(Exception):  # a host's log handler must not end this thread
            queue.get()()
