"""Whatever a file or a command's output holds, the readers give an answer or their own error."""

import contextlib
import json
import os

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from otel_loopguard import loop as guarded_loop
from otel_loopguard._commands.runner import plan, rules
from otel_loopguard._commands.runner.agent_output import AgentOutput, Markers
from otel_loopguard._commands.runner.cron_line import crontab_line
from otel_loopguard._commands.runner.error_signal import NoSignal, read_junit
from otel_loopguard._commands.runner.loop_file import _FIELDS, LoopError, read_loop

fuzz = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "100")),
    suppress_health_check=list(HealthCheck),
)

WORDS = ["schedule", "worktree", "no-progress", "@daily", "* * * * *", "sh -c", "{prompt}", "''", "..", "/", "x" * 300]
texts = st.text(max_size=8) | st.lists(st.sampled_from(WORDS), max_size=3).map(" ".join)
numbers = st.integers() | st.floats() | st.sampled_from([1, 2, 300, 10**400, 5e-324])
scalars = (texts | numbers | st.booleans() | st.lists(texts, max_size=2)).map(
    lambda value: repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
)
values = scalars | st.sampled_from(["{}", "[[]]", "[1]", "1979-05-27", "07:32:00", "0x" + "f" * 5000])
RUNNABLE = {
    "act.command": '"true"',
    "trigger.max_iterations": "2",
    "trigger.type": '"schedule"',
    "trigger.cron": '"@daily"',
}


@fuzz
@given(st.dictionaries(st.sampled_from([*_FIELDS, "eval", "progress", "other.key"]), values, max_size=3))
def test_any_loop_file(project, keys):
    path = project.write("loop.toml", "".join(f"{key} = {value}\n" for key, value in {**RUNNABLE, **keys}.items()))
    try:
        loop = read_loop(path)
    except LoopError as error:
        assert str(error).startswith(f"{path}: ")  # noqa: PT017 - either outcome is right
        return
    assert all(each.severity in rules.PENALTIES for each in rules.findings_in(loop))
    assert plan.policy_for(loop).budget.max_iterations == loop.max_iterations
    assert all([*plan.cautions(loop), *plan.missing_programs(loop)])
    with contextlib.suppress(LoopError):
        assert plan.describe(loop)["loop"] == loop.name
        assert len(crontab_line(loop).splitlines()) == 1


ATTRIBUTES = ["", ' tests="3"', ' failures="2" skipped="9"', ' errors="-1"', ' tests="²"', ' xmlns="a b"']
elements = st.recursive(
    st.sampled_from(["", "text", "&amp;", "<![CDATA[<]]>"]),
    lambda inner: st.builds(
        lambda tag, attributes, children: f"<{tag}{attributes}>{''.join(children)}</{tag}>",
        st.sampled_from(["testsuites", "testsuite", "testcase", "failure", "error", "skipped"]),
        st.sampled_from(ATTRIBUTES),
        st.lists(inner, max_size=4),
    ),
    max_leaves=12,
)


@fuzz
@given(
    elements,
    st.sampled_from(["utf-8", "utf-16", "utf-32", "idna", "hex"]),
    st.just(b"") | st.binary(max_size=3),
    st.integers(0, 200),
)
def test_any_junit_report(tmp_path, body, encoding, noise, place):
    data = f'<?xml version="1.0" encoding="{encoding}"?><testsuites>{body}</testsuites>'.encode()
    (tmp_path / "junit.xml").write_bytes(data[:place] + noise + data[place:])
    with contextlib.suppress(NoSignal):
        assert all(0 <= failed <= ran for ran, failed in read_junit(tmp_path / "junit.xml"))


KEYS = [
    "usage",
    "input_tokens",
    "output_tokens",
    "cache_read_input_tokens",
    "cost_usd",
    "model",
    "result",
    "item",
    "type",
]
events = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.dictionaries(st.sampled_from(KEYS), inner, max_size=4) | st.lists(inner, max_size=2),
    max_leaves=8,
)


@fuzz
@given(st.lists(events.map(json.dumps) | st.sampled_from(["{", "[" * 5000, '{"result": "\\ud800"}']), max_size=3))
def test_any_agent_output(lines):
    with guarded_loop("job") as run:
        output = AgentOutput("# Task", Markers(), run._loop)
        output.readers[0]("\n".join(lines), True)
    assert isinstance(output.words, str)
    if usage := output.usage():
        assert min(usage["input_tokens"], usage["output_tokens"], usage["cost_usd"] or 0) >= 0
