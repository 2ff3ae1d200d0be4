"""A night's worth of scripted loops, judged by the real guard. Run it to make the README's picture again:

.envs/browser/bin/python -m tests.integrations.browser.scene docs/images/dashboard.png
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from opentelemetry import trace

from otel_loopguard import Policy
from otel_loopguard._server.dashboard import dashboard_app
from otel_loopguard._server.hosting import bind, serving
from tests.integrations.browser.steps import choose
from tests.support.rig import AGENT, SECOND, Rig


@contextlib.contextmanager
def _span(rig, attributes, *, stays_open=None):
    span = rig.tracer.start_span("work", attributes=attributes, start_time=rig.clock)
    with trace.use_span(span):
        yield
    if stays_open is None:
        span.end(rig.clock)
    else:
        stays_open.append(span)


def _model_call(rig, tokens):
    rig.chat(f"Plan {rig.clock}.", tokens, 4 + tokens / 900, **{"gen_ai.usage.cost": tokens * 6e-6})


def _scored(rig, name, values, *, key="error_signal", workers=(), target=None, stays_open=None):
    marks = {"loopguard.name": name} | ({} if target is None else {"loopguard.target": target})
    with _span(rig, marks, stays_open=stays_open):
        for index, value in enumerate(values):
            worker = {"loopguard.worker": workers[index % len(workers)]} if workers else {}
            with _span(rig, {f"loopguard.{key}": value, **worker}):
                _model_call(rig, 2400 + 610 * index + 370 * (index % 3))
            if rig.guard.should_stop():
                break


def play(rig):
    """Returns the spans of the loops that still run."""
    running = []
    rig.clock -= 520 * SECOND
    _scored(rig, "repair-sql", [14, 9, 4, 1, 0])
    with _span(rig, {**AGENT, "gen_ai.agent.name": "support-agent"}):
        for index in range(12):
            _model_call(rig, 1100 + 240 * index)
            rig.tool("find_order" if index else "read_ticket", {"order": 7}, "The order is 7, says the ticket.")
            if rig.guard.should_stop():
                break
    _scored(rig, "fix-tests", [22, 15, 11, 6, 14, 8, 17, 9, 16, 8, 15, 9, 17, 8], workers=("coder", "reviewer"))
    _scored(rig, "tune-prompt", [8, 6.5, 7, 9.5, 13, 18])
    with _span(rig, {"loopguard.name": "release-notes"}):
        _scored(rig, "draft", [0.4, 0.7, 0.92], key="score", target=0.9)
        _scored(rig, "check-facts", [5, 2, 0])
    _scored(rig, "summarise", [0.5, 0.62, 0.7, 0.7, 0.69, 0.7], key="score", target=0.9, stays_open=running)
    _scored(rig, "migrate-types", [212, 160, 131, 84, 61, 37, 29], stays_open=running)
    assert rig.guard.force_flush()
    return running


def _take_picture(output):
    from playwright.sync_api import sync_playwright

    trace_url = "http://localhost:16686/trace/{trace_id}"
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        journal = Path(folder, "loops.jsonl")
        _running = play(Rig(Policy(record_excerpts=True), journal=journal))
        app = dashboard_app(journal, host="127.0.0.1", token=None, trace_url=trace_url, allow_writes=True)
        with serving(app, bind("127.0.0.1", 0)) as url:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1440, "height": 1040}, color_scheme="dark")
            page.goto(url)
            choose(page, "support-agent")
            page.screenshot(path=output, animations="disabled")
            browser.close()


if __name__ == "__main__":
    _take_picture(sys.argv[1])
