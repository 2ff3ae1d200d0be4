"""Stopping and resuming a running loop from the page, through a real Redis server and through serve."""

import time

import httpx
import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from playwright.sync_api import expect

from otel_loopguard import Budget, Policy, Quota
from tests.support.redis_server import RedisServer, wait_until
from tests.support.rig import trace_id


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


def confirm(page, verb, **fields):
    page.get_by_role("button", name=f"{verb}…").click()
    for label, value in fields.items():
        page.get_by_label(f"More {label}").fill(value)
    page.get_by_role("dialog").get_by_role("button", name=verb).click()


def test_stop_and_resume_through_redis(page, dashboard, make_rig, journal, redis):
    rig = make_rig(journal=journal, redis_url=redis.patient_url)
    page.goto(dashboard("--allow-writes", "--redis-url", redis.url).url)
    with rig.named("overnight"):
        rig.iteration(9)
        rig.guard.force_flush()
        page.get_by_role("button", name="Stop…").click()
        page.get_by_role("button", name="Cancel").click()
        assert not rig.guard.should_stop()

        confirm(page, "Stop")
        expect(page.locator("#told")).to_contain_text("Stopped")
        wait_until(rig.guard.should_stop)
        expect(page.locator("#detail .badge").first).to_have_text("Stopped: manual")
        confirm(page, "Resume")
        wait_until(lambda: not rig.guard.should_stop())
        expect(page.get_by_role("button", name="Stop…")).to_be_visible()

        redis.kill()
        confirm(page, "Stop")
        expect(page.locator("#told .bad")).to_contain_text("nothing was changed")


def test_resuming_past_a_limit_takes_a_grant(page, dashboard, make_rig, journal, redis):
    rig = make_rig(Policy(budget=Budget(max_iterations=2)), journal=journal, redis_url=redis.patient_url)
    page.goto(dashboard("--allow-writes", "--redis-url", redis.url).url)
    with rig.named("overnight"):
        rig.iteration(9)
        rig.iteration(8)
        rig.guard.force_flush()
        confirm(page, "Resume")
        expect(page.locator("#told .bad")).to_contain_text("still stopped")
        confirm(page, "Resume", iterations="1")
        wait_until(lambda: not rig.guard.should_stop())
        rig.iteration(7)
        assert rig.guard.decision().evidence == {"used": 3, "limit": 3}


def test_a_joined_loop_reads_as_resumed_until_it_has_work(page, dashboard, make_rig, journal, redis):
    rig = make_rig(Policy(budget=Budget(max_steps=1)), journal=journal, redis_url=redis.url)

    def request():
        with rig.span("request", {"loopguard.id": "chat-7"}):
            rig.clock = time.time_ns()
            rig.chat(seconds=0)
        rig.guard.force_flush()

    request()
    page.goto(dashboard("--allow-writes", "--redis-url", redis.url).url)
    confirm(page, "Resume", steps="5")
    expect(page.locator("#detail .badge").first).to_have_text("Resume pending")
    wait_until(lambda: not rig.guard.should_stop(loop_id="chat-7"))
    expect(page.locator("#detail .badge").first).to_have_text("Resumed")
    expect(page.locator("#loops")).to_contain_text("1 step · 110 tokens")
    request()
    expect(page.locator("#detail .badge").first).to_have_text("Completed")


def test_stop_resume_and_mark_in_serve(page, command, make_rig, journal):
    url, rig = command("serve", "--port", 0, "--allow-writes", "--journal", journal).url, make_rig()
    with rig.span() as root, httpx.Client(base_url=url, trust_env=False, timeout=60) as serve:

        def should_stop():
            return serve.get(f"/v1/decisions/{trace_id(root):032x}").json()["should_stop"]

        rig.iteration(9)
        spans = encode_spans(rig.exporter.get_finished_spans()).SerializeToString()
        serve.post("/v1/traces", content=spans, headers={"Content-Type": "application/x-protobuf"}).raise_for_status()
        page.goto(url)
        confirm(page, "Stop")
        expect(page.locator("#detail .badge").first).to_have_text("Stopped: manual")
        assert should_stop()
        page.get_by_role("button", name="Wrong", exact=True).click()
        expect(page.locator(".feedback [aria-pressed=true]")).to_have_text("Wrong")
        confirm(page, "Resume")
        expect(page.get_by_role("button", name="Stop…")).to_be_visible()
        assert not should_stop()


def test_a_stop_shows_as_pending_until_the_program_asks(page, dashboard, make_rig, journal, redis):
    rig = make_rig(journal=journal, redis_url=redis.patient_url)
    page.goto(dashboard("--allow-writes", "--redis-url", redis.url).url)
    with rig.named("overnight"):
        rig.iteration(9)
        rig.guard.force_flush()
        confirm(page, "Stop")
        expect(page.locator("#detail .badge").first).to_have_text("Stop pending")
        page.reload()
        expect(page.locator("#loops .badge")).to_have_text("Stop pending")
        wait_until(rig.guard.should_stop)
        expect(page.locator("#detail .badge").first).to_have_text("Stopped: manual")
    expect(page.locator(".controls")).to_have_text("It has ended, so it cannot be resumed.")
    body = {"loopId": rig.decisions[-1].loop_id}
    assert "has ended" in page.request.post(page.url.partition("#")[0] + "actions/resume", data=body).text()


def test_a_resume_that_a_quota_refuses_leaves_the_stop(page, dashboard, make_rig, journal, redis):
    rig = make_rig(Policy(quotas=[Quota(max_cost_usd=1)]), journal=journal, redis_url=redis.patient_url)
    page.goto(dashboard("--allow-writes", "--redis-url", redis.url).url)
    with rig.agent():
        rig.chat(**{"gen_ai.usage.cost": 2.0})
        rig.guard.force_flush()
        confirm(page, "Resume")
        expect(page.locator("#told .bad")).to_contain_text("still stopped")
        assert rig.guard.should_stop()
        expect(page.locator("#events")).to_contain_text("resumed")
        expect(page.locator("#detail .badge").first).to_have_text("Stopped: quota")
        confirm(page, "Resume", **{"US dollars": "5"})
        wait_until(lambda: not rig.guard.should_stop())
        expect(page.locator("#detail .badge").first).to_have_text("Running")


def test_a_page_without_the_buttons_says_how_to_get_them(page, dashboard, rig):
    with rig.named("overnight"):
        rig.iteration(9)
        page.goto(dashboard().url)
        expect(page.locator(".controls")).to_contain_text("--allow-writes or a token, and with --redis-url")
