"""What a judged call comes to: whether it is stale or a change, and what detectors need of its text."""

from __future__ import annotations

from ..hints import ToolKind, mentions_trouble, names_a_page, tool_kind
from ..steps import Asked, Learnt, Novelty, Outcome, ToolCall, Traits
from ..text import words

FAILURES = frozenset((Outcome.FAILED, Outcome.TRANSIENT))
_REPORT_LENGTH = 400
_BARE_ANSWER_BYTES = 40
_SHORTEST_NAME = 6


def traits_of(call: ToolCall, novelty: Novelty) -> Traits:
    arguments, result, is_a_miss = call.arguments or "", call.result or "", call.outcome is Outcome.NOTHING
    return Traits(
        len(arguments),
        len(result),
        len(result[: _BARE_ANSWER_BYTES + 1].encode("utf-8", "replace")) <= _BARE_ANSWER_BYTES,
        is_a_miss and names_a_page(arguments) is not None,
        is_a_miss and call.is_error and _names_an_argument(result, arguments),
        novelty.times > novelty.repeats and mentions_trouble(result.lower()) is not None,
    )


def _names_an_argument(result: str, arguments: str) -> bool:
    pieces = (piece.strip("\"'.,:") for piece in result.split())
    return any(len(piece) >= _SHORTEST_NAME and piece in arguments for piece in pieces)


def is_change(call: ToolCall) -> bool:
    """Whether a call that is not stale seems to have changed something, and not just read it."""
    result = call.result or ""
    sends_more = len(call.arguments or "") > len(result)
    writes = sends_more or tool_kind(call.name) is ToolKind.WRITES
    return writes and call.outcome is Outcome.OK and not mentions_trouble(result[:_REPORT_LENGTH].lower())


def is_stale(call: ToolCall, novelty: Novelty) -> bool:
    """Whether the call neither learnt anything nor did any work."""
    if novelty.is_note:
        return True
    if novelty.learnt is Learnt.NEW:
        return False
    if novelty.asked is Asked.SAME:
        return True
    if call.outcome is Outcome.OK and not novelty.is_answer:
        return novelty.asked is Asked.REWORDED and novelty.overlap == 1
    if novelty.asked is Asked.LISTED_ITEM:
        # Each item of a list may rightly get the same short answer, but not the same page or complaint.
        longest = 4 if call.outcome in FAILURES else 15
        return call.outcome is not Outcome.NOTHING and len(words((call.result or "")[:_REPORT_LENGTH])) > longest
    return True
