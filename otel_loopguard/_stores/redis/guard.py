"""The guard of a local loop that other processes may take part in."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opentelemetry.trace import SpanContext

from ..._engine.convergence import Trajectory
from ..._engine.guard import Guard
from ..._engine.policy import Policy
from ..._registry.records import Loop

if TYPE_CHECKING:
    from .syncer import Syncer


class SharedGuard(Guard):
    """While `follows_log`, it counts and runs detectors, and takes every other verdict from the log.

    Otherwise it has all of its loop, and judges each span as it ends like any guard.
    """

    __slots__ = ("_syncer", "bound_to", "context", "follows_log", "mirrored", "root_ns", "shared_through", "via")

    def __init__(self, loop: Loop, policy: Policy, started_ns: int, syncer: Syncer) -> None:
        super().__init__(policy, started_ns, loop.owner.detector_fault)
        self._syncer = syncer
        self.follows_log = False
        self.root_ns: int | None = None
        self.via: Any = None
        """The remote parent of the latest work; see `Entry.via`."""
        self.context: SpanContext | None = None
        """Of the latest span, to be the parent of the span of a verdict that comes after it has ended."""
        self.bound_to: tuple[int, str] | None = None
        """The epoch and the shared loop that its state is of."""
        self.mirrored: object = None
        self.shared_through = 0
        """The last of its iterations that has been handed to the syncer."""

    def check_budget(self, now_ns: int) -> None:
        if self._defers:
            self.latest_ns = max(self.latest_ns, now_ns)
        else:
            super().check_budget(now_ns)

    def _judge(self, trajectory: Trajectory) -> None:
        if not self._defers:
            super()._judge(trajectory)
        elif trajectory.progressed:
            self.release_history()

    @property
    def _defers(self) -> bool:
        return self.follows_log and not self._syncer.is_closed
