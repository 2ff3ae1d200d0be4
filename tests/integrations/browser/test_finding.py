"""Getting to a loop: by search, by address and by keyboard."""

import re

import pytest
from playwright.sync_api import expect

from tests.integrations.browser.steps import append, choose, figure
from tests.journal.lines import finished, fresh, line

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.fixture
def crowd(journal):
    """600 loops, of which job-000 is the oldest. Every tenth was stopped."""
    for number in range(600):
        verdict = {"decision": "stop", "reason": "tool_repeat"} if number % 10 == 0 else {}
        trace = {"traceId": TRACE} if number == 3 else {}
        append(journal, line("loop_end", f"id-{number}", 700 - number, loopName=f"job-{number:03}", **verdict, **trace))


def test_search_and_filters_see_the_whole_journal(page, dashboard, crowd):
    page.goto(dashboard().url)
    expect(page.locator("#pager")).to_contain_text("1 to 50 of 600")
    page.get_by_role("searchbox").fill("job-001")
    expect(page.locator("#loops .name")).to_have_text(["job-001"])
    page.get_by_role("searchbox").fill("tool repeat")
    expect(page.locator("#pager")).to_contain_text("of 60")
    page.get_by_role("searchbox").fill("")

    expect(figure(page, "Stopped", "#board").first).to_have_text("60")
    page.get_by_role("button", name="Stopped 60").click()
    expect(page.locator("#pager")).to_contain_text("1 to 50 of 60")
    page.get_by_role("button", name="Older").click()
    expect(page.locator("#loops .name")).to_have_text([f"job-{number:03}" for number in range(90, -1, -10)])
    expect(page.get_by_role("button", name="Older")).to_be_disabled()


def test_the_address_holds_what_is_shown(page, dashboard, crowd):
    page.goto(dashboard().url)
    expect(page).to_have_url(re.compile("#loop=id-599$"))
    page.get_by_role("button", name="Stopped 60").click()
    page.get_by_role("searchbox").press_sequentially("job-02")
    expect(page.locator("#loops .name")).to_have_text(["job-020"])
    choose(page, "job-020")

    new_tab = page.context.new_page()
    new_tab.goto(page.url)
    page.reload()
    for tab in (new_tab, page):
        expect(tab.get_by_role("searchbox")).to_have_value("job-02")
        expect(tab.get_by_role("button", name="Stopped 1")).to_have_attribute("aria-pressed", "true")
        expect(tab.locator("#detail h2")).to_have_text("job-020")

    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("")
    expect(page.locator("#pager")).to_contain_text("of 60")
    page.go_back()
    expect(page.locator("#pager")).to_contain_text("of 600")
    expect(page.locator("#detail h2")).to_have_text("job-599")


def test_ids_in_the_address(page, dashboard, crowd):
    url = dashboard().url
    page.goto(f"{url}/#loop={TRACE}")
    expect(page.locator("#detail h2")).to_have_text("job-003")
    page.goto(f"{url}/#loop=no-such-loop&page=99&filter=%00&view=x")
    expect(page.locator("#detail")).to_contain_text("No loop or trace has the id no-such-loop")
    expect(page.locator("#pager")).to_contain_text("551 to 600 of 600")


def test_signing_in_keeps_the_link_and_drops_the_token(page, dashboard, journal):
    journal.write_text(finished("linked", 60) + finished("latest"))
    url = dashboard("--token", "sesame").url
    page.goto(f"{url}/?token=mistyped#loop=linked")
    expect(page.get_by_text("That is not the token")).to_be_visible()
    expect(page).to_have_url(f"{url}/#loop=linked")
    for token in ("wrong", "sesame"):
        with page.expect_response(re.compile(token)):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
    expect(page.locator("#detail h2")).to_have_text("linked")
    assert page.url == f"{url}/#loop=linked"


def test_the_focus_stays_on_its_loop(page, dashboard, journal):
    journal.write_text(finished("older", 60) + finished("newer", 30))
    page.goto(dashboard().url)
    page.locator("#loops .loop", has_text="older").focus()
    append(journal, fresh("loop_start", "arrival"))
    expect(page.locator("#loops .name")).to_have_text(["arrival", "newer", "older"])
    append(journal, fresh("loop_start", "older"))
    expect(page.locator("#loops .name").last).to_have_text("newer")
    page.keyboard.press("Enter")
    expect(page.locator("#detail h2")).to_have_text("older")


def test_a_list_is_one_tab_stop_with_arrow_keys(page, dashboard, crowd):
    page.goto(dashboard().url)
    expect(page.locator("#loops [aria-current=true]")).to_be_visible()
    page.get_by_role("button", name="Abandoned 0").focus()
    for key, name in [
        ("Tab", 599),
        ("End", 550),
        ("Home", 599),
        ("ArrowDown", 598),
        ("ArrowDown", 597),
        ("ArrowUp", 598),
    ]:
        page.keyboard.press(key)
        expect(page.locator(":focus .name")).to_have_text(f"job-{name}")
    page.keyboard.press("Enter")
    expect(page.locator("#detail h2")).to_have_text("job-598")
    page.keyboard.press("Tab")
    expect(page.locator(":focus")).to_have_text("Newer")
    expect(page.locator("#events [tabindex='0']")).to_have_count(1)


def test_a_click_while_the_server_is_down_shows_no_other_loop(page, dashboard, journal):
    journal.write_text(finished("older", 60) + finished("newer"))
    server = dashboard()
    page.goto(server.url)
    choose(page, "newer")
    server.kill()
    expect(page.locator("#connection")).to_have_text("Reconnecting")
    page.locator("#loops .loop", has_text="older").click()
    expect(page.locator("#detail")).to_contain_text("The server does not answer")
    expect(page.locator("#detail h2")).to_have_text("older")
    dashboard(port=server.port)
    expect(page.locator("#detail .ids")).to_contain_text("Loop older")
