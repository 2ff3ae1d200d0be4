"""Joins the traces of one turn, for the detectors alone. Each approval by a person may start a new trace."""

from __future__ import annotations

from collections import OrderedDict

from ..._core.loops.answers import FindTree, find_loop
from ..._core.loops.facts import HistoryInherited
from ..._core.loops.reference import LoopRef

_MAX_CONVERSATIONS = 10_000


class Conversations:
    """Remembers the latest loop of each conversation and name. It takes no lock: each change is one operation."""

    def __init__(self, find: FindTree) -> None:
        self._find = find
        self._latest: OrderedDict[tuple[str, str | None], LoopRef] = OrderedDict()

    def history_for(self, loop: LoopRef, conversation_id: str, time_ns: int) -> HistoryInherited | None:
        """Call it for each call. For a loop's first, it gives the history of the loop before, if that is kept."""
        key = conversation_id, loop.name
        latest = self._latest.get(key)
        if loop.kind == "joined" or (latest is not None and latest.address == loop.address):
            return None
        self._latest.pop(key, None)
        self._latest[key] = loop
        if len(self._latest) > _MAX_CONVERSATIONS:
            self._latest.popitem(last=False)
        paused = find_loop(self._find, latest) if latest else None
        if paused is None or paused.is_open or paused.assembler is None:
            return None
        past = paused.assembler.as_past_run(is_stopped=paused.state.verdict.is_stopped)
        return HistoryInherited(loop, time_ns, past=past, recent_text=paused.recent_text.copy())
