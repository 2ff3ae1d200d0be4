"""How the guard speaks up without harming its host: each thing is logged once."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable

logger = logging.getLogger("otel_loopguard")

_MAX_OF_A_KIND = 256
_QUIET_SECONDS = 3600


class Problems:
    """Logs a blind spot or an internal fault the first time that it happens. `count` is told of every fault."""

    def __init__(self, count: Callable[[str], object] = lambda component: None) -> None:
        self._count = count
        self._logged: dict[str, set[object]] = defaultdict(set)
        self._quiet_until: dict[str, float] = {}
        self._raises = os.environ.get("LOOPGUARD_RAISE_FAULTS") == "1"

    def warn(self, message: str, kind: str = "set-up") -> None:
        if self._is_first(kind, message):
            logger.warning("%s", message)

    def report(self, component: str, message: str) -> None:
        """A fault outside the guard, such as a full disk."""
        self.warn(message, component)
        self._count(component)

    def error(self, component: str, message: str) -> None:
        """The same, for a caller that knows when it is repeating itself."""
        logger.error("%s", message)
        self._count(component)

    def fault(self, component: str, error: Exception) -> None:
        if self._raises:
            raise error
        self._count(component)
        if self._is_first("fault", (component, type(error))):
            logger.error(
                "A fault in the %s was contained, and the loop goes on under its hard limits. "
                "Further faults of this kind are only counted.",
                component,
                exc_info=error,
            )

    def _is_first(self, kind: str, key: object) -> bool:
        """A kind that floods the log, such as a warning for each of many models, is paused without the others."""
        logged, now = self._logged[kind], time.monotonic()
        if key in logged or now < self._quiet_until.get(kind, now):
            return False
        if len(logged) >= _MAX_OF_A_KIND:
            logged.clear()
            self._quiet_until[kind] = now + _QUIET_SECONDS
            logger.warning("There are many different messages of the kind %s. No more are logged for an hour.", kind)
            return False
        logged.add(key)
        return True
