"""A short cut for the usual iteration: just a number, right under its loop's span, with no listener for it.

It gives the same results as `iteration_intake`, which takes whatever it declines.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _names as names
from .._engine.convergence import Score, Trajectory
from .._engine.decision import State
from .._registry.memory import Registry
from .._registry.records import Loop, Node, Stamp, Trace
from .reading import RELEVANT_KEYS, Reading
from .update import Update
from .values import Attributes

ShowState = Callable[[Loop, Any, State, State | None, int, float, float | None, int], None]
"""Takes the loop and the span, then the state, the one before, the number, value, gain and time."""

_OTHER_KEYS = RELEVANT_KEYS | {names.OUTPUT_REF, names.WORKER}
_BESIDE = {key: _OTHER_KEYS - {key} for key in (names.ERROR_SIGNAL, names.SCORE)}
_TARGET = names.TARGET
_TOUCH_EVERY = 32


class ScoreLane:
    """Kept on the loop's span once a child has been one of its scored iterations, until the loop ends."""

    __slots__ = (
        "_beside",
        "_guard",
        "_key",
        "_last_number",
        "_loop",
        "_registry",
        "_show_state",
        "_size",
        "_target",
        "_trajectory",
    )

    def __init__(
        self, registry: Registry, loop: Loop, stamp: Stamp, trajectory: Trajectory, show_state: ShowState
    ) -> None:
        self._registry, self._loop, self._guard, self._show_state = registry, loop, loop.guard, show_state
        self._size, self._target, _ = stamp
        self._trajectory, self._last_number = trajectory, loop.guard.policy.budget.max_iterations
        self._key = names.SCORE if trajectory.higher_is_better else names.ERROR_SIGNAL
        self._beside = _BESIDE[self._key]

    def add(self, trace: Trace, anchor: Any, span: Any, attributes: Attributes) -> bool:
        """Returns False, having changed nothing, if this span or the loop's has anything more to say."""
        value = attributes.get(self._key)
        if type(value) is not float:
            if type(value) is not int or not 0 <= value < 1 << 53:
                return False
            value = float(value)
        loop_span = anchor.span()
        if loop_span is None or not 0 <= value < 1e300 or not self._beside.isdisjoint(attributes):
            return False
        own = loop_span.attributes.copy()
        if len(own) != self._size or own.get(_TARGET) != self._target:
            return False
        loop, guard, trajectory, now_ns, events = self._loop, self._guard, self._trajectory, span.end_time, None
        with self._registry.lock:
            if loop.guard is not guard or guard.finding or loop.assembler:
                return False
            state_before, number = guard.state, guard.iterations + 1
            if number != self._last_number and trajectory.add_improvement(value, number):
                guard.iterations, guard.state, guard.latest_ns = number, trajectory.state, now_ns
            else:
                guard.add_iteration(Score(value, trajectory.higher_is_better), now_ns)
                update = Update(self._registry, trace, loop.owner, now_ns)
                update.announce(loop)
                events = update.events
            state, gain = guard.state, trajectory.gain
            loop.tally.iterations[state] += 1
            if events or not number % _TOUCH_EVERY:
                self._registry.touch(trace)
        self._show_state(loop, span, state, state_before, number, value, gain, now_ns)
        if events:
            loop.owner.publish(events, span)
        return True


def lane_for(registry: Registry, loop: Loop, parent: Node, reading: Reading, show_state: ShowState) -> ScoreLane | None:
    """After an iteration that took the long way: the lane for its siblings, if the loop is plain enough."""
    guard, stamp = loop.guard, parent.marks_stamp
    if parent is not loop.anchor or parent.loop not in (None, loop) or loop.kind == "joined" or parent.report:
        return None
    if stamp is None or guard.trajectory is None or guard._history or guard.policy.budget.max_seconds:
        return None
    if reading.score is None or reading.marks is not None or reading.blind_spots:
        return None
    return ScoreLane(registry, loop, stamp, guard.trajectory, show_state)
