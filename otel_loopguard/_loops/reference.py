"""How facts and events say which loop they are about."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

from .._engine.policy import Policy

Key = int | str
"""Names a tree: a trace id, or a `loopguard.id`."""

Address = tuple[Key, str]
"""A tree, and the id of a loop in it."""

LoopKind = Literal["trace", "named", "agent", "joined"]

_max_cost, _max_tokens = attrgetter("max_cost_usd"), attrgetter("max_tokens")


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
    address: Address = field(init=False)
    is_in_a_joined_loop: bool = field(init=False)
    """Or is one. Its facts are then for several trees."""
    limits_cost: bool = field(init=False)
    """A budget or a quota does, of this loop or of one around it."""
    limits_usage: bool = field(init=False)
    """The same, for cost or tokens."""

    def __post_init__(self) -> None:
        is_joined, outer, limits = self.kind == "joined", self.outer, (self.policy.budget, *self.policy.quotas)
        key = self.id if is_joined else self.trace_id
        limits_cost = bool(outer and outer.limits_cost) or any(map(_max_cost, limits))
        limits_usage = limits_cost or bool(outer and outer.limits_usage) or any(map(_max_tokens, limits))
        object.__setattr__(self, "key", key)
        object.__setattr__(self, "address", (key, self.id))
        object.__setattr__(self, "is_in_a_joined_loop", is_joined or bool(outer and outer.is_in_a_joined_loop))
        object.__setattr__(self, "limits_cost", limits_cost)
        object.__setattr__(self, "limits_usage", limits_usage)

    @classmethod
    def of_tree(cls, key: Key, policy: Policy, now_ns: int) -> LoopRef:
        """The outermost loop of a tree, when only its key is known."""
        if isinstance(key, str):
            return cls("joined", key, 0, policy, now_ns, title=key)
        return cls("trace", f"{key:032x}", key, policy, now_ns, title="trace")

    def outwards(self) -> Iterator[LoopRef]:
        """This loop, and then each one around it."""
        loop: LoopRef | None = self
        while loop is not None:
            yield loop
            loop = loop.outer

    @property
    def outermost(self) -> LoopRef:
        *_, last = self.outwards()
        return last
