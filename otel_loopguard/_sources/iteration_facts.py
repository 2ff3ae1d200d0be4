"""The facts of a span that was an iteration."""

from __future__ import annotations

from opentelemetry.sdk.trace import ReadableSpan

from .._loops.facts import BlindSpotSeen, Fact, IterationMade, RoundMade
from . import blind_spots, duplicates
from .membership import LoopResolver
from .open_spans import OpenSpan
from .reading import Reading, status_of
from .values import Attributes


def iteration_facts(
    span: OpenSpan, ended: ReadableSpan, attributes: Attributes, reading: Reading, resolver: LoopResolver
) -> list[Fact]:
    loop, target, turn, agents = resolver.place_of_work(span, "iteration")
    score, ended_ns = reading.score, ended.end_time or 0
    if target is not None and score is not None and score.target is None:
        score = score._replace(target=target)
    around = span.parent
    while around is not None and not (around.loop and around.loop.id == loop.id):
        around.contains |= duplicates.LOOP | duplicates.ITERATION
        around = around.parent
    if around is not None:
        around.contains |= duplicates.SCORED
    facts: list[Fact] = [
        IterationMade(
            loop,
            ended_ns,
            span.id,
            started_ns=ended.start_time or ended_ns,
            score=score,
            status=status_of(ended, attributes),
            turn=reading.turn or turn,
            worker=reading.worker,
            agents=agents,
        )
    ]
    if reading.round is not None:
        facts.append(RoundMade(loop, ended_ns, span.id, round=reading.round))
    is_alone = span.parent is None and ended.parent is None and loop.kind == "trace"
    for spot in (*reading.blind_spots, blind_spots.NO_ENCLOSING_SPAN) if is_alone else reading.blind_spots:
        facts.append(BlindSpotSeen(loop, ended_ns, span.id, spot=spot))
    return facts
