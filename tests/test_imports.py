"""The package loads its public names on first use, so that commands start sooner."""

import subprocess
import sys


def output_of(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True).strip()


def test_the_commands_start_without_the_sdk():
    program = """
import sys
from otel_loopguard._commands.app import app
app(["--help"], standalone_mode=False)
print([m for m in sys.modules if 'opentelemetry' in m])
"""
    assert output_of(program).endswith("[]")


def test_the_guard_is_imported_without_opentelemetry():
    program = "import sys; from otel_loopguard import Guard, Policy; print([m for m in sys.modules if 'opentel' in m])"
    assert output_of(program) == "[]"


def test_one_name_loads_all_so_that_none_is_imported_inside_a_span_hook():
    program = """
import sys, otel_loopguard
listed = [name for name in dir(otel_loopguard) if not name.startswith("_")]
otel_loopguard.should_stop
before, starred = set(sys.modules), {}
exec("from otel_loopguard import *", starred)
print(set(sys.modules) - before, listed == sorted(starred.keys() - {"__builtins__"}), hasattr(otel_loopguard, "lop"))
"""
    assert output_of(program) == "set() True False"
