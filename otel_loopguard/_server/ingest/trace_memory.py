"""What one replica keeps of a running trace between exports, besides its tree."""

from collections import deque

from ..._core.loops.arrivals import Arrivals, ReportedCall
from ..._core.loops.facts import CallsMade
from ..._sources.recordings.span import RecordedSpan
from ..._sources.spans.duplicates import SeenCall
from ..._sources.spans.open_spans import OpenSpan, OpenTrace

_KEPT_FACTS = 12
_SHARED_CALLS = 4


class TraceMemory:
    def __init__(self, trace_id: int, arrivals: Arrivals) -> None:
        """It begins with what the tree knows, since another replica may have had the spans so far."""
        self.calls = OpenTrace(trace_id, recent_calls=[SeenCall(*each) for each in arrivals.last_calls])
        self.placeholders: dict[int, OpenSpan] = {}
        """For the parents that have not come, by their ids."""
        self.latest_facts: deque[CallsMade] = deque(maxlen=_KEPT_FACTS)
        """For the detectors of a loop whose `loopguard.id` comes after them."""
        self.last_call: RecordedSpan | None = None
        """If it was a model call whose content may yet come as a log event."""

    def last_calls(self) -> tuple[ReportedCall, ...]:
        return tuple(
            ReportedCall(each.scopes, each.started_ns, each.ended_ns, each.tool, each.usage, each.has_content)
            for each in self.calls.recent_calls[-_SHARED_CALLS:]
        )

    def is_current(self, arrivals: Arrivals) -> bool:
        """No other replica has had a call of the trace since this one did."""
        return self.last_calls() == arrivals.last_calls
