"""Understanding a stop, marking it, lifting it, and the overview of them all."""

import shlex
import subprocess
import sys

from playwright.sync_api import expect

from otel_loopguard import Budget, Policy, Quota, ToolPolicy, load_policy
from tests.integrations.browser.steps import choose, column, figure, stuck_agent
from tests.journal.lines import line, objects


def marked_rows(page):
    return [text.removesuffix("evidence") for text in page.locator("tr.is-evidence td:first-child").all_text_contents()]


def test_the_evidence_is_marked_and_put_in_words(page, dashboard, rig):
    stuck_agent(rig)
    page.goto(dashboard().url)
    choose(page, "support")
    stop, warning = page.locator(".verdict").all()
    expect(stop.locator(".evidence")).to_contain_text("Times in a row5")
    assert "_" not in "".join(stop.locator("dt").all_text_contents())
    assert marked_rows(page) == ["7", "6", "5", "4", "3"]
    expect(page.locator(".chart .is-evidence")).to_have_count(5)
    first_column = page.locator(".chart .column").nth(2).get_attribute("x")
    expect(page.locator(".chart .is-evidence").first).to_have_attribute("x", first_column)

    warning.get_by_role("button", name="Mark in the chart").click()
    expect(page.locator(".chart .is-evidence")).to_have_count(3)
    assert marked_rows(page) == ["5", "4", "3"]


def test_the_steps_of_a_loop_that_has_iterations_too_are_marked(page, dashboard, journal):
    verdict = {
        "decision": "warn",
        "reason": "mine",
        "evidence": {"step_numbers": "1,3-4", "wordsPerStep": 2, "is_odd": True},
    }
    journal.write_text(line("iteration", value=3) + line("step", tools=["look"]) * 4 + line("decision", **verdict))
    page.goto(dashboard().url)
    expect(page.locator(".chart")).to_have_count(2)
    assert marked_rows(page) == ["4", "3", "1"]
    expect(page.locator(".evidence > *")).to_have_text(["Steps", "1, 3 to 4", "Words per step", "2", "Is odd", "yes"])


def test_the_copied_command_lets_the_loop_go_on(page, dashboard, rig, make_rig, tmp_path):
    stuck_agent(rig)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(dashboard().url)
    page.get_by_role("button", name="Copy").click()
    expect(page.locator("#told")).to_contain_text("Copied")
    _, *arguments = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    subprocess.run([sys.executable, "-m", "otel_loopguard", *arguments], cwd=tmp_path, check=True)

    looser = make_rig(load_policy(tmp_path / "policy.toml"))
    stuck_agent(looser, steps=7)
    assert [decision for decision in looser.decisions if decision.action == "stop"] == []
    stuck_agent(looser, steps=12)
    assert looser.decisions[-1].action == "stop"


def test_without_a_flag_or_a_token_the_page_only_reads(page, dashboard, rig):
    stuck_agent(rig)
    page.goto(dashboard().url)
    expect(page.locator(".feedback")).to_contain_text("--allow-writes")
    expect(page.locator("[data-action]")).to_have_count(0)


def test_marking_a_stop(page, dashboard, rig, journal):
    stuck_agent(rig)
    page.goto(dashboard("--allow-writes").url)
    for mark, wrong_stops in [("Wrong", 1), ("Right", 0)]:
        page.get_by_role("button", name=mark, exact=True).click()
        expect(page.locator(".feedback [aria-pressed=true]")).to_have_text(mark)
        assert objects(journal, "report")[0]["wrong_stops"] == wrong_stops


def test_a_signed_in_browser_needs_the_token_again_to_write(page, dashboard, rig):
    stuck_agent(rig)
    page.goto(f"{dashboard('--token', 'sesame').url}/?token=sesame")
    page.get_by_role("button", name="Wrong", exact=True).click()
    for token in ("guess", "sesame"):
        expect(page.get_by_text("That is not the token")).to_be_visible(visible=token == "sesame")
        page.get_by_role("textbox", name="Token").fill(token)
        page.keyboard.press("Enter")
    expect(page.locator(".feedback [aria-pressed=true]")).to_have_text("Wrong")
    page.get_by_role("button", name="Right", exact=True).click()
    expect(page.locator(".feedback [aria-pressed=true]")).to_have_text("Right")


