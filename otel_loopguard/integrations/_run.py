"""One run of an agent, whose hook reports its calls first-hand. It needs no processor and no instrumentor."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import time_ns

from opentelemetry import context as otel_context
from opentelemetry.trace import get_current_span, set_span_in_context

from .._core.steps import ToolCall
from .._guard.guard import Guard
from .._guard.reporter import Caller, Reply, Reporter
from .._own_span import OwnSpan
from .._processor import processor_of
from .._sources.messages.parsing import RequestedCall
from .._sources.pricing import was_cut_off_by
from .._sources.spans.dialects import genai
from .._sources.spans.first_hand import FirstHandCall, current_call
from .._sources.spans.identity import identity_facts
from .._sources.spans.membership import place_inside
from .._sources.spans.open_spans import OpenSpan, process_spans
from .._sources.spans.reading import Report
from ._host import PROCESSOR_KEY, attached, contained


class Run:
    """Its loop is the instrumentor's `span` of the agent, if the guard has seen one, or else a span of our own."""

    def __init__(self, guard: Guard | None, name: str, span: OpenSpan | None, conversation: object = None) -> None:
        self.processor, self._has_own_span = processor_of(guard), span is None
        self._end_span: Callable[[], object] = lambda: None
        active_ns = self._active_ns = [0]
        self.waiting: dict[str | None, tuple[RequestedCall, int]] = {}
        """By id: the calls whose results have not come, and since when."""
        if span is None:
            own = OwnSpan(f"invoke_agent {name}", processor=self.processor)
            own.set_attributes({genai.OPERATION: "invoke_agent", "gen_ai.agent.name": name})
            span, context, active_ns[0] = own.known, own.context, time_ns()
            # Not every framework says when a run has ended, as with an error. The collector may come much later.
            self._end_span = weakref.finalize(self, lambda: own.end(ended_ns=active_ns[0]))
        else:
            context = set_span_in_context(span.span())  # type: ignore[arg-type]
        self.span, self._context = span, otel_context.set_value(PROCESSOR_KEY, self.processor, context)
        span.report = span.report or Report()
        # OpenInference keeps these two in the context, and may write them only when a span ends.
        whose = {key: otel_context.get_value(key) for key in ("user.id", "session.id")}
        whose["session.id"] = whose["session.id"] or conversation
        span.report.attributes.update({key: str(value) for key, value in whose.items() if value})
        if guard is not None and span.owner.recorder is not guard._core:
            span.owner, span.report.policy = self.processor._tracker, guard.policy

    def end(self) -> None:
        self._mark_active()
        self._end_span()

    def inside(self) -> AbstractContextManager[None]:
        """For questions about this run."""
        return attached(self._context)

    def around_tool(self) -> AbstractContextManager[None]:
        """Puts what a tool does, such as running a sub-agent, in this run. An instrumentor's spans do that already."""
        return attached(self._context if self._has_own_span else None)

    def begin_call(self) -> FirstHandCall:
        with contained(), self.inside():
            return Caller(self.processor._core).begin_call()
        return FirstHandCall()

    @contextmanager
    def model_call(self, request: Reply) -> Iterator[FirstHandCall]:
        """Follow it with `add_reply`. A wrapped client in the block stands back."""
        call, before = self.begin_call(), current_call.get()
        current_call.set(call)
        try:
            yield call
        except BaseException as error:
            self.fail_call(call, error, request)
            raise
        finally:
            current_call.set(before)  # not by a token, since a stream may be closed in another context

    def fail_call(self, call: FirstHandCall, error: BaseException, request: Reply) -> None:
        """A call that failed is no step. After a time-out or a cancellation, the provider bills it all the same."""
        if call.ended_ns is None:
            call.end()
            self._mark_active()
            with contained():
                if was_cut_off_by(error) and self._reporter().loop.limits_usage:
                    self.add_reply(call, lambda: request, is_step=False)

    def add_reply(self, call: FirstHandCall, read_reply: Callable[[], Reply], *, is_step: bool = True) -> None:
        with contained():
            reply, reporter, now_ns = read_reply(), self._reporter(), time_ns()
            call.end(reply.usage, tuple(each.name for each in reply.calls))
            self.waiting.update({each.id: (each, now_ns) for each in reply.calls})
            facts = reporter.reply_facts(reply, call.started_ns, now_ns, 0, is_step=is_step)
            reporter.record([*identity_facts(self.span, facts, self.processor._tracker.conversations), *facts])

    def expect(self, call: RequestedCall) -> None:
        """A tool is about to run. The reply that asked for it may be an earlier run's, which paused."""
        with contained():
            if call.id not in self.waiting:
                self.begin_call().end(tools=(call.name,))
            self.waiting[call.id] = call, time_ns()

    def add_result(self, call_id: str | None, result: str | None, *, is_error: bool = False) -> None:
        """It counts once, and only for a call that is waited for."""
        with contained():
            if waiting := self.waiting.pop(call_id, None):
                (asked, started_ns), reporter, now_ns = waiting, self._reporter(), time_ns()
                call = ToolCall(asked.name, asked.arguments, result, is_error, started_ns, now_ns)
                facts = [reporter.results_fact([reporter.fingerprint(call)], now_ns, 0)]
                whose = identity_facts(self.span, facts, self.processor._tracker.conversations)
                reporter.record([*whose, *facts], [call])

    def _mark_active(self) -> None:
        self._active_ns[0] = time_ns()

    def _reporter(self) -> Reporter:
        self._mark_active()
        return Reporter(self.processor._core, place_inside(self.span, "call").loop)


def agent_span(scope: str) -> OpenSpan | None:
    """The nearest agent's span around the caller, if it and those between are from the instrumentor of that name."""
    current = process_spans.find(get_current_span().get_span_context())
    for known in current.outwards() if current else ():
        span = known.span()
        if span is None or span.instrumentation_scope is None or scope not in span.instrumentation_scope.name:
            break
        if known.read_marks().agent:
            return known
    return None
