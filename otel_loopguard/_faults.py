"""How the guard speaks up without harming its host: each thing is logged once."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

logger = logging.getLogger("otel_loopguard")

_MAX_REMEMBERED = 256


class Problems:
    """Logs a blind spot or an internal fault the first time that it happens. `count` is told of every fault."""

    def __init__(self, count: Callable[[str], object] = lambda component: None) -> None:
        self._count = count
        self._logged: set[object] = set()
        self._raises = os.environ.get("LOOPGUARD_RAISE_FAULTS") == "1"

    def warn(self, message: str) -> None:
        if self._is_first(message):
            logger.warning("%s", message)

    def report(self, component: str, message: str) -> None:
        """A fault outside the guard, such as a full disk."""
        self.warn(message)
        self._count(component)

    def error(self, component: str, message: str) -> None:
        """The same, for a caller that knows when it is repeating itself."""
        logger.error("%s", message)
        self._count(component)

    def fault(self, component: str, error: Exception) -> None:
        if self._raises:
            raise error
        self._count(component)
        if self._is_first((component, type(error))):
            logger.error(
                "A fault in the %s was contained, and the loop goes on under its hard limits. "
                "Further faults of this kind are only counted.",
                component,
                exc_info=error,
            )

    def _is_first(self, key: object) -> bool:
        if key in self._logged or len(self._logged) >= _MAX_REMEMBERED:
            return False
        self._logged.add(key)
        return True
