"""How facts and events say which loop they are about."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter
from typing import Any, Literal

from ..policy import Policy

Key = int | str
"""Names a tree: a trace id, or a `loopguard.id`."""

Address = str
"""Tells a loop from every other, in any tree."""

LoopKind = Literal["trace", "named", "agent", "joined"]

_max_cost, _max_tokens = attrgetter("max_cost_usd"), attrgetter("max_tokens")
_GIVEN = (
    *("kind", "id", "trace_id", "policy", "started_ns", "name", "title"),
    *("outer", "span_id", "target", "shares_budget", "remote_parent", "is_provisional"),
)


class LoopRef:
    """A loop, and through `outer` those around it. It says enough for a tree to open them all. Never change one.

    It is no dataclass, which msgspec would save field by field, with a policy that may hold functions.
    """

    __slots__ = (*_GIVEN, "address", "is_in_a_joined_loop", "is_loaded", "key", "limits_cost", "limits_tokens")

    def __init__(
        self,
        kind: LoopKind,
        id: str,  # noqa: A002
        trace_id: int,
        policy: Policy,
        started_ns: int,
        name: str | None = None,
        title: str = "",
        outer: LoopRef | None = None,
        span_id: int | None = None,
        target: float | None = None,
        shares_budget: bool = False,
        remote_parent: tuple[int, int] | None = None,
        is_provisional: bool = False,
    ) -> None:
        self.kind, self.trace_id, self.policy, self.started_ns = kind, trace_id, policy, started_ns
        self.outer, self.target = outer, target
        self.id = id
        """In hex, that of the trace or of the loop's span. For a joined loop, its `loopguard.id`."""
        self.name = name
        """`loopguard.name`, or the agent's name."""
        self.title = title
        """For display: the name, or else that of the loop's span."""
        self.span_id = span_id
        """The span that holds the loop open, if there is one."""
        self.shares_budget = shares_budget
        """An agent with no policy of its own. Its steps count against its trace."""
        self.remote_parent = remote_parent
        """Of a trace: the span in another process that this work is under, and when the work began."""
        self.is_provisional = is_provisional
        """It began before its span came, so what is inside it is a guess."""
        self.is_loaded = False
        """It comes from a saved tree, so its policy is only the one that its name selects."""

        is_joined, limits = kind == "joined", (policy.budget, *policy.quotas)
        self.key: Key = id if is_joined else trace_id
        """Its tree. A joined loop has one of its own, since it outlives each trace that it is in."""
        self.address: Address = f"id:{id}" if is_joined else f"{trace_id:032x}:{id}"
        self.is_in_a_joined_loop: bool = is_joined or bool(outer and outer.is_in_a_joined_loop)
        """Or is one. Its facts are then for several trees."""
        self.limits_cost: bool = bool(outer and outer.limits_cost) or any(map(_max_cost, limits))
        """A budget or a quota does, of this loop or of one around it."""
        self.limits_tokens: bool = bool(outer and outer.limits_tokens) or any(map(_max_tokens, limits))

    @property
    def limits_usage(self) -> bool:
        return self.limits_cost or self.limits_tokens

    def replace(self, **changes: Any) -> LoopRef:
        return LoopRef(**{**{name: getattr(self, name) for name in _GIVEN}, **changes})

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
