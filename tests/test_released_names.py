"""Names and formats that users' programs and files depend on, and that griffe cannot see. Add; never remove."""

import json

import typer
from typer.testing import CliRunner

from otel_loopguard import Reason
from otel_loopguard._commands.app import app
from otel_loopguard._core import names as _names

FLAGS = {
    "demo": "--dashboard --journal --json --port",
    "replay": "--fail-on-stop --json --policy",
    "tune": "--force --json --miss-cost --output --policy",
    "status": "--all --journal --json",
    "metrics": "--journal --json",
    "graph": "--journal --json --mermaid",
    "history": "--journal --json",
    "prune": "--dry-run --journal --json",
    "dashboard": "--host --journal --port --token --trace-url",
    "serve": "--expiry-seconds --host --journal --max-body-mb --max-loops --max-memory-mb --policy "
    "--port --redis-url --token --trace-url",
    "stop": "--json --loop-id --redis-url",
    "reset": "--json --loop-id --redis-url",
    "init": "",
    "lint": "--fail-at --json --score",
    "run": "--dry-run --journal --json",
    "schedule": "",
}
TELEMETRY = """
action attempt best.iteration best.output_ref best.value blind_spot blind_spots component confidence cost.usd
decision decisions error_signal evidence. faults finding gain id iteration iterations loop.depth loop.gain loop.id
loop.length loop.name loops.active loops.ended message mode name output_ref progress reason rollback score state
step steps target token.type tokens turn value worker
"""
REASONS = """
target_met stalled oscillating diverging tool_repeat semantic_oscillation dead_end token_velocity stagnation
max_iterations max_steps max_tokens max_cost_usd max_seconds manual
"""
JOURNAL_V1 = [
    {"event": "loop_start", "orchestratorId": "fix", "pattern": "named"},
    {"event": "iteration", "iterationNum": 1, "status": "success", "tokensUsed": 70, "costUsd": 0.5, "value": 0.0},
    {"event": "loop_end", "status": "completed", "decision": "stop", "reason": "target_met", "bestIteration": 1},
]


def test_commands_and_flags():
    group = typer.main.get_command(app)
    for name, flags in FLAGS.items():
        assert set(flags.split()) <= {
            flag for option in group.get_command(typer.Context(group), name).params for flag in option.opts
        }, name


def test_attributes_events_metrics_and_reasons():
    assert {f"loopguard.{name}" for name in TELEMETRY.split()} <= {str(name) for name in vars(_names).values()}
    assert set(REASONS.split()) <= set(Reason)


def test_a_version_1_journal_opens(tmp_path):
    common = {"v": 1, "timestamp": "2026-03-01T09:30:12.482113Z", "loopId": "9accf0dd6dad7083", "loopName": "fix"}
    journal = tmp_path / "loops.jsonl"
    journal.write_text("".join(json.dumps({**common, **record}) + "\n" for record in JOURNAL_V1))
    loop = json.loads(CliRunner().invoke(app, ["metrics", "fix", "--journal", str(journal), "--json"]).stdout)
    assert [loop[key] for key in ("status", "reason", "totalTokens", "costUsd")] == ["completed", "target_met", 70, 0.5]
