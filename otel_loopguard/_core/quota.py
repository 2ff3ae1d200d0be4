"""A hard limit on all the loops of a user, a conversation or a service."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from functools import cache
from typing import Literal, NamedTuple

from .checks import PolicyError, check_count, check_number, check_type, require
from .decision import Finding, Reason, plain_number

_SECONDS = {"minute": 60, "hour": 3600}
_WINDOWS = ("minute", "hour", "day", "month")


class Use(NamedTuple):
    steps: int = 0
    tokens: int = 0
    cost_usd: float = 0.0

    def plus(self, other: Use) -> Use:
        return Use(self.steps + other.steps, self.tokens + other.tokens, self.cost_usd + other.cost_usd)

    def negated(self) -> Use:
        return Use(-self.steps, -self.tokens, -self.cost_usd)


class Balance(NamedTuple):
    """Of one key in one window."""

    used: Use = Use()
    granted: Use = Use()

    def plus(self, *others: Balance) -> Balance:
        used, granted = self
        for other in others:
            used, granted = used.plus(other.used), granted.plus(other.granted)
        return Balance(used, granted)

    def minus(self, other: Balance) -> Balance:
        return self.plus(Balance(other.used.negated(), other.granted.negated()))


class Window(NamedTuple):
    """In Unix seconds. A quota with no window begins at 0 and never ends."""

    start: int
    end: int | None

    def has_ended(self, time_ns: int) -> bool:
        return self.end is not None and time_ns >= self.end * 10**9

    def covers(self, time_ns: int) -> bool:
        return time_ns >= self.start * 10**9 and not self.has_ended(time_ns)


class Standing(NamedTuple):
    """How near a balance is to the limit that it is nearest to."""

    unit: str
    used: float
    limit: float

    @property
    def share(self) -> float:
        return round(self.used, 10) / (round(self.limit, 10) or self.limit)


@dataclass(frozen=True, slots=True, kw_only=True)
class Quota:
    """Only the limits that are given apply."""

    per: str | None = None
    """An attribute, such as "user.id", whose every value has a quota of its own. None covers the service."""
    window: Literal["minute", "hour", "day", "month"] | None = None
    """None lasts for the life of the key."""
    max_cost_usd: float | None = None
    max_tokens: int | None = None
    max_steps: int | None = None
    warn_at: float = 0.8
    """The share of a limit at which to warn, once."""
    timezone: str = "UTC"
    """Where days and months begin, such as "Europe/Berlin"."""
    name: str = ""
    """What was used is counted under this name. Defaults to `per` and `window`, as in "user.id/day"."""

    def __post_init__(self) -> None:
        check_type(self, "per", str, optional=True)
        check_type(self, "timezone", str)
        check_type(self, "name", str)
        require(self.window in (None, *_WINDOWS), "window", f"one of {', '.join(_WINDOWS)}", self.window)
        check_number(self, "max_cost_usd", above=0, optional=True)
        check_count(self, "max_tokens", "max_steps", optional=True)
        check_number(self, "warn_at", above=0, most=1)
        if not (self.max_cost_usd or self.max_tokens or self.max_steps):
            raise PolicyError("a quota needs a limit: give max_cost_usd, max_tokens or max_steps")
        _zone(self.timezone)  # which reads its file now, and not in a span hook

    @property
    def label(self) -> str:
        return self.name or "/".join(filter(None, (self.per or "service", self.window)))

    def _window(self, now_ns: int) -> Window:
        if self.window is None:
            return Window(0, None)
        seconds = now_ns // 1_000_000_000
        now = datetime.fromtimestamp(seconds, _zone(self.timezone))
        if length := _SECONDS.get(self.window):
            start = seconds - (now.minute * 60 + now.second) % length
            return Window(start, start + length)
        first = now.replace(day=1 if self.window == "month" else now.day, hour=0, minute=0, second=0, fold=0)
        following = (first + timedelta(32)).replace(day=1) if self.window == "month" else first + timedelta(1)
        return Window(int(first.timestamp()), int(following.timestamp()))

    def _standing(self, balance: Balance) -> Standing:
        limits = self.max_steps, self.max_tokens, self.max_cost_usd
        standings = [
            Standing(unit, used, limit + granted)
            for unit, limit, used, granted in zip(("steps", "tokens", "USD"), limits, *balance, strict=True)
            if limit is not None
        ]
        return max(standings, key=lambda standing: standing.share)

    def _finding(self, standing: Standing, now_ns: int) -> Finding:
        unit, used, limit = standing
        end, is_used_up = self._window(now_ns).end, standing.share >= 1
        renews_at = None if end is None else datetime.fromtimestamp(end, _zone(self.timezone)).isoformat()
        renewal = "It does not renew." if renews_at is None else f"It renews at {renews_at}."
        evidence: dict[str, float | str] = {"quota": self.label, "used": round(used, 10), "limit": limit, "unit": unit}
        return Finding(
            reason=Reason.QUOTA,
            message=(
                f"The quota {self.label} is {'used up' if is_used_up else 'nearly used up'}: "
                f"{plain_number(used)} of {plain_number(limit)} {unit}. {renewal}"
            ),
            advice="The usage limit is reached. Say what is done and what is left." if is_used_up else "",
            evidence=evidence if renews_at is None else {**evidence, "renews_at": renews_at},
            may_stop=is_used_up,
        )


@cache
def _zone(name: str) -> tzinfo:
    if name == "UTC":
        return timezone.utc
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise PolicyError(
            f'timezone must be a zone such as "Europe/Berlin", not {name!r}. Where the system has no zones, '
            "install tzdata"
        ) from None
