"""What the pytest fixture `loopguard` gives a test."""

import warnings
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider

from ._core import names
from ._core.decision import Action, Decision, Reason
from ._core.excerpts import running_tests
from ._core.loops.events import BlindSpotFound, Decided, Event, IterationEnded, StepEnded, UsageAdded
from ._core.loops.reference import Address
from ._outputs.publisher import observers
from ._processor import LoopGuardProcessor, newest_processor
from ._providers import add_processor
from ._sources.spans.open_spans import process_spans

_SHOWN_STEPS = 20
_NOTHING_SEEN = (
    "The guard saw no model call, tool call or iteration in this test, so it cannot say that there was no loop. "
    "Instrument the agent, and have it use the global tracer provider. `loopguard doctor` shows what the guard sees."
)


class LoopRecorder:
    def __init__(self) -> None:
        self.decisions: list[Decision] = []
        """Each warning and stop of the test, in order, from every loop."""
        self._verdicts: dict[Address, Decided] = {}
        self._work: defaultdict[Address, deque[str]] = defaultdict(lambda: deque(maxlen=_SHOWN_STEPS))
        self._blind_spots: dict[str, None] = {}
        self._has_seen_work = False

    def assert_no_loops(self, *, allow_warnings: bool = False) -> None:
        """Fail if any loop was stopped or would have been, or has a warning that it did not recover from."""
        __tracebackhide__ = True
        for message in self._blind_spots:
            warnings.warn(message, stacklevel=2)
        if not self._has_seen_work:
            raise AssertionError(_NOTHING_SEEN)
        actions = (Action.STOP,) if allow_warnings else (Action.STOP, Action.WARN)
        if stuck := [event for event in self._verdicts.values() if event.decision.action in actions]:
            raise AssertionError("\n\n".join(map(self._describe, stuck)))

    def _listen(self, event: Event) -> None:
        if type(event) is Decided:
            self._note_verdict(event)
        elif type(event) is StepEnded:
            did = ", ".join(event.tools) or "a reply"
            self._work[event.loop.address].append(
                f"step {event.number}: {did}{' (failed)' * (event.status != 'success')}"
            )
        elif type(event) is IterationEnded:
            value = "no score" if event.score is None else f"{event.score.value:g}"
            self._work[event.loop.address].append(f"iteration {event.number}: {value}")
        elif type(event) is BlindSpotFound:
            self._blind_spots[event.message] = None
        self._has_seen_work |= type(event) in (UsageAdded, IterationEnded)

    def _note_verdict(self, event: Decided) -> None:
        if event.decision.action is not Action.CONTINUE:
            self.decisions.append(event.decision)
        earlier = self._verdicts.get(event.loop.address)
        if earlier is not None and earlier.decision.action is Action.STOP:
            return  # it was stuck, even if the test resumed it
        if event.decision.reason in (Reason.TARGET_MET, Reason.MANUAL):
            self._verdicts.pop(event.loop.address, None)
        else:
            self._verdicts[event.loop.address] = event

    def _describe(self, event: Decided) -> str:
        decision = event.decision
        headline = f"{event.loop.title}: {decision.action} ({decision.reason}). {decision.message}"
        excerpt = event.excerpt_for_tests._lines() if event.excerpt_for_tests else []
        return "\n  ".join([headline, *excerpt, *self._work[event.loop.address]])


@contextmanager
def recording() -> Iterator[LoopRecorder]:
    _guard_the_global_provider()
    recorder = LoopRecorder()
    observers.append(recorder._listen)
    running_tests.append(recorder)
    try:
        yield recorder
    finally:
        running_tests.remove(recorder)
        observers.remove(recorder._listen)


def _guard_the_global_provider() -> None:
    """The application's own processor, if it has one, keeps judging by its own policy."""
    if type(trace.get_tracer_provider()) is trace.ProxyTracerProvider:
        trace.set_tracer_provider(TracerProvider())
    provider = trace.get_tracer_provider()
    if not hasattr(provider, "add_span_processor"):
        raise RuntimeError(
            f"The fixture loopguard cannot add a processor to the global {type(provider).__name__}. "
            "Set an SDK TracerProvider as the global one, or set none."
        )
    probe = provider.get_tracer(names.SCOPE).start_span("probe", Context())  # never ended, so never exported
    if newest_processor() is None or process_spans.find(probe.get_span_context()) is None:
        add_processor(LoopGuardProcessor())
