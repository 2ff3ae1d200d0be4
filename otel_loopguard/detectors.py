"""The detectors' settings, and what you need to write a detector of your own."""

from ._embedding import SentenceTransformerEmbedder
from ._engine.decision import Finding
from ._engine.detectors.dead_end import DeadEnd
from ._engine.detectors.defaults import DEFAULT_DETECTORS, LENIENT_DETECTORS, STRICT_DETECTORS
from ._engine.detectors.long_stall import LongStall
from ._engine.detectors.protocol import Detector, step_numbers
from ._engine.detectors.semantic_oscillation import Embedder, SemanticOscillation
from ._engine.detectors.stagnation import Stagnation
from ._engine.detectors.token_velocity import TokenVelocity
from ._engine.detectors.tool_repeat import ToolRepeat
from ._engine.history import History
from ._engine.meter import FEATURES
from ._engine.steps import Asked, Learnt, Novelty, Outcome, Round, Step, ToolCall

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
