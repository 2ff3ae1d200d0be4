"""Amounts and lists in words, the same in every command and page."""

import math
from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dollars(cost: float | None, unknown: str = "unknown") -> str:
    """A cost that is more than nothing never reads as nothing."""
    if cost is None:
        return unknown
    if cost >= 1 or cost <= 0:
        return f"${cost:,.2f}"
    whole, _, fraction = f"{cost:.{max(4, 2 - math.floor(math.log10(cost)))}f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<4}"


def amount_words(amount: float, unit: str) -> str:
    """In the unit of a quota."""
    return dollars(amount) if unit == "USD" else f"{amount:,.0f} {unit}"


def percent(part: float, whole: float) -> str:
    """Only none reads as 0%, and only all as 100%."""
    share = 100 * part / whole if whole else 0.0
    if 0 < share < 0.1 or 99.9 < share < 100:
        return "under 0.1%" if share < 0.1 else "over 99.9%"
    return f"{share:.1f}".removesuffix(".0") + "%"


def listed(words: Sequence[str], most: int = 3) -> str:
    """Such as "a, b, c and 5 more"."""
    if len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
