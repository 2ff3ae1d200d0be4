"""Makes up for what OpenInference's spans of a LangGraph run lack: a current span, an agent, and late token counts."""

from __future__ import annotations

import sys
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.outputs import LLMResult
from langgraph.config import get_config
from opentelemetry.trace import Span

from .._sources.dialects import genai
from ._verdict import Verdict, ask, contained

_CURE = "Call LangChainInstrumentor().instrument(), from openinference.instrumentation.langchain."


def ask_in_graph(*, may_advise: bool = True, has_called: bool) -> Verdict:
    """Call it from a node."""
    return ask(claim_run(), may_advise=may_advise, if_unseen=_CURE if has_called else None)


def claim_run(depth: int = 0) -> Span | None:
    """Make the graph's span an agent's, so that each run is a loop of its own, even under one outer span.

    `depth` counts the spans between the caller's and the graph's. OpenLLMetry does all this by itself.
    """
    with contained():
        openinference = _openinference()
        ancestors = openinference.get_ancestor_spans() if openinference else []
        if len(ancestors) <= depth:
            return None
        span: Span = ancestors[depth]
        if span.is_recording():
            span.set_attributes({genai.OPERATION: "invoke_agent", "gen_ai.agent.name": getattr(span, "name", "agent")})
        return span
    return None


def keep_token_counts() -> None:
    """Call it from the node that is about to call the model."""
    with contained():
        manager = get_config().get("callbacks") if _openinference() else None
        if isinstance(manager, BaseCallbackManager) and _COUNTS_FIRST not in manager.inheritable_handlers:
            # New lists, since the node's manager may share them with the graph's.
            manager.handlers = [_COUNTS_FIRST, *manager.handlers]
            manager.inheritable_handlers = [_COUNTS_FIRST, *manager.inheritable_handlers]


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


_COUNTS_FIRST = _CountsFirst()


def _openinference() -> Any:
    """Its module, if it is in use."""
    module = sys.modules.get("openinference.instrumentation.langchain")
    return module if module and module.LangChainInstrumentor().is_instrumented_by_opentelemetry else None
