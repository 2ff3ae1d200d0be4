"""From a survey to a few lines: what the guard sees, what it does not, and the cures."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..._core.words import counted, dollars, listed
from ..._sources.pricing import no_price
from ..._sources.spans import blind_spots, cures
from .survey import Survey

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
_OPENINFERENCE = "install openinference-instrumentation-{}, and call {}Instrumentor().instrument()"
_ITS_OWN = "it makes spans by itself, on the global provider: call trace.set_tracer_provider(provider) first"

# What makes each framework emit spans, by its module. Model clients come last: a framework imports them too.
HOW_TO_INSTRUMENT = {
    "pydantic_ai": "call Agent.instrument_all()",
    "crewai": _OPENINFERENCE.format("crewai", "CrewAI") + ", and likewise for the model's client",
    "langchain_core": _OPENINFERENCE.format("langchain", "LangChain"),
    "agents.run": _OPENINFERENCE.format("openai-agents", "OpenAIAgents"),
    "smolagents": _OPENINFERENCE.format("smolagents", "Smolagents"),
    "llama_index.core": _OPENINFERENCE.format("llama-index", "LlamaIndex"),
    "haystack": _OPENINFERENCE.format("haystack", "Haystack") + " after importing your components",
    "agno": _OPENINFERENCE.format("agno", "Agno"),
    "dspy": _OPENINFERENCE.format("dspy", "DSPy"),
    "strands": _ITS_OWN,
    "google.adk": _ITS_OWN,
    "agent_framework": _ITS_OWN,
    "autogen_core": _ITS_OWN,
    "openai": _OPENINFERENCE.format("openai", "OpenAI"),
    "anthropic": _OPENINFERENCE.format("anthropic", "Anthropic"),
}


class Check(NamedTuple):
    subject: str
    is_ok: bool
    detail: str
    cure: str = ""
    """Shown if it is not ok. Empty where the guard's own notice gives it."""


def diagnose(survey: Survey) -> Iterator[Check]:
    counts = survey.counts
    if counts["steps"] or counts["iterations"]:
        stops = f"; stops: {_most_common(survey.stops)}" if survey.stops else ""
        loops = f"{survey.loops.total():,}: {_most_common(survey.loops)}" if survey.loops else "none has ended yet"
        yield Check("loops", "no_enclosing_span" not in survey.blind_spots, loops + stops)
    else:
        yield Check("loops", False, f"none, in {counted(counts['spans'], 'span')}", _cure_for_no_loops(survey))
    if counts["iterations"]:
        detail = f"{counts['iterations']:,}, of which {counts['scored_iterations']:,} have a score"
        yield Check("iterations", "bad_value" not in survey.blind_spots, detail)
    if counts["steps"]:
        yield from _checks_of_calls(survey)
    if counts["providers"]:
        mode = "observes, and stops nothing" if counts["observing_guards"] else "can stop a loop that asks it"
        detail = f"the program's own {mode}" if counts["guards"] else "only the doctor's, for this run"
        yield Check("guard", bool(counts["guards"]), detail, _NO_GUARD)


def _checks_of_calls(survey: Survey) -> Iterator[Check]:
    counts = survey.counts
    scope = survey.scopes.most_common(1)[0][0] if survey.scopes else ""
    calls = f"{counts['steps']:,}, with {counted(counts['tool_calls'], 'tool call')}"
    yield Check("steps", True, f"{calls}, from {_most_common(survey.scopes, has_counts=False)}")

    is_noticed = not survey.blind_spots.keys().isdisjoint(("no_content", "content_cut"))
    if not counts["with_content"]:
        cure = "" if is_noticed else blind_spots.no_content(scope).message
        yield Check("content", False, "none, so repeats go unseen", cure)
    else:
        yield Check("content", not is_noticed, "missing from some calls" if is_noticed else "seen")

    if not counts["input_tokens"] and not counts["output_tokens"]:
        cure = "" if "no_usage" in survey.blind_spots else f"No step has token counts. {cures.for_usage(scope)}"
        yield Check("tokens", False, "none, so max_tokens and max_cost_usd cannot hold", cure)
        return
    are_whole = survey.blind_spots.keys().isdisjoint(("no_usage", "attributes_dropped"))
    tokens = f"{counts['input_tokens']:,} in, {counts['output_tokens']:,} out"
    yield Check("tokens", are_whole, tokens if are_whole else f"{tokens}, but some calls have none")

    cost = dollars(counts["nano_usd"] / 1e9)
    if unpriced := [name for name, _ in survey.unpriced_models.most_common()]:
        names = listed([name or "a model with no name" for name in unpriced])
        rest = f"; {cost} for the rest" if counts["nano_usd"] else ""
        yield Check("prices", False, f"none for {names}{rest}", no_price(unpriced[0] or None).message)
    else:
        yield Check("prices", True, cost)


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
    return listed([f"{name} ({n:,})" if has_counts and n > 1 else name for name, n in counter.most_common()])
