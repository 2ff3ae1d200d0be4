"""Settings for one tool."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from .checks import PolicyError, check_count, check_escalation, check_type, is_list_of, require


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolPolicy:
    """How the detectors treat one tool."""

    exempt: bool = False
    """Its calls never count as repeats or dead ends. Budgets still count them."""
    warn_after: int | None = None
    """Replaces the detectors' own thresholds. Defaults to two under `stop_after`."""
    stop_after: int | None = None
    """Defaults to two over `warn_after`."""
    ignore: tuple[str, ...] = ()
    """Regular expressions for the parts of a result that change without meaning anything."""
    normalize: Callable[[str], str] | None = None
    """Turns a result into what is compared, in place of the text itself."""
    ignore_arguments: tuple[str, ...] = ()
    """Names of arguments, at any depth, that do not make a call a different call."""
    max_identical_calls: int | None = None
    """How often a call with the same arguments may be made in one user's turn."""

    def __post_init__(self) -> None:
        check_type(self, "exempt", bool)
        check_count(self, "max_identical_calls", optional=True)
        names = self.ignore_arguments
        require(is_list_of(names, str), "ignore_arguments", 'a list of names, such as ["note"]', names)
        object.__setattr__(self, "ignore_arguments", tuple(names))
        check_count(self, "warn_after", least=2, optional=True)
        check_count(self, "stop_after", least=3, optional=True)
        if self.warn_after is None and self.stop_after is not None:
            object.__setattr__(self, "warn_after", max(2, self.stop_after - 2))
        if self.warn_after is not None:
            object.__setattr__(self, "stop_after", self.stop_after or self.warn_after + 2)
            check_escalation(self, least=2)
        if self.normalize is not None and not callable(self.normalize):
            raise PolicyError(f"normalize must be a function from text to text, not {self.normalize!r}")
        require(isinstance(self.ignore, list | tuple), "ignore", "a list of regular expressions", self.ignore)
        object.__setattr__(self, "ignore", tuple(self.ignore))
        for pattern in self.ignore:
            try:
                re.compile(pattern)
            except (re.error, TypeError) as error:
                raise PolicyError(f"ignore: {pattern!r} is not a regular expression ({error})") from None
