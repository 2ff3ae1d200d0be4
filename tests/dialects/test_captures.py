"""The spans of real frameworks, as tests/integrations/dialects recorded them."""

import json

import pytest
from typer.testing import CliRunner

from otel_loopguard._commands.app import app
from tests.dialects.setups import ASKED, CAPTURES, SETUPS, assert_read_rightly


def assert_replays_rightly(name, script, path):
    result = CliRunner().invoke(app, ["replay", "--json", str(path)], catch_exceptions=False)
    (trace,) = (each for each in map(json.loads, result.stdout.splitlines()) if each["steps"])
    notices = [notice for loop in trace["loops"] for notice in loop["warnings"]]
    assert_read_rightly(SETUPS[name], script, trace["action"], trace, notices)
    # The innermost loop has it all, however many instrumentors report a call.
    assert trace["loops"][-1]["totals"]["input_tokens"] == trace["input_tokens"]


@pytest.mark.parametrize("script", ASKED)
@pytest.mark.parametrize("name", [name for name, setup in SETUPS.items() if not setup.has_log_events])
def test_a_capture(name, script):
    assert_replays_rightly(name, script, CAPTURES / f"{name}-{script}.json.gz")
