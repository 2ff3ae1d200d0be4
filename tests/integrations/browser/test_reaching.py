"""Nothing that the page knows is out of the operator's reach."""

import time

import pytest
from playwright.sync_api import expect

from otel_loopguard import Budget, Policy, Quota
from tests.integrations.browser.scene import play
from tests.integrations.browser.steps import append, choose
from tests.journal.lines import fresh, line, run

# Those cells with money in them that reach past the box that shows them.
CUT_OFF = """cells => cells.filter(cell => cell.textContent.includes("$")).filter(cell => {
  const edge = Math.min(innerWidth, cell.closest(".scroll, .wide").getBoundingClientRect().right);
  return cell.getBoundingClientRect().right > edge + 1;
}).map(cell => cell.textContent)"""


def test_each_badge_is_found_by_its_words_and_the_tabs_count_what_is_found(page, dashboard, rig, make_rig, journal):
    _running = play(rig)
    team = make_rig(
        Policy(loops={"team": Policy(budget=Budget(max_steps=1)), "own": Policy(budget=Budget())}), journal=journal
    )
    with team.named("team"), team.agent("own"):
        team.chat(seconds=0)
    team.guard.force_flush()
    page.goto(dashboard().url)
    expect(page.locator("#loops .loop", has_text="Cut off: max steps")).to_have_count(1)
    for badge in set(page.locator("#loops .badge").all_text_contents()):
        page.goto(f"{page.url.partition('#')[0]}#search={badge}")
        page.reload()
        expect(page.locator("#loops .badge", has_text=badge).first).to_be_visible()
    page.get_by_label("Search").fill("support")
    expect(page.locator("#filters button")).to_have_text(
        ["All 1", "Running 0", "Stopped 1", "Would stop 0", "Abandoned 0"]
    )


def test_any_trace_of_a_joined_loop_finds_it(page, dashboard, journal):
    journal.write_text("".join(line("step", "job", traceId=digit * 32) for digit in "123") + line("step", "other"))
    page.goto(f"{dashboard().url}/#search={'1' * 32}")
    expect(page.locator("#loops .name")).to_have_text(["job"])


def test_old_evidence_can_be_reached(page, dashboard, journal):
    warning = line("decision", decision="warn", reason="mine", evidence={"step_numbers": "3-5"})
    journal.write_text(line("step", tools=["look"]) * 5 + warning + line("step", tools=["look"]) * 500)
    page.goto(dashboard().url)
    page.get_by_role("button", name="Mark in the chart").click()
    expect(page.locator("tr.is-evidence")).to_have_count(3)
    for button, shown in [("Later", "6 to 205 of 505"), ("Later", "206 to 405"), ("Earlier", "6 to 205")]:
        page.get_by_role("button", name=f"{button} steps").click()
        expect(page.locator("summary", has_text=shown)).to_be_visible()


def test_following_outlives_a_reload_and_a_choice_does_too(page, dashboard, journal):
    journal.write_text(fresh("loop_start", "first", 60))
    page.goto(dashboard().url)
    expect(page.locator("#detail h2")).to_have_text("first")
    page.reload()
    append(journal, fresh("loop_end", "first", 50) + fresh("loop_start", "second"))
    expect(page.locator("#detail h2")).to_have_text("second")
    choose(page, "first")
    page.reload()
    expect(page.locator("#loops .loop")).to_have_count(2)
    expect(page.locator("#detail h2")).to_have_text("first")


@pytest.mark.parametrize("width", [375, 1280])
def test_no_money_is_cut_off(page, dashboard, make_rig, journal, width):
    quota = Quota(max_cost_usd=500, window="month")
    _running = play(make_rig(Policy(mode="observe", quotas=[quota]), journal=journal))
    old = {"name": "daily", "used": 5, "limit": 5, "unit": "USD", "per": "user.id", "renews": time.time() - 60}
    append(journal, line("quota", quota=old))
    page.set_viewport_size({"width": width, "height": 900})
    page.goto(dashboard().url)
    for name in ("support-agent", "fix-tests"):
        choose(page, name)
        assert page.locator("td").evaluate_all(CUT_OFF) == []
    page.get_by_role("button", name="Overview").click()
    quotas = page.locator("[data-key=Quotas]")
    expect(quotas).to_contain_text("nothing since it renewed")
    expect(quotas).to_contain_text("journal_identity = true")
    assert page.locator("#report td").evaluate_all(CUT_OFF) == []
    run(journal, "report", "--html", str(report := journal.with_name("report.html")))
    page.goto("about:blank")
    page.set_content(report.read_text())
    assert page.locator("td").evaluate_all(CUT_OFF) == []
