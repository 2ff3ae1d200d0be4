"""Hard limits. They stop a loop at once, with no warning."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from types import SimpleNamespace
from typing import Any

from .checks import check_count, check_number
from .decision import Finding, Reason, plain_number
from .quota import Use

# As good as no limit. A loop that was given much more could not be saved.
_LARGEST_GRANT = 10**15


class _Loaded:
    # No field, so that it is neither compared nor saved.
    __slots__ = ("_file_sets_steps",)


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget(_Loaded):
    """A loop stops when it reaches any of these. None turns a limit off."""

    max_iterations: int | None = 50
    max_steps: int | None = 500
    max_tokens: int | None = None
    """Input and output tokens together."""
    max_cost_usd: float | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        check_count(self, "max_iterations", "max_steps", "max_tokens", optional=True)
        check_number(self, "max_cost_usd", "max_seconds", above=0, optional=True)

    @property
    def _has_default_steps(self) -> bool:
        """False where a policy file sets the limit, even to the same number."""
        return self.max_steps == DEFAULT_BUDGET.max_steps and not hasattr(self, "_file_sets_steps")


DEFAULT_BUDGET = Budget()


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    """What `resume` has added to a budget. A limit that is off stays off."""

    iterations: int = 0
    steps: int = 0
    tokens: int = 0
    cost_usd: float = 0
    seconds: float = 0

    def __post_init__(self) -> None:
        extras = SimpleNamespace(**{f"extra_{name}": value for name, value in asdict(self).items()})
        check_count(extras, "extra_iterations", "extra_steps", "extra_tokens", least=0)
        check_number(extras, "extra_cost_usd", "extra_seconds", least=0)
        for name, value in asdict(self).items():
            object.__setattr__(self, name, min(value, _LARGEST_GRANT))

    @classmethod
    def of_extras(cls, extras: Mapping[str, Any]) -> Grant:
        """From those keys that are named as the arguments of `resume` are."""
        return cls(**{name.removeprefix("extra_"): each for name, each in extras.items() if name.startswith("extra_")})

    @property
    def use(self) -> Use:
        """What it adds to a quota."""
        return Use(self.steps, self.tokens, self.cost_usd)

    def plus(self, other: Grant) -> Grant:
        return Grant(**{name: value + getattr(other, name) for name, value in asdict(self).items()})

    def added_to(self, budget: Budget) -> Budget:
        limits = {f"max_{name}": (getattr(budget, f"max_{name}"), extra) for name, extra in asdict(self).items()}
        return Budget(**{name: limit and limit + extra for name, (limit, extra) in limits.items()})


_UNITS = {
    Reason.MAX_ITERATIONS: "iterations",
    Reason.MAX_STEPS: "steps",
    Reason.MAX_TOKENS: "tokens",
    Reason.MAX_COST_USD: "USD",
    Reason.MAX_SECONDS: "seconds",
}


def limit_reached(reason: Reason, used: float, limit: float, estimated: float = 0) -> Finding:
    of_which = f" ({plain_number(estimated)} of that estimated)" if estimated else ""
    return Finding(
        reason=reason,
        message=(
            f"The loop has used {plain_number(used)} {_UNITS[reason]}{of_which}, "
            f"and its limit is {plain_number(limit)}."
        ),
        advice="The budget is used up. Give your best answer now, and say what is left to do.",
        evidence={"used": used, "limit": limit, **({"estimated": estimated} if estimated else {})},
    )
