"""Each extra by itself, in an empty environment, as the resolver picks its versions today."""

import os
import subprocess
import sys

import pytest
import tomlkit

from tests.support.rig import ROOT

EXTRAS = tomlkit.parse((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
# They are large, and the suites `embeddings` and `clients` install them.
INSTALLED_ELSEWHERE = {"embeddings", "litellm"}
MODULES = {
    "instrument": "otel_loopguard.integrations.instrumentor",
    "prices": "genai_prices",
    "redis": "redis",
    "server": "otel_loopguard._server.hosting",
}
PROGRAM = """
import importlib, importlib.metadata, sys
for name in sys.argv[1:]:
    importlib.import_module(name)
for point in importlib.metadata.entry_points(group="opentelemetry_instrumentor"):
    if point.module.startswith("openinference."):
        point.load()().instrument(raise_exception_on_conflict=True)
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def modules_of(extra):
    hooks = (ROOT / "otel_loopguard" / "integrations").glob("[a-z]*.py")
    own = [path.stem for path in hooks if path.stem.replace("_", "") == extra.replace("-", "")]
    return [MODULES[extra]] if extra in MODULES else [f"otel_loopguard.integrations.{name}" for name in own]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(os.environ["UV"], "build", "--wheel", "--out-dir", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - INSTALLED_ELSEWHERE))
def test_an_extra_installs_and_imports(tmp_path, wheel, extra):
    uv, python = os.environ["UV"], tmp_path / "env" / "bin" / "python"
    assert modules_of(extra), "name the extra's module in MODULES"
    run(uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    run(uv, "pip", "install", "--python", python, f"{wheel}[{extra}]", cwd=tmp_path)
    run(python, "-c", PROGRAM, *modules_of(extra), cwd=tmp_path)
