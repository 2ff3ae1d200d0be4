"""How facts and events say which loop they are about."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from .._engine.budget import Budget
from .._engine.policy import Policy
from .._engine.quota import Quota

Key = int | str
"""Names a tree: a trace id, or a `loopguard.id`."""

Address = tuple[Key, str]
"""A tree, and the id of a loop in it."""

LoopKind = Literal["trace", "named", "agent", "joined"]


@dataclass(frozen=True, slots=True, eq=False)
class LoopRef:
    """A loop, and through `outer` those around it. It says enough for a tree to open them all."""

    kind: LoopKind
    id: str
    """In hex, that of the trace or of the loop's span. For a joined loop, its `loopguard.id`."""
    trace_id: int
    policy: Policy
    started_ns: int
    name: str | None = None
    """`loopguard.name`, or the agent's name."""
    title: str = ""
    """For display: the name, or else that of the loop's span."""
    outer: LoopRef | None = None
    span_id: int | None = None
    """The span that holds the loop open, if there is one."""
    target: float | None = None
    shares_budget: bool = False
    """An agent with no policy of its own. Its steps count against its trace."""
    root_ns: int | None = None
    """Of a trace: when its root span began, if it began in this process."""
    remote_parent: tuple[int, int] | None = None
    """Of a trace: the span in another process that this work is under, and when the work began."""
    key: Key = field(init=False)
    """Its tree. A joined loop has one of its own, since it outlives each trace that it is in."""
    is_in_a_joined_loop: bool = field(init=False)
    """Or is one. Its facts are then for several trees."""

    def __post_init__(self) -> None:
        is_joined = self.kind == "joined"
        object.__setattr__(self, "key", self.id if is_joined else self.trace_id)
        object.__setattr__(
            self, "is_in_a_joined_loop", is_joined or bool(self.outer and self.outer.is_in_a_joined_loop)
        )

    @classmethod
    def of_tree(cls, key: Key, policy: Policy, now_ns: int) -> LoopRef:
        """The outermost loop of a tree, when only its key is known."""
        if isinstance(key, str):
            return cls("joined", key, 0, policy, now_ns, title=key)
        return cls("trace", f"{key:032x}", key, policy, now_ns, title="trace")

    @property
    def address(self) -> Address:
        return self.key, self.id

    def outwards(self) -> Iterator[LoopRef]:
        """This loop, and then each one around it."""
        loop: LoopRef | None = self
        while loop is not None:
            yield loop
            loop = loop.outer

    def limits(self) -> Iterator[Budget | Quota]:
        """All that the loop's usage counts against."""
        for loop in self.outwards():
            yield loop.policy.budget
            yield from loop.policy.quotas

    @property
    def outermost(self) -> LoopRef:
        *_, last = self.outwards()
        return last