def test_observe_mode_has_a_total_a_filter_and_an_overview(page, dashboard, rig, make_rig, journal):
    stuck_agent(rig, "enforced")
    stuck_agent(make_rig(Policy(mode="observe"), journal=journal), "watched", steps=10)
    page.goto(dashboard().url)
    expect(figure(page, "Would stop", "#board")).to_have_text("1")
    page.get_by_role("button", name="Would stop 1").click()
    expect(page.locator("#loops .name")).to_have_text(["watched"])

    page.get_by_role("button", name="Overview").click()
    page.reload()
    [report] = objects(journal, "report")
    assert report["saved_tokens"] > 0
    expect(figure(page, "After a would-be stop", "#report")).to_contain_text(f"{report['saved_tokens']} tokens")
    expect(page.locator(".stack .bar.bad")).to_have_count(1)
    expect(page.locator(".stack .bar.observed")).to_have_count(1)
    assert sorted(column(page, "Agent", "[data-key='By agent']")) == ["enforced", "watched"]
    assert column(page, "Reason", "[data-key='By reason']") == ["tool repeat"]
    page.locator("[data-key='By agent']").get_by_role("button", name="enforced").click()
    expect(page.locator("#loops .name")).to_have_text(["enforced"])


def test_the_overview_shows_quotas(page, dashboard, make_rig, journal):
    quota = Quota(per="user.id", window="month", max_cost_usd=5)
    rig = make_rig(Policy(quotas=[quota], journal_identity=True), journal=journal)
    for user, cost in [("ada", 5.5), ("bo", 1)]:
        with rig.span("request", {"user.id": user}), rig.agent():
            rig.chat(**{"gen_ai.usage.cost": cost})
    rig.guard.force_flush()
    page.goto(f"{dashboard().url}/#view=overview")
    expect(page.locator("meter")).to_have_count(2)
    assert column(page, "For", "[data-key=Quotas]") == ["ada", "bo"]
    assert column(page, "Used", "[data-key=Quotas]") == ["at least $5.50 of $5.00", "at least $1.00 of $5.00"]


def test_repeats_and_refusals_show_in_an_agents_steps(page, dashboard, make_rig, journal):
    rig = make_rig(Policy(tools={"refund": ToolPolicy(max_identical_calls=1)}), journal=journal)
    with rig.agent():
        for _ in range(2):
            rig.step("find_order", {"order": 7}, "The order is on its way.")
        for _ in range(2):
            rig.chat()
            if rig.guard.check_call("refund", {"order": 7}).allowed:
                rig.tool("refund", {"order": 7}, "Refunded in full.")
    rig.guard.force_flush()
    page.goto(dashboard().url)
    expect(figure(page, "Refused calls")).to_have_text("1")
    refused, _, repeated, first = column(page, "Result")
    assert ("1 refused" in refused, repeated, first) == (True, "a repeat", "")


def test_the_repeated_call_is_shown_as_text(page, dashboard, make_rig, journal):
    rig, markup = make_rig(Policy(record_excerpts=True), journal=journal), "<b>None</b>"
    with rig.agent():
        for _ in range(6):
            rig.step("search", "moss", markup)
    page.goto(dashboard().url)
    expect(page.locator(".excerpt").first.locator("dd")).to_have_text(["search moss", markup])
    page.get_by_role("button", name="Overview").click()
    expect(page.get_by_role("cell", name=markup)).to_be_visible()


def test_an_estimate_is_marked(page, dashboard, make_rig, journal):
    rig = make_rig(Policy(budget=Budget(max_cost_usd=9)), journal=journal)
    with rig.agent():
        rig.chat(**{"gen_ai.request.model": "a-model-without-a-price"})
    page.goto(dashboard().url)
    expect(figure(page, "Cost")).to_contain_text("partly estimated")
    expect(page.locator("#loops .facts")).to_contain_text("about $")
    page.get_by_role("button", name="Overview").click()
    expect(figure(page, "Spent", "#report")).to_contain_text("partly estimated")
