"""Gives events to every output, and keeps the fault of one from the others."""

from __future__ import annotations

import time
from collections.abc import Sequence

from .._faults import Problems
from .._loops.events import BlindSpotFound, Event, FaultContained, Listener, Output


class Publisher:
    """A `Publish`."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._listeners: list[tuple[str, Listener]] = []
        self._outputs: list[Output] = []

    def add_listener(self, component: str, listener: Listener) -> None:
        self._listeners.append((component, listener))

    def add_output(self, component: str, output: Output) -> None:
        self.add_listener(component, output.listen)
        self._outputs.append(output)

    def __call__(self, events: Sequence[Event]) -> None:
        for component, listener in self._listeners:
            for event in events:
                try:
                    listener(event)
                except Exception as error:
                    self._problems.fault(component, error)
        for event in events:
            if type(event) is BlindSpotFound:
                self._problems.warn(event.message)
            elif type(event) is FaultContained:
                self._problems.fault(event.component, event.error)

    def flush(self, timeout_seconds: float) -> bool:
        deadline = time.monotonic() + timeout_seconds
        flushed = [output.flush(max(0.0, deadline - time.monotonic())) for output in self._outputs]
        return all(flushed)

    def close(self) -> None:
        for output in self._outputs:
            output.close()
