"""Google ADK: `App(name=name, root_agent=agent, plugins=[LoopGuardPlugin(on_stop="answer")])`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from google.adk.agents.callback_context import CallbackContext
from google.adk.events import Event
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from .._engine.decision import Decision
from ._hook import Hook, OnStop, Pause
from ._host import contained, report_failed_answer
from ._memory import ByObject
from ._tool_content import report_content
from ._verdict import METADATA_KEY, Ending, Permit, Verdict, stop_in, with_note

__all__ = ["LoopGuardPlugin", "stop_decision"]

_CURE = "Make the provider that has the LoopGuardProcessor the global one."
_OUTPUT_TOOL = "set_model_response"


class LoopGuardPlugin(BasePlugin):
    """Asks the guard before each model call and each tool call, of every agent in the app.

    Args:
        on_stop: "answer", "ask", or a function from the decision to the text that ends the run.
    """

    def __init__(self, *, on_stop: OnStop = None) -> None:
        super().__init__("loopguard")
        self._hook = Hook(on_stop, _CURE, Pause.BEFORE_TOOL)
        self._last_calls: ByObject[tuple[Verdict, LlmResponse]] = ByObject()
        self._permits: ByObject[Permit] = ByObject()

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> LlmResponse | None:
        with contained():
            parts = [part for content in llm_request.contents[-1:] for part in content.parts or ()]
            verdict = self._hook.before_model(has_called=any(part.function_response for part in parts))
            if verdict.ending is Ending.CLOSE:
                return _closing(verdict, llm_request)
            if verdict.note:
                _add_note(llm_request, verdict.note)
            if verdict.ending is Ending.ANSWER:
                # The callbacks of one call have a context each, and share its actions.
                self._last_calls.set(callback_context.actions, (verdict, _closing(verdict, llm_request)))
                _withdraw_tools(llm_request)
        return None

    async def after_model_callback(
        self, *, callback_context: CallbackContext, llm_response: LlmResponse
    ) -> LlmResponse | None:
        last_call = self._last_calls.get(callback_context.actions)
        if last_call is None or llm_response.partial:
            return None
        verdict, closing = last_call
        llm_response.custom_metadata = {**(llm_response.custom_metadata or {}), **verdict.metadata}
        return None if _is_answer(llm_response) else closing

    async def on_model_error_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest, error: Exception
    ) -> LlmResponse | None:
        if (last_call := self._last_calls.get(callback_context.actions)) is None:
            return None
        report_failed_answer(error)
        return last_call[1]

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> dict[str, Any] | None:
        if tool.name == _OUTPUT_TOOL:
            return None
        reply = tool_context.tool_confirmation
        if reply and self._hook.on_stop == "ask" and not reply.confirmed:
            guidance = reply.payload.get("guidance") if isinstance(reply.payload, dict) else None
            return {"error": f"A person has turned this call down. {guidance or ''}".strip()}
        permit = self._hook.before_tool(tool.name, tool_args, is_approved=reply is not None)
        if permit.pause:
            tool_context.request_confirmation(hint=permit.pause.question["question"], payload=permit.pause.metadata)
            tool_context.actions.skip_summarization = True
            return {"error": "This call waits for a person's approval."}
        self._permits.set(tool_context, permit)
        return {"result": permit.refusal} if permit.refusal else None

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, result: dict[str, Any]
    ) -> None:
        report_content(tool.name, tool_args, result)
        # By ADK's custom, a result with an `error` is a call that failed or that still waits for approval.
        if isinstance(result, dict) and result.get("error") and (permit := self._permits.get(tool_context)):
            permit.release()

    async def on_tool_error_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, error: Exception
    ) -> None:
        if permit := self._permits.get(tool_context):
            permit.release()


def stop_decision(events: Iterable[Event]) -> Decision | None:
    """The decision that ended or paused the run which gave these events. None if the run ended by itself."""
    for event in reversed(list(events)):
        asked = (stop_in(each.payload) for each in event.actions.requested_tool_confirmations.values())
        if stop := stop_in(event.custom_metadata) or next(filter(None, asked), None):
            return stop
        if event.author == "user" or event.usage_metadata or event.finish_reason:  # a model has spoken since
            return None
    return None


def _closing(verdict: Verdict, request: LlmRequest) -> LlmResponse:
    if request.config.response_schema or _OUTPUT_TOOL in request.tools_dict:  # text would fail the output schema
        return LlmResponse(error_code="LOOPGUARD_STOP", error_message=verdict.closing, custom_metadata=verdict.metadata)
    return LlmResponse(content=types.ModelContent(verdict.closing), custom_metadata=verdict.metadata)


def _add_note(request: LlmRequest, note: str) -> None:
    """On a copy, since the session may share the content."""
    last = request.contents[-1].model_copy(deep=True) if request.contents else types.Content()
    results = [part.function_response for part in last.parts or () if part.function_response]
    if not results:
        request.contents.append(types.UserContent(note))
        return
    response = results[-1].response or {}
    is_text = response.keys() == {"result"} and isinstance(response["result"], str)
    results[-1].response = (
        {"result": with_note(response["result"], note)} if is_text else {**response, METADATA_KEY: note}
    )
    request.contents[-1] = last


def _withdraw_tools(request: LlmRequest) -> None:
    tools = [tool for tool in request.config.tools or () if isinstance(tool, types.Tool)]
    declared = (each for tool in tools for each in tool.function_declarations or ())
    kept = [each for each in declared if each.name == _OUTPUT_TOOL]
    request.config.tools = [types.Tool(function_declarations=kept)] if kept else None
    request.config.tool_config = None


def _is_answer(response: LlmResponse) -> bool:
    parts = (response.content.parts if response.content else None) or []
    called = {part.function_call.name for part in parts if part.function_call}
    has_text = any((part.text or "").strip() for part in parts if not part.thought)
    return called <= {_OUTPUT_TOOL} and bool(called or has_text)
