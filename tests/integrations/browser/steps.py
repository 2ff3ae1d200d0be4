"""What the tests do again and again, on the page and to the journal."""

from playwright.sync_api import expect


def choose(page, name):
    page.locator("#loops .loop", has_text=name).click()
    expect(page.locator("#detail h2")).to_have_text(name)
    expect(page.locator("#detail .figures")).to_be_visible()


def figure(page, label, within="#detail"):
    return page.locator(f"{within} .figures > div", has=page.get_by_text(label, exact=True)).locator("dd")


def column(page, heading, within="#detail"):
    """The texts of one column of the first table, from the top."""
    table = page.locator(f"{within} table").first
    index = table.locator("th").all_text_contents().index(heading)
    return table.locator(f"td:nth-child({index + 1})").all_text_contents()


def append(journal, text):
    with journal.open("a", encoding="utf-8") as file:
        file.write(text)


def stuck_agent(rig, name="support", steps=8):
    """Two useful steps, and then the same call until the guard stops it."""
    with rig.agent(name) as span:
        rig.step("read_ticket", result="Order 7 is late.")
        rig.step("read_policy", result="Refunds take a week.")
        for _ in range(steps):
            rig.step("find_order", {"order": 7}, "The order is on its way.")
            if rig.guard.should_stop():
                break
    rig.guard.force_flush()
    return span
