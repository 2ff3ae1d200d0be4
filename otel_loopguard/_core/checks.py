"""Checks on values from outside: settings in code, policy files and journal lines.

A check takes a value and returns it, or raises `WrongValueError`. The caller knows the value's name, and adds it.
"""

import functools
import math
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

_T = TypeVar("_T")
Check = Callable[[Any], _T]

_LARGEST_SETTING = 1e300


class InputError(Exception):
    """What a user gave cannot be used. The message has the cause and the cure, and a command ends with it."""


class PolicyError(InputError, ValueError):
    """A setting is wrong. The message names it and says what it takes."""


class WrongValueError(ValueError):
    """The message says what was wanted, such as "true or false"."""


def number(wanted: str, *, least: float = -sys.float_info.max, most: float = sys.float_info.max) -> Check[float]:
    def check(value: object) -> float:
        if isinstance(value, (float, int)) and type(value) is not bool and least <= value <= most:
            return float(value)
        raise WrongValueError(wanted)

    return check


def whole_number(wanted: str, *, least: int) -> Check[int]:
    def check(value: Any) -> int:
        if isinstance(value, int) and type(value) is not bool and value >= least:
            return int(value)
        raise WrongValueError(wanted)

    return check


def instance_of(kind: type[_T], wanted: str) -> Check[_T]:
    def check(value: object) -> _T:
        if isinstance(value, kind):
            return value
        raise WrongValueError(wanted)

    return check


def one_of(*words: str, wanted: str = "") -> Check[str]:
    def check(value: object) -> str:
        if value in words:
            return words[words.index(value)]
        raise WrongValueError(wanted or f"one of {', '.join(words)}")

    return check


def table(name: str) -> Check[Mapping[str, Any]]:
    return instance_of(dict, f"a table, written [{name}]")


flag = instance_of(bool, "true or false")


def closest(word: str, known: Collection[str], *, cutoff: float = 0.6) -> str | None:
    """What a misspelt key may have meant."""
    import difflib  # only for an error, so no call of the hook waits for it

    return next(iter(difflib.get_close_matches(word[:100], sorted(known), n=1, cutoff=cutoff)), None)


def checked(name: str, value: object, check: Check[_T]) -> _T:
    """The value of a setting. Raises `PolicyError` if it is wrong."""
    try:
        return check(value)
    except WrongValueError as wanted:
        raise PolicyError(f"{name} must be {wanted}, not {value!r}") from None


def check_count(settings: object, name: str, *, least: int = 1, optional: bool = False) -> None:
    _check_field(settings, name, whole_number(f"a whole number of at least {least}", least=least), optional)


def check_number(
    settings: object,
    name: str,
    *,
    above: float = -math.inf,
    least: float = -math.inf,
    most: float = math.inf,
    optional: bool = False,
) -> None:
    _check_field(settings, name, _number_within(above, least, most), optional)


def check_type(settings: object, name: str, kind: type) -> None:
    _check_field(settings, name, instance_of(kind, f"a {kind.__name__}"), optional=False)


def check_escalation(settings: object, warn: str = "warn_after", stop: str = "stop_after", *, least: int = 1) -> None:
    check_count(settings, warn, least=least)
    check_count(settings, stop, least=least + 1)
    if getattr(settings, stop) <= getattr(settings, warn):
        raise PolicyError(
            f"{stop} ({getattr(settings, stop)}) must be above {warn} ({getattr(settings, warn)}), "
            "because a warning comes first"
        )


@functools.cache
def _number_within(above: float, least: float, most: float) -> Check[float]:
    bounds = {"above": above, "at least": least, "at most": most}
    within = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound))
    lowest = max(math.nextafter(above, math.inf), least, -_LARGEST_SETTING)
    return number(f"a finite number {within}".strip(), least=lowest, most=min(most, _LARGEST_SETTING))


def _check_field(settings: object, name: str, check: Check[object], optional: bool) -> None:
    value = getattr(settings, name)
    if value is not None or not optional:
        checked(name, value, check)
