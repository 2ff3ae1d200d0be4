import re
import subprocess

from playwright.sync_api import expect

from tests.integrations.browser.scene import play
from tests.integrations.browser.steps import append, choose
from tests.journal.lines import fresh, line, program
from tests.support.rig import trace_id

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>bold</b>'


def test_the_empty_page_fills_as_a_loop_runs(page, dashboard, rig, journal):
    page.goto(dashboard("--trace-url", "http://127.0.0.1:16686/trace/{trace_id}").url)
    expect(page.locator("#empty")).to_be_visible()
    expect(page.locator("#from-journal")).to_contain_text(f"LOOPGUARD_JOURNAL={journal} python")

    with rig.named("fix-tests") as root:
        rig.iteration(9)
        rig.iteration(5)
        expect(page.locator(".loop .badge")).to_have_text("Converging")
        expect(page.locator("#empty")).to_be_hidden()
        expect(page.locator(".chart .point")).to_have_count(2)
        while not rig.guard.should_stop():
            rig.iteration(6)
    verdict = rig.guard.decision(trace_id(root))

    expect(page.locator(".loop .badge")).to_have_text("Stopped: stalled")
    expect(page.locator(".chart .point")).to_have_count(verdict.totals.iterations)
    expect(page.locator(".chart .best")).to_have_text("best 5")
    last_x = page.locator(".chart .point").last.get_attribute("cx")
    expect(page.locator(".chart .is-stop line")).to_have_attribute("x1", last_x)
    expect(page.locator(".verdict").first).to_contain_text(verdict.message)
    expect(page.locator(".evidence").first.locator("dt")).to_have_count(len(verdict.evidence))
    expect(page.locator(".event").first).to_contain_text("loop end")
    link = page.get_by_role("link", name="Open the trace")
    expect(link).to_have_attribute("href", f"http://127.0.0.1:16686/trace/{trace_id(root):032x}")


def test_it_reconnects_after_a_restart_and_misses_nothing(page, dashboard, rig):
    server = dashboard()
    page.goto(server.url)
    page.evaluate("window.isSamePage = true")
    with rig.named("overnight"):
        rig.iteration(9)
        expect(page.locator(".event")).to_have_count(2)
        server.kill()
        expect(page.locator("#connection")).to_have_text("Reconnecting")
        rig.iteration(7)
        dashboard(port=server.port)
        expect(page.locator("#connection")).to_have_text("Live")
        rig.iteration(4)
        expect(page.locator(".chart .point")).to_have_count(3)
        expect(page.locator(".event")).to_have_count(4)
    assert page.evaluate("window.isSamePage")


def test_markup_stays_text(page, dashboard, rig, journal):
    with rig.named(MARKUP, id=MARKUP):
        rig.step(MARKUP)
        rig.iteration(3, worker=MARKUP, output_ref=MARKUP)
    rig.guard.force_flush()
    with journal.open("a") as file:
        texts = dict.fromkeys(["reason", "message", "state", "traceId"], MARKUP)
        file.write(fresh("decision", MARKUP, decision="warn", evidence={MARKUP: MARKUP}, **texts))
        file.write(line(MARKUP))
    page.goto(dashboard("--trace-url", "http://127.0.0.1:16686/{trace_id}").url)

    choose(page, MARKUP)
    for place in (".loop .name", ".event .name", ".verdict p", ".evidence dd", "#detail td", ".graph .name"):
        expect(page.locator(place, has_text=MARKUP).first).to_be_attached()
    expect(page.locator("#notices")).to_contain_text("<img src=x")
    expect(page.locator("#board :is(img, script, b, a), #notices img")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_choosing_filtering_and_the_graph(page, dashboard, rig):
    _running = play(rig)
    page.goto(dashboard().url)
    choose(page, "support-agent")
    expect(page.locator("#detail h3").first).to_have_text("Tokens by step")
    page.locator(".chart .column").first.hover()
    expect(page.locator(".readout")).to_contain_text("read_ticket · 1,110 tokens · $0.0066")
    page.reload()
    expect(page.locator("#detail h2")).to_have_text("support-agent")

    expect(page.locator(".graph .orchestrator .name")).to_have_text(["fix-tests", "release-notes"])
    expect(page.locator(".graph .worker .name")).to_have_text(["coder", "reviewer", "draft", "check-facts"])
    page.get_by_role("button", name="Running 2").click()
    expect(page.locator("#loops .name")).to_have_text(["migrate-types", "summarise"])
    page.get_by_role("searchbox").fill("SUMM")
    expect(page.locator("#loops .name")).to_have_text(["summarise"])


def test_it_follows_running_loops_until_one_is_chosen(page, dashboard, journal):
    append(journal, line("loop_end", "earlier", ago=60))
    page.goto(dashboard().url)
    expect(page.locator("#detail h2")).to_have_text("earlier")
    append(journal, fresh("loop_start", "current"))
    expect(page.locator("#detail h2")).to_have_text("current")
    choose(page, "earlier")
    append(journal, fresh("loop_start", "next"))
    expect(page.locator("#loops .loop")).to_have_count(3)
    expect(page.locator("#loops [aria-current=true] .name")).to_have_text("earlier")


def test_light_dark_and_narrow(page, dashboard, rig):
    _running = play(rig)
    page.goto(dashboard().url)
    light, dark = "rgb(244, 245, 248)", "rgb(13, 16, 23)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.locator("#theme").click()
    page.set_viewport_size({"width": 380, "height": 800})
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)
    expect(page.locator(".chart")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_awkward_numbers_are_drawn(page, dashboard, journal):
    curves = {
        "zeros": [0, 0],
        "flat": [-3, -3],
        "huge": [1.7e308, -1.7e308],
        "tiny": [5e-324, 0],
        "wide": [1e300, 1, 1e-300],
        "close": [1, 1 + 1e-15],
        "gaps": [None, 4, None],
        "unscored": [None],
    }
    lines = [line("iteration", name, value=value) for name, values in curves.items() for value in values]
    journal.write_text("".join(lines) + line("loop_start", "bare"))
    page.goto(dashboard().url)
    for name in [*curves, "bare"]:
        choose(page, name)
        assert not re.search("NaN|Infinity|undefined|null", page.locator("#board").inner_html()), name


def test_a_killed_program_turns_abandoned(page, dashboard, journal):
    page.goto(dashboard().url)
    with program(journal, "with rig.named('doomed'): sys.stdin.read()", stdin=subprocess.PIPE) as process:
        expect(page.locator(".loop .badge")).to_have_text("Running")
        process.kill()
    expect(page.locator(".loop .badge")).to_have_text("Abandoned")


def test_signing_in_with_the_token(page, dashboard, rig):
    rig.run_errors([0])
    server = dashboard("--token", "open+sesame")
    page.goto(server.url)
    for token in ("wrong", "open+sesame"):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_text("That is not the token" if token == "wrong" else "Met their target")).to_be_visible()
    assert page.url.partition("#")[0] == f"{server.url}/"

    server.kill()
    dashboard("--token", "another", port=server.port)
    expect(page.get_by_label("Token")).to_be_visible()


def test_the_demo_fills_it(page, command):
    page.goto(command("demo", "--dashboard", "--port", 0).url)
    expect(page.locator(".chart")).to_be_visible()
    expect(page.locator("#loops .badge", has_text=re.compile("Target met|Stopped")).first).to_be_visible()
