"""What a source needs of the place where trees are kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from .answers import FindTree, Question
from .claims import ClaimLedger
from .events import Publish
from .facts import Fact
from .reference import Key, LoopRef
from .tree import LoopTree


class LoopStore(Protocol):
    """All but `refresh` are called from span hooks, so they must not raise, block or do I/O."""

    @property
    def claims(self) -> ClaimLedger: ...

    def apply(self, facts: Sequence[Fact], publish: Publish) -> None:
        """Give the facts of one span, or one command, to each tree that they name."""

    def find(self, key: Key) -> LoopTree | None:
        """The tree as this process knows it, for reading."""

    def find_inner(self, loop_id: str) -> LoopRef | None:
        """The named or agent loop with this id, in whichever trace."""

    def publisher_of(self, key: Key) -> Publish | None:
        """Where the tree's latest events went."""

    def forget(self, trace_id: int) -> None:
        """A new trace has taken the id of an old one."""

    def refresh(self, question: Question) -> tuple[FindTree, Question]:
        """Catch up with other processes. Returns the trees to answer from, and the question as it is put to them."""
