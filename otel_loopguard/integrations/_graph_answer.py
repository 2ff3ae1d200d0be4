"""The router's call for a final answer, which must have the tools and system prompt that the graph's own node sends."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import Runnable

from ._graph_messages import no_tool_of
from ._host import may_fail
from ._memory import ByObject

_Sent = tuple[list[Any], list[BaseMessage]]

_sent_for_reply: ByObject[_Sent] = ByObject()


class _Watcher(BaseCallbackHandler):
    """Notes the tools and the system prompt that each reply was made with."""

    run_inline = True

    def __init__(self) -> None:
        self._open: dict[UUID, _Sent] = {}

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        tools = (kwargs.get("invocation_params") or {}).get("tools") or []
        if all(isinstance(tool, dict) for tool in tools):
            self._open[run_id] = tools, list(takewhile(_is_system, messages[0]))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        sent = self._open.pop(run_id, None)
        for each in response.generations[0]:
            _sent_for_reply.set(getattr(each, "message", None), sent)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._open.pop(run_id, None)


def watch(model: object) -> None:
    if (chat := _chat_model(model)) and isinstance(others := chat.callbacks or [], list):
        chat.callbacks = others if any(isinstance(each, _Watcher) for each in others) else [*others, _Watcher()]


def last_sent(history: Sequence[Any]) -> Any:
    """The tools and system prompt of the last reply, if it was watched. A checkpoint can store them."""
    return _sent_for_reply.get(next((each for each in reversed(history) if isinstance(each, AIMessage)), None))


def final_answer(
    model: Runnable[Any, Any], history: Sequence[Any], sent: _Sent | None, graph_tools: list[Any]
) -> AIMessage | None:
    """Without `sent`, the tools are those bound to `model`, or else the graph's."""
    with may_fail():
        if chat := _chat_model(model):
            options = dict(getattr(model, "kwargs", {}))
            tools, system = sent or (options.get("tools") or graph_tools, [])
            history = history if _is_system(history[0]) else [*system, *history]
            if tools:
                with suppress(NotImplementedError):
                    others = {key: value for key, value in options.items() if key not in ("tools", "tool_choice")}
                    model = chat.bind_tools(tools, tool_choice=no_tool_of(chat)).bind(**others)
        reply = model.invoke(history)
        if isinstance(reply, AIMessage) and reply.text.strip() and not reply.tool_calls:
            return reply
    return None


def _chat_model(model: object) -> BaseChatModel | None:
    unbound = getattr(model, "bound", model)
    return unbound if isinstance(unbound, BaseChatModel) else None


def _is_system(message: object) -> bool:
    return isinstance(message, SystemMessage)
