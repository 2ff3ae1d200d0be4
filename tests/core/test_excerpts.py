import json

import pytest

from otel_loopguard import Budget, Policy, decision
from tests.support.saving import save_after_each_change


def repeat(rig, times=5, result="no secret here"):
    for _ in range(times):
        rig.step("search", '{"q": "tides"}', result)


@pytest.mark.parametrize("is_on", [False, True])
def test_the_setting_puts_the_call_in_the_decision_and_the_journal_but_in_no_span(make_rig, tmp_path, is_on):
    rig = make_rig(Policy(record_excerpts=is_on), journal=tmp_path / "journal.jsonl")
    with rig.agent():
        repeat(rig)
        found = decision().to_dict()["excerpt"]
    rig.provider.force_flush()
    lines = [json.loads(line) for line in (tmp_path / "journal.jsonl").read_text().splitlines()]
    wanted = {"tool": "search", "arguments": '{"q": "tides"}', "result": "no secret here"} if is_on else None
    assert found == wanted
    assert [line.get("excerpt") for line in lines if line["event"] == "decision"] == [wanted, wanted]
    assert "secret" not in str([dict(span.attributes) for span in rig.exported("loopguard.decision")])


def test_a_stop_keeps_its_excerpt_when_the_agent_goes_on(make_rig):
    rig = make_rig(Policy(mode="observe", record_excerpts=True))
    with rig.agent():
        repeat(rig)
        for page in range(30):
            rig.step("read", f'{{"page": {page}}}', f"page {page}")
        assert decision().excerpt.tool == "search"


def test_a_limit_has_none(make_rig):
    rig = make_rig(Policy(record_excerpts=True, budget=Budget(max_steps=4)))
    with rig.agent():
        repeat(rig, 4)
        assert (decision().reason, decision().excerpt) == ("max_steps", None)


def test_it_is_one_short_line_with_both_ends(make_rig):
    rig = make_rig(Policy(record_excerpts=True))
    with rig.agent():
        repeat(rig, result="\x1b[31mFirst\x1b[0m\n\x07line " + "filler " * 2000 + "\nValueError: last")
        result = decision().excerpt.result
    assert (result[:17], result[-16:], len(result)) == ("First line filler", "ValueError: last", 200)


def test_a_saved_tree_does_not_have_it(make_rig, monkeypatch):
    saved, rig = save_after_each_change(monkeypatch), make_rig(Policy(record_excerpts=True))
    with rig.agent():
        repeat(rig)
        assert decision().excerpt.result == "no secret here"
    assert not any(b"secret" in value or b"tides" in value for value in saved)
