"""Makes up for what OpenInference's spans of a LangGraph run lack: a current span, an agent, and late token counts."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.outputs import LLMResult
from langgraph.config import get_config
from opentelemetry.trace import Span, get_current_span, set_span_in_context

from ._host import attached, contained, mark_as_agent

CURE = "Call LangChainInstrumentor().instrument(), from openinference.instrumentation.langchain."
_OPENLLMETRY = "opentelemetry.instrumentation.langchain"


def in_run(depth: int = 0) -> AbstractContextManager[None]:
    """Make the span of the graph's run the current one. Call it from a node."""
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


def keep_token_counts() -> None:
    """Call it from the node that is about to call the model."""
    with contained():
        manager = get_config().get("callbacks") if _openinference() else None
        if isinstance(manager, BaseCallbackManager) and COUNTS_FIRST not in manager.inheritable_handlers:
            # New lists, since the node's manager may share them with the graph's.
            manager.handlers = [COUNTS_FIRST, *manager.handlers]
            manager.inheritable_handlers = [COUNTS_FIRST, *manager.inheritable_handlers]


class _CountsFirst(BaseCallbackHandler):
    """Writes the token counts before OpenInference's messages fill the span. From SDK 1.46 a full span refuses them."""

    run_inline = True

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        with contained():
            openinference = _openinference()
            span = openinference.LangChainInstrumentor().get_span(run_id) if openinference else None
            reply = next((getattr(each, "message", None) for batch in response.generations for each in batch), None)
            if span is None or not (usage := getattr(reply, "usage_metadata", None)):
                return
            details = usage.get("input_token_details") or {}
            counts = {
                "prompt": usage.get("input_tokens"),
                "completion": usage.get("output_tokens"),
                "total": usage.get("total_tokens"),
                "prompt_details.cache_read": details.get("cache_read"),
                "prompt_details.cache_write": details.get("cache_creation"),
            }
            span.set_attributes({f"llm.token_count.{key}": count for key, count in counts.items() if count})


COUNTS_FIRST = _CountsFirst()


def _openinference() -> Any:
    """Its module, if it is in use."""
    module = sys.modules.get("openinference.instrumentation.langchain")
    return module if module and module.LangChainInstrumentor().is_instrumented_by_opentelemetry else None
