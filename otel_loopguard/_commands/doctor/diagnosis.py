"""From a survey to a few lines: what the guard sees, what it does not, and the cures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..._core.words import counted, dollars
from ..._sources.pricing import no_price
from ..._sources.spans import blind_spots, cures
from .frameworks import HOW_TO_INSTRUMENT
from .survey import Survey

_NAMED = 3
_CONTENT_CODES = ("no_content", "content_cut")
_NO_PROVIDER = "The program made no tracer provider. Call trace.set_tracer_provider(TracerProvider()) as it starts."
_NO_EXPORT = (
    "No spans arrived. A program that is not in Python must export OTLP over HTTP, to the address in "
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT, and flush before it exits."
)
_NO_WORK = (
    "No span is an iteration, a model call or a tool call. Instrument the agent or its model client, or set "
    "loopguard.error_signal on each attempt's span."
)
_NO_GUARD = "The program has no guard of its own. Call LoopGuardInstrumentor().instrument()."


class Check(NamedTuple):
    subject: str
    is_ok: bool
    detail: str


class Diagnosis(NamedTuple):
    checks: list[Check]
    cures: list[str]


def diagnose(survey: Survey) -> Diagnosis:
    counts = survey.counts
    found = [*_checks_of_work(survey), *(_checks_of_calls(survey) if counts["steps"] else ())]
    if counts["providers"]:
        mode = "observes, and stops nothing" if counts["observing_guards"] else "can stop a loop that asks it"
        detail = f"the program's own {mode}" if counts["guards"] else "only the doctor's, for this run"
        found.append((Check("guard", bool(counts["guards"]), detail), None if counts["guards"] else _NO_GUARD))
    advice = [*(cure for _, cure in found if cure), *survey.notices]
    return Diagnosis([check for check, _ in found], list(dict.fromkeys(advice)))


def _checks_of_work(survey: Survey) -> Iterator[tuple[Check, str | None]]:
    counts = survey.counts
    if not counts["steps"] and not counts["iterations"]:
        yield Check("loops", False, f"none, in {counted(counts['spans'], 'span')}"), _cure_for_no_loops(survey)
        return
    stops = f"; stops: {_most_common(survey.stops)}" if survey.stops else ""
    loops = f"{survey.loops.total():,}: {_most_common(survey.loops)}" if survey.loops else "none has ended yet"
    yield Check("loops", "no_enclosing_span" not in survey.blind_spots, loops + stops), None
    if counts["iterations"]:
        detail = f"{counts['iterations']:,}, of which {counts['scored_iterations']:,} have a score"
        yield Check("iterations", "bad_value" not in survey.blind_spots, detail), None


def _checks_of_calls(survey: Survey) -> Iterator[tuple[Check, str | None]]:
    counts = survey.counts
    scope = survey.scopes.most_common(1)[0][0] if survey.scopes else ""
    calls = f"{counts['steps']:,}, with {counted(counts['tool_calls'], 'tool call')}"
    yield Check("steps", True, f"{calls}, from {_most_common(survey.scopes, has_counts=False)}"), None

    is_noticed = not survey.blind_spots.keys().isdisjoint(_CONTENT_CODES)
    if not counts["with_content"]:
        cure = None if is_noticed else blind_spots.no_content(scope).message
        yield Check("content", False, "none, so repeats go unseen"), cure
    else:
        yield Check("content", not is_noticed, "missing from some calls" if is_noticed else "seen"), None

    if not counts["input_tokens"] and not counts["output_tokens"]:
        cure = None if "no_usage" in survey.blind_spots else f"No step has token counts. {cures.for_usage(scope)}"
        yield Check("tokens", False, "none, so max_tokens and max_cost_usd cannot hold"), cure
        return
    are_whole = survey.blind_spots.keys().isdisjoint(("no_usage", "attributes_dropped"))
    tokens = f"{counts['input_tokens']:,} in, {counts['output_tokens']:,} out"
    yield Check("tokens", are_whole, tokens if are_whole else f"{tokens}, but some calls have none"), None

    cost = dollars(counts["nano_usd"] / 1e9)
    if not survey.unpriced_models:
        yield Check("prices", True, cost), None
        return
    names = Counter({name or "a model with no name": count for name, count in survey.unpriced_models.items()})
    detail = f"none for {_most_common(names, has_counts=False)}" + (f"; {cost} for the rest" * bool(counts["nano_usd"]))
    yield (
        Check("prices", False, detail),
        no_price(survey.unpriced_models.most_common(1)[0][0] or None).message,
    )


def _cure_for_no_loops(survey: Survey) -> str:
    counts = survey.counts
    module = next((name for name in HOW_TO_INSTRUMENT if name in survey.imported), None)
    instrument = module and f"The program uses {module.partition('.')[0]}: {HOW_TO_INSTRUMENT[module]}."
    if counts["spans"] or counts["providers"]:
        return instrument or _NO_WORK
    if counts["probes"]:
        return f"{_NO_PROVIDER} {instrument}" if instrument else _NO_PROVIDER
    if survey.without_package:
        return f"Install otel-loopguard for the Python that runs the program: {next(iter(survey.without_package))}"
    return _NO_EXPORT


def _most_common(counter: Counter[str], *, has_counts: bool = True) -> str:
    named = [f"{name} ({n:,})" if has_counts and n > 1 else name for name, n in counter.most_common(_NAMED)]
    return ", ".join(named) + (f" and {len(counter) - _NAMED:,} more" if len(counter) > _NAMED else "")
