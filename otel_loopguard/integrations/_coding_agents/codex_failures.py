"""No hook event of Codex shows that a call has failed, but its transcript does by the time of the next call."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from time import time_ns

from ..._core.loops.claim_places import places_of
from ..._core.loops.facts import ClaimSettled
from ..._core.loops.reference import LoopRef
from ..._core.text import stable_key
from ..._guard.core import GuardCore
from ..._sources.call_keys import limited_call, outcome_of_failure
from ..._sources.transcripts.entries import Line
from ..._sources.transcripts.lines import parse
from .agents import HookEvent

_READ_BYTES = 4_000_000
_CLEAR_EXIT_CODES = {*range(1, 128)} - {124}
"""The others are those of a command that timed out or was killed."""


def release_failed(guard: GuardCore, loop: LoopRef, event: HookEvent) -> None:
    """Give back the claims of earlier calls like this one that clearly failed. A claim's id is a hash of its call's."""
    places = places_of(guard.store.get, loop, limited_call(event.tool_name, event.tool_input, loop.policy))
    keeper, key = guard.find_loop(places[0][0]), places[0][1].key
    held = {claim.id for claim in keeper.limited_calls.of_call(key) if claim.counts} if keeper else None
    if held and event.transcript_path:
        for claim_id in held.intersection(map(stable_key, _failed_ids(Path(event.transcript_path)))):
            for ref, call in places:
                guard.record([ClaimSettled(ref, time_ns(), call=call, claim_id=claim_id, outcome=None)])


def _failed_ids(path: Path) -> Iterator[str]:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _READ_BYTES))
        for text in (each for each in file if b'"failed"' in each):
            with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
                if _has_clearly_failed(item := parse(text)[0]["payload"]["item"]):
                    yield str(item["id"])


def _has_clearly_failed(item: Line) -> bool:
    """An MCP call with no result has lost its server, which may have done the work."""
    is_error = item.get("exit_code") in _CLEAR_EXIT_CODES or (item.get("result") or {}).get("isError")
    return bool(is_error) and outcome_of_failure([item.get("aggregated_output"), item.get("result")]) == "failed"
