"""Gives events to every output, and keeps the fault of one from the others."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from .._core.loops.events import BlindSpotFound, Event, FaultContained, Listener, Output, UsageAdded
from .._system.faults import Problems

Listeners = Mapping[type, Callable[[Any], None]]
"""A listener for each kind of event."""

observers: list[Listener] = []
"""Told of every publisher's events. The pytest fixture listens here."""


class Publisher:
    """A listener is given the kinds of event that it names, or else all."""

    def __init__(self, problems: Problems, *, logs_blind_spots: bool = True) -> None:
        self._problems = problems
        self._listeners: dict[type, list[tuple[str, Listener]]] = {kind: [] for kind in get_args(Event)}
        self._outputs: list[Output] = []
        self.charge: Listener = lambda event: None
        """Charges quotas. It comes after all listeners, since a stop that it causes is later than the whole batch."""
        if logs_blind_spots:
            self.add_listener("log", lambda event: problems.warn(event.message, event.code), BlindSpotFound)
        self.add_listener("log", lambda event: problems.fault(event.component, event.error), FaultContained)

    def add_listener(self, component: str, listener: Callable[[Any], None], *kinds: type) -> None:
        for kind in kinds or self._listeners:
            self._listeners[kind].append((component, listener))

    def add_listeners(self, component: str, listeners: Listeners) -> None:
        for kind, listener in listeners.items():
            self.add_listener(component, listener, kind)

    def add_output(self, component: str, output: Output, *kinds: type) -> None:
        self.add_listener(component, output.listen, *kinds)
        self._outputs.append(output)

    def publish(self, events: Sequence[Event]) -> None:
        for event in events:
            for observer in observers:
                observer(event)
            for component, listener in self._listeners[type(event)]:
                try:
                    listener(event)
                except Exception as error:
                    self._problems.fault(component, error)
        for event in events:
            if type(event) is UsageAdded and event.accounts:
                try:
                    self.charge(event)
                except Exception as error:
                    self._problems.fault("quotas", error)

    def flush(self, timeout_seconds: float) -> bool:
        deadline = time.monotonic() + timeout_seconds
        flushed = [output.flush(max(0.0, deadline - time.monotonic())) for output in self._outputs]
        return all(flushed)

    def close(self) -> None:
        for output in self._outputs:
            output.close()
