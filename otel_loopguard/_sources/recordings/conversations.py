"""Joins the traces of a program that gives each model call, and each round of tool calls, a trace of its own."""

from ..._core import names
from ..spans.dialects import genai
from .span import RecordedSpan

_CONVERSATION_ID = "gen_ai.conversation.id"
# Gemini CLI's. Another program's conversation is many runs, which must not share one budget.
_MODEL_CALL, _TOOL_CALLS = "llm_call", "schedule_tool_calls"


def join_by_conversation(span: RecordedSpan) -> None:
    """Give such a trace's root its conversation's id as `loopguard.id`."""
    values = span.values
    operation = values.get(genai.OPERATION)
    if not span.parent_id and operation in (_MODEL_CALL, _TOOL_CALLS) and _CONVERSATION_ID in values:
        values.setdefault(names.ID, values[_CONVERSATION_ID])
        if operation == _MODEL_CALL and "gen_ai.agent.name" in values:
            values.setdefault(names.NAME, values["gen_ai.agent.name"])
