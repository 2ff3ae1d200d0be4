"""What each coding agent calls its hook events, what they hold, and the answers that it obeys."""

import re
from importlib import import_module
from typing import Any

from msgspec import Struct

from ..._sources.values import to_text

Answer = dict[str, Any]

PROMPTS = ("UserPromptSubmit", "BeforeAgent")
BEFORE_CALL = ("PreToolUse", "BeforeTool")
AFTER_CALLS = ("PostToolBatch", "PostToolUse", "PostToolUseFailure", "AfterTool")
ENDS = ("Stop", "SubagentStop", "AfterAgent")

# Claude Code's batch does not say which calls failed, and Gemini CLI calls a command that failed a success.
_FAILED = re.compile(r"\A(?:<tool_use_error>|Exit code [1-9])|\nExit Code: [1-9]\d*\n.*\Z", re.DOTALL)


class Call(Struct):
    tool_name: str = ""
    tool_input: Any = None
    tool_use_id: str | None = None
    tool_response: Any = None
    error: Any = None
    duration_ms: float | None = None

    def outcome(self) -> tuple[str | None, bool]:
        """The result, and whether the call failed."""
        response, error = self.tool_response, self.error
        if isinstance(response, dict) and "llmContent" in response:
            response, error = response["llmContent"], response.get("error")
        text = to_text(error if response is None else response)
        return text, bool(error or _FAILED.search(text or ""))


class HookEvent(Call, kw_only=True):
    hook_event_name: str
    session_id: str
    cwd: str = ""
    transcript_path: str | None = None
    agent_id: str | None = None
    """Set inside a sub-agent."""
    agent_type: str | None = None
    agent_transcript_path: str | None = None
    model: str | None = None
    prompt: str = ""
    stop_hook_active: bool = False
    tool_calls: list[Call] | None = None


class Agent(Struct, frozen=True):
    name: str
    settings: str
    """The file with its hooks, from the user's home or the project's folder."""
    events: tuple[str, ...]
    can_end_turn: bool = True

    def without_noise(self, result: str | None) -> str | None:
        return result and self._transcripts().without_noise(result)

    def is_automatic(self, prompt: str) -> bool:
        return prompt.lstrip().startswith(self._transcripts().NOT_TYPED)

    def _transcripts(self) -> Any:
        """The module that reads this agent's. A call has no time to import the others."""
        return import_module(f"otel_loopguard._sources.transcripts.{self.name.replace('-', '_')}")

    def advise(self, event: HookEvent, advice: str) -> Answer:
        return {"hookSpecificOutput": {"hookEventName": event.hook_event_name, "additionalContext": advice}}

    def refuse(self, event: HookEvent, reason: str) -> Answer:
        if event.hook_event_name == "BeforeTool":
            return {"decision": "deny", "reason": reason}
        denial = {"permissionDecision": "deny", "permissionDecisionReason": reason}
        return {"hookSpecificOutput": {"hookEventName": event.hook_event_name, **denial}}

    def end_turn(self, why: str) -> Answer:
        """Codex goes on after `continue: false`, and even runs a call that the same answer refuses."""
        return {"systemMessage": why} | ({"continue": False, "stopReason": why} if self.can_end_turn else {})


_SHARED = ("UserPromptSubmit", "PreToolUse", "Stop", "SubagentStop")
# Only the batch has the calls that Claude Code itself turned down, such as an edit that does not match the file.
CLAUDE_CODE = Agent("claude-code", ".claude/settings.json", (*_SHARED, "PostToolBatch"))
CODEX = Agent("codex", ".codex/hooks.json", (*_SHARED, "PostToolUse"), can_end_turn=False)
GEMINI = Agent("gemini", ".gemini/settings.json", ("BeforeAgent", "BeforeTool", "AfterTool", "AfterAgent"))
AGENTS = {agent.name: agent for agent in (CLAUDE_CODE, CODEX, GEMINI)}
