"""Checks on settings, from code or from a file. Each raises a `PolicyError` that says what the setting takes."""

import math
from collections.abc import Collection

_LARGEST_SETTING = 1e300
_WANTED: dict[type, str] = {bool: "true or false", str: "text"}


class InputError(Exception):
    """What a user gave cannot be used. The message has the cause and the cure, and a command ends with it."""


class PolicyError(InputError, ValueError):
    """A setting is wrong. The message names it and says what it takes."""


def require(is_right: object, name: str, wanted: str, value: object) -> None:
    if not is_right:
        raise PolicyError(f"{name} must be {wanted}, not {value!r}")


def is_number(value: object, least: float, most: float) -> bool:
    return isinstance(value, float | int) and not isinstance(value, bool) and least <= value <= most


def is_list_of(values: object, kind: type) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(each, kind) for each in values)


def check_count(settings: object, *names: str, least: int = 1, optional: bool = False) -> None:
    for name, value in _values(settings, names, optional):
        is_right = isinstance(value, int) and is_number(value, least, math.inf)
        require(is_right, name, f"a whole number of at least {least}", value)


def check_number(
    settings: object,
    *names: str,
    above: float = -math.inf,
    least: float = -math.inf,
    most: float = math.inf,
    optional: bool = False,
) -> None:
    lowest = max(least, math.nextafter(above, math.inf), -_LARGEST_SETTING)
    for name, value in _values(settings, names, optional):
        if not is_number(value, lowest, min(most, _LARGEST_SETTING)):
            bounds = {"above": above, "at least": least, "at most": most}
            within = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound))
            require(False, name, f"a finite number {within}".strip(), value)


def check_type(settings: object, name: str, kind: type, *, optional: bool = False) -> None:
    value = getattr(settings, name)
    is_right = isinstance(value, kind) or (optional and value is None)
    require(is_right, name, _WANTED.get(kind) or f"a {kind.__name__}", value)


def check_escalation(settings: object, warn: str = "warn_after", stop: str = "stop_after", *, least: int = 1) -> None:
    check_count(settings, warn, least=least)
    check_count(settings, stop, least=least + 1)
    if getattr(settings, stop) <= getattr(settings, warn):
        raise PolicyError(
            f"{stop} ({getattr(settings, stop)}) must be above {warn} ({getattr(settings, warn)}), "
            "because a warning comes first"
        )


def closest(word: str, known: Collection[str], *, cutoff: float = 0.6) -> str | None:
    """What a misspelt key may have meant."""
    import difflib  # only for an error, so no call of the hook waits for it

    return next(iter(difflib.get_close_matches(word[:100], sorted(known), n=1, cutoff=cutoff)), None)


def _values(settings: object, names: Collection[str], optional: bool) -> list[tuple[str, object]]:
    return [(name, value) for name in names if (value := getattr(settings, name)) is not None or not optional]
