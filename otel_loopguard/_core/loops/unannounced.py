"""An operator's process has none of a loop's outputs, so the tree keeps what a command did for a process that has."""

from collections.abc import Iterator, Sequence

from .change import Unannounced
from .events import Decided, Event, LoopEnded, LoopStarted, Resumed
from .tree import LoopTree

_MAX_KEPT = 256


def keep_unannounced(tree: LoopTree, events: Sequence[Event]) -> None:
    for event in events:
        if isinstance(event, LoopStarted):
            tree.unannounced.append(Unannounced(event.loop.id, event.time_ns))
        elif isinstance(event, Decided):
            tree.unannounced.append(Unannounced(event.loop.id, event.time_ns, event.depth, verdict=event.verdict))
        elif isinstance(event, Resumed):
            tree.unannounced.append(Unannounced(event.loop.id, event.time_ns, grant=event.grant))
        elif isinstance(event, LoopEnded):
            tree.unannounced.append(Unannounced(event.loop.id, event.time_ns, event.depth, has_ended=True))
    del tree.unannounced[:-_MAX_KEPT]


def take_unannounced(tree: LoopTree) -> Iterator[Event]:
    kept, tree.unannounced = tree.unannounced, []
    for each in kept:
        if (loop := tree.loops.get(each.loop_id)) is None:
            continue
        about, tally = (loop.ref, each.time_ns), loop.tally()
        if each.verdict is not None:
            yield Decided(*about, None, loop.decision(each.verdict), each.verdict, each.depth, loop.own_steps, tally)
        elif each.grant is not None:
            yield Resumed(*about, each.grant)
        elif each.has_ended:
            yield LoopEnded(*about, None, loop.decision(), each.depth, "completed", success=loop.success, tally=tally)
        else:
            yield LoopStarted(*about)
