"""The real Gemini CLI and Claude Code, with a scripted model, export to `loopguard serve`."""

import json

import pytest

from tests.integrations.coding_agents.agent_clis import needs_agent_clis, run_claude, run_gemini
from tests.integrations.coding_agents.scripted_model import INPUT_TOKENS, scripted_model
from tests.support.redis_server import wait_until

STUCK = ["echo invoice 1042 is in the archive"] * 8
HEALTHY = ["echo the ledger is open", "echo March came to 812", "echo the vendor is Acme", "echo it was paid"]


def export_settings(url):
    return {
        "GEMINI_TELEMETRY_ENABLED": "true",
        "GEMINI_TELEMETRY_TRACES_ENABLED": "true",
        "GEMINI_TELEMETRY_OTLP_PROTOCOL": "http",
        "GEMINI_TELEMETRY_OTLP_ENDPOINT": url,
        "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
        "CLAUDE_CODE_ENHANCED_TELEMETRY_BETA": "1",
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
        "OTEL_EXPORTER_OTLP_ENDPOINT": url,
        "OTEL_LOG_TOOL_DETAILS": "1",
        "OTEL_LOG_TOOL_CONTENT": "1",
    }


@needs_agent_clis
@pytest.mark.parametrize("run", [run_gemini, run_claude])
@pytest.mark.parametrize(("commands", "reason"), [(STUCK, "tool_repeat"), (HEALTHY, None)], ids=["stuck", "healthy"])
def test_a_session_is_one_loop_with_all_its_calls(start, tmp_path, run, commands, reason):
    server = start("--journal", journal := tmp_path / "journal.jsonl")
    with scripted_model(commands) as model:
        done = run(tmp_path, model.url, **export_settings(server.url))
    assert done.returncode == 0, done.stderr
    wait_until(lambda: journal.read_text().count('"step"') >= len(commands), 30)
    lines = [json.loads(line) for line in journal.read_text().splitlines()]
    (loop_id,) = {line["loopId"] for line in lines if line["event"] == "step"}
    last = server.ask(loop_id)
    assert (last["reason"], last["should_stop"]) == (reason, reason is not None)
    assert (last["totals"]["tool_calls"], last["totals"]["input_tokens"]) == (
        len(commands),
        INPUT_TOKENS * (len(commands) + 1),
    )
