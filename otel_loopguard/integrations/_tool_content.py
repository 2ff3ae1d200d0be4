"""Tells the guard of a call's arguments and result, for frameworks whose spans lack them. None of it is exported."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.trace import get_current_span

from .._own_span import OwnSpan
from .._processor import newest_processor
from .._sources.spans.open_spans import process_spans
from .._sources.spans.reading import Report
from ._host import attached, contained


def report_content(name: str, arguments: object, result: object) -> None:
    """Call it under the tool's span."""
    with contained():
        if known := process_spans.find(get_current_span().get_span_context()):
            known.report = known.report or Report()
            known.report.attributes.update(
                {
                    "gen_ai.tool.name": name,
                    "gen_ai.tool.call.arguments": _as_text(arguments),
                    "gen_ai.tool.call.result": _as_text(result),
                }
            )


@contextmanager
def tool_span(name: str, arguments: object) -> Iterator[None]:
    """For a hook that runs outside the framework's span of the call. The two spans count once."""
    span, failure = None, None
    with contained():
        span = OwnSpan("loopguard.tool") if newest_processor() else None
    with attached(span.context if span else None):
        try:
            yield
        except Exception as error:
            failure = error
            report_content(name, arguments, repr(error))
            raise
        finally:
            if span:
                span.end(failure)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)
