"""`loop()`: a guarded loop with no span handling of your own."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from time import time_ns
from types import TracebackType
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.trace import Span, TracerProvider

from . import _names as names
from ._engine.checks import PolicyError
from ._engine.decision import Decision, State
from ._engine.policy import Policy
from ._engine.steps import ToolCall
from ._own_span import OwnSpan
from ._policy_file import PolicySource, load_policy
from ._registry.records import Loop
from ._sources.dialects import genai
from ._sources.values import to_arguments, to_content, to_number

_UNSET: Any = object()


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
    return Run(attributes, own_policy, tracer_provider)


class Attempt:
    """One iteration of a `Run`, and its span."""

    def __init__(self, number: int, span: OwnSpan) -> None:
        self._number, self._span = number, span
        self._output: Any = None
        span.set_attributes({names.ATTEMPT: number})

    @property
    def number(self) -> int:
        """Counted from 1."""
        return self._number

    @property
    def span(self) -> Span:
        return self._span.span

    def report(
        self,
        *,
        error_signal: object = None,
        score: object = None,
        output: Any = _UNSET,
        output_ref: str | None = None,
        thought: str | None = None,
        tool: str | None = None,
        arguments: object = None,
        result: object = _UNSET,
        is_error: bool = False,
        model: str | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_tokens: int | None = None,
        cost_usd: float | None = None,
        finding: str | None = None,
        confidence: float | None = None,
        progress: bool | None = None,
        turn: str | int | None = None,
        worker: str | None = None,
    ) -> None:
        """Say how the attempt went. It is judged when it ends.

        Call it as often as you like: tool calls and usage add up, and the rest is replaced. Outputs, thoughts,
        arguments, results and findings stay in this process, and are not put on the span.

        Args:
            error_signal: How wrong the output is. A list, such as that of failing tests, counts as its length.
            score: The same, where higher is better.
            output: Kept, as it is and not as a copy, for as long as it is the best.
            output_ref: Where the output is, such as a commit.
            tool: The name of a tool that was called with `arguments` and gave `result`. What is left out
                is unknown, so give `{}` for no arguments.
        """
        if tool is None and (arguments is not None or result is not _UNSET):
            raise TypeError("report() needs the tool's name with its arguments or result: pass tool=...")
        report = self._span.report
        if output is not _UNSET:
            self._output = output
        if thought is not None:
            report.thought = to_content(thought)
        if tool is not None:
            returned = None if result is _UNSET else "null" if result is None else to_content(result)
            report.calls.append(ToolCall(str(tool), to_arguments(arguments), returned, bool(is_error)))
        if finding is not None:
            report.attributes[names.FINDING] = finding
        numbers = {names.ERROR_SIGNAL: error_signal, names.SCORE: score, names.CONFIDENCE: confidence}
        for key, value in numbers.items():
            if value is not None:
                number = to_number(value)
                self._span.set_attributes({key: float("nan") if number is None else number})
        usage = {
            genai.INPUT_TOKENS: input_tokens,
            genai.OUTPUT_TOKENS: output_tokens,
            genai.CACHED_TOKENS: cached_tokens,
            genai.COST: cost_usd,
        }
        for key, used in usage.items():
            if (amount := to_number(used)) is not None:
                total = report.attributes.get(key, 0) + amount
                self._span.set_attributes({key: total if key == genai.COST else int(total)})
        self._span.set_attributes(
            {
                names.OUTPUT_REF: output_ref,
                names.PROGRESS: None if progress is None else bool(progress),
                names.TURN: turn,
                names.WORKER: worker,
                genai.MODEL: model,
            }
        )


class Run:
    """What `loop()` returns. Iterate over it inside its `with` block."""

    def __init__(
        self, attributes: dict[str, Any], policy: Policy | None, tracer_provider: TracerProvider | None
    ) -> None:
        self._attributes, self._policy, self._tracer_provider = attributes, policy, tracer_provider
        self._entered: tuple[OwnSpan, Loop] | None = None
        self._token: Any = None
        self._attempt: Attempt | None = None
        self._attempt_token: Any = None
        self._left_at_ns: int | None = None
        self._best_output: Any = None
        self._best_before: int | None = None

    @property
    def decision(self) -> Decision:
        """The verdict on the attempts that have ended. While it is a warning, give its `advice` to the model."""
        if self._entered is None:
            return Decision()
        self._end_attempt_if_left()
        span, guarded = self._entered
        return span.decision_of(guarded)

    @property
    def best_output(self) -> Any:
        """The output of the best scored attempt or, while none has a score, the latest one."""
        self._end_attempt_if_left()
        return self._best_output

    @property
    def trace_id(self) -> str | None:
        """In hex, for `stop()` and for links. None before the `with` block."""
        return f"{self._entered[0].trace_id:032x}" if self._entered else None

    def __enter__(self) -> Run:
        if self._entered is not None:
            raise RuntimeError("this loop has already run: call loop() again for a new one")
        span = OwnSpan(self._attributes[names.NAME], self._tracer_provider)
        span.set_attributes(self._attributes)
        self._entered = span, span.open_loop(self._policy)
        self._token = otel_context.attach(span.context)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._entered is not None
        try:
            self._end_attempt(error)
        finally:
            otel_context.detach(self._token)
            self._token = None
            self._entered[0].end(error)

    async def __aenter__(self) -> Run:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)

    def __iter__(self) -> Iterator[Attempt]:
        return _Attempts(self)

    def __aiter__(self) -> AsyncIterator[Attempt]:
        return _Attempts(self)

    def _next_attempt(self) -> Attempt | None:
        if self._entered is None or self._token is None:
            raise RuntimeError("iterate inside the block: `with loop(name) as run:`, then `for attempt in run:`")
        self._end_attempt()
        span, guarded = self._entered
        if span.is_stopped(guarded) or _has_run_out(guarded):
            return None
        own = OwnSpan("attempt", span.tracer_provider)
        self._best_before = _best_iteration(guarded)
        self._attempt = Attempt(guarded.guard.iterations + 1, own)
        self._attempt_token = otel_context.attach(own.context)
        return self._attempt

    def _leave_attempt(self) -> None:
        """After `break` or an exception. The span stays open until it is known which of the two it was."""
        if (
            self._attempt_token is not None
            and self._attempt
            and otel_context.get_current() is self._attempt._span.context
        ):
            otel_context.detach(self._attempt_token)
            self._attempt_token, self._left_at_ns = None, time_ns()

    def _end_attempt_if_left(self) -> None:
        if self._left_at_ns is not None:
            self._end_attempt()

    def _end_attempt(self, error: BaseException | None = None) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is None or self._entered is None:
            return
        if self._attempt_token is not None:
            otel_context.detach(self._attempt_token)
        ended_ns, self._attempt_token, self._left_at_ns = self._left_at_ns, None, None
        guarded = self._entered[1]
        attempt._span.end(error, ended_ns)
        best = _best_iteration(guarded)
        if best != self._best_before or (best is None and attempt._output is not None):
            self._best_output = attempt._output
        attempt._output = None


class _Attempts:
    """Not a generator: an async one is closed later and in another task, where the context cannot be restored."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __iter__(self) -> _Attempts:
        return self

    def __aiter__(self) -> _Attempts:
        return self

    def __next__(self) -> Attempt:
        if (attempt := self._run._next_attempt()) is None:
            raise StopIteration
        return attempt

    async def __anext__(self) -> Attempt:
        if (attempt := self._run._next_attempt()) is None:
            raise StopAsyncIteration
        return attempt

    def __del__(self) -> None:
        self._run._leave_attempt()


def _best_iteration(guarded: Loop) -> int | None:
    trajectory = guarded.guard.trajectory
    return trajectory.best_iteration if trajectory else None


def _has_run_out(guarded: Loop) -> bool:
    """In observe mode nothing else would end the `for`, so it still ends at the target and the iteration limit."""
    guard = guarded.guard
    limit = guard.policy.budget.max_iterations
    return guard.state is State.TARGET_MET or (limit is not None and guard.iterations >= limit)
