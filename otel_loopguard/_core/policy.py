"""All the settings of a guard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, Literal

from .budget import DEFAULT_BUDGET, Budget
from .checks import PolicyError, check_count, check_number, check_type, is_list_of, require
from .convergence import DEFAULT_CONVERGENCE, Convergence
from .detectors.defaults import DEFAULT_DETECTORS, LENIENT_DETECTORS, STRICT_DETECTORS
from .detectors.protocol import Detector
from .judge.settings import Judge
from .quota import Quota
from .risk import Risk
from .steps import Usage
from .tool_policy import ToolPolicy
from .webhook import Webhook

Mode = Literal["enforce", "observe"]
Source = tuple[Literal["default", "file", "run"], str | None]
"""Where a policy came from, with the path of its file."""
PRESETS = {"default": DEFAULT_DETECTORS, "strict": STRICT_DETECTORS, "lenient": LENIENT_DETECTORS}
TOP_LEVEL_ONLY = ("quotas", "success_evaluation", "success_threshold", "journal_identity", "webhook")


@dataclass(frozen=True, slots=True, kw_only=True)
class Price:
    """What a model costs, in US dollars per million tokens."""

    input: float
    output: float
    cached_input: float | None = None
    """Defaults to `input`."""
    cache_write: float | None = None
    """Defaults to `input`."""
    cache_write_1h: float | None = None
    """For a write that is kept for an hour. Defaults to `cache_write`."""

    def __post_init__(self) -> None:
        check_number(self, "input", "output", least=0)
        check_number(self, "cached_input", "cache_write", "cache_write_1h", least=0, optional=True)

    def _cost_usd(self, usage: Usage) -> float:
        plain_input = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        write = self.input if self.cache_write is None else self.cache_write
        return (
            plain_input * self.input
            + usage.cached_tokens * (self.input if self.cached_input is None else self.cached_input)
            + (usage.cache_write_tokens - usage.cache_write_1h_tokens) * write
            + usage.cache_write_1h_tokens * (write if self.cache_write_1h is None else self.cache_write_1h)
            + usage.output_tokens * self.output
        ) / 1e6


UNKNOWN_MODEL = Price(input=15, output=75)
"""For a model without a price, under a cost limit."""


class _DefaultMode(str):
    __slots__ = ()


class _DefaultFloat(float):
    __slots__ = ()


class _DefaultInt(int):
    __slots__ = ()


# Compared by identity, which tells a setting that was left out from one that was set to the same value.
# To be inherited, a new setting takes its default from here. It must be an object that no caller can pass by chance.
_LEFT_OUT: dict[str, Any] = {
    "mode": _DefaultMode("enforce"),
    "budget": DEFAULT_BUDGET,
    "convergence": DEFAULT_CONVERGENCE,
    "detectors": DEFAULT_DETECTORS,
    "long_wait_seconds": _DefaultFloat(10),
    "refuse_warned_calls": _DefaultInt(False),
    "record_excerpts": _DefaultInt(False),
    "max_refusals": _DefaultInt(5),
    "risk": Risk(),
    "judge": None,
    "unenforced_share": _DefaultFloat(0),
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
    refuse_warned_calls: bool = _LEFT_OUT["refuse_warned_calls"]
    """Have `check_call` refuse the very calls that a loop is being warned about."""
    record_excerpts: bool = _LEFT_OUT["record_excerpts"]
    """Put a little of the repeated call's arguments and result in the decision, the journal and the webhook."""
    max_refusals: int | None = _LEFT_OUT["max_refusals"]
    """Stop a loop that runs into this many refusals in a turn."""
    risk: Risk = _LEFT_OUT["risk"]
    """When a run is no longer worth going on with, as `loopguard tune` has learnt it. Off by default."""
    judge: Judge | None = None
    """A model that is asked about doubtful loops. It is sent their content."""
    unenforced_share: float = _LEFT_OUT["unenforced_share"]
    """The share of runs that only budgets and quotas stop, so that the cost of the other stops stays measurable."""
    tools: Mapping[str, ToolPolicy] = field(default_factory=dict, hash=False)
    """By tool name."""
    prices: Mapping[str, Price] = field(default_factory=dict, hash=False)
    """By model name."""
    loops: Mapping[str, Policy] = field(default_factory=dict, hash=False)
    """By loop or agent name. What an override leaves out comes from this policy."""
    quotas: Sequence[Quota] = ()
    success_evaluation: str | None = None
    """The name of the `gen_ai.evaluation.result` that says whether a run succeeded."""
    success_threshold: float | None = None
    """The least value of that evaluation that is a success. It is needed unless the values run from 0 to 1."""
    journal_identity: bool = False
    """Put the user and the conversation in the journal."""
    webhook: Webhook | None = None
    _source: Source | None = field(default=None, init=False, repr=False, compare=False)
    """None for a policy that was made in code."""
    _layers: tuple[Policy, ...] = field(default=(), init=False, repr=False, compare=False)
    """Those that `_over` made it from, uppermost first."""

    @classmethod
    def strict(cls, **settings: Any) -> Policy:
        """Stops loops sooner, and more runs that would have recovered. It takes the other settings of `Policy`."""
        return cls(detectors=PRESETS["strict"], **settings)

    @classmethod
    def lenient(cls, **settings: Any) -> Policy:
        """Stops loops later, and fewer runs that would have recovered."""
        return cls(detectors=PRESETS["lenient"], **settings)

    def __post_init__(self) -> None:
        check_mode("mode", self.mode)
        for name, kind in (("budget", Budget), ("convergence", Convergence), ("risk", Risk)):
            check_type(self, name, kind)
        for name in ("refuse_warned_calls", "record_excerpts", "journal_identity"):
            if getattr(self, name) is not _LEFT_OUT.get(name, MISSING):
                check_type(self, name, bool)
        check_number(self, "long_wait_seconds", above=0)
        check_count(self, "max_refusals", optional=True)
        check_number(self, "unenforced_share", least=0, most=1)
        check_number(self, "success_threshold", optional=True)
        check_type(self, "success_evaluation", str, optional=True)
        check_type(self, "judge", Judge, optional=True)
        if not isinstance(self.webhook, Webhook | None):  # the value is not shown, since an address may be a secret
            raise PolicyError("webhook must be a Webhook, such as Webhook(url=...)")
        object.__setattr__(self, "quotas", _checked_quotas(self.quotas))
        object.__setattr__(self, "detectors", _checked_detectors(self.detectors))
        for name, row in (("tools", ToolPolicy), ("prices", Price), ("loops", Policy)):
            object.__setattr__(self, name, _checked_table(name, getattr(self, name), row))
        for override in self.loops.values():
            if override.loops:
                raise PolicyError("an override in loops cannot have loops of its own: list every name at the top")
            if key := next((key for key in TOP_LEVEL_ONLY if getattr(override, key)), None):
                raise PolicyError(
                    f"an override in loops cannot have {key}, which applies to all loops: set it at the top"
                )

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
        both = replace(self, **inherited, tools={**base.tools, **self.tools}, prices={**base.prices, **self.prices})
        object.__setattr__(both, "_layers", (self, *(base._layers or (base,))))
        return both

    def _for(self, name: str | None, base: Policy | None = None) -> Policy:
        """The policy of a loop with this name, which inherits from `base`, or else from this one."""
        base = base or self
        return self.loops[name]._over(base) if name is not None and name in self.loops else base

    def _from(self, source: Source | None) -> Policy:
        object.__setattr__(self, "_source", source)
        return self


