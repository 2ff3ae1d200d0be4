"""What a tree remembers of spans that come over the network: late, twice, and children before their parents."""

from typing import Literal, NamedTuple

from msgspec import Struct

from ..convergence import Score
from ..quota import Use
from ..steps import Usage
from .reference import LoopRef

REMEMBERED_SPANS = 4096
FINGERPRINT_BYTES = 8


class AwaitedParent(Struct, omit_defaults=True):
    """What has happened under a span that has not come yet. Change only a copy."""

    loop: LoopRef | None = None
    """The loop that its own work goes to."""
    role: Literal["owner", "wrapper", "doubtful"] = "owner"
    """Whether that loop began under this span, or the span is taken for a wrapper around one of its steps."""
    finished: tuple[LoopRef, ...] = ()
    """The loops under it that have ended, and that no other has adopted."""
    scores: tuple[Score | None, ...] = ()
    """One for each of the latest iterations."""
    contains: int = 0
    """As `OpenSpan.contains`; likewise the usage."""
    usage: Usage | None = None
    works: int = 0
    """How many model calls and iterations there were."""
    depth: int = 0
    """How far below the span the deepest of those was."""
    started_ns: int = 0
    """Of its latest work; likewise the end."""
    ended_ns: int = 0


class Uncharged(NamedTuple):
    """What was used while nobody knew whose it was."""

    loop: LoopRef
    use: Use


class ReportedCall(NamedTuple):
    """Enough to know a second instrumentor's report of the call."""

    scopes: tuple[str, ...]
    started_ns: int
    ended_ns: int
    tool: str | None
    usage: Usage | None
    has_content: bool


class Arrivals(Struct, omit_defaults=True):
    awaited: dict[int, AwaitedParent] = {}
    """By span id."""
    uncharged: dict[tuple[int, str], Uncharged] = {}
    """By the nearest span above that has not come, and a quota's label."""
    fingerprints: bytes = b""
    """Those of the latest spans, end to end."""
    last_calls: tuple[ReportedCall, ...] = ()
    first_span_id: int | None = None
    latest_ns: int = 0

    def has(self, fingerprint: bytes) -> bool:
        return fingerprint in self.fingerprints
