"""Files of release 0.1.0 keep opening. That release wrote or accepted each one here, so never regenerate them.

`journal.metrics.jsonl` and `loop.plan.json` are what it read from the journal and the loop file. Keys may be added.
"""

import json
import shutil
import sys
from pathlib import Path

from typer.testing import CliRunner

from otel_loopguard import Policy, decision, load_policy
from otel_loopguard._commands.app import app

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

HERE = Path(__file__).parent


def cli(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def lines_of(name):
    return [json.loads(line) for line in (HERE / name).read_text(encoding="utf-8").splitlines()]


def assert_holds(found, wanted):
    """Everything in `wanted` is in `found`, which may be an object, and may have more keys."""
    if isinstance(wanted, dict):
        for key, value in wanted.items():
            assert_holds(found[key] if isinstance(found, dict) else getattr(found, key), value)
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_holds(*pair)
    else:
        assert found == wanted


def test_every_line_of_the_journal_is_read():
    events, complaints = cli("history", 1000, "--journal", HERE / "journal.jsonl")
    assert_holds(events, [line for line in lines_of("journal.jsonl") if "loopId" in line])
    assert not complaints


def test_each_loop_of_the_journal_adds_up_as_it_did():
    ids = [line["loopId"] for line in lines_of("journal.jsonl") if line["event"] == "loop_start"]
    metrics = [cli("metrics", each, "--journal", HERE / "journal.jsonl")[0][0] for each in ids]
    assert_holds(metrics, lines_of("journal.metrics.jsonl"))


def test_every_key_of_the_policy_file_is_read():
    policy = load_policy(HERE / "policy.toml")
    written = tomllib.loads((HERE / "policy.toml").read_text(encoding="utf-8"))
    del written["version"], written["loops"], written["detectors"]["tool_repeat"]["enabled"]
    written["budget"]["max_steps"] = None
    by_class = {type(each).__name__.lower(): each for each in policy.detectors}
    for name, settings in written.pop("detectors").items():
        assert_holds(by_class[name.replace("_", "")], settings)
    assert_holds(policy, written)
    research = policy.loops["research"]
    assert_holds(research, {"mode": "enforce", "budget": {"max_cost_usd": 5, "max_iterations": 20}})
    assert set(policy.detectors) - set(research.detectors) == {by_class["deadend"]}


def test_every_key_of_the_loop_file_is_read(tmp_path):
    path = shutil.copy(HERE / "released.loop.toml", tmp_path)
    for name in ("conventions.md", "task.md", "ledger.md"):
        (tmp_path / name).touch()
    [plan], warnings = cli("run", path, "--dry-run")
    assert_holds(plan, json.loads((HERE / "loop.plan.json").read_text(encoding="utf-8")))
    assert "unknown" not in warnings
    assert cli("lint", path)[0][0]["findings"] == []


def test_a_policy_that_release_0_2_0_tuned_opens_and_still_judges(make_rig):
    policy = load_policy(HERE / "tuned.policy.toml")
    written = tomllib.loads((HERE / "tuned.policy.toml").read_text(encoding="utf-8"))
    assert_holds(policy.loops["agent"], written["loops"]["agent"])
    rig = make_rig(Policy(risk=policy.loops["agent"].risk, detectors=()))
    with rig.agent():
        for _ in range(40):
            rig.step("sql", "select name from singers order by age", "[('Ann',), ('Bo',)]")
        assert decision().reason == "risk"
