"""An OpenTelemetry span processor that stops AI-agent loops at the right moment."""

# ruff: noqa: F403, F405
import typing as _typing

__all__ = [
    "Action",
    "Attempt",
    "Budget",
    "CallCheck",
    "Convergence",
    "Decision",
    "Guard",
    "Judge",
    "LoopGuardLogProcessor",
    "LoopGuardProcessor",
    "LoopGuardSampler",
    "LoopStopped",
    "Policy",
    "PolicyError",
    "Price",
    "Quota",
    "Reason",
    "Risk",
    "Run",
    "State",
    "ToolPolicy",
    "Webhook",
    "check_call",
    "decision",
    "feedback",
    "load_policy",
    "loop",
    "reset",
    "resume",
    "should_stop",
    "stop",
    "stop_decision",
    "wrap",
]

if _typing.TYPE_CHECKING:
    from ._api import *
    from ._guard.api import *
    from .integrations._clients.api import *
else:
    # Every command imports this package, and most have no use for the guard or the SDK.

    def __getattr__(name):
        """The first use of one name loads all of its kind, so that none is left to be imported inside a span hook."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._guard import api

        loaded = vars(api)
        if name not in loaded:
            from . import _api
            from .integrations._clients import api as clients

            loaded = loaded | vars(_api) | vars(clients)
        globals().update({each: loaded[each] for each in __all__ if each in loaded})
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
