"""Only the start and the end of a stream are kept, and all of it counts."""

import json
import sys

import pytest

FILLER = "print(('x' * 99 + '\\n') * 15_000)"


@pytest.fixture(params=[1 << 16, 8 << 20], ids=["many blocks", "one block"])
def printing(request, project, monkeypatch):
    monkeypatch.setattr("otel_loopguard._commands.runner.streams._BLOCK_BYTES", request.param)
    return lambda *lines: f"{sys.executable} {project.write('print.py', chr(10).join(lines))}"


def test_usage_in_the_middle(project, printing):
    report = json.dumps({"usage": {"input_tokens": 1000}, "cost_usd": 0.125})
    act = printing(f"for _ in range(100): print({report!r}); print('contents ' * 3000)")
    project.loop(act, agent={"reports_usage": True}, budget={"max_cost_usd": 12})
    outcome = project.run()
    assert (outcome["iterations"], outcome["tokens"], outcome["cost_usd"]) == (1, 100_000, 12.5)


def test_usage_in_one_long_line(project, printing):
    act = printing("import json", "print(json.dumps({'result': 'x' * 3_000_000, 'total_cost_usd': 2}))")
    project.loop(act, iterations=1, agent={"reports_usage": True})
    assert project.run()["cost_usd"] == 2


def test_a_line_too_long_to_read_is_reported(project, printing, monkeypatch):
    monkeypatch.setattr("otel_loopguard._commands.runner.streams.MAX_LINE_BYTES", 1 << 20)
    project.loop(printing("print('x' * 3_000_000)"), iterations=1, agent={"reports_usage": True})
    project.run()
    assert "Usage in it is not counted" in project.stderr


@pytest.mark.parametrize(("pattern", "count"), [("error TS", 30_000), (r"^a\.ts\n +error", 30_000), (r"(\d+) bad", 7)])
def test_errors_in_the_middle(project, printing, pattern, count):
    errors = "print(('a.ts\\n  error TS' + '.' * 50 + '\\n') * 30_000)"
    verify = printing(errors, "print('3 bad, 4 bad')", FILLER, "exit(1)")
    project.loop(verify=verify, iterations=1, check={"error_pattern": pattern})
    project.run()
    assert project.trace()[0]["error_signal"] == count


def test_a_request_in_the_middle(project, printing):
    project.loop(printing(FILLER, "print('NEEDS-HUMAN')", FILLER), handback={"on": ["needs-human"]})
    assert project.ending() == ("needs-human", 1)


def test_a_progress_marker_in_the_middle(project, printing):
    evaluate = {"command": printing(FILLER, "print('FASTER')", FILLER)}
    project.loop(verify="true", iterations=1, eval=evaluate, progress={"markers": ["FASTER"]})
    project.run()
    assert project.trace()[0]["progress"] is True


def test_echoes_of_the_prompt_are_no_request(project, printing):
    project.write("task.md", "Work.\n" * 500 + "If stuck, print NEEDS-HUMAN.\n" + "Work.\n" * 500)
    act = printing("import sys", "print(sys.stdin.read() * 300)")
    project.loop(act, iterations=1, agent={"prompt_file": "task.md"}, handback={"on": ["needs-human"]})
    assert project.ending() == ("max-iterations", 1)


@pytest.mark.parametrize(
    ("act", "reason"),
    [("tail -n 3", "max-iterations"), ("sed s/^/log:/ | tail -n 3", "max-iterations"), ("tail -n 1", "needs-human")],
)
def test_a_part_of_the_prompt_is_a_request_only_if_it_is_the_answer_to_give(project, act, reason):
    answer = "NEEDS-HUMAN: I have no key\n" if reason == "needs-human" else ""
    project.write("task.md", f"Work.\nIf stuck, print NEEDS-HUMAN and the reason.\n{answer}")
    project.loop(act, iterations=1, agent={"prompt_file": "task.md"}, handback={"on": ["needs-human"]})
    assert project.ending() == (reason, 1)
