"""The detectors that are on unless a policy says otherwise."""

from __future__ import annotations

from .dead_end import DeadEnd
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
}
DEFAULT_DETECTORS: tuple[Detector, ...] = tuple(DETECTORS_BY_NAME.values())
