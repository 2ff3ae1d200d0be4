"""Stands in for a model with two bad habits: it refunds twice, and it asks the carrier for ever."""

import json
import re
import uuid
from collections.abc import Iterator

from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult


class ScriptedModel(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools, tool_choice=None, **options):
        return self.bind(has_tools=tool_choice != "none")

    def _generate(self, messages, stop=None, run_manager=None, **options) -> ChatResult:
        return generate_from_stream(self._stream(messages, **options))

    def _stream(self, messages, stop=None, run_manager=None, has_tools=False, **_) -> Iterator[ChatGenerationChunk]:
        asked = max(index for index, message in enumerate(messages) if message.type == "human")
        tool, text = next_move(messages[asked].text, messages[asked + 1 :], has_tools)
        for sentence in re.findall(r"[^.]+\.", text):
            yield ChatGenerationChunk(message=AIMessageChunk(sentence))
        order = int(number[0]) if (number := re.search(r"\d{1,9}", messages[asked].text)) else 1
        calls = [{"name": tool, "args": json.dumps({"order": order}), "id": uuid.uuid4().hex}] if tool else []
        usage = {"input_tokens": 50 * len(messages), "output_tokens": 20, "total_tokens": 50 * len(messages) + 20}
        yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=calls, usage_metadata=usage))


def next_move(question: str, since: list[BaseMessage], has_tools: bool) -> tuple[str | None, str]:
    """A tool to call, or else the answer."""
    results = [message for message in since if message.type == "tool"]
    last = results[-1] if results else None
    if not has_tools:
        return None, "I could not find your parcel. The carrier has no record of it."
    if "refund" in question.lower() and len(results) < 2:
        return "refund", ""
    if "refund" in question.lower() and "parcel" not in question.lower():
        return None, "Your order is refunded. The money will be with you in a few days."
    if last and last.name == "ask_warehouse":
        return None, last.text
    if last and "warehouse" in last.text:
        return "ask_warehouse", ""
    if last and "refund it" in last.text.lower():
        return "refund", ""
    return "track_parcel", ""
