"""Keeps our own requests out of the host's traces, where an address or a key would be exported."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context

# Instrumentations obey one or both. The API has only a private name for the second.
_KEYS = ("suppress_instrumentation", getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", "suppress_instrumentation"))


@contextmanager
def untraced() -> Iterator[None]:
    """Instrumented libraries make no span in this block, or in a function that it decorates."""
    suppressed = context.get_current()
    for key in _KEYS:
        suppressed = context.set_value(key, True, suppressed)
    token = context.attach(suppressed)
    try:
        yield
    finally:
        context.detach(token)
