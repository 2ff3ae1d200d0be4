"""Where trees are kept, and how a source reaches them."""

from collections.abc import Collection, Sequence
from typing import Protocol

from ..policy import Policy
from .events import Publish
from .facts import Fact
from .identity import Account
from .reference import Key, LoopRef
from .tree import LoopTree


class Store(Protocol):
    """Keeps trees, and knows no rule. Span hooks call all but `catch_up`, so those must not raise, block or do I/O."""

    is_shared: bool
    """Other processes change the same trees."""

    def get(self, key: Key) -> LoopTree | None:
        """The tree as this process knows it, for reading."""

    def update(self, key: Key, facts: Sequence[Fact], publish: Publish, applied: Publish | None = None) -> None:
        """Apply the facts of one span, or one command, to one tree.

        `applied` gets their events as soon as this process's copy has changed, and `publish` once they are certain.
        """

    def catch_up(self, keys: Collection[Key | Account]) -> bool:
        """Send what is waiting, and read these trees and quotas afresh. False if that could not be done in time."""

    def find_inner(self, loop_id: str) -> LoopRef | None:
        """The named or agent loop with this id, in whichever trace this process knows."""

    def publisher_of(self, key: Key) -> Publish | None:
        """Where the tree's latest events went."""

    def forget(self, key: Key) -> None:
        """Drop a tree, as when a new trace has taken the id of an old one."""


class Recorder(Protocol):
    """What a source needs of a guard."""

    policy: Policy
    store: Store
    publish: Publish
    has_journal: bool
    """A journal records each step's features, so they are measured even if the policy reads none."""

    def record(self, facts: Sequence[Fact]) -> None:
        """Give the facts of one span to each tree that they name."""
