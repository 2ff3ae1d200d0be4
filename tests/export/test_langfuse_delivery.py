"""The exporter's settings, and what it does when the server is down, slow or unwilling."""

import itertools
import logging
import socket
import time
from email.utils import formatdate

import pytest
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor, SpanExportResult

from otel_loopguard.export import LangfuseExporter
from tests.export.langfuse_server import PUBLIC_KEY, SCORES, SECRET_KEY, TOKEN, TRACES

SUCCESS, FAILURE = SpanExportResult.SUCCESS, SpanExportResult.FAILURE


@pytest.fixture
def spans(rig):
    rig.run_errors([3, 0])
    return rig.exporter.get_finished_spans()


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "otel_loopguard"]


@pytest.mark.parametrize("variable", ["LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY"])
@pytest.mark.parametrize("value", ["", " \n", f'"{SECRET_KEY}"', f"{PUBLIC_KEY}:{SECRET_KEY}", f"{SECRET_KEY}\nx"])
def test_a_missing_or_mangled_key_fails_at_construction_and_is_not_quoted(langfuse, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=variable) as raised:
        LangfuseExporter()
    assert SECRET_KEY not in str(raised.value)


@pytest.mark.parametrize("url", ["localhost:3000", "http://", "http://localhost:x", f"http://a:{SECRET_KEY}@localhost"])
def test_a_wrong_url_fails_at_construction_and_is_not_quoted(langfuse, url):
    with pytest.raises(ValueError, match="LANGFUSE_BASE_URL") as raised:
        LangfuseExporter(base_url=url)
    assert SECRET_KEY not in str(raised.value)


@pytest.mark.parametrize("seconds", [0, float("nan"), "5"])
def test_a_wrong_time_out_fails_at_construction(langfuse, seconds):
    with pytest.raises(ValueError, match="timeout_seconds"):
        LangfuseExporter(timeout_seconds=seconds)


def test_an_argument_beats_the_base_url_which_beats_the_host(langfuse, monkeypatch, spans):
    monkeypatch.setenv("LANGFUSE_HOST", f"{langfuse.url}/host")
    monkeypatch.setenv("LANGFUSE_BASE_URL", f"{langfuse.url}/base/")
    monkeypatch.setenv("LANGFUSE_SECRET_KEY", "other")
    assert LangfuseExporter(base_url=langfuse.url, secret_key=f"{SECRET_KEY}\r\n").export(spans) is SUCCESS
    LangfuseExporter().export(spans)
    monkeypatch.delenv("LANGFUSE_BASE_URL")
    LangfuseExporter().export(spans)
    assert [request.path for request in langfuse.requests] == [TRACES, f"/base{TRACES}", f"/host{TRACES}"]


def test_settings_for_other_servers_are_not_sent_to_langfuse(langfuse, monkeypatch, spans, tmp_path):
    (tmp_path / "netrc").write_text("default login me password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-vendor-key=private,authorization=other")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{langfuse.url}/elsewhere")
    assert LangfuseExporter().export(spans) is SUCCESS
    (request,) = langfuse.requests
    assert "x-vendor-key" not in request.headers
    assert request.headers["x-langfuse-ingestion-version"] == "4"


@pytest.mark.parametrize("status", [301, 401, 403, 429, 500, 503])
def test_a_refusal_is_logged_once_and_without_the_keys(langfuse, spans, caplog, status):
    caplog.set_level(logging.DEBUG)
    langfuse.refusals[TRACES] = itertools.repeat(status)
    langfuse.reply_headers = {"Retry-After": "3600", "Location": f"{langfuse.url}/login"}
    exporter = LangfuseExporter(scores=True)
    assert [exporter.export(spans) for _ in range(3)] == [FAILURE] * 3
    assert [request.path for request in langfuse.requests] == [TRACES] * 3
    (warning,) = warnings(caplog)
    assert f"answered {status}" in warning
    assert not any(secret in caplog.text + repr(vars(exporter)) for secret in (PUBLIC_KEY, SECRET_KEY, TOKEN))


@pytest.mark.parametrize("status", [429, 500])
def test_a_passing_refusal_is_retried(langfuse, spans, caplog, status):
    langfuse.refusals[TRACES] = iter([status])
    assert LangfuseExporter(timeout_seconds=60).export(spans) is SUCCESS
    assert len(langfuse.observations) == len(spans)
    assert not warnings(caplog)


