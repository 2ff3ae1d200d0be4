"""The detectors' settings, and what you need to write a detector of your own."""

from ._core.decision import Finding
from ._core.detectors.dead_end import DeadEnd
from ._core.detectors.defaults import DEFAULT_DETECTORS, LENIENT_DETECTORS, STRICT_DETECTORS
from ._core.detectors.long_stall import LongStall
from ._core.detectors.protocol import Detector, step_numbers
from ._core.detectors.semantic_oscillation import Embedder, SemanticOscillation
from ._core.detectors.stagnation import Stagnation
from ._core.detectors.token_velocity import TokenVelocity
from ._core.detectors.tool_repeat import ToolRepeat
from ._core.history import History
from ._core.meter import FEATURES
from ._core.steps import Asked, Learnt, Novelty, Outcome, Round, Step, ToolCall
from ._guard.embedding import SentenceTransformerEmbedder

__all__ = [
    "DEFAULT_DETECTORS",
    "FEATURES",
    "LENIENT_DETECTORS",
    "STRICT_DETECTORS",
    "Asked",
    "DeadEnd",
    "Detector",
    "Embedder",
    "Finding",
    "History",
    "Learnt",
    "LongStall",
    "Novelty",
    "Outcome",
    "Round",
    "SemanticOscillation",
    "SentenceTransformerEmbedder",
    "Stagnation",
    "Step",
    "TokenVelocity",
    "ToolCall",
    "ToolRepeat",
    "step_numbers",
]
