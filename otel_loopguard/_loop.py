"""`loop()`: a guarded loop with no span handling of your own."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from time import time_ns
from typing import Any, cast

from opentelemetry import context as otel_context
from opentelemetry.context import Context
from opentelemetry.trace import TracerProvider

from ._attempt import Attempt
from ._core import names
from ._core.budget import limit_reached
from ._core.checks import PolicyError
from ._core.decision import Decision, Finding, Reason, State
from ._core.loops.reference import LoopRef
from ._core.policy import Policy
from ._guard.core import GuardCore
from ._guard.policy_file import PolicySource, load_policy
from ._own_span import OwnSpan
from ._sources.pricing import load_prices_for
from ._sources.spans.open_spans import process_spans
from ._sources.spans.questions import current_span, question_inside
from ._sources.values import to_number
from ._system.event_loop import in_a_thread


def loop(
    name: str,
    *,
    policy: PolicySource = None,
    target: float | None = None,
    loop_id: str | None = None,
    tracer_provider: TracerProvider | None = None,
) -> Run:
    """A loop that ends when the guard says so. Use it with `with` and `for`, or `async with` and `async for`.

    It stops even with no tracer provider, no processor, or a trace that is not sampled.

    Args:
        name: Labels metrics and selects an override in the policy, so use few different ones.
        policy: For this loop. What it leaves out comes from the processor's.
        target: Good enough. An error signal's default is 0, and a score has none.
        loop_id: Joins this run with others, in any trace, that have the same id.
        tracer_provider: Defaults to the processor's, then to the global one.
    """
    if not isinstance(name, str) or not name:
        raise PolicyError(f'a loop needs a name, such as "fix-tests", not {name!r}')
    if target is not None and to_number(target) is None:
        raise PolicyError(f"target must be a finite number, not {target!r}")
    attributes = {names.NAME: name, names.TARGET: to_number(target), names.ID: loop_id}
    own_policy = policy if policy is None or isinstance(policy, Policy) else load_policy(policy)
    if own_policy is not None:
        load_prices_for(own_policy)
    return Run(attributes, own_policy, tracer_provider)


class Run:
    """What `loop()` returns. Iterate over it inside its `with` block."""

    def __init__(
        self, attributes: dict[str, Any], policy: Policy | None, tracer_provider: TracerProvider | None
    ) -> None:
        self._attributes, self._policy, self._tracer_provider = attributes, policy, tracer_provider
        self._span: OwnSpan | None = None
        self._is_running = False
        self._attempt: Attempt | None = None
        self._left_at_ns: int | None = None
        self._decision = Decision()
        self._best_output: Any = None
        self._best_before: int | None = None
        self._attempts = self._resets = 0

    @property
    def decision(self) -> Decision:
        """The verdict on the attempts that have ended. While it is a warning, give its `advice` to the model."""
        self._end_attempt_if_left()
        return self._read_decision()

    @property
    def best_output(self) -> Any:
        """The output of the best scored attempt or, while none has a score, the latest one."""
        self._end_attempt_if_left()
        return self._best_output

    @property
    def trace_id(self) -> str | None:
        """In hex, for `stop()` and for links. None before the `with` block."""
        return f"{self._span.trace_id:032x}" if self._span else None

    def report(self, *, success: bool) -> None:
        """Say whether the work came out well, for `loopguard report` and `tune`. Call it inside the `with` block."""
        if self._span is None or not self._is_running:
            raise RuntimeError("call report() inside the block: `with loop(name) as run:`. Later, use feedback()")
        self._span.set_attributes({names.SUCCESS: bool(success)})

    def stop(self, reason: str, message: str = "") -> None:
        """End this loop, and no other, for a reason of your own. It holds in observe mode too.

        Args:
            reason: A short code, such as "needs_human". It labels metrics, so use few different ones.
            message: For people. It is exported, so keep prompts and results out.
        """
        if self._span is None:
            raise RuntimeError("this loop has not begun: call stop() inside `with loop(name) as run:`")
        if not isinstance(reason, str) or not reason:
            raise ValueError(f'a stop needs a reason, such as "needs_human", not {reason!r}')
        finding = Finding(reason=reason, message=str(message or f"The loop was stopped: {reason}."))
        self._guard.stop_loop(self._loop, finding, time_ns())

    def __enter__(self) -> Run:
        if self._span is not None:
            raise RuntimeError("this loop has already run: call loop() again for a new one")
        span = self._span = OwnSpan(self._attributes[names.NAME], self._tracer_provider)
        span.set_attributes(self._attributes)
        span.set_policy(self._policy)
        span.known.owner.open_loop(span.known)
        self._guard, self._is_running = cast(GuardCore, span.known.owner.recorder), True
        span.attach()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._span is not None
        try:
            self._end_attempt(error)
        finally:
            self._is_running = False
            self._span.end(error)
            self._read_decision(refreshes=False)

    async def __aenter__(self) -> Run:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __iter__(self) -> Iterator[Attempt]:
        return _Attempts(self)

    def __aiter__(self) -> AsyncIterator[Attempt]:
        return _Attempts(self)

    @property
    def _loop(self) -> LoopRef:
        assert self._span is not None
        assert self._span.known.loop is not None
        return self._span.known.loop

    def _read_decision(self, *, refreshes: bool = True) -> Decision:
        """The store's, or the last that it gave if it has since forgotten the loop."""
        if self._span is not None:
            guard, asked = self._guard, question_inside(self._span.known)
            decision = guard.decision(asked) if refreshes else guard.known_decision(asked, waits_for_a_judge=False)
            if decision.loop_id is not None or decision.should_stop:
                self._decision = decision
        return self._decision

    def _next_attempt(self) -> Attempt | None:
        return self._begin_attempt(self._between_attempts(), self._read_decision())

    async def _next_attempt_async(self) -> Attempt | None:
        span = self._between_attempts()
        judges = (each.policy.judge for each in self._loop.outwards())
        may_wait = self._guard.store.is_shared or any(judge and judge.wait_seconds for judge in judges)
        return self._begin_attempt(span, await in_a_thread(self._read_decision) if may_wait else self._read_decision())

    def _between_attempts(self) -> OwnSpan:
        """End the attempt, and return the loop's span."""
        if self._span is None or not self._is_running:
            raise RuntimeError("iterate inside the block: `with loop(name) as run:`, then `for attempt in run:`")
        self._end_attempt()
        return self._span

    def _begin_attempt(self, span: OwnSpan, decision: Decision) -> Attempt | None:
        # In observe mode nothing else would end the `for`, so it still ends at the target and the iteration limit.
        if decision.should_stop or decision.state is State.TARGET_MET:
            return None
        number = self._count_attempt(decision)
        if number is None:
            return None
        own = OwnSpan("attempt", span.tracer_provider, self._context_of_attempt(span))
        own.attach()
        self._attempt, self._best_before = Attempt(number, own), decision.best_iteration
        return self._attempt

    def _count_attempt(self, decision: Decision) -> int | None:
        """The next attempt's number, or None past the limit. The run's own count holds if the store loses the loop."""
        loop = self._guard.find_loop(self._loop)
        if loop is not None and loop.resets > self._resets:
            self._resets, self._attempts = loop.resets, 0
        limit = (loop.state.budget if loop else self._loop.policy.budget).max_iterations
        made = max(self._attempts, decision.totals.iterations)
        if limit is not None and made >= limit:
            if loop is None or loop.state.iterations < limit:
                self._guard.stop_loop(self._loop, limit_reached(Reason.MAX_ITERATIONS, made, limit), time_ns())
            return None
        self._attempts = made + 1
        return self._attempts

    def _context_of_attempt(self, span: OwnSpan) -> Context:
        """The caller's, if that is inside this loop. A web server may run each turn of a generator in another."""
        context = otel_context.get_current()
        current = current_span(process_spans)
        nearest = next((each for each in current.outwards() if each.read_marks().name), None) if current else None
        return context if nearest is span.known else span.set_in(context)

    def _leave_attempt(self) -> None:
        """After `break` or an exception. The span stays open until it is known which of the two it was."""
        if self._attempt and otel_context.get_current() is self._attempt._span.context:
            self._attempt._span.detach()
            self._left_at_ns = time_ns()

    def _end_attempt_if_left(self) -> None:
        if self._left_at_ns is not None:
            self._end_attempt()

    def _end_attempt(self, error: BaseException | None = None) -> None:
        attempt, ended_ns = self._attempt, self._left_at_ns
        if attempt is None:
            return
        self._attempt = self._left_at_ns = None
        attempt._span.end(error, ended_ns)
        decision = self._read_decision(refreshes=False)
        best = decision.best_iteration
        is_best = best is not None and (best == decision.totals.iterations or best != self._best_before)
        if is_best or (best is None and attempt._output is not None):
            self._best_output = attempt._output
        attempt._output = None


class _Attempts(Iterator[Attempt], AsyncIterator[Attempt]):
    """Not a generator: an async one is closed later and in another task, where the context cannot be restored."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __next__(self) -> Attempt:
        if (attempt := self._run._next_attempt()) is None:
            raise StopIteration
        return attempt

    async def __anext__(self) -> Attempt:
        if (attempt := await self._run._next_attempt_async()) is None:
            raise StopAsyncIteration
        return attempt

    def __del__(self) -> None:
        self._run._leave_attempt()
