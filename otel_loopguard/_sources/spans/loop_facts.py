"""The facts of a span that was an iteration, or whose end is that of a loop."""

from ..._core.fingerprints import fingerprint_round
from ..._core.loops.facts import BlindSpotSeen, Ending, Fact, IterationMade, LoopClosed, LoopLeft, RoundMade, Status
from ..._core.loops.reference import LoopRef
from . import blind_spots, duplicates
from .membership import place_of_work, trace_loop
from .open_spans import OpenSpan
from .reading import Reading


def iteration_facts(span: OpenSpan, reading: Reading) -> list[Fact]:
    place = place_of_work(span, "iteration")
    loop, score, turn = place.loop, reading.score, reading.turn or place.turn
    if place.target is not None and score is not None and score.target is None:
        score = score._replace(target=place.target)
    around = span.parent
    while around is not None and not (around.loop and around.loop.id == loop.id):
        around.contains |= duplicates.LOOP | duplicates.ITERATION
        around = around.parent
    if around is not None:
        around.contains |= duplicates.SCORED
    about = loop, reading.ended_ns, span.id
    status: Status = _failure_of(reading) if reading.has_failed else "success"
    facts: list[Fact] = [IterationMade(*about, reading.started_ns, score, status, turn, reading.worker, place.agents)]
    if reading.round is not None:
        facts.append(RoundMade(*about, round=fingerprint_round(reading.round, loop.policy)))
    for spot in reading.blind_spots:
        facts.append(BlindSpotSeen(*about, spot=spot))
    if span.parent is None and reading.span.parent is None and loop.kind == "trace":
        facts.append(BlindSpotSeen(*about, spot=blind_spots.NO_ENCLOSING_SPAN))
    return facts


def closing_facts(span: OpenSpan, time_ns: int, ending: Ending, *, was_work: bool, has_tree: bool) -> list[Fact]:
    """Of a loop's span or a root. A trace that has no tree has nothing to close."""
    facts: list[Fact] = []
    if (loop := span.loop) is not None and loop.span_id == span.id:
        span.trace.replies.pop(loop.address, None)
        may_resume = loop.kind == "joined"
        facts.append(LoopClosed(loop, time_ns, span.id, ending=ending, may_resume=may_resume, was_work=was_work))
    elif loop is not None and loop.kind == "joined" and not was_work:
        facts.append(LoopLeft(loop, time_ns, span.id))
    if span.parent is not None:
        return facts
    loop = trace_loop(span) if has_tree else None
    if span.table.close_root(span) and loop is not None:
        may_resume = loop.remote_parent is not None
        facts.append(LoopClosed(loop, time_ns, span.id, ending=ending, may_resume=may_resume, was_work=was_work))
    return facts


def closing_of_request(span: OpenSpan, reading: Reading, loop: LoopRef) -> list[Fact]:
    """A last reply that comes after the request's span has ended ends its loop, which nothing else would."""
    *_, root = span.outwards()
    model = reading.model
    if loop.kind != "trace" or not root.is_ended or model is None or model.calls_tools:
        return []
    return [LoopClosed(loop, reading.ended_ns, span.id, ending=reading.ending, may_resume=True)]


def _failure_of(reading: Reading) -> Status:
    cause = f"{reading.attributes.get('error.type')} {(reading.span.status.description or '')[:200]}".lower()
    return "timeout" if "timeout" in cause or "timed out" in cause else "failed"
