"""Follows LangChain's runs, to tell the guard of the model calls and tool results of each graph that has a hook."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import takewhile
from threading import RLock
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.outputs import LLMResult
from langchain_core.runnables import ensure_config
from langchain_core.tracers.context import register_configure_hook

from .._guard.guard import Guard
from .._guard.reporter import Reply
from .._sources.messages.parsing import RequestedCall
from .._sources.spans.first_hand import FirstHandCall, current_call
from .._sources.spans.open_spans import OpenSpan, process_spans
from .._sources.usage import provider_usage
from .._sources.values import to_text
from ._host import contained, mark_as_agent
from ._memory import ByObject
from ._run import Run, agent_span

CURE = "Call the model through one of LangChain's chat models, or instrument its client."

Sent = tuple[list[Any], list[BaseMessage]]
sent_for_reply: ByObject[Sent] = ByObject()
"""The tools and the system prompt that each reply was made with."""


@dataclass(slots=True)
class _Chain:
    """Anything that LangChain runs: a graph, a node, a tool, or a part of one."""

    id: UUID
    parent: _Chain | None
    name: str
    is_node: bool = False
    run: Run | None = None
    """Of a graph, once its hook has been called."""
    lock: Any = field(default_factory=RLock)


_chains: dict[UUID | None, _Chain] = {}
_calls: dict[UUID, tuple[Run, FirstHandCall, Reply, Sent | None]] = {}


def graph_run(guard: Guard | None) -> Run | None:
    """That of the graph whose node is calling."""
    with contained():
        config = ensure_config()
        node = _chains.get(getattr(config.get("callbacks"), "parent_run_id", None))
        while node is not None and not node.is_node:
            node = node.parent
        if graph := node and node.parent:
            with graph.lock:  # parallel tools can be the first to ask
                if graph.run is None:
                    span, outer = _instrumented_span(graph), _run_around(graph)
                    with outer.inside() if outer and span is None else nullcontext():
                        graph.run = Run(guard, graph.name, span, config.get("configurable", {}).get("thread_id"))
            return graph.run
    return None


def in_run(guard: Guard | None, history: object = ()) -> AbstractContextManager[None]:
    """For questions about the graph's run, which first hears of the results at the end of `history`."""
    if (run := graph_run(guard)) is None:
        return nullcontext()
    _add_results(run, history if isinstance(history, Sequence) else ())
    return run.inside()


def requested(call: Any) -> RequestedCall:
    return RequestedCall(call["id"], call["name"], to_text(call["args"]))


def _instrumented_span(graph: _Chain) -> OpenSpan | None:
    """OpenLLMetry makes a graph's span current, and an agent's. OpenInference does neither."""
    if known := agent_span("opentelemetry.instrumentation.langchain"):
        return known
    module = sys.modules.get("openinference.instrumentation.langchain")
    instrumentor = module and module.LangChainInstrumentor()
    if instrumentor and instrumentor.is_instrumented_by_opentelemetry and (span := instrumentor.get_span(graph.id)):
        mark_as_agent(span)
        return process_spans.find(span.get_span_context())
    return None


def _run_around(chain: _Chain | None) -> Run | None:
    while chain is not None and chain.run is None:
        chain = chain.parent
    return chain.run if chain else None


def _add_results(run: Run, history: Sequence[Any]) -> None:
    latest = takewhile(lambda each: not isinstance(each, AIMessage), reversed(history))
    for result in reversed([each for each in latest if isinstance(each, ToolMessage)]):
        run.add_result(result.tool_call_id, result.text, is_error=result.status == "error")


class _Follower(BaseCallbackHandler):
    """It is in every run of the process, because a hook cannot add a handler to a run that has begun."""

    run_inline = True

    def on_chain_start(self, serialized: Any, *_: Any, run_id: UUID, **kwargs: Any) -> None:
        is_node = any(tag.startswith("graph:step:") for tag in kwargs.get("tags") or ())
        name = kwargs.get("name") or (serialized or {}).get("name") or "agent"
        _chains[run_id] = _Chain(run_id, _chains.get(kwargs.get("parent_run_id")), name, is_node)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        with contained():
            if (chain := _chains.pop(run_id, None)) and chain.run:
                chain.run.end()

    on_tool_start: Any = on_chain_start
    on_chain_error: Any = on_chain_end
    on_tool_error: Any = on_chain_end

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if (tool := _chains.pop(run_id, None)) and (run := _run_around(tool)):
            if isinstance(output, ToolMessage):
                _add_results(run, [output])
            elif not isinstance(output, ToolOutputMixin):  # a node has called it with the arguments alone
                waiting = (call.id for call, _ in list(run.waiting.values()) if call.name == tool.name)
                run.add_result(next(waiting, None), to_text(output))

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        with contained():
            if run := _run_around(_chains.get(kwargs.get("parent_run_id"))):
                request, about = messages[0], kwargs.get("metadata") or {}
                _add_results(run, request)
                tools = (kwargs.get("invocation_params") or {}).get("tools") or []
                system = list(takewhile(lambda each: isinstance(each, SystemMessage), request))
                reply = Reply(model=about.get("ls_model_name"), provider=about.get("ls_provider"))
                reply.prompt = request[-1].text if request and isinstance(request[-1], HumanMessage) else None
                reply.position, reply.read_request = len(request), lambda: [tools, *(each.content for each in request)]
                current_call.set(call := run.begin_call())
                _calls[run_id] = run, call, reply, (tools, system) if all(isinstance(t, dict) for t in tools) else None

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        with contained():
            if begun := _calls.pop(run_id, None):
                run, call, reply, sent = begun
                message: Any = getattr(response.generations[0][0], "message", None)
                sent_for_reply.set(message, sent)
                run.add_reply(call, lambda: _with_message(reply, message))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if begun := _calls.pop(run_id, None):
            begun[0].fail_call(begun[1], error, begun[2])


def _with_message(reply: Reply, message: AIMessage) -> Reply:
    about, calls = message.response_metadata, [*message.tool_calls, *message.invalid_tool_calls]
    return replace(
        reply,
        text=message.text,
        calls=[requested(call) for call in calls],
        usage=provider_usage(message.usage_metadata),
        model=about.get("model_name") or reply.model,
        hit_token_cap=(about.get("finish_reason") or about.get("stop_reason")) in ("length", "max_tokens"),
    )


register_configure_hook(ContextVar("loopguard_follower", default=_Follower()), inheritable=True)  # noqa: B039
