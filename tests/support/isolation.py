"""Keeps what one test leaves in the process from the next, whose result would depend on their order and on garbage."""

from contextlib import contextmanager

from otel_loopguard._processor import _processors, _standby
from otel_loopguard._sources.spans import first_hand
from otel_loopguard._sources.spans.open_spans import process_spans
from otel_loopguard._stores.memory import process_store


@contextmanager
def leaving_nothing_behind():
    before = list(_processors)
    yield
    # Until it is collected, a processor answers the module's functions and watches its policy file.
    for reference in [each for each in _processors.copy() if each not in before]:
        if processor := reference():
            processor.shutdown()
    if _standby.cache_info().currsize:
        _standby().shutdown()
        _standby.cache_clear()
    # A span that was never ended would be judged, with warnings in the log, when the collector finds it.
    for span in process_spans.spans.copy().values():
        span.is_ended = True
    process_spans.__init__()
    process_store.__init__()
    first_hand._unplaced.clear()
