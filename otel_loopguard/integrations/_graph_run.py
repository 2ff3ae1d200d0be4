"""Makes up for what OpenInference's spans of a LangGraph run lack: a current span, an agent, and late token counts."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.outputs import LLMResult
from opentelemetry.trace import Span, get_current_span, set_span_in_context

from .._core.steps import Usage
from .._sources.usage import provider_usage
from ._host import attached, contained, mark_as_agent

CURE = "Call LangChainInstrumentor().instrument(), from openinference.instrumentation.langchain."
_OPENLLMETRY = "opentelemetry.instrumentation.langchain"


def in_run(depth: int = 0) -> AbstractContextManager[None]:
    """Make the span of the graph's run the current one. Call it from a node."""
    _keep_token_counts()
    span = _claim_run(depth)
    return attached(None if span is None else set_span_in_context(span))


def _claim_run(depth: int) -> Span | None:
    """Make the graph's span an agent's.

    `depth` counts the spans between the caller's and the graph's. OpenLLMetry does all this by itself.
    """
    with contained():
        scope = getattr(get_current_span(), "instrumentation_scope", None)
        if scope is not None and scope.name == _OPENLLMETRY:
            return None
        openinference = _openinference()
        ancestors = openinference.get_ancestor_spans() if openinference else []
        if len(ancestors) <= depth:
            return None
        span: Span = ancestors[depth]
        mark_as_agent(span)
        return span
    return None


def _keep_token_counts() -> None:
    """Have OpenInference write the counts before its messages fill the span. From SDK 1.46 a full span refuses them.

    A callback handler of ours could not do that, since LangChain reorders the handlers when one graph runs in another.
    """
    with contained():
        if openinference := _openinference():
            tracer = openinference.LangChainInstrumentor()._tracer
            vars(tracer).setdefault("on_llm_end", partial(_end_with_counts_first, tracer))


def _end_with_counts_first(tracer: Any, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> Any:
    with contained():
        if span := tracer.get_span(run_id):
            span.set_attributes(_token_counts(response))
    return type(tracer).on_llm_end(tracer, response, run_id=run_id, **kwargs)


def _token_counts(response: LLMResult) -> dict[str, int]:
    reply = next((getattr(each, "message", None) for batch in response.generations for each in batch), None)
    usage = provider_usage(getattr(reply, "usage_metadata", None)) or Usage()
    counts = {
        "prompt": usage.input_tokens,
        "completion": usage.output_tokens,
        "total": usage.tokens,
        "prompt_details.cache_read": usage.cached_tokens,
        "prompt_details.cache_write": usage.cache_write_tokens,
    }
    return {f"llm.token_count.{key}": count for key, count in counts.items() if count}


def _openinference() -> Any:
    """Its module, if it is in use."""
    module = sys.modules.get("openinference.instrumentation.langchain")
    return module if module and module.LangChainInstrumentor().is_instrumented_by_opentelemetry else None