def test_it_recovers_after_an_outage_and_reports_the_next(langfuse, spans, caplog):
    langfuse.refusals[TRACES] = iter([403, None, 403])
    exporter = LangfuseExporter()
    assert [exporter.export(spans) for _ in range(3)] == [FAILURE, SUCCESS, FAILURE]
    assert len(warnings(caplog)) == 2


def test_a_dead_server_is_a_failure_and_no_exception(langfuse, spans, caplog):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        exporter = LangfuseExporter(base_url=f"http://127.0.0.1:{unused.getsockname()[1]}", timeout_seconds=0.1)
        assert exporter.export(spans) is FAILURE
    assert "no answer from Langfuse" in warnings(caplog)[0]


def test_a_silent_server_is_given_up_on(langfuse, spans):
    langfuse.is_awake.clear()
    assert LangfuseExporter(timeout_seconds=0.1).export(spans) is FAILURE


def test_loops_run_to_their_verdict_while_the_server_hangs(rig, langfuse):
    langfuse.is_awake.clear()
    exporter = LangfuseExporter(scores=True, timeout_seconds=600)
    rig.provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=1))
    while not langfuse.requests:
        assert rig.run_errors([3, 0]).reason == "target_met"
    assert rig.run_errors([4] * 9).reason == "stalled"
    assert not langfuse.observations
    langfuse.is_awake.set()
    rig.provider.force_flush()
    assert langfuse.observations


@pytest.mark.parametrize(("status", "stored"), [(400, 1), (403, 0)])
def test_a_refused_score_does_not_fail_the_spans(langfuse, spans, caplog, status, stored):
    langfuse.refusals[SCORES] = iter([status] * 2)  # the list, then the first score alone
    assert LangfuseExporter(scores=True).export(spans) is SUCCESS
    assert len(langfuse.scores) == stored
    assert SCORES in warnings(caplog)[0]


def score_requests(langfuse):
    return sum(request.path == SCORES for request in langfuse.requests)


@pytest.mark.parametrize(("takes_lists", "requests"), [(True, 2), (False, 1 + 2 * 40)])
def test_scores_go_in_one_request_if_the_server_takes_a_list(rig, langfuse, caplog, takes_lists, requests):
    langfuse.takes_lists, exporter = takes_lists, LangfuseExporter(scores=True)
    for _ in range(2):
        rig.exporter.clear()
        for _ in range(20):
            rig.run_errors([3, 0])
        exporter.export(rig.exporter.get_finished_spans())
    assert (len(langfuse.scores), score_requests(langfuse), warnings(caplog)) == (80, requests, [])


def test_scores_wait_out_the_rate_limit_without_holding_up_spans(langfuse, spans, monkeypatch, caplog):
    langfuse.refusals[SCORES], langfuse.reply_headers = iter([429]), {"Retry-After": "60"}
    exporter = LangfuseExporter(scores=True)
    assert [exporter.export(spans), exporter.export([])] == [SUCCESS] * 2
    assert (exporter.force_flush(), score_requests(langfuse), langfuse.scores) == (False, 1, {})
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert (exporter.force_flush(), len(langfuse.scores), warnings(caplog)) == (True, 2, [])


def test_scores_that_still_wait_at_shutdown_are_reported(langfuse, spans, caplog):
    langfuse.refusals[SCORES], langfuse.reply_headers = itertools.repeat(429), {"Retry-After": "60"}
    exporter = LangfuseExporter(scores=True)
    exporter.export(spans)
    exporter.shutdown()
    assert "rate limit" in warnings(caplog)[0]


@pytest.mark.parametrize(("seconds", "result"), [(3600, FAILURE), (-3600, SUCCESS)])
def test_a_date_in_retry_after_is_honoured(langfuse, spans, seconds, result):
    langfuse.refusals[TRACES] = iter([503])
    langfuse.reply_headers = {"Retry-After": formatdate(time.time() + seconds, usegmt=True)}
    assert LangfuseExporter(timeout_seconds=60).export(spans) is result


def test_a_processor_that_makes_the_loop_wait_is_pointed_out_once(rig, langfuse, caplog):
    rig.provider.add_span_processor(SimpleSpanProcessor(LangfuseExporter()))
    rig.run_errors([3, 0])
    (warning,) = warnings(caplog)
    assert "BatchSpanProcessor" in warning
    assert len(langfuse.guardrails) == 1


def test_nothing_is_sent_after_shutdown(langfuse, spans):
    exporter = LangfuseExporter()
    exporter.shutdown()
    exporter.shutdown()
    assert exporter.export(spans) is FAILURE
    assert not langfuse.requests
