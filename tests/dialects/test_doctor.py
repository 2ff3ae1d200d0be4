"""`loopguard doctor`, on recordings and on programs."""

import gzip
import json
import os
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from otel_loopguard._commands.app import app
from tests.dialects.setups import CAPTURES
from tests.support.rig import ROOT

SET_UP = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
trace.set_tracer_provider(provider := TracerProvider())
"""
OWN_GUARD = """
from otel_loopguard import LoopGuardProcessor, Policy, Price
provider.add_span_processor(LoopGuardProcessor(Policy(prices={"ours": Price(input=1, output=1)})))
"""
AGENT = """
tracer = trace.get_tracer("app")
chat = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "ours", "gen_ai.usage.input_tokens": 1000}
tool = {"gen_ai.tool.name": "search", "gen_ai.tool.call.arguments": "{}", "gen_ai.tool.call.result": "Nothing."}
with tracer.start_as_current_span("support"):
    for _ in range(8):
        tracer.start_span("chat", attributes=chat).end()
        tracer.start_span("tool", attributes=tool).end()
print("the program's own output")
"""


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *map(str, arguments)], catch_exceptions=False)


def run(*command):
    arguments = [sys.executable, "-m", "otel_loopguard", "doctor", "--json", "--", *command]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    found = json.loads(done.stdout)
    failed = [subject for subject, check in found["checks"].items() if not check["ok"]]
    return failed, {subject: check["detail"] for subject, check in found["checks"].items()}, found["cures"], done.stderr


def test_a_recording_that_shows_everything():
    result = doctor(CAPTURES / "pydantic-ai-stuck.json.gz", "--fail-on-blind-spot")
    assert (result.exit_code, result.stdout.splitlines()) == (
        0,
        [
            "ok  loops      1: helper; stops: tool_repeat",
            "ok  steps      10, with 9 tool calls, from pydantic-ai",
            "ok  content    seen",
            "ok  tokens     4,250 in, 200 out",
            "ok  prices     $0.000758",
        ],
    )


def test_a_recording_without_content_gets_the_cure_for_its_framework():
    path = CAPTURES / "agent-framework-default-stuck.json.gz"
    result = doctor(path)
    assert (result.exit_code, doctor("--fail-on-blind-spot", path).exit_code) == (0, 1)
    assert "NO  content" in result.stdout
    assert result.stdout.count("ENABLE_SENSITIVE_DATA=true") == 1


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("missing", None, "neither a file nor a command"),
        ("missing.json", None, "missing.json"),
        ("app.py", "print()", "-- python"),
        ("notes.json", "not JSON", "notes.json"),
        ("empty.json", '{"resourceSpans": []}', "no spans"),
    ],
)
def test_bad_input_is_named(tmp_path, name, text, said):
    if text is not None:
        (tmp_path / name).write_text(text)
    result = doctor(tmp_path / name)
    assert (result.exit_code, said in result.stderr) == (2, True)


def test_a_program_with_a_guard_of_its_own_is_judged_by_that_one():
    failed, details, cures, stderr = run(sys.executable, "-c", SET_UP + OWN_GUARD + AGENT)
    assert (failed, cures) == ([], [])
    assert (details["loops"], details["prices"]) == ("1: support; stops: tool_repeat", "$0.0080")
    assert details["steps"] == "8, with 8 tool calls, from app"
    assert "the program's own output" in stderr


def test_a_program_without_a_guard_runs_under_the_doctors():
    failed, details, cures, stderr = run(sys.executable, "-c", SET_UP + AGENT + "raise SystemExit(3)")
    assert (failed, details["prices"]) == (["prices", "guard"], "none for ours")
    assert ["Policy(prices=...)" in cures[0], "LoopGuardInstrumentor()" in cures[1]] == [True, True]
    assert "exited with 3" in stderr


def test_a_program_keeps_its_settings_and_is_told_how_to_instrument_its_framework(tmp_path, monkeypatch):
    (tmp_path / "pydantic_ai.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "its own")
    program = "import os, pydantic_ai; print(os.environ['OTEL_EXPORTER_OTLP_TRACES_ENDPOINT'], 'endpoint')"
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif 'LOOPGUARD_DOCTOR_FOLDER' in os.environ: print('customised')"
    )
    failed, _, (cure,), stderr = run(sys.executable, "-c", program)
    assert (failed, stderr.splitlines()) == (["loops"], ["customised", "its own endpoint"])
    assert ["set_tracer_provider" in cure, "Agent.instrument_all()" in cure] == [True, True]


def test_a_program_in_another_language_exports_to_the_doctor(tmp_path):
    (spans := tmp_path / "spans").write_bytes(gzip.decompress((CAPTURES / "vercel-ai-6-stuck.json.gz").read_bytes()))
    # Isolated, Python stands in for any other program. It sends in chunks, as Node does.
    program = """
import os, sys, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
opener.open(os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"], open(sys.argv[1], "rb"))
"""
    failed, details, _, _ = run(sys.executable, "-I", "-c", program, os.fspath(spans))
    assert (failed, details["steps"]) == ([], "10, with 9 tool calls, from ai")


def test_a_python_that_lacks_the_package_is_named(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    python = tmp_path / "bin" / "python"
    _, _, (cure,), _ = run(python, "-c", "")
    assert cure.endswith(f"runs the program: {python}")


def test_the_example_in_the_manual():
    page = (ROOT / "docs" / "compatibility.md").read_text(encoding="utf-8")
    path, output = re.search(r"loopguard doctor (tests/\S+)\n```\n\n```text\n(.*?)```", page, re.DOTALL).groups()
    assert doctor(ROOT / path).stdout == output
