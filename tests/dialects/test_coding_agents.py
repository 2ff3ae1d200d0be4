"""Spans in the shapes that Claude Code 2.1 and Gemini CLI 0.72 write. tests/integrations/serve runs the real ones."""

import json

import pytest

from otel_loopguard import decision


def claude_code(rig, step, output):
    usage = {"gen_ai.usage.input_tokens": 900, "gen_ai.usage.output_tokens": 40, "cost_usd": 0.5}
    rig.timed(
        "claude_code.llm_request", {"gen_ai.operation.name": "chat", "llm_request.context": "interaction", **usage}
    )
    tool = {"tool_name_safe": "Bash", "gen_ai.tool.name": "Bash"}
    with rig.span(
        "claude_code.tool", {"gen_ai.operation.name": "execute_tool", "full_command": "make", **tool}
    ) as span:
        rig.timed("claude_code.tool.execution", {"success": True, **tool})
        span.add_event("tool.output", {"bash_command": "make", "output": output})


def gemini_cli(rig, step, output):
    usage = {"gen_ai.usage.input_tokens": 900, "gen_ai.usage.output_tokens": 40, "gen_ai.usage.cost": 0.5}
    rig.timed("llm_call", {"gen_ai.operation.name": "llm_call", **usage})
    request = {"callId": f"shell_{step}", "name": "shell", "args": {"command": "make"}}
    answer = {"id": f"shell_{step}", "response": {"output": f"Output: {output}\nProcess Group PGID: {2100 + step}"}}
    record = {"status": "success", "request": request, "response": {"responseParts": [{"functionResponse": answer}]}}
    text = json.dumps(record, separators=(",", ":"))
    text = text if len(text) <= 10_000 else f"{text[:10_000]}...[TRUNCATED: original length {len(text)}]"
    content = {"gen_ai.input.messages": json.dumps(request), "gen_ai.output.messages": text}
    rig.timed("tool_call", {"gen_ai.operation.name": "tool_call", "gen_ai.tool.name": "shell", **content})


@pytest.mark.parametrize("emit", [claude_code, gemini_cli])
@pytest.mark.parametrize("start", ["", "Compiling.\n" * 1200], ids=["short", "long"])
@pytest.mark.parametrize(("is_stuck", "reason"), [(True, "tool_repeat"), (False, None)])
def test_a_shell_command(rig, emit, start, is_stuck, reason):
    with rig.span():
        for step in range(5):
            emit(rig, step, start + "Built. " * (1 if is_stuck else step + 1))
        verdict = decision()
    assert (verdict.reason, verdict.blind_spots) == (reason, ())
    assert (verdict.totals.steps, verdict.totals.tool_calls, verdict.totals.cost_usd) == (5, 5, 2.5)


def claude_code_tool(rig, name, attributes, output=None):
    rig.timed("claude_code.llm_request", {"gen_ai.operation.name": "chat", "llm_request.context": "interaction"})
    tool = {"tool_name": name, "tool_name_safe": name}
    with rig.span("claude_code.tool", tool | attributes) as span:
        ending = {"success": True} if output else {"success": False, "error": "Shell command failed"}
        rig.tracer.start_span("claude_code.tool.execution", attributes=tool | ending).end()
        if output:
            span.add_event("tool.output", output)


@pytest.mark.parametrize(
    "edits", [[], ["imports", "parser", "lexer", "cache", "timeout", "encoding", "paths", "locale"]]
)
def test_a_command_that_keeps_failing_in_claude_code_is_stopped_unless_files_change(rig, edits):
    with rig.span():
        for step in range(8):
            if edits:
                diff = {"diff": f"+ fix_{edits[step]}()"}
                claude_code_tool(rig, "Edit", {"file_path": "app.py"}, diff)
            claude_code_tool(rig, "Bash", {"full_command": "pytest"})
        verdict = decision()
    assert (verdict.should_stop, verdict.totals.tool_calls, verdict.blind_spots) == (not edits, 8 + len(edits), ())
