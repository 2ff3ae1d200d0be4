"""Google ADK: `App(name=name, root_agent=agent, plugins=[LoopGuardPlugin(on_stop="answer")])`."""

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

from .._core.decision import Decision, LoopStopped
from .._core.loops.claims import Turn
from ._hook import Hook
from ._host import contained, off_the_event_loop
from ._memory import ByObject
from ._tool_choice import can_force_a_tool
from ._tools import Permit, acheck_tool, report_content, turn_of
from ._verdict import METADATA_KEY, NOTES_KEY, Verdict, report_failed_answer, stop_in
from ._words import OnStop, with_note

__all__ = ["LoopGuardPlugin", "stop_decision"]

_CURE = "Call LoopGuardInstrumentor().instrument()."
_OUTPUT_TOOL = "set_model_response"

_to_raise: ByObject[Decision] = ByObject()


class LoopGuardPlugin(BasePlugin):
    """Asks the guard before each model call and each tool call, of every agent in the app.

    Args:
        on_stop: "answer", "ask", "raise", or a function from the decision to the text that ends the run.
    """

    def __init__(self, *, on_stop: OnStop = None) -> None:
        super().__init__("loopguard")
        self._hook = Hook(on_stop, _CURE, pauses_before="tool", raise_stop=lambda stop: None)
        # By the actions of a model call, which its callbacks share.
        self._notes: ByObject[dict[str, str]] = ByObject()
        self._last_calls: ByObject[tuple[Verdict, LlmResponse]] = ByObject()
        self._permits: ByObject[Permit] = ByObject()

    async def before_agent_callback(self, *, agent: Any, callback_context: CallbackContext) -> None:
        """ADK wraps a plugin's exception in one of its own, but not that of an agent's callback."""
        if self._hook.on_stop == "raise" and hasattr(agent, "before_model_callback"):
            others = agent.canonical_before_model_callbacks
            agent.before_model_callback = others if _raise_stop in others else [_raise_stop, *others]

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> LlmResponse | None:
        with contained():
            parts = [part for content in llm_request.contents[-1:] for part in content.parts or ()]
            has_called = any(part.function_response for part in parts)
            verdict = await off_the_event_loop(self._hook.before_model, has_called=has_called)
            if verdict.ending and self._hook.on_stop == "raise":
                _to_raise.set(callback_context.actions, verdict.stop)
                return None
            if verdict.ending == "close":
                return _closing(verdict, llm_request)
            self._notes.set(callback_context.actions, _add_notes(callback_context, llm_request, verdict.note))
            if verdict.ending == "answer":
                self._last_calls.set(callback_context.actions, (verdict, _closing(verdict, llm_request)))
                _forbid_tools(llm_request)
        return None

    async def after_model_callback(
        self, *, callback_context: CallbackContext, llm_response: LlmResponse
    ) -> LlmResponse | None:
        if notes := self._notes.get(callback_context.actions):
            llm_response.custom_metadata = {**(llm_response.custom_metadata or {}), NOTES_KEY: notes}
        last_call = self._last_calls.get(callback_context.actions)
        if last_call is None or llm_response.partial:
            return None
        verdict, closing = last_call
        llm_response.custom_metadata = {**(llm_response.custom_metadata or {}), **verdict.metadata}
        return None if _is_answer(llm_response) else closing

    async def on_model_error_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest, error: Exception
    ) -> LlmResponse | None:
        if last_call := self._last_calls.get(callback_context.actions):
            report_failed_answer(error)
        return last_call and last_call[1]

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> dict[str, Any] | None:
        if tool.name == _OUTPUT_TOOL:
            return None
        reply = tool_context.tool_confirmation
        if reply and self._hook.on_stop == "ask" and not reply.confirmed:
            guidance = reply.payload.get("guidance") if isinstance(reply.payload, dict) else None
            return {"error": f"A person has turned this call down. {guidance or ''}".strip()}
        if pause := await off_the_event_loop(self._hook.pause_before_tool, is_approved=reply is not None):
            tool_context.request_confirmation(hint=pause.question["question"], payload=pause.metadata)
            tool_context.actions.skip_summarization = True
            return {"error": "This call waits for a person's approval."}
        permit = await acheck_tool(
            tool.name, tool_args, lambda: getattr(tool, "func", None), lambda: _turn(tool_context)
        )
        self._permits.set(tool_context, permit)
        return {"result": permit.refusal} if permit.refusal else None

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, result: dict[str, Any]
    ) -> None:
        report_content(tool.name, tool_args, result)
        # By ADK's custom, a result with an `error` is a call that failed or that still waits for approval.
        if isinstance(result, dict) and result.get("error") and (permit := self._permits.get(tool_context)):
            permit.fail(result["error"])

    async def on_tool_error_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, error: Exception
    ) -> None:
        if permit := self._permits.get(tool_context):
            permit.fail(error)


