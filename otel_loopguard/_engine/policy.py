"""All the settings of a guard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, Literal

from .budget import Budget
from .checks import PolicyError, check_number, check_type, checked, one_of
from .convergence import Convergence
from .detectors.defaults import DEFAULT_DETECTORS
from .detectors.protocol import Detector
from .steps import Usage
from .tool_policy import ToolPolicy

Mode = Literal["enforce", "observe"]
check_mode = one_of("enforce", "observe", wanted='"enforce" or "observe"')


@dataclass(frozen=True, slots=True, kw_only=True)
class Price:
    """What a model costs, in US dollars per million tokens."""

    input: float
    output: float
    cached_input: float | None = None
    """Defaults to `input`."""
    cache_write: float | None = None
    """Defaults to `input`."""

    def __post_init__(self) -> None:
        for name in ("input", "output", "cached_input", "cache_write"):
            check_number(self, name, least=0, optional=name.startswith("cache"))

    def _cost_usd(self, usage: Usage) -> float:
        plain_input = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        return (
            plain_input * self.input
            + usage.cached_tokens * (self.input if self.cached_input is None else self.cached_input)
            + usage.cache_write_tokens * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6


class _DefaultMode(str):
    __slots__ = ()


class _DefaultSeconds(float):
    __slots__ = ()


# Compared by identity, which tells a setting that was left out from one that was set to the same value.
# To be inherited, a new setting takes its default from here. It must be an object that no caller can pass by chance.
_LEFT_OUT: dict[str, Any] = {
    "mode": _DefaultMode("enforce"),
    "budget": Budget(),
    "convergence": Convergence(),
    "detectors": DEFAULT_DETECTORS,
    "long_wait_seconds": _DefaultSeconds(10),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """How loops are judged."""

    mode: Mode = _LEFT_OUT["mode"]
    """"observe" records what the guard would have done, and stops nothing."""
    budget: Budget = _LEFT_OUT["budget"]
    convergence: Convergence = _LEFT_OUT["convergence"]
    detectors: Sequence[Detector] = DEFAULT_DETECTORS
    long_wait_seconds: float = _LEFT_OUT["long_wait_seconds"]
    """A step that waited this long is patient polling, not a repeat."""
    tools: Mapping[str, ToolPolicy] = field(default_factory=dict, hash=False)
    """By tool name."""
    prices: Mapping[str, Price] = field(default_factory=dict, hash=False)
    """By model name."""
    loops: Mapping[str, Policy] = field(default_factory=dict, hash=False)
    """By loop or agent name. What an override leaves out comes from this policy."""

    def __post_init__(self) -> None:
        checked("mode", self.mode, check_mode)
        check_type(self, "budget", Budget)
        check_type(self, "convergence", Convergence)
        check_number(self, "long_wait_seconds", above=0)
        if not isinstance(self.detectors, list | tuple):
            raise PolicyError(f"detectors must be a list, not {self.detectors!r}")
        for detector in self.detectors:
            if isinstance(detector, type) or not callable(detector):
                raise PolicyError(f"detectors takes instances or functions, such as ToolRepeat(), not {detector!r}")
        object.__setattr__(self, "detectors", tuple(self.detectors))
        for name, kind in (("tools", ToolPolicy), ("prices", Price), ("loops", Policy)):
            object.__setattr__(self, name, _checked_table(name, getattr(self, name), kind))
        if any(override.loops for override in self.loops.values()):
            raise PolicyError("an override in loops cannot have loops of its own: list every name at the top")

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a default would count as given, so pickle and deepcopy pass on only the given settings.
        return _rebuild, (type(self), self._given())

    def _given(self) -> dict[str, Any]:
        """The settings that were not left out."""
        settings = {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        return {name: value for name, value in settings.items() if value is not _LEFT_OUT.get(name, MISSING)}

    def _over(self, base: Policy) -> Policy:
        """This policy, with what it leaves out taken from `base`."""
        inherited = {name: getattr(base, name) for name, unset in _LEFT_OUT.items() if getattr(self, name) is unset}
        return replace(self, **inherited, tools={**base.tools, **self.tools}, prices={**base.prices, **self.prices})


def _rebuild(kind: type[Policy], settings: Mapping[str, Any]) -> Policy:
    return kind(**settings)


def _checked_table(name: str, table: object, kind: type) -> Mapping[str, Any]:
    if not isinstance(table, Mapping):
        raise PolicyError(f"{name} must map names to {kind.__name__} objects, not {table!r}")
    for key, value in table.items():
        if not isinstance(key, str) or not isinstance(value, kind):
            raise PolicyError(f"{name} must map names to {kind.__name__} objects, not {key!r} to {value!r}")
    return dict(table)