def _rebuild(kind: type[Policy], settings: Mapping[str, Any]) -> Policy:
    return kind(**settings)


def check_mode(name: str, mode: object) -> None:
    require(mode in ("enforce", "observe"), name, '"enforce" or "observe"', mode)


def _checked_quotas(quotas: Sequence[Quota]) -> tuple[Quota, ...]:
    require(is_list_of(quotas, Quota), "quotas", "a list of Quota objects", quotas)
    labels = [each.label for each in quotas]
    if repeated := next((label for label in labels if labels.count(label) > 1), None):
        raise PolicyError(f"two quotas are called {repeated}: put their limits in one, or give each a name")
    return tuple(quotas)


def _checked_detectors(detectors: Sequence[Detector]) -> tuple[Detector, ...]:
    require(isinstance(detectors, list | tuple), "detectors", "a list", detectors)
    for detector in detectors:
        if isinstance(detector, type) or not callable(detector):
            raise PolicyError(f"detectors takes instances or functions, such as ToolRepeat(), not {detector!r}")
    return tuple(detectors)


def _checked_table(name: str, table: object, kind: type) -> Mapping[str, Any]:
    if not isinstance(table, Mapping):
        raise PolicyError(f"{name} must map names to {kind.__name__} objects, not {table!r}")
    for key, value in table.items():
        if not isinstance(key, str) or not isinstance(value, kind):
            raise PolicyError(f"{name} must map names to {kind.__name__} objects, not {key!r} to {value!r}")
    return dict(table)
