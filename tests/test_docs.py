"""The manual's programs run and print what it says, its policies load, and its links and lists are whole."""

import dataclasses
import re
import subprocess
import sys

import pytest
import typer

import otel_loopguard
from otel_loopguard import Decision, Policy, Reason, load_policy
from otel_loopguard._commands.app import app
from otel_loopguard._core import names as _names
from otel_loopguard._stores.memory_quotas import QUOTAS_ARE_LOCAL
from tests.support.rig import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# These need frameworks, servers or another file format, so their own tests run them.
RUN_ELSEWHERE = {
    "clients.md",
    "coding-agents.md",
    "frameworks.md",
    "outer-loops.md",
    "backends.md",
    "distributed.md",
    "tutorial.md",
}
REFERENCE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")


def run(folder, *arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr.replace(f"{QUOTAS_ARE_LOCAL}\n", "")) == (0, ""), result.stdout
    return result.stdout


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
    return [
        pytest.param(*block, id=f"{page.name}-{number}")
        for page in PAGES
        if page.name not in RUN_ELSEWHERE
        for number, block in enumerate(pattern.findall(page.read_text(encoding="utf-8")), 1)
    ]


@pytest.mark.parametrize(("program", "output"), blocks("python"))
def test_programs(tmp_path, program, output):
    if "opentelemetry.logs" in program:
        pytest.importorskip("opentelemetry.logs", reason="the page gives the name that older SDKs use")
    if re.search(r"^(import|from) (logfire|phoenix|traceloop|openinference)", program, re.MULTILINE):
        pytest.skip("tests/integrations/tracing runs it")
    (tmp_path / "program.py").write_text(program, encoding="utf-8")
    if "def test_" in program:
        assert " passed" in run(tmp_path, "-m", "pytest", "program.py")
    else:
        assert run(tmp_path, "program.py") == output


@pytest.mark.parametrize(("text", "output"), blocks("toml"))
def test_policies(tmp_path, text, output):
    (tmp_path / "policy.toml").write_text(text, encoding="utf-8")
    is_the_defaults = text.startswith("version = 1\nmode")
    assert (load_policy(tmp_path / "policy.toml") == Policy()) == is_the_defaults


def test_the_reference_names_everything():
    policy = Policy()
    owners = [
        Policy,
        Decision,
        Decision().totals,
        Decision().trend,
        policy.budget,
        policy.convergence,
        *policy.detectors,
    ]
    wanted = [field.name for owner in owners for field in dataclasses.fields(owner)] + otel_loopguard.__all__
    wanted += [name for name in vars(_names).values() if str(name).startswith("loopguard.")]
    wanted += typer.main.get_command(app).list_commands(None)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", REFERENCE, re.DOTALL))
    public = [name for name in wanted if not name.startswith("_")]
    assert [name for name in public if not re.search(rf"(?<![\w-]){re.escape(name)}(?!\w)", code)] == []
    why = (ROOT / "docs" / "why.md").read_text(encoding="utf-8")
    assert [reason for reason in Reason if f"`{reason}`" not in why] == []


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("[ce]*/README.md")], ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
