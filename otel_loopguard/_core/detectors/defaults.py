"""The detectors that are on unless a policy says otherwise."""

from ..history import History
from .dead_end import DeadEnd
from .long_stall import LongStall
from .protocol import Detector
from .semantic_oscillation import SemanticOscillation
from .stagnation import Stagnation
from .token_velocity import TokenVelocity
from .tool_repeat import ToolRepeat

# The most specific come first, because the first finding is the one that is shown.
DETECTORS_BY_NAME: dict[str, Detector] = {
    "tool_repeat": ToolRepeat(),
    "dead_end": DeadEnd(),
    "semantic_oscillation": SemanticOscillation(),
    "token_velocity": TokenVelocity(),
    "stagnation": Stagnation(),
    "long_stall": LongStall(),
}
DEFAULT_DETECTORS: tuple[Detector, ...] = tuple(DETECTORS_BY_NAME.values())

STRICT_DETECTORS: tuple[Detector, ...] = (
    ToolRepeat(warn_after=2, stop_after=4, transient_retries=2),
    DeadEnd(warn_after=3, stop_after=8),
    SemanticOscillation(warn_after=3, stop_after=5, runaway_stop_after=2),
    TokenVelocity(warn_after=2, stop_after=4),
    Stagnation(warn_after=2, stop_after=3),
    LongStall(warn_after=20, stop_after=40, failure_stop_after=9),
)
LENIENT_DETECTORS: tuple[Detector, ...] = (
    ToolRepeat(warn_after=4, stop_after=9, cycle_warn_after=3, cycle_stop_after=5, transient_retries=5),
    DeadEnd(warn_after=6, stop_after=40),
    SemanticOscillation(warn_after=6, stop_after=12, runaway_stop_after=4),
    TokenVelocity(warn_after=4, stop_after=7),
    Stagnation(warn_after=3, stop_after=7),
    LongStall(warn_after=120, stop_after=240, failure_warn_after=14, failure_stop_after=40),
)

_NAMES: dict[type, str] = {type(detector): name for name, detector in DETECTORS_BY_NAME.items()}


def counts_of(history: History) -> dict[str, float]:
    """By setting, as in "dead_end.stop_after", the count that it is compared with. Those under 2 are left out."""
    return {
        f"{_NAMES[type(detector)]}.{setting}": count
        for detector in history.detectors
        if type(detector) in _NAMES and hasattr(detector, "_counts")
        for setting, count in detector._counts(history).items()
        if count >= 2
    }