def stop_decision(events: Iterable[Event]) -> Decision | None:
    """The decision that ended or paused the run which gave these events. None if the run ended by itself."""
    for event in reversed(list(events)):
        asked = (each.payload for each in event.actions.requested_tool_confirmations.values())
        if stop := stop_in(event.custom_metadata, *asked):
            return stop
        if event.author == "user" or event.usage_metadata or event.finish_reason:  # a model has spoken since
            return None
    return None


def _raise_stop(callback_context: CallbackContext, llm_request: LlmRequest) -> None:
    if stop := _to_raise.get(callback_context.actions):
        raise LoopStopped(stop)


def _turn(context: ToolContext) -> Turn:
    session = context.session
    talk = (each.content for each in session.events if each.content and not each.get_function_calls())
    said = ((each.role or "", "".join(part.text or "" for part in each.parts or ())) for each in talk)
    return turn_of(f"{session.app_name} {session.user_id} {session.id}", said)


def _closing(verdict: Verdict, request: LlmRequest) -> LlmResponse:
    if request.config.response_schema or _OUTPUT_TOOL in request.tools_dict:  # text would fail the output schema
        return LlmResponse(error_code="LOOPGUARD_STOP", error_message=verdict.closing, custom_metadata=verdict.metadata)
    return LlmResponse(content=types.ModelContent(verdict.closing), custom_metadata=verdict.metadata)


def _add_notes(context: CallbackContext, request: LlmRequest, note: str | None) -> dict[str, str] | None:
    """Put each note on its result, and return the new one by the id of its call.

    The session has stored a result before the model is called, so it is the reply's event that keeps the note.
    """
    events = [event for event in context.session.events if event.author == context.agent_name]
    notes = {key: text for event in events for key, text in (event.custom_metadata or {}).get(NOTES_KEY, {}).items()}
    if not (notes or note):
        return None
    request.contents = [content.model_copy(deep=True) for content in request.contents]  # the session may share them
    results = [part.function_response for each in request.contents for part in each.parts or ()]
    # ADK takes the ids that it made out of a request, so the calls are counted from the end.
    calls = [call for event in events for call in event.get_function_calls() if not str(call.name).startswith("adk_")]
    new = None
    for result in filter(None, reversed(results)):
        counted = calls.pop().id if calls else None
        call_id = result.id or counted or ""
        if note and new is None:
            notes.update(new := {call_id: note})
        if call_id in notes:
            result.response = _noted(result.response or {}, notes.pop(call_id))
    return new


def _noted(response: dict[str, Any], note: str) -> dict[str, Any]:
    is_text = response.keys() == {"result"} and isinstance(response["result"], str)
    return {"result": with_note(response["result"], note)} if is_text else {**response, METADATA_KEY: note}


def _forbid_tools(request: LlmRequest) -> None:
    modes = types.FunctionCallingConfigMode
    if _OUTPUT_TOOL not in request.tools_dict:
        choice = types.FunctionCallingConfig(mode=modes.NONE)
    elif can_force_a_tool(request.model):
        choice = types.FunctionCallingConfig(mode=modes.ANY, allowed_function_names=[_OUTPUT_TOOL])
    else:
        return
    config = request.config.tool_config or types.ToolConfig()
    request.config.tool_config = config.model_copy(update={"function_calling_config": choice})


def _is_answer(response: LlmResponse) -> bool:
    parts = (response.content.parts if response.content else None) or []
    called = {part.function_call.name for part in parts if part.function_call}
    has_text = any((part.text or "").strip() for part in parts if not part.thought)
    return called <= {_OUTPUT_TOOL} and bool(called or has_text)
