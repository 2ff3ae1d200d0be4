"""The router's call for a final answer, which must have the tools and system prompt that the graph's own node sends."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.runnables import Runnable

from ._graph_messages import no_tool_of
from ._graph_run import Sent, sent_for_reply
from ._host import may_fail


def last_sent(history: Sequence[Any]) -> Any:
    """The tools and system prompt of the last reply. A checkpoint can store them."""
    return sent_for_reply.get(next((each for each in reversed(history) if isinstance(each, AIMessage)), None))


def final_answer(
    model: Runnable[Any, Any], history: Sequence[Any], sent: Sent | None, graph_tools: list[Any]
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
