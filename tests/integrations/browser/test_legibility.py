"""Names and numbers can be read, and mean what they say."""

import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.integrations.browser.scene import play
from tests.integrations.browser.steps import choose, column, figure, stuck_agent
from tests.journal.lines import DAY, finished, line, objects, program
from tests.support.rig import ROOT

LONG_NAMES = [
    "customer-support-refund-agent-eu",
    "customer-support-refund-agent-us",
    "顧客対応の返金を担当する自動応答エージェント第二号",
]
# Each element that is cut short or sticks out of its box, or out of the window.
CUT_OFF = """(selector) => [...document.querySelectorAll(selector)].filter((element) => {
    const [box, outer] = [element, element.parentElement].map((each) => each.getBoundingClientRect());
    return element.scrollWidth > element.clientWidth + 1 || box.right > Math.min(outer.right + 1, innerWidth);
}).map((element) => element.textContent)"""


@pytest.mark.parametrize("width", [320, 390, 1280])
def test_names_and_controls_are_whole(page, dashboard, rig, width):
    for name in LONG_NAMES:
        with rig.named(name):
            for error in (3, 9, 27, 81):
                rig.iteration(error, worker=f"{name}-worker")
    rig.guard.force_flush()
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(dashboard("--allow-writes").url)
    for name in LONG_NAMES:
        choose(page, name)
        assert page.evaluate(CUT_OFF, ".name, #detail h2, button, input, .top > :not(#source), .graph div") == []
    page.get_by_role("button", name="Overview").click()
    expect(page.get_by_text("By agent")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_very_long_names_are_marked_as_cut_and_stay_apart(page, dashboard, rig):
    for ending in ("eu", "us"):
        with rig.named("long-" * 50 + ending):
            rig.iteration(1, worker="coder")
    rig.guard.force_flush()
    page.goto(dashboard().url)
    for place in ("#loops .name", ".orchestrator .name"):
        expect(page.locator(place)).to_have_text([re.compile("…")] * 2)
        assert len(set(page.locator(place).all_text_contents())) == 2


def test_the_chart_is_drawn_in_a_window_of_any_width(page, dashboard, rig):
    """The fixture fails on the console's complaint about a negative width."""
    _running = play(rig)
    page.goto(dashboard().url)
    choose(page, "fix-tests")
    page.set_viewport_size({"width": 60, "height": 400})
    page.reload()
    expect(page.locator(".chart .column")).to_have_count(9)


def test_rounding_does_not_mislead(page, dashboard, journal):
    scores = [line("iteration", "score", value=0.99997, higherIsBetter=True, costUsd=0.000024)]
    errors = [line("iteration", "errors", value=value) for value in (1500.4, 1500.3, 1500.2, 1500.1)]
    journal.write_text("".join(scores + errors))
    page.goto(dashboard().url)
    choose(page, "score")
    expect(figure(page, "Best score")).to_contain_text("0.99997")
    expect(figure(page, "Cost")).to_contain_text("$0.000024")
    choose(page, "errors")
    assert column(page, "Error") == ["1,500.1", "1,500.2", "1,500.3", "1,500.4"]
    ticks = page.locator(".chart .grid + text").all_text_contents()
    assert len(set(ticks)) == len(ticks) > 1


def test_a_best_iteration_from_before_the_chart_is_marked(page, dashboard, journal):
    journal.write_text("".join(line("iteration", value=1 if number == 7 else 5) for number in range(1, 301)))
    page.goto(dashboard().url)
    expect(page.locator(".chart .best")).to_have_text("← best 1 at iteration 7")
    expect(page.locator(".readout")).to_contain_text("The latest 200 of 300")


def test_an_id_that_ran_in_two_processes_has_one_best_iteration(page, dashboard, journal):
    for errors in ([9, 8, 7], [6, 2, 3, 3, 3, 3, 3]):
        with program(journal, f"rig.run_errors({errors}, id='nightly'); rig.guard.force_flush()") as process:
            assert process.wait() == 0
    page.goto(dashboard().url)
    expect(figure(page, "Best error")).to_have_text("2iteration 5")
    assert set(re.findall(r"best was 2 at iteration (\d+)", page.locator("#detail").inner_text())) == {"5"}
    expect(page.locator(".evidence").first).to_contain_text("Best iteration5")
    assert column(page, "#")[:6] == [*(f"{number}evidence" for number in range(10, 5, -1)), "5best"]


def test_an_agent_shows_what_matters_for_an_agent(page, dashboard, rig):
    with rig.named("desk"):
        stuck_agent(rig)
    rig.guard.force_flush()
    page.goto(dashboard().url)
    choose(page, "support")
    expect(figure(page, "Tool calls")).to_have_text("75 to find_order")
    assert not re.search("INIT|Starting|[Ss]uccess|none failed", page.locator("#board").inner_text())
    expect(page.locator(".graph .worker")).to_contain_text("7 steps")


def test_inner_loops_of_one_name_stay_under_their_own_orchestrators(page, dashboard, rig):
    for outer, worker in [("release", "editor"), ("audit", "lawyer")]:
        with rig.named(outer), rig.named("review"):
            rig.iteration(0, worker=worker)
    rig.guard.force_flush()
    page.goto(dashboard().url)
    for outer, worker in [("release", "editor"), ("audit", "lawyer")]:
        expect(page.locator(".graph > li", has_text=outer).locator(".name")).to_have_text([outer, "review", worker])


def test_a_graph_or_list_that_is_cut_says_so(page, dashboard, journal):
    inner = [finished(f"inner-{number}", 60, parentLoopId="outer") for number in range(210)]
    journal.write_text(line("loop_start", "outer", 90) + "".join(inner))
    page.goto(f"{dashboard().url}/#loop=outer")
    expect(page.locator("#graph")).to_contain_text("This leaves out 11 more")
    expect(page.get_by_role("heading", name="Loops inside it")).to_contain_text("50 of 210")


def test_a_pruned_journal_with_a_torn_line_is_still_a_journal(page, dashboard, journal):
    journal.write_text(finished("old", 40 * DAY) + line("iteration")[:40] + "\n")
    objects(journal, "prune")
    page.goto(dashboard().url)
    expect(page.locator("#empty")).to_be_visible()
    expect(page.locator("#notices")).not_to_contain_text("not a journal")


CHILD = """
import json, os
from opentelemetry import context, propagate
from tests.support.rig import Rig

context.attach(propagate.extract({"traceparent": os.environ["TRACEPARENT"]}))
rig = Rig(journal=os.environ["JOURNAL"])
for name in ("planner", "coder"):
    with rig.agent(name):
        rig.chat(**{"gen_ai.usage.cost": 0.06})
rig.guard.force_flush()
print(json.dumps({"usage": {"input_tokens": 200, "output_tokens": 20}, "cost_usd": 0.12}))
"""
LOOP_FILE = """
name = "nightly"
goal = "Mend it."
trigger = {{ type = "until-goal", until = "it passes", max_iterations = 1 }}
act = {{ command = "{python} child.py", reports_usage = true }}
verify = {{ command = "true" }}
"""


def test_the_loops_of_a_runs_child_are_its_workers_and_count_once(page, dashboard, journal, tmp_path):
    (tmp_path / "child.py").write_text(CHILD)
    (tmp_path / "loop.toml").write_text(LOOP_FILE.format(python=sys.executable))
    command = [sys.executable, "-m", "otel_loopguard", "run", "loop.toml", "--journal", journal]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"JOURNAL": str(journal), "PYTHONPATH": str(ROOT)}, check=True
    )
    page.goto(dashboard().url)
    expect(page.locator(".graph .name")).to_have_text(["nightly", "planner", "coder"])
    expect(page.locator("#totals dd").last).to_have_text("$0.120")
