"""The facts of a span that was an iteration."""

from __future__ import annotations

from opentelemetry.sdk.trace import ReadableSpan

from ..._core.fingerprints import fingerprint_round
from ..._core.loops.facts import BlindSpotSeen, Fact, IterationMade, RoundMade
from ..values import Attributes
from . import blind_spots, duplicates
from .membership import LoopResolver
from .open_spans import OpenSpan
from .reading import Reading, status_of


def iteration_facts(
    span: OpenSpan, ended: ReadableSpan, attributes: Attributes, reading: Reading, resolver: LoopResolver
) -> list[Fact]:
    place = resolver.place_of_work(span, "iteration")
    loop, score, ended_ns = place.loop, reading.score, ended.end_time or 0
    if place.target is not None and score is not None and score.target is None:
        score = score._replace(target=place.target)
    around = span.parent
    while around is not None and not (around.loop and around.loop.id == loop.id):
        around.contains |= duplicates.LOOP | duplicates.ITERATION
        around = around.parent
    if around is not None:
        around.contains |= duplicates.SCORED
    started_ns, status, turn = ended.start_time or ended_ns, status_of(ended, attributes), reading.turn or place.turn
    facts: list[Fact] = [
        IterationMade(loop, ended_ns, span.id, started_ns, score, status, turn, reading.worker, place.agents)
    ]
    if reading.round is not None:
        facts.append(RoundMade(loop, ended_ns, span.id, round=fingerprint_round(reading.round, loop.policy)))
    for spot in reading.blind_spots:
        facts.append(BlindSpotSeen(loop, ended_ns, span.id, spot=spot))
    if span.parent is None and ended.parent is None and loop.kind == "trace":
        facts.append(BlindSpotSeen(loop, ended_ns, span.id, spot=blind_spots.NO_ENCLOSING_SPAN))
    return facts
